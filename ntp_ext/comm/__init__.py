"""Communicators, the job that owns them, its membership, and their autograd ops."""

from ntp_ext.comm.communicator import Communicator
from ntp_ext.comm.epoch import Backend
from ntp_ext.comm.job import Job
from ntp_ext.comm.member import Member
from ntp_ext.comm.ops import copy_to_shards, gather_from_shards, reduce_from_shards, sum_over_shards
from ntp_ext.comm.streams import SideStream, side_stream
from ntp_ext.control import StoreGroup as Assembly  # its released name
from ntp_ext.errors import CommunicationError, JobFailure, Refusal

__all__ = [
    "Assembly",
    "Backend",
    "CommunicationError",
    "Communicator",
    "Job",
    "JobFailure",
    "Member",
    "Refusal",
    "SideStream",
    "copy_to_shards",
    "gather_from_shards",
    "reduce_from_shards",
    "side_stream",
    "sum_over_shards",
]
