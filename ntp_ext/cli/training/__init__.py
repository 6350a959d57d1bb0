"""What `ntp-ext train` adds to the Trainer: its settings, its inputs and its folder."""
