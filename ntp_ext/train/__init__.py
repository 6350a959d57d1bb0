"""The Trainer: a training loop for language models, as a client of `Elastic`."""

from ntp_ext.data.packing import pack
from ntp_ext.train.trainer import Trainer

__all__ = ["Trainer", "pack"]
