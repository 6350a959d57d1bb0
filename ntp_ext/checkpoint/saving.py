"""Writing one checkpoint: every rank its own file, and the last to finish the manifest."""

from __future__ import annotations

import json
import logging
import os
import re
import shutil
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import asdict
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ntp_ext.checkpoint.manifest import (
    MANIFEST,
    Piece,
    checkpoints_in,
    checksum,
    folder_name,
    piece_name,
    sealed,
    step_of,
)
from ntp_ext.comm import Job
from ntp_ext.comm.transfers import pinned
from ntp_ext.control import MembershipLog, StoreError
from ntp_ext.models.export import describe
from ntp_ext.plan.keepers import speakers, spoken_by
from ntp_ext.state.codec import dtype_name
from ntp_ext.state.tensors import Entry
from ntp_ext.state.training import TrainingState

ALIGNMENT = 16  # bytes, enough for any type


class Staging:
    """Keeps one pinned buffer for all of a rank's saves, as pinning takes longer than copying."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")

    def copy(self, pieces: Sequence[Tensor]) -> list[Tensor]:
        """Copy flat tensors to the host, with one wait. This overwrites the last call's copies."""
        sizes = (-(-piece.nbytes // ALIGNMENT) * ALIGNMENT for piece in pieces)
        *starts, size = accumulate(sizes, initial=0)
        if size > len(self._buffer):
            self._buffer = pinned([size], torch.uint8, self._job.device)
        copies = [
            self._buffer.narrow(0, at, piece.nbytes)
            .view(piece.dtype)
            .copy_(piece, non_blocking=True)
            for at, piece in zip(starts, pieces, strict=True)
        ]
        self._job.wait()
        return copies


class Saving:
    """Copies this rank's part of `state` to `staging`, and writes it on a thread.

    Nothing else may use `staging` until `wait` has returned.

    No rank waits for another. If one dies first, the checkpoint never gets its name.

    Args:
        is_stranded: The store is out of reach, so it is for the caller to `publish`. No older
            checkpoint goes.

    Attributes:
        problem: Once `wait` returns, why the checkpoint failed, if this rank knows.
    """

    def __init__(
        self,
        state: TrainingState,
        job: Job,
        staging: Staging,
        folder: Path,
        keep: int,
        warns: bool,
        note: str | None,
        is_stranded: bool = False,
    ) -> None:
        self._warns = warns
        self.problem: str | None = None
        self.step = state.steps
        self.path = folder / folder_name(state.steps)
        self._is_sound: Future[bool] = Future()
        if state.non_finite_steps or is_stranded:
            self.judge(is_sound=False)
        self._keep = keep
        self._size = job.layout.world_size
        self._worker, self._store = job.worker, None if is_stranded else job.member.store
        # An epoch is stranded only once.
        attempt = f"{job.epoch.number:08x}"
        self._attempt = attempt = attempt if is_stranded else job.control.broadcast(token())
        self._draft = folder / f".{self.path.name}.{attempt}"
        self._file = _file_of(job.rank)
        self._place = [job.group, job.shard]
        entries = state.tensors.entries()
        own = {
            (entry.key, start): piece for entry, start, piece in _own_pieces(state, entries, job)
        }
        self._pieces = dict(zip(own, staging.copy(list(own.values())), strict=True))
        self._pieces |= {(f"random:{name}", 0): value for name, value in state.random.items()}
        self._outline = _outline(state, entries, job) | {"note": note} if job.rank == 0 else None
        self._thread = threading.Thread(target=self._run, name="ntp-checkpoint")
        self._thread.start()

    def judge(self, is_sound: bool) -> None:
        """Say whether older checkpoints may go. Only the next gradient shows ruined weights."""
        if not self._is_sound.done():
            self._is_sound.set_result(is_sound)

    def wait(self) -> None:
        self.judge(is_sound=True)
        self._thread.join()

    def publish(self) -> None:
        """Write the manifest from all ranks' receipts, and give the checkpoint its name."""
        with self._noting_problems():
            self._publish([self._take_receipt(rank) for rank in range(self._size)])

    def _run(self) -> None:
        with self._noting_problems():
            problem: str | None = self._write()
            if self._store:
                problem = self._store.hand_in(self.step, self._attempt, problem or "", self._size)
            if problem:
                raise OSError(problem)
            if self._store and problem is not None:
                self.publish()

    @contextmanager
    def _noting_problems(self) -> Iterator[None]:
        try:
            yield
        except (OSError, StoreError) as error:
            shutil.rmtree(self._draft, ignore_errors=True)
            self.problem = f"cannot save the checkpoint {self.path}: {error}"
            if self._warns:
                logging.getLogger("ntp_ext").warning("%s", self.problem)

    def _write(self) -> str:
        """Write this rank's file, and a receipt for it, or else say why not."""
        pieces, self._pieces = self._pieces, {}
        file = self._draft / self._file
        try:
            self._draft.mkdir(parents=True, exist_ok=True)
            save_file({piece_name(*name): piece for name, piece in pieces.items()}, file)
            file.chmod(self._draft.stat().st_mode & 0o666)  # safetensors ignores the umask
            _sync(file)
            listed = [
                (key, Piece(self._file, start, start + len(piece), checksum(piece)))
                for (key, start), piece in pieces.items()
            ]
            receipt = {"bytes": file.stat().st_size, "place": self._place, "pieces": listed}
            file.with_suffix(".json").write_text(json.dumps(receipt | {"outline": self._outline}))
        except (OSError, SafetensorError) as error:
            return str(error)
        return ""

    def _take_receipt(self, rank: int) -> dict[str, Any]:
        file = self._draft / _file_of(rank)
        with suppress(FileNotFoundError):
            receipt: dict[str, Any] = json.loads(file.with_suffix(".json").read_text())
            file.with_suffix(".json").unlink()
            if file.stat().st_size == receipt["bytes"]:
                return receipt
        raise OSError(f"{file.name} is not there: all hosts must share the folder")

    def _publish(self, receipts: list[dict[str, Any]]) -> None:
        content = receipts[0]["outline"]
        content["random"] = [[{} for _ in range(degree)] for degree in content["tp"]]
        for receipt in receipts:
            group, shard = receipt["place"]
            for key, piece in receipt["pieces"]:
                if key in content["tensors"]:
                    content["tensors"][key]["pieces"].append(piece)
                else:
                    content["random"][group][shard][key.removeprefix("random:")] = piece
        (self._draft / MANIFEST).write_text(sealed(content), "utf-8")
        _sync(self._draft / MANIFEST)
        _sync(self._draft)
        if self.path.exists() or self._is_excluded():
            shutil.rmtree(self._draft, ignore_errors=True)
            return
        self._draft.rename(self.path)
        _sync(self.path.parent)
        self._is_sound.add_done_callback(self._retire_older)
        with suppress(StoreError):
            if self._store:
                self._store.publish("checkpoint", [str(self.path), time.time()])

    def _is_excluded(self) -> bool:
        """Tell whether the job has gone on without this worker."""
        if not self._store:  # all its ranks have just answered
            return False
        log = MembershipLog(self._store)
        log.refresh()
        return self._worker in log.excluded

    def _retire_older(self, is_sound: Future[bool]) -> None:
        if is_sound.result():
            _prune(self.path, self._keep)


def _file_of(rank: int) -> str:
    return f"rank-{rank:05d}.safetensors"


def token() -> str:
    return uuid.uuid4().hex[:8]


def _own_pieces(
    state: TrainingState, entries: list[Entry], job: Job
) -> Iterator[tuple[Entry, int, Tensor]]:
    """List what this rank writes. The groups that hold an element take turns, by tensor."""
    groups, slot = job.groups, job.slot
    for turn, entry in enumerate(entries):
        if job.group in (writers := speakers(entry.spec, groups, turn)):
            flat = state.tensors.tensor(entry).view(-1)
            for start, offset, numel in spoken_by(entry.spec, slot, writers[job.group]):
                yield entry, start, flat[offset : offset + numel]


def _outline(state: TrainingState, entries: list[Entry], job: Job) -> dict[str, Any]:
    tensors = {
        entry.key: {
            "shape": entry.spec.shape,
            "transposed": entry.spec.transposed,
            "dtype": dtype_name(state.tensors.dtype(entry)),
            "weight": entry.moment is None and entry.owner is None,
            "pieces": [],
        }
        | ({"stripes": asdict(entry.spec.stripes)} if entry.spec.stripes else {})
        for entry in entries
    }
    return {
        "tp": job.layout.degrees,
        "identity": state.identity(),
        "model_files": describe(state.model),
        "ledger": state.metadata(),
        "tensors": tensors,
    }


def _prune(newest: Path, keep: int) -> None:
    folder = newest.parent
    for old in [path for path in checkpoints_in(folder) if step_of(path) <= step_of(newest)][keep:]:
        # Renamed first, so that a kill leaves no half of it under a checkpoint's name.
        shutil.rmtree(old.rename(folder / f".{old.name}.{token()}"), True)
    for path in folder.iterdir():
        leftover = re.fullmatch(r"\.step-([0-9]+)\.[0-9a-f]{8}", path.name)
        if leftover and int(leftover[1]) < step_of(newest):
            shutil.rmtree(path, ignore_errors=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
