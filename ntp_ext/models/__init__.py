"""Sharding transformers models. Nothing here imports transformers itself."""

from ntp_ext.models.convert import parallelize

__all__ = ["parallelize"]
