"""What the Trainer knows of a run beside the weights, the optimizer and the schedule."""

from __future__ import annotations

import json
from collections import Counter
from typing import Any

from transformers.trainer_callback import ExportableState

FORMAT = 1
OF_STATE = (
    *("global_step", "epoch", "total_flos", "num_input_tokens_seen"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)


class Progress:
    """Lets the job save a Trainer's progress, roll it back, and hand it to a worker that joins.

    Args:
        batch: The micro-batches in a step, and the samples in each.

    Attributes:
        epoch, batches: The next micro-batch to read.
        losses: The sum of all steps' losses.
        notes: Sums that a subclass of the Trainer keeps.
        loads_callbacks: Whether callbacks get their state back too.
    """

    differs_by_rank = True  # the log has each worker's own times

    def __init__(self, trainer: Any, batch: list[int]) -> None:
        self.epoch = self.batches = 0
        self.losses = 0.0
        self.notes: Counter[str] = trainer.notes
        self.loads_callbacks = True
        self._trainer, self._batch = trainer, batch
        self._log, self._logged = "", 0

    def state_dict(self) -> dict[str, Any]:
        trainer, state = self._trainer, self._trainer.state
        # As text, since the job copies all this twice a step.
        for entry in state.log_history[self._logged :]:
            self._log += json.dumps(entry, default=str) + "\n"
        self._logged = len(state.log_history)
        return {
            "format": FORMAT,
            "batch": self._batch,
            "place": [self.epoch, self.batches],
            "losses": self.losses,
            "notes": dict(self.notes),
            "state": {name: getattr(state, name) for name in OF_STATE},
            "unlogged": [
                trainer._tr_loss.item(),
                trainer._globalstep_last_logged,
                trainer.current_flos,
            ],
            "log": self._log,
            "callbacks": self.callback_states(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        trainer, state = self._trainer, self._trainer.state
        if saved["format"] > FORMAT:
            raise ValueError(
                f"the Trainer's progress has format {saved['format']}: upgrade ntp_ext"
            )
        if saved["batch"] != self._batch:
            raise ValueError(
                "the run has steps of {} micro-batches of {}, and would go on with {} of {}: keep "
                "its batch size, and pass the data_parallel_size that it had".format(
                    *saved["batch"], *self._batch
                )
            )
        (self.epoch, self.batches), self.losses = saved["place"], saved["losses"]
        self.notes.clear()
        self.notes.update(saved["notes"])
        vars(state).update(saved["state"])
        loss, trainer._globalstep_last_logged, trainer.current_flos = saved["unlogged"]
        trainer._tr_loss.fill_(loss)
        state.log_history = [json.loads(line) for line in saved["log"].splitlines()]
        self._log, self._logged = saved["log"], len(state.log_history)
        if self.loads_callbacks:
            self.load_callback_states(saved["callbacks"])

    def callback_states(self) -> dict[str, Any]:
        return {
            name: each.state().get("attributes", {}) for name, each in self._callbacks().items()
        }

    def load_callback_states(self, saved: dict[str, Any]) -> None:
        for name, callback in self._callbacks().items():
            for attribute, value in saved.get(name, {}).items():
                setattr(callback, attribute, value)

    def _callbacks(self) -> dict[str, Any]:
        named, seen = {}, Counter[str]()
        for each in self._trainer.callback_handler.callbacks:
            if isinstance(each, ExportableState):
                seen[kind := type(each).__name__] += 1
                named[f"{kind} {seen[kind]}"] = each
        return named
