"""The errors that a job raises."""


class Refusal(ValueError):
    """All ranks refuse some input together, with the same message."""


class CommunicationError(RuntimeError):
    """A collective failed, timed out or was aborted. The cause is usually on another rank."""


class JobFailure(RuntimeError):
    """The job cannot go on. The message says why."""


class RolledBack(RuntimeError):
    """The job went back to a checkpoint, and the caller has to go back in its data."""

    def __init__(self, step: int) -> None:
        super().__init__(
            f"the job went back to its checkpoint of step {step}, and needs the batches from there "
            "on: give trainer.run a function of the first index, or start the job again"
        )
