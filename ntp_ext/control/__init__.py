"""The control plane: the job's store, its membership log, heartbeats and the quorum.

No other package names a key of the store. `store.py` lists them all.
"""

from ntp_ext.control.address import Address
from ntp_ext.control.epoch import EpochStore
from ntp_ext.control.group import StoreGroup
from ntp_ext.control.membership import Event, MembershipLog
from ntp_ext.control.status import Status
from ntp_ext.control.store import JobStore, StoreError

__all__ = [
    "Address",
    "EpochStore",
    "Event",
    "JobStore",
    "MembershipLog",
    "Status",
    "StoreError",
    "StoreGroup",
]
