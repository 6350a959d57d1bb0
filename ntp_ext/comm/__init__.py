"""Communicators, the job that owns them, and their autograd ops."""

from ntp_ext.comm.assembly import Assembly
from ntp_ext.comm.communicator import Communicator
from ntp_ext.comm.errors import CommunicationError, Refusal
from ntp_ext.comm.job import Job
from ntp_ext.comm.ops import copy_to_shards, gather_from_shards, reduce_from_shards
from ntp_ext.comm.streams import SideStream, side_stream

__all__ = [
    "Assembly",
    "CommunicationError",
    "Communicator",
    "Job",
    "Refusal",
    "SideStream",
    "copy_to_shards",
    "gather_from_shards",
    "reduce_from_shards",
    "side_stream",
]
