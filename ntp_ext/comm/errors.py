"""The released home of the errors, which are defined in `ntp_ext.errors`."""

from ntp_ext.errors import CommunicationError, JobFailure, Refusal

__all__ = ["CommunicationError", "JobFailure", "Refusal"]
