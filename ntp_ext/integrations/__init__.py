"""Clients of the public API for other trainers and launchers. Each needs the extra of its name."""
