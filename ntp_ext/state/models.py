"""Finding the models that move with the job beside the one that is trained."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Iterable, Mapping

from torch import nn

from ntp_ext.comm import Job
from ntp_ext.errors import Refusal

UNNAMED = "other sharded modules"


def other_models(model: nn.Module, state: Mapping[str, object], job: Job) -> dict[str, nn.Module]:
    """Give the modules in `state`, and all the job's other sharded ones. All ranks call this."""
    named = {name: each for name, each in state.items() if isinstance(each, nn.Module)}
    strays = stray_modules([model, *named.values()], job)
    try:
        specs = [module.tensor_specs for module in strays]
        job.control.agree("Elastic", {"the sharded models beside the one that is trained": specs})
    except Refusal:
        warnings.warn(
            "a sharded model that only some ranks have cannot survive a death", stacklevel=4
        )
        return named
    return named | {UNNAMED: nn.ModuleList(strays)} if strays else named


def stray_modules(models: Iterable[nn.Module], job: Job) -> list[nn.Module]:
    """List the job's sharded modules that are on its device and in none of `models`."""
    known = {module for model in models for module in model.modules()}
    if not known.issuperset(job.modules):
        gc.collect()  # a model that was deleted lingers on some ranks longer than on others
    return [
        module
        for module in list(job.modules)
        if module not in known and all(p.device == job.device for p in module.parameters())
    ]
