"""Megatron Core's GPT model, built from layers for any degree."""

from importlib import metadata

# Its layers' protocol and its config's fields change with each minor release.
try:
    _version = metadata.version("megatron-core")
except metadata.PackageNotFoundError:
    _version = "none"
if not _version.startswith("0.16."):
    raise ImportError(
        f"ntp_ext works with megatron-core 0.16, and found {_version}: "
        "pip install 'ntp-ext[megatron]'"
    )

from ntp_ext.integrations.megatron.model import NonuniformGPTModel

__all__ = ["NonuniformGPTModel"]
