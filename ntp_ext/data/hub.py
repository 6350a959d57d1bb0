"""A dataset on the Hub, as `datasets` loads it. This imports that only when one is asked for."""

from __future__ import annotations

import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

NAME = re.compile(
    r"(?P<name>\w[\w.-]*/[\w.-]+)(@(?P<revision>[\w.-]+))?"
    r"((:(?P<subset>[\w.-]+))?:(?P<split>[\w.+%\[\]:-]+))?"
)
# The others decode pictures, sound or archives of anything.
BUILDERS = "json", "parquet", "arrow", "csv", "text", "cache"
FILE_NAME = re.compile(r"\.(jsonl?|ndjson|[ct]sv|txt|md|parquet|arrow|npy|bin|idx|gz|zst)$", re.I)


class HubDataset(NamedTuple):
    """Names a split of a dataset: `OWNER/NAME[@REVISION][[:SUBSET]:SPLIT]`."""

    name: str
    revision: str | None
    subset: str | None
    split: str | None

    @classmethod
    def named(cls, path: Path) -> HubDataset | None:
        """Read a `--data` as a dataset's id, unless it looks more like a path."""
        match = NAME.fullmatch(str(path))
        if not match or path.exists():
            return None
        is_path = path.parent.exists() or FILE_NAME.search(path.name)
        return None if is_path and not match["split"] else cls(**match.groupdict())

    def load(self) -> Any:
        """Download the dataset, or find it in the cache of `datasets`, and map the split."""
        try:
            import datasets

            if not sys.stderr.isatty():
                datasets.disable_progress_bars()
            builder = datasets.load_dataset_builder(self.name, self.subset, revision=self.revision)
            if builder.name not in BUILDERS:
                raise ValueError(f"it is stored as {builder.name}, and not as rows of text")
            builder.download_and_prepare()
            return builder.as_dataset(self.split or "train")
        except Exception as error:  # its HTTP client's too
            cause = f"{error}: {error.__cause__}" if type(error.__cause__) is ValueError else error
            raise ValueError(
                f"{self.name} is no file, and cannot be loaded as a dataset on the Hub: {cause}"
            ) from error
