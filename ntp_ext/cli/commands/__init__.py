"""The commands of `ntp-ext`, one in each file."""
