"""When a job saves, and which checkpoint it goes back to."""

from __future__ import annotations

import json
import logging
import os
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ntp_ext.checkpoint.manifest import (
    Checkpoint,
    DamagedCheckpoint,
    Piece,
    checkpoints_in,
    folder_name,
)
from ntp_ext.checkpoint.saving import Saving, Staging, token
from ntp_ext.comm import Job, Refusal
from ntp_ext.models.export import describe
from ntp_ext.plan.migration import Holding
from ntp_ext.state.models import UNNAMED
from ntp_ext.state.training import NON_FINITE_BEFORE, TrainingState

# These parts of a transformers config say nothing of what the model computes.
INCIDENTAL = {"_name_or_path", "architectures", "dtype", "transformers_version", "use_cache"}


@dataclass(frozen=True)
class Checkpoints:
    """Says where a job saves. If there is a checkpoint there already, the job resumes from it.

    Args:
        folder: All hosts must share it.
        every: Steps between checkpoints, which are written in the background. With None, only
            `save()` and a signal to stop write one.
        keep: How many to keep. An older one goes only once a newer one is complete, and never
            for one of a run that is diverging.
        note: Text that goes into each one's manifest, such as the run's settings.
    """

    folder: str | os.PathLike[str]
    every: int | None = None
    keep: int = 2
    note: str | None = None

    def __post_init__(self) -> None:
        if self.every is not None and self.every < 1:
            raise ValueError(f"every must be positive or None, not {self.every}")
        if self.keep < 1:
            raise ValueError(f"keep must be at least 1, not {self.keep}")


class CheckpointManager:
    """Does one rank's part of saving and restoring. All ranks make the same calls."""

    def __init__(self, checkpoints: Checkpoints, state: TrainingState, job: Job) -> None:
        self.folder = Path(checkpoints.folder).absolute()
        self._checkpoints = checkpoints
        self._state = state
        self._job = job
        self._staging = Staging(job)
        self._saving: Saving | None = None

    def _check_folder(self) -> None:
        """Refuse now a folder that the first save would find useless."""
        control = self._job.control
        probe = self.folder / f".probe-{control.broadcast(uuid.uuid4().hex)}"
        try:
            with control.all_or_none("Elastic"):
                if control.rank == 0:
                    self.folder.mkdir(parents=True, exist_ok=True)
                    probe.touch()
            with control.all_or_none("Elastic"):
                if not probe.exists():
                    raise ValueError(
                        f"rank {control.rank} does not see rank 0's files in {self.folder}: "
                        "all hosts must share the checkpoints' folder"
                    )
        finally:
            if control.rank == 0 and os.path.lexists(probe):
                probe.unlink()

    @property
    def is_due(self) -> bool:
        """Tell whether this step is to be saved, or one was while the gradient was not finite."""
        every, state = self._checkpoints.every, self._state
        is_due = every and state.steps % every <= state.last.get(NON_FINITE_BEFORE, 0)
        return bool(is_due and state.steps and not state.non_finite_steps)

    def note_step(self) -> None:
        """Let older checkpoints go if the step after the last save had a finite gradient."""
        if self._saving and self._saving.step < self._state.steps:
            self._saving.judge(is_sound=not self._state.non_finite_steps)

    def save_if_due(self) -> None:
        """Start a checkpoint in the background, if one is due and is not there yet."""
        self.note_step()
        if self.is_due:
            self._start(warns=True)

    def save(self) -> Path:
        """Write a checkpoint, and return it once it is complete."""
        self._start(warns=False)
        with self._job.control.all_or_none("save"):
            self.flush()
            if self._saving and self._saving.problem:
                raise OSError(self._saving.problem)
        return self.folder / folder_name(self._state.steps)

    def save_stranded(self) -> Path:
        """Write a checkpoint with no store. All ranks call this, and meet in collectives."""
        job, keep, note = self._job, self._checkpoints.keep, self._checkpoints.note
        self.flush()
        objects, is_alone = self._state.objects, len(job.member.log.live) == job.layout.world_size
        self._refuse_if_any(None if is_alone else "nothing is saved, as spares may have gone on")
        is_behind = job.rank == 0 and objects and not objects.at_top
        self._refuse_if_any("nothing is saved, as the loop was in mid-turn" if is_behind else None)
        saving = Saving(self._state, job, self._staging, self.folder, keep, False, note, True)
        saving.wait()
        self._refuse_if_any(saving.problem)
        if job.rank == 0:
            saving.publish()
        self._refuse_if_any(saving.problem)
        return saving.path

    def _refuse_if_any(self, problem: str | None) -> None:
        job = self._job
        problems = job.world.all_reduce(torch.tensor([int(bool(problem))], device=job.device))
        job.confirm(job.world)
        if problems:
            raise Refusal(problem or "nothing is saved, as another rank cannot do its part")

    def flush(self) -> None:
        if self._saving:
            self._saving.wait()

    def resume(self) -> Path | None:
        """Load the newest sound checkpoint, if any, into a state that the program has just made."""
        self._check_folder()
        return self._restore(is_fresh=True)

    def roll_back(self) -> Path | None:
        """Load the newest sound checkpoint, if any, into a state that has been discarded."""
        return self._restore(is_fresh=False)

    def _restore(self, is_fresh: bool) -> Path | None:
        control, damaged = self._job.control, {}
        self._settle()
        found = [path.name for path in checkpoints_in(self.folder)] if control.rank == 0 else []
        for path in (self.folder / name for name in control.broadcast(found)):
            problem = ""
            with control.all_or_none("resume"):  # any other fault is in the older ones too
                try:
                    self._load(Checkpoint(path), is_fresh)
                except DamagedCheckpoint as error:
                    problem = str(error)
            if problem := next(filter(None, control.gather("resume", problem)), ""):
                damaged[path] = problem
                continue
            self._state.tensors.holding = Holding.of(self._job.slot)
            if control.rank == 0:
                _set_aside(damaged, path)
            return path
        if damaged:
            raise Refusal("no checkpoint is sound: " + "; ".join(damaged.values()))
        return None

    def _settle(self) -> None:
        """Wait for all ranks' saves in the background."""
        self.flush()
        self._job.control.barrier("checkpoint")

    def _start(self, warns: bool) -> None:
        self._settle()  # the last save reads the staging buffer until it ends
        self._saving = None
        job, path = self._job, self.folder / folder_name(self._state.steps)
        if not job.control.broadcast(job.rank == 0 and path.exists()):
            keep, note = self._checkpoints.keep, self._checkpoints.note
            self._saving = Saving(self._state, job, self._staging, self.folder, keep, warns, note)

    def _load(self, checkpoint: Checkpoint, is_fresh: bool) -> None:
        state, job, content = self._state, self._job, checkpoint.content
        saved, own = config_of(content["model_files"]), config_of(describe(state.model))
        # Releases of transformers add and drop keys.
        own = {key: value for key, value in own.items() if key in saved}
        saved = {key: value for key, value in saved.items() if key in own}
        if difference := first_difference(saved | content["identity"], own | state.identity()):
            raise ValueError(f"the checkpoint {checkpoint.path} is of another run: {difference}")
        keep = self._left_as_made(checkpoint) if is_fresh else set()
        for owner in state.tensors.other_shards.keys() - keep:
            for name, _, spec in state.tensors.other_shards[owner]:
                if checkpoint.tensors.get(name, {}).get("shape") != list(spec.shape):
                    raise ValueError(f"{checkpoint.path} has no {name} of shape {spec.plain_shape}")
        state.adopt(content["ledger"], keep)
        for entry in (entry for entry in state.tensors.entries() if entry.owner not in keep):
            if checkpoint.tensors[entry.key]["transposed"] != entry.spec.transposed:
                raise ValueError(f"{checkpoint.path} has {entry.name} from another kind of layer")
            into = state.tensors.recut(entry, job.slot)
            checkpoint.read_shard(entry.key, entry.spec, job.slot, into)
        # At another layout, ranks that had one random state within a group still do.
        group = content["random"][job.group % len(content["random"])]
        state.random = {
            name: checkpoint.load(f"random:{name}", Piece(*piece)).clone()
            for name, piece in group[job.shard % len(group)].items()
        }

    def _left_as_made(self, checkpoint: Checkpoint) -> set[str]:
        """Name what a resume leaves as the program has made it, and warn of names that differ."""
        metadata, state = checkpoint.content["ledger"], self._state
        saved = {*metadata.get("models", ()), *metadata.get("objects", ())} - {UNNAMED}
        own = {*state.tensors.other_shards, *state.objects.objects}
        for name in sorted(saved ^ (own - {UNNAMED})) if self._job.rank == 0 else ():
            message = "state[%r] is not restored, as only one of the program and %s has it"
            logging.getLogger("ntp_ext").warning(message, name, checkpoint.path)
        return own - saved


def first_difference(theirs: Mapping[str, object], ours: Mapping[str, object]) -> str | None:
    for key in {**theirs, **ours}:
        if theirs.get(key) != ours.get(key):
            return f"{key} is {theirs.get(key)} there and {ours.get(key)} here"
    return None


def config_of(files: Mapping[str, str]) -> dict[str, Any]:
    config = json.loads(files.get("config.json", "{}"))
    return {f"the model's {key}": config[key] for key in config if key not in INCIDENTAL}


def _set_aside(damaged: Mapping[Path, str], sound: Path) -> None:
    """Rename damaged checkpoints. Their names are needed again, but they are not ours to delete."""
    for path, problem in damaged.items():
        aside = path.rename(path.with_name(f"damaged-{path.name}-{token()}"))
        message = "%s. It is now %s, and the job takes %s"
        logging.getLogger("ntp_ext").warning(message, problem, aside.name, sound.name)
