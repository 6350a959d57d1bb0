"""The folder of a run of `ntp-ext train`, which one launch at a time may have."""

from __future__ import annotations

import errno
import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from ntp_ext.checkpoint.manifest import Checkpoint, DamagedCheckpoint, checkpoints_in
from ntp_ext.cli.training.record import Record
from ntp_ext.cli.training.settings import Settings
from ntp_ext.control import StoreError

FORMAT = 1
TOKENIZER = "tokenizer"  # a folder beside the checkpoints, with the source's side files
MALFORMED = ValueError, LookupError, TypeError, AttributeError, RecursionError


class RunFolder:
    """Names the files of a run, and keeps a launch from spoiling another's."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metrics = path / "metrics.jsonl"
        self.model = path / "model"
        self.adapter = path / "adapter"
        self.checkpoints = path / "checkpoints"
        self.record = path / "run.json"
        self.traces = path / "traces"
        self._launch = path / ".launch"

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other launches out. One that is refused leaves no folder behind."""
        new = self._missing_folders()
        self.path.mkdir(parents=True, exist_ok=True)
        with self._launch.open("w") as lock:
            if not _lock(lock.fileno(), os.F_TLOCK):
                raise self._taken()
            try:
                yield
            finally:
                with suppress(OSError):
                    self._launch.unlink()
                    for folder in new:
                        folder.rmdir()

    def is_held(self) -> bool:
        """Tell whether another process holds it."""
        with suppress(OSError), self._launch.open() as lock:
            return not _lock(lock.fileno(), os.F_TEST)
        return False

    def check(self, settings: Settings) -> list[Record]:
        """Refuse to start here if that could spoil a run, and give the records of a resume."""
        path = self.path
        self._missing_folders()
        can_resume = bool(checkpoints_in(self.checkpoints))
        taken = [each for each in (self.metrics, self.model) if os.path.lexists(each)]
        taken += [self.checkpoints] * can_resume
        if not taken:
            return []
        if not settings.resume:
            advice = "choose another folder" + ", or pass --resume" * can_resume
            raise ValueError(f"{path} already holds a run's {taken[0].name}: {advice}")
        if self.model in taken and not can_resume:
            raise ValueError(f"{path} holds a finished model, and no checkpoint to resume from")
        records = list(self.records())
        for record in records:
            self._check_idle(record)
            record.check_flags(settings, path)
        return records

    def records(self) -> Iterator[Record]:
        """Give the folder's record and then its checkpoint's. Either may be from elsewhere."""
        if os.path.lexists(self.record):
            yield self.read_record()
        if checkpoint := self.newest_checkpoint():
            with suppress(*MALFORMED):  # a program of one's own may have another note, or none
                yield Record.of(json.loads(checkpoint.content["note"]))

    def newest_checkpoint(self) -> Checkpoint | None:
        for path in checkpoints_in(self.checkpoints):
            with suppress(DamagedCheckpoint):
                return Checkpoint(path)
        return None

    def read_record(self) -> Record:
        try:
            content = json.loads(self.record.read_bytes())
            if (version := content.pop("format")) == FORMAT:
                return Record.of(content)
        except OSError as error:
            raise ValueError(f"cannot read {self.record}: {error.strerror}") from None
        except MALFORMED:
            raise ValueError(f"{self.record} is cut short or is not the record of a run") from None
        raise ValueError(f"{self.record} has format {version!r}, and this release reads {FORMAT}")

    def claim(self, record: Record, resume: bool) -> None:
        """Write the record, and refuse the second of two launches where `held` could not.

        That lock is another process's, which may have died while its workers went on. This one
        is the writer's own, and its file is never removed, so all who take it take the same.
        """
        with (self.path / ".lock").open("w") as lock:
            with suppress(OSError):  # some shared file systems have no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            if self.record.exists():
                self._check_idle(self.read_record())
            try:
                self.metrics.touch(exist_ok=resume)
            except FileExistsError:
                raise self._taken() from None
            draft = self.record.with_name(".run.json")
            draft.write_text(json.dumps({"format": FORMAT} | asdict(record), indent=2) + "\n")
            draft.replace(self.record)

    def _missing_folders(self) -> list[Path]:
        """List those that a run has to make, innermost first, and refuse if it cannot."""
        chain = [self.path, *self.path.absolute().parents]
        parent = next(filter(os.path.lexists, chain))
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            raise ValueError(f"cannot write to {self.path}: {parent} is not a writable folder")
        return chain[: chain.index(parent)]

    def _check_idle(self, record: Record) -> None:
        with suppress(StoreError):  # a job ends by itself if its etcd stays away
            if record.find_job():
                raise self._taken()

    def _taken(self) -> ValueError:
        return ValueError(
            f"another run has the folder {self.path}, and is still going: see `ntp-ext status`"
        )


def _lock(descriptor: int, command: int) -> bool:
    """Take or test a lock, and tell whether it was free. Some shared file systems have none."""
    try:
        os.lockf(descriptor, command, 0)
    except OSError as error:
        return error.errno not in (errno.EACCES, errno.EAGAIN)
    return True
