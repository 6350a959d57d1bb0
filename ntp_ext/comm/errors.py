"""The errors at their released path. They are defined in `ntp_ext.errors`."""

from ntp_ext.errors import CommunicationError, JobFailure, Refusal

__all__ = ["CommunicationError", "JobFailure", "Refusal"]
