"""Pure planners: who holds which interval, and who needs it. No torch and no I/O."""

from ntp_ext.plan.axis import Axis, Heads
from ntp_ext.plan.batch import split_batch
from ntp_ext.plan.cohorts import Grouping, choose_grouping, traffic_floor
from ntp_ext.plan.layout import Layout
from ntp_ext.plan.migration import plan_migration
from ntp_ext.plan.place import Place, Slot
from ntp_ext.plan.placement import Policy, choose_placement
from ntp_ext.plan.rounds import schedule_rounds
from ntp_ext.plan.seating import choose_seating
from ntp_ext.plan.sync import SyncPlan, fill_buckets, plan_sync
from ntp_ext.plan.tensor import TensorSpec

__all__ = [
    "Axis",
    "Grouping",
    "Heads",
    "Layout",
    "Place",
    "Policy",
    "Slot",
    "SyncPlan",
    "TensorSpec",
    "choose_grouping",
    "choose_placement",
    "choose_seating",
    "fill_buckets",
    "plan_migration",
    "plan_sync",
    "schedule_rounds",
    "split_batch",
    "traffic_floor",
]
