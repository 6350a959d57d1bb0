"""What goes wrong between ranks."""


class Refusal(ValueError):
    """Bad input that all ranks raise together, with the same message."""


class CommunicationError(RuntimeError):
    """A collective failed, timed out or was aborted. The cause is usually on another rank."""


class JobFailure(RuntimeError):
    """The job cannot go on. The message says why."""
