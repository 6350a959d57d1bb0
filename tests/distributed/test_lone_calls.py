"""Calls that all ranks must make, made by only some."""

import time

import pytest
import torch
from oracle import batches, tiny_model

import ntp_ext
from ntp_ext.comm import Refusal
from ntp_ext.comm.desync import LOOK_SECONDS

pytestmark = pytest.mark.slow

PATIENT = {"timeout": 3600}  # so that no timeout can be what ends a job


def calls_of(job, folder):
    model = ntp_ext.parallelize(tiny_model(layers=1), job)
    optimizer, data = torch.optim.SGD(model.parameters()), batches()
    trainer = ntp_ext.Trainer(model, optimizer, job, checkpoints=ntp_ext.Checkpoints(folder))
    one = torch.ones(1, device=job.device)
    return {
        "step": lambda: trainer.step(data[0]),
        "save_pretrained": lambda: model.save_pretrained(folder / "model"),
        "full_state_dict": lambda: ntp_ext.full_state_dict(model, job),
        "save": trainer.save,
        "evaluate": lambda: trainer.evaluate(data),
        "job.retry": lambda: job.retry(lambda: job.world.all_reduce(one)),
        "a forward pass": lambda: model(data[0]["input_ids"].to(job.device)).logits.cpu(),
        "close": job.close,
    }


def part_ways(job, folder, rank, its_call, others_call):
    calls = calls_of(job, folder)
    calls["step"]()
    if job.rank == rank:
        calls[its_call]()
    calls[others_call]()


def test_an_export_on_rank_zero_inside_the_loop_is_refused(ranks_on_each_backend, tmp_path):
    with pytest.raises(Refusal, match=r"rank 0 is in save_pretrained and rank \d is in step 2"):
        ranks_on_each_backend("2,1", part_ways, tmp_path, 0, "save_pretrained", "step", **PATIENT)
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("tp", "rank", "its_call", "others_call", "message"),
    [
        ("1,1", 1, "save", "step", "rank 0 is in step 2 and rank 1 is in save,"),
        ("1,1", 0, "evaluate", "step", "rank 0 is in evaluate and rank 1 is in step 2"),
        ("1,1", 0, "job.retry", "step", "rank 0 is in job.retry and rank 1 is in step 2"),
        ("1,1", 0, "evaluate", "save", "rank 0 has evaluate, rank 1 has save"),
        ("1,2", 1, "full_state_dict", "step", "1 is in full_state_dict and rank 2 is in step 2"),
        ("2", 0, "full_state_dict", "close", "0 is in full_state_dict and rank 1 is in close"),
        ("2", 0, "a forward pass", "step", "0 is in a forward pass .* rank 1 is in step 2"),
    ],
)
def test_so_is_any_other_such_call(ranks, tmp_path, tp, rank, its_call, others_call, message):
    with pytest.raises(Refusal, match=message):
        ranks(tp, part_ways, tmp_path, rank, its_call, others_call, **PATIENT)


def own_loop(job, folder):
    model = ntp_ext.parallelize(tiny_model(layers=1), job)
    scheduler = ntp_ext.ReshardScheduler(model, job)
    if job.rank == 0:
        model.save_pretrained(folder)
    model(**batches()[0]).loss.backward()
    scheduler.finish()


@pytest.mark.parametrize(("tp", "place"), [("2", "a forward pass"), ("1,1", "a gradient sync")])
def test_and_in_a_loop_of_ones_own(ranks, tmp_path, tp, place):
    with pytest.raises(Refusal, match=f"rank 0 is in save_pretrained and rank 1 is in {place}"):
        ranks(tp, own_loop, tmp_path, **PATIENT)


def dawdle(job, folder):
    calls = calls_of(job, folder)
    for slow, name in enumerate(["step", "full_state_dict", "save_pretrained", "evaluate"]):
        if job.rank == slow % 3:
            time.sleep(3 * LOOK_SECONDS)
        if name != "full_state_dict" or job.replica == 0:  # which one replica may do by itself
            calls[name]()
    return calls["step"]().step


def test_ranks_that_are_only_slow_are_waited_for(ranks, tmp_path):
    assert ranks("2,1", dawdle, tmp_path) == [2] * 3
