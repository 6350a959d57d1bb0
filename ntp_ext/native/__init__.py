"""The checked front of the C++ core: nothing else touches a raw address."""

from ntp_ext.native.build import BuildInfo, build_info
from ntp_ext.native.kernels import SegmentTable, SquareSum, load_kernels, repack
from ntp_ext.native.nccl import Nccl, NcclGroup
from ntp_ext.native.pulse import start_pulse

__all__ = [
    "BuildInfo",
    "Nccl",
    "NcclGroup",
    "SegmentTable",
    "SquareSum",
    "build_info",
    "load_kernels",
    "repack",
    "start_pulse",
]
