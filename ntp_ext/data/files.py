"""From a `--data` to its files: one file, a folder of shards, or a glob."""

from __future__ import annotations

import glob
import os
import re
from pathlib import Path

from ntp_ext.data.formats import CSV_SUFFIXES, JSON_SUFFIXES, suffix_of
from ntp_ext.data.tables import ARROW_SUFFIXES

SUFFIXES = {*JSON_SUFFIXES, *CSV_SUFFIXES, *ARROW_SUFFIXES, ".txt", ".npy", ".bin"}
# What `datasets` saves beside the rows.
METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
SPLIT = re.compile(r"(?<![a-z])(train|test|val|dev|eval)(?:ing|id|idation|uation)?(?![a-z])")
NAMED_FILES = 5


def find_files(path: Path) -> tuple[list[Path], list[str]]:
    """List the files in the order of their names and numbers, with a note on any left out."""
    if path.is_dir():
        return _in_folder(path)
    if path.exists() or glob.escape(str(path)) == str(path):
        return [path], []
    matches = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    if not (files := _tidy([each for each in matches if each.is_file()])):
        raise ValueError(f"no file matches {path}")
    return files, []


def _in_folder(folder: Path) -> tuple[list[Path], list[str]]:
    found = []
    for parent, folders, names in os.walk(folder, onerror=_refuse, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    found = _tidy(found)
    files = [each for each in found if suffix_of(each) in SUFFIXES and each.name not in METADATA]
    if not files:
        raise ValueError(f"{folder} has no file that ends in {', '.join(sorted(SUFFIXES))}")
    splits = {
        match[1]: each
        for each in files
        if (match := SPLIT.search(str(each.relative_to(folder)).lower()))
    }
    if "train" in splits and len(splits) > 1:
        raise ValueError(
            f"{folder} has several splits, as in {' and '.join(map(str, splits.values()))}. "
            "Name one with its folder, or with a glob in quotes"
        )
    others = sorted({str(each.relative_to(folder)) for each in {*found} - {*files}})
    named = ", ".join(others[:NAMED_FILES]) + ", ..." * (len(others) > NAMED_FILES)
    return files, [f"left out {len(others):,} of the files, as not data: {named}"] * bool(others)


def _tidy(files: list[Path]) -> list[Path]:
    """Sort files with shard 2 before shard 10, and let a Megatron pair count once."""

    def order(path: Path) -> tuple[str, str]:
        return re.sub(r"\d+", lambda number: number[0].zfill(20), str(path)), str(path)

    indices = {each.with_suffix(".idx") for each in files if each.suffix == ".bin"}
    return sorted({*files} - indices, key=order)


def _refuse(error: OSError) -> None:
    raise ValueError(f"cannot read {error.filename}: {error.strerror}")
