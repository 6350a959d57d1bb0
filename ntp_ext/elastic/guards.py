"""Checks for mistakes and faults that would otherwise train on, with wrong numbers."""

from __future__ import annotations

import hashlib
import json
import warnings

from ntp_ext.comm import Job
from ntp_ext.errors import JobFailure, Refusal
from ntp_ext.plan.migration import Holding
from ntp_ext.reshard.checks import bit_sum, differing_copy
from ntp_ext.state import TrainingState
from ntp_ext.state.chain import members_of
from ntp_ext.state.codec import encode
from ntp_ext.state.models import UNNAMED, stray_modules
from ntp_ext.state.objects import Snapshot


class Guards:
    """Watches what a loop does to the training state outside its steps."""

    def __init__(self, state: TrainingState, job: Job, check_every: int | None) -> None:
        self._state = state
        self._job = job
        self._check_every = check_every
        self._modules = len(job.modules)
        self._steps = 0  # that this process has begun
        self._saved: Snapshot | None = None
        self._said: set[str] = set()
        self._schedule_at: int | None = None
        self._versions: dict[str, list[int]] = {}
        self._buffers: dict[str, tuple[int, int]] = {}

    @property
    def is_due(self) -> bool:
        """Tell whether `after_step` is to read the weights."""
        return bool(self._check_every and self._state.steps % self._check_every == 0)

    def note_save(self) -> None:
        self._saved = self._state.objects.at_top

    def at_top(self) -> None:
        saved, self._saved = self._saved, None
        for name in self._state.objects.differing(saved) if saved else ():
            if name in self._state.objects.checked:
                self._warn(f"state[{name!r}] changed after save(), so that checkpoint is behind it")

    def before_step(self) -> None:
        state, job = self._state, self._job
        if state.tensors.holding != Holding.of(job.slot):
            raise RuntimeError("a later Elastic or Trainer has sharded this job's optimizer anew")
        if not self._steps and self._has_unknown_schedule():
            self._warn(
                "the optimizer has a scheduler that a resume, a rollback or a join would start "
                "again: pass it as lr_scheduler, or in state={...} if the loop steps it"
            )
        if self._schedule_at not in (None, self._last_epoch()):
            self._warn(
                "lr_scheduler is stepped twice, by each step and by the loop: "
                "leave it to the step, or pass it in state={...} instead"
            )
        if len(job.modules) > self._modules and stray_modules(state.models, job):
            self._warn(
                "a sharded model cannot survive a death if it is made after Elastic or the Trainer"
            )
        self._modules = len(job.modules)
        versions = self._read_versions()
        for name in (name for name in self._versions if self._versions[name] != versions[name]):
            # Ranks can be on either side of such a change when they exchange their shards.
            problem = (
                "was changed between steps, which a recovery could apply twice: "
                "change it in a hook from optimizer.register_step_post_hook"
            )
            if name != UNNAMED:
                raise RuntimeError(f"state[{name!r}] {problem}")
            self._warn(f"a sharded model {problem}")
        state.tensors.masters.check_untouched()
        optimizers = state.optimizer, *members_of(state.optimizer)
        has_hooks = any(each._optimizer_step_post_hooks for each in optimizers)
        if state.tensors.masters and versions and has_hooks:
            raise RuntimeError(
                "with optimizer_copies, the optimizer's hooks see only the elements that are kept "
                "here, so they cannot update another model, such as a moving average"
            )
        self._steps += 1
        self._buffers = state.buffer_versions() if job.launched.has_stages else {}

    def remember(self) -> None:
        """Note how a step or a recovery has left the state."""
        self._saved = None if self._state.adopted else self._saved
        self._schedule_at, self._versions = self._last_epoch(), self._read_versions()

    def after_step(self) -> None:
        """Compare the ranks' copies if that is due. All ranks call this."""
        state, is_due = self._state, self.is_due
        for buffer, version in state.buffer_versions().items() if self._buffers else ():
            if version != self._buffers[buffer]:
                raise Refusal(
                    f"training changes the buffer {buffer}, which other stages would miss"
                )
        if is_due or state.steps == 1:
            self.compare_objects()
        # Copies of a weight get the same bits from every sync, so any difference is a fault.
        if is_due and (name := differing_copy(state.tensors.shards, self._job)):
            raise JobFailure(
                f"the copies of {name} have drifted apart by step {state.steps}. A GPU may be "
                "corrupting data, or the program changes weights on some ranks only"
            )

    def compare_objects(self) -> None:
        """Refuse objects that differ between ranks, as only one rank's are saved and handed on."""
        if self._state.objects:
            digests = {
                f"state[{name!r}]": hashlib.sha256(
                    json.dumps(encode(value, name)).encode()
                ).hexdigest()[:12]
                for name, value in self._state.objects.snapshot().objects.items()
                if name in self._state.objects.checked
            }
            try:
                self._job.control.agree("Elastic", digests)
            except Refusal as refusal:
                raise Refusal(
                    f"{refusal}. An object's state dict must be the same on all ranks, "
                    "and sharded tensors must be in a module"
                ) from None

    def _has_unknown_schedule(self) -> bool:
        state = self._state
        own = state.objects.snapshot().objects.values()
        is_known = state.lr_scheduler or any("last_epoch" in repr(each) for each in own)
        return not is_known and hasattr(state.optimizer.step, "_wrapped_by_lr_sched")

    def _last_epoch(self) -> int | None:
        return getattr(self._state.lr_scheduler, "last_epoch", None)

    def _read_versions(self) -> dict[str, list[int]]:
        """Tell each other model's weights apart, at first by value, as `.data` has no version."""
        return {
            name: [
                int(bit_sum(each.parameter)) if self._steps == 1 else each.parameter._version
                for each in shards
            ]
            for name, shards in self._state.tensors.other_shards.items()
        }

    def _warn(self, text: str) -> None:
        if self._job.rank == 0 and text not in self._said:
            self._said.add(text)
            warnings.warn(text, stacklevel=4)
