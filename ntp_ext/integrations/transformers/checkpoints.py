"""The job's checkpoints, kept inside the Trainer's.

The job writes `_ntp_ext/step-N`. That moves into `checkpoint-N`, which the Trainer then rotates and
the user may copy, and leaves a link. So the job can go back only to checkpoints of this very run.
"""

from __future__ import annotations

import shutil
import sys
from pathlib import Path

from ntp_ext import Checkpoints


class Folders:
    """Arranges the checkpoints in `output_dir`. Only one worker may use it at a time."""

    def __init__(self, output_dir: str) -> None:
        self._root = Path(output_dir).absolute()
        self._links = self._root / "_ntp_ext"  # an upload to the Hub leaves such a name out
        self.checkpoints = Checkpoints(self._links, keep=sys.maxsize)

    def begin(self, resume: str | bool | None) -> None:
        """Leave links to what the run is to resume from, and no others."""
        self.collect()
        found = []
        if resume:
            folder = self._root if resume is True else Path(resume).absolute()
            found = list(folder.glob("checkpoint-*/step-*" if resume is True else "step-*"))
            if not found:
                raise ValueError(
                    f"{folder} has no checkpoint of an ntp_ext job. One from the stock Trainer, or "
                    "from save_only_model, can only be the model of a new run"
                )
        self._links.mkdir(parents=True, exist_ok=True)
        for link in filter(Path.is_symlink, self._links.iterdir()):
            link.unlink()
        for path in found:
            (self._links / path.name).symlink_to(path)

    def collect(self) -> None:
        """Move new checkpoints to their places, and forget those that have been rotated out."""
        for path in list(self._links.glob("step-*")):
            if not path.is_symlink():
                step = int(path.name.removeprefix("step-"))
                place = self._root / f"checkpoint-{step}" / path.name
                shutil.rmtree(place, ignore_errors=True)  # an earlier run's
                place.parent.mkdir(exist_ok=True)
                path.symlink_to(path.rename(place))
            elif not path.exists():
                path.unlink()
