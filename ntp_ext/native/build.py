"""The compiled module, and what went into it."""

from importlib import import_module
from typing import NamedTuple

try:
    core = import_module("ntp_ext.native._C")
except ModuleNotFoundError as error:
    raise ImportError(
        "this copy of ntp_ext has no compiled core. In a source checkout, run `pip install -e .`, "
        "or leave the folder so that Python finds the installed package"
    ) from error


class BuildInfo(NamedTuple):
    """Names the CUDA version and architectures that the core was built for, if any."""

    cuda_version: str | None
    cuda_architectures: list[str]


def build_info() -> BuildInfo:
    """Return what the compiled core was built for."""
    return BuildInfo(core.cuda_version, core.cuda_architectures.split())
