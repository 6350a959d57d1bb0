"""A model's files, in a folder or in one commit of a repository on the Hub."""

from __future__ import annotations

import logging
import os
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any

from ntp_ext.comm import Member

CONFIG, GENERATION, ADAPTER = "config.json", "generation_config.json", "adapter_config.json"


class Repository:
    """Gives access to a model's files, and downloads each when it is asked for.

    Args:
        member: With it, all workers of the job, and those that join it, get the same commit.
        access: `token`, `cache_dir` and `local_files_only`, as in transformers.

    Attributes:
        folder: Where the files are, once they have been downloaded.
        commit: None for a local folder.
    """

    def __init__(
        self, name: str, revision: str | None = None, member: Member | None = None, **access: Any
    ) -> None:
        self.name, self.folder = name, Path(name)
        self.commit: str | None = None
        self._access = access
        self._outage: Exception | None = None
        if self.folder.is_dir():
            self._refuse_adapter(self.folder.joinpath(ADAPTER).exists())
            return
        self.folder = self._snapshot(revision)
        if member:
            # The first worker decides. A meeting would hang a program that loads rank by rank.
            key, own = f"commit of {name} at {revision}", self.folder.name
            if (first := member.store.decide(key, own)) != own:
                self.folder = self._snapshot(first)
        self.commit = self.folder.name

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Return each file's size by name, for only the cached ones if the Hub is out of reach."""
        from huggingface_hub import HfApi, is_offline_mode
        from huggingface_hub.hf_api import RepoFile

        if self.commit and not (self._access.get("local_files_only") or is_offline_mode()):
            try:
                hub = HfApi(token=self._access.get("token"))
                tree = hub.list_repo_tree(self.name, revision=self.commit, recursive=True)
                sizes = {each.path: each.size for each in tree if isinstance(each, RepoFile)}
            except Exception as error:  # its HTTP client's too, which differs between releases
                self._outage = error
            else:
                self._refuse_adapter(ADAPTER in sizes)
                return sizes
        paths = filter(os.path.isfile, [*self.folder.glob("*"), *self.folder.glob("*/*")])
        sizes = {path.relative_to(self.folder).as_posix(): path.stat().st_size for path in paths}
        self._refuse_adapter(ADAPTER in sizes)
        return sizes

    def first(self, *files: str) -> str | None:
        """Return the first of `files` that exists. If none does, raise for any outage."""
        found = next((file for file in files if file in self.sizes), None)
        if not found and self._outage:
            raise OSError(
                f"the cache has no {files[0]} of {self.name}, and the Hub did not answer: "
                f"{self._outage}. Try again, or set HF_HUB_OFFLINE=1 to use only the cache"
            )
        return found

    def get(self, file: str) -> Path:
        """Return the path of a file, which is downloaded unless the cache has it."""
        from transformers.utils.hub import cached_file

        if not isinstance(file, str) or Path(file).is_absolute() or ".." in Path(file).parts:
            raise ValueError(f"the model {self.name} names a file outside its folder: {file}")
        if self.commit and not (self.folder / file).exists():
            cached_file(self.name, file, revision=self.commit, **self._access)
        return self.folder / file

    def fetch(self, files: list[str]) -> None:
        """Download files that the model can do without."""
        try:
            for file in files:
                self.get(file)
        except OSError as error:  # as from a cache that is read-only
            lacking = ", ".join(file for file in files if not (self.folder / file).exists())
            message = "exports will lack %s of %s: %s"
            logging.getLogger("ntp_ext").warning(message, lacking, self.name, error)

    def _snapshot(self, revision: str | None) -> Path:
        from transformers.utils.hub import cached_file

        options = {"revision": revision, **self._access}
        if found := cached_file(self.name, CONFIG, **options):
            return Path(found).parent
        options["_raise_exceptions_for_missing_entries"] = False
        self._refuse_adapter(bool(cached_file(self.name, ADAPTER, **options)))
        raise ValueError(f"the model {self.name} has no {CONFIG}")

    def _refuse_adapter(self, has_one: bool) -> None:
        """Refuse a PEFT adapter, which transformers would apply on top of the weights."""
        if has_one:
            raise ValueError(
                f"the model {self.name} has a PEFT adapter ({ADAPTER}): "
                "merge it first with merge_and_unload, and save the result in a new folder"
            )


def downloading(name: str | None, member: Member) -> AbstractContextManager[None]:
    """Leave the block only once no worker is in it for a hub id, lest the next meeting time out.

    A download may take any time, and one that stalls fails by the Hub client's own timeouts.
    """
    # A joiner's epoch is that of the launch, whose downloads are over.
    takes_part = bool(name and not Path(name).exists() and not member.joiner)
    return member.epoch.store.downloading(takes_part)
