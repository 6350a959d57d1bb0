"""The memory check before a shrink, on real processes whose GPUs are only figures."""

from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch
from faults import Fault, assert_as_if_nothing_happened, train
from oracle import batches

from ntp_ext.comm import CommunicationError
from ntp_ext.elastic import relocation
from ntp_ext.elastic.memory import MemoryGauge

GIB = 1 << 30
TOTAL, CONTEXT, COMMUNICATORS = 12 * GIB, GIB, 2 * GIB


class OnGpu:
    device = torch.device("cuda", 0)

    def __init__(self, job):
        self._job = job

    def __getattr__(self, name):
        return getattr(self._job, name)


def train_on_gpu(job, data, faults, activations, connected_since, joins):
    """Communicators take memory from epoch `connected_since` on, and none in a quorum."""
    member = job.member

    def free_and_total(device):
        connected = member.epoch.number >= connected_since and not member.awaits_quorum
        return TOTAL - CONTEXT - COMMUNICATORS * (connected and member.is_active), TOTAL

    figures = {
        "mem_get_info": free_and_total,
        "memory_reserved": lambda device: 0,
        "max_memory_allocated": lambda device: 0 if member.joiner else activations,
    }
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(torch.cuda, **figures))
        gauge = lambda state, job, *rest: MemoryGauge(state, OnGpu(job), *rest)  # noqa: E731
        stack.enter_context(patch.object(relocation, "MemoryGauge", gauge))
        return train(job, data, faults, joins=joins)


def regroup(job):
    raise CommunicationError("a cable came loose")


def hiccup(step):
    return Fault(0, step, action=regroup)


@pytest.mark.parametrize(
    ("faults", "gib", "connected_since", "joins", "final"),
    [
        pytest.param([Fault(3, 2)], 7, 0, (), "2,1", id="it fits"),
        pytest.param([hiccup(1), hiccup(2), Fault(3, 3), hiccup(4)], 10, 2, (), "2", id="spare"),
        pytest.param([Fault(3, 1)], 10, 0, (), "2", id="first step"),
        pytest.param([Fault(2, 2), Fault(3, 2)], 10, 0, (2,), "2", id="joiner"),
    ],
)
def test_a_shrink_cannot_have_the_memory_that_the_next_step_needs(
    ranks, faults, gib, connected_since, joins, final
):
    data = batches(steps=4)
    arguments = data, faults, gib * GIB, connected_since, joins
    outcomes = ranks("2,2", train_on_gpu, *arguments, joiners=len(joins))
    changes = outcomes[0].changes
    assert {str(change.layout) for change in changes} - {"2,2"} == {final}
    is_dropped = any("bytes of memory" in cause for change in changes for cause in change.causes)
    assert is_dropped == (final == "2")
    assert_as_if_nothing_happened(outcomes, data)
