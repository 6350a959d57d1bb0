"""A sharded optimizer, through deaths in every phase of its step. Each run equals one process's."""

import json
from functools import partial
from unittest.mock import patch

import pytest
import torch
from faults import (
    Fault,
    assert_as_if_nothing_happened,
    await_the_checkpoint,
    die_once_ready,
    drain,
    kill,
    miss_the_commit,
    say_ready,
    survive,
    train,
)
from oracle import (
    assert_copies_identical,
    batches,
    check_parity,
    make_optimizer,
    tiny_model,
    train_whole,
)
from test_experts import BALANCED
from test_stages import TIED
from torch import nn
from transformers import AutoModelForCausalLM

import ntp_ext
from ntp_ext import Checkpoints, Policy, Trainer
from ntp_ext.checkpoint.export import export_model
from ntp_ext.checkpoint.manifest import Checkpoint
from ntp_ext.comm import JobFailure
from ntp_ext.control.status import Status
from ntp_ext.reshard.gather import WeightGather
from ntp_ext.state.masters import Masters

slow = pytest.mark.slow
TWO = {"optimizer_copies": 2}
OVERLAPPED = TWO | {"overlap_gather": True}
BF16 = {"weight_dtype": torch.bfloat16, "compute_dtype": torch.bfloat16}
DATA = batches(steps=5)


def test_it_equals_one_process_with_frozen_weights_and_packed_messages(ranks_on_each_backend):
    frozen = ["model.layers.0.mlp.up_proj.weight"]
    check_parity(ranks_on_each_backend, "3,2,1", TIED, optimizer="adamw", frozen=frozen, **TWO)


@pytest.mark.parametrize(
    ("fault", "options"),
    [
        (Fault(0, 1, "backward"), TWO),
        (Fault(1, 3, "gather"), TWO),
        (Fault(1, 3, "land", nth=5), OVERLAPPED),
        pytest.param(Fault(1, 3, "between"), OVERLAPPED, marks=slow),
        pytest.param(Fault(1, 3, "gather", nth=4), OVERLAPPED, marks=slow),
        pytest.param(Fault(0, 3, "forward"), OVERLAPPED, marks=slow),
        pytest.param(Fault(0, 3, "commit"), OVERLAPPED, marks=slow),
        pytest.param(Fault(1, 3, "optimizer"), OVERLAPPED, marks=slow),
        pytest.param(Fault(0, 3, "updated"), TWO, marks=slow),
        pytest.param(Fault(0, 6, "land", nth=3), OVERLAPPED, marks=slow),  # after the last step
    ],
    ids=lambda value: getattr(value, "phase", ""),
)
def test_a_death_in_any_phase_costs_no_step(ranks_on_each_device, fault, options):
    for outcome in survive(ranks_on_each_device, "2,1,1", "1,1,1", fault, **options):
        assert [result.step for result in outcome.results] == [1, 2, 3, 4, 5]


def test_keepers_that_missed_the_commit_roll_forward(ranks_on_each_backend):
    death = Fault(1, 3, "optimizer", partial(die_once_ready, [0, 2, 3]))
    misses = [Fault(worker, 3, "committed", miss_the_commit) for worker in (0, 2)]
    seen = Fault(3, 4, "gather", say_ready)
    for outcome in survive(ranks_on_each_backend, "2,1,1", "1,1,1", death, seen, *misses, **TWO):
        assert [step for step, _ in outcome.forwards].count(3) == 1


def test_lost_copies_are_made_again_so_that_their_partner_can_go_next(ranks):
    """Replicas 0 and 2 are a pair."""
    faults = Fault(0, 2, "backward"), Fault(2, 3, "land", nth=2), Fault(1, 4)
    outcomes = survive(ranks, "1,1,1,1", "1", *faults, **OVERLAPPED)
    assert not any(change.checkpoint for change in outcomes[0].changes)


@slow
@pytest.mark.parametrize("phase", ["quorum", "repack", "connect", "land"])
def test_three_copies_survive_a_second_loss_within_the_recovery(ranks, phase):
    second = Fault(3, 3, phase, nth=30 if phase == "land" else 1)  # the step has 21 weights
    survive(ranks, "1,1,1,1,1", "1,1,1", Fault(0, 3), second, optimizer_copies=3)


def both_die(job):
    say_ready(job)
    die_once_ready([0, 2], job)


def test_the_loss_of_all_copies_is_named_and_goes_back_to_a_checkpoint(ranks, tmp_path):
    faults = [Fault(worker, 3, "forward", await_the_checkpoint) for worker in (0, 2)]
    faults += [Fault(worker, 3, "backward", both_die) for worker in (0, 2)]
    options = TWO | {"checkpoints": Checkpoints(tmp_path, every=2)}
    change = survive(ranks, "1,1,1,1", "1,1", *faults, **options)[0].changes[-1]
    assert change.checkpoint.name == "step-00000002"
    assert "no worker holds some of part 0 of model.embed_tokens.weight" in change.causes[-1]


def note_copies(job):
    assert Status.wait_for(job.member.store).copies == 1


def test_one_copy_can_be_drained_and_not_killed(ranks):
    faults = Fault(0, 2, "between", drain), Fault(1, 4, "between", note_copies)
    survive(ranks, "1,1,1", "1,1", *faults, optimizer_copies=1)
    with pytest.raises(JobFailure, match=r"no worker holds some of part.*no checkpoint"):
        ranks("1,1", train, DATA, [Fault(1, 2)], optimizer_copies=1)


@slow
def test_a_spare_takes_a_place_and_a_joiner_takes_back_a_lost_replicas_parts(ranks):
    faults, data = [Fault(1, 3, "backward", kill), Fault(2, 4)], batches(steps=7)
    survive(ranks, "1,1,1", "1,1,1", *faults, data=data, joins=(1, 5), **OVERLAPPED)


@pytest.mark.parametrize(
    ("tp", "final", "victim", "interleave"),
    [("1/1,1/1,1", "1/1,1,1", 3, 1), pytest.param("2/1,1/1,1/1", "1/1,1/1,1/1", 0, 2, marks=slow)],
)
def test_stages_survive_with_other_cuts_and_a_tied_embedding(
    ranks_on_each_device, tp, final, victim, interleave
):
    options = OVERLAPPED | {"shape": TIED, "micro_batch": 1, "interleave": interleave}
    survive(ranks_on_each_device, tp, final, Fault(victim, 3, "land", nth=4), **options)


def weights_after(job, data, shape, **options):
    model = ntp_ext.parallelize(tiny_model(**shape), job, recompute=True)
    trainer = Trainer(model, make_optimizer("adamw", model), job, balance="off", **options)
    losses = [trainer.step(batch).loss for batch in data]
    return losses, job.retry(lambda: ntp_ext.full_state_dict(model, job))


def with_and_without(job, data, shape):
    options = {"micro_batch": 1, "reshard": {"bucket_bytes": 512}}
    return [weights_after(job, data, shape, **options, **more) for more in ({}, OVERLAPPED)]


def test_experts_and_idle_replicas_and_steps_with_no_labels_change_nothing(ranks_on_each_backend):
    """Two samples leave a replica without any, while the others count their routers' choices."""
    data = batches(steps=4, samples=2)
    data[1]["labels"].fill_(-100)
    for plain, sharded in ranks_on_each_backend("2,1,1", with_and_without, data, BALANCED):
        torch.testing.assert_close(sharded, plain, rtol=1e-4, atol=1e-5)


def landings_and_forwards(job):
    model, order = ntp_ext.parallelize(tiny_model(layers=3), job), []
    options = OVERLAPPED | {"reshard": {"bucket_bytes": 512}}
    land, release = Masters.land, WeightGather._release
    with (
        patch.object(Masters, "land", lambda *own: order.append("land") or land(*own)),
        patch.object(WeightGather, "_release", lambda *own: order.append("send") or release(*own)),
    ):
        trainer = Trainer(model, make_optimizer("adamw", model), job, **options)
        trainer.step(DATA[0])
        with pytest.raises(RuntimeError, match=r"lm_head.weight is not there.*job.retry"):
            model.lm_head.weight.norm()
        assert model.lm_head.weight.shape[1] == 16
        model.model.layers[0].register_forward_hook(lambda *_: order.append("block"))
        order.clear()
        trainer.step(DATA[1])
    return order


def test_the_gather_runs_behind_forward_and_no_weight_can_be_read_before_it_is_there(ranks):
    for order in ranks("2,1,1", landings_and_forwards):
        assert {"land", "send"} <= {*order[: order.index("block")]} & {
            *order[order.index("block") :]
        }


def close_with_the_gather_pending(job):
    model = ntp_ext.parallelize(tiny_model(), job)
    trainer = Trainer(model, make_optimizer("sgd", model), job, max_grad_norm=0.5, **OVERLAPPED)
    trainer.step(DATA[0])
    if job.worker == 0:
        kill(job)
    job.close()
    return model.state_dict()


def test_a_death_before_the_last_gather_leaves_the_others_a_whole_model(ranks):
    train_whole(model := tiny_model(), DATA[:1])
    outcomes = ranks("1,1,1", close_with_the_gather_pending)
    torch.testing.assert_close(list(outcomes), [model.state_dict()] * 2)


def retry_within_steps(job, compile):
    model = ntp_ext.parallelize(tiny_model(layers=1), job, compile=compile)
    elastic = ntp_ext.Elastic(model, make_optimizer("sgd", model), job, **OVERLAPPED)

    def backward(attempt):
        for batch in attempt.micro_batches(sync=False):
            model(**batch).loss.backward()
        job.retry(lambda: job.world.all_reduce(torch.ones(1)))

    for index in elastic.loop(2):
        elastic.step(backward, batches(samples=1)[index])
    return job.retry(lambda: ntp_ext.full_state_dict(model, job))


def test_a_step_may_call_retry_beside_idle_replicas_and_may_be_compiled(ranks):
    train_whole(model := tiny_model(layers=1), batches(samples=1)[:2], max_grad_norm=1e9)
    for weights in ranks("1,1,1", trace_only, retry_within_steps):
        torch.testing.assert_close(weights, model.state_dict())


def trace_only(job, work):
    with patch.object(torch, "compile", partial(torch.compile, backend="eager")):
        return work(job, compile=True)


def saved_by(ranks, folder, tp, steps, **options):
    return ranks(tp, train, DATA[:steps], checkpoints=Checkpoints(folder, every=1), **options)


def test_a_checkpoint_resumes_at_any_copies_and_layout(ranks_on_each_device, tmp_path):
    formats = []
    runs = [("2,1", None), ("2,1,1", 2), ("1,2,1", 2), ("1,1", 1), ("2", None)]
    for steps, (tp, copies) in enumerate(runs, 1):
        options = {"optimizer_copies": copies, "overlap_gather": steps % 2 == 0}
        outcomes = saved_by(ranks_on_each_device, tmp_path, tp, steps, **options)
        assert [result.step for result in outcomes[0].results] == [steps]
        checkpoint = Checkpoint(tmp_path / f"step-{steps:08d}")
        formats.append(json.loads((checkpoint.path / "manifest.json").read_text())["format"])
        export_model(checkpoint, tmp_path / "model")
        exported = AutoModelForCausalLM.from_pretrained(tmp_path / "model").state_dict()
        torch.testing.assert_close(exported, outcomes[0].weights, rtol=0, atol=0)
    assert formats == [1, 2, 2, 2, 1]
    assert_as_if_nothing_happened(outcomes, DATA)


def test_bf16_weights_are_their_masters_rounded_through_a_death(ranks_on_each_device, tmp_path):
    options = OVERLAPPED | BF16 | {"checkpoints": Checkpoints(tmp_path, every=5)}
    outcomes = ranks_on_each_device("2,1,1", train, DATA, [Fault(0, 3, "land", nth=3)], **options)
    assert_copies_identical([(each.results, each.weights, each.held) for each in outcomes])
    export_model(Checkpoint(tmp_path / "step-00000005"), tmp_path / "model")
    masters = AutoModelForCausalLM.from_pretrained(tmp_path / "model").state_dict()
    for name, weight in outcomes[0].weights.items():
        assert torch.equal(weight, masters[name].bfloat16())
        assert not torch.equal(weight.float(), masters[name])


class Mixed(nn.Module):
    """Has a single number, a matrix that no step uses, and one that every rank has whole."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.unused, self.used = nn.Linear(9, 40), nn.Linear(9, 40)

    def forward(self, rows):
        return (self.used(rows) * self.scale).sin().sum()


ROWS = torch.randn(6, 3, 9, generator=torch.Generator().manual_seed(0))


def train_mixed(job, make, **options):
    model = Mixed().to(job.device)
    optimizer = make(model.parameters(), lr=1e-3)
    elastic = ntp_ext.Elastic(model, optimizer, job, optimizer_copies=2, **options)

    def backward(attempt):
        for rows in attempt.micro_batches(1):
            model(rows.to(model.used.weight.dtype)).backward()

    for index in elastic.loop(len(ROWS)):
        elastic.step(backward, ROWS[index])
    with pytest.raises(ValueError, match=r"only the parts of its state"):
        ntp_ext.Elastic(model, optimizer, job)
    kept = sum(each.numel() for each in optimizer.state[model.used.weight].values() if each.dim())
    return {name: each.cpu() for name, each in model.state_dict().items()}, kept


@pytest.mark.parametrize("make", [torch.optim.Adagrad, torch.optim.NAdam])
def test_odd_parameters_and_state_from_the_optimizers_constructor(ranks, make):
    model = Mixed()
    optimizer = make(model.parameters(), lr=1e-3)
    for rows in ROWS:
        model(rows).backward()
        optimizer.step()
        optimizer.zero_grad()
    outcomes = ranks("1,1,1", train_mixed, make)
    for weights, _ in outcomes:
        torch.testing.assert_close(weights, model.state_dict())
    moments = sum(
        each.numel() for each in optimizer.state[model.used.weight].values() if each.dim()
    )
    assert sum(kept for _, kept in outcomes) == 2 * moments


def test_bf16_weights_train_as_mixed_precision_does_in_one_process(ranks):
    """Each update is a small fraction of bf16's resolution, so only the masters can add them up."""
    masters, model = Mixed(), Mixed()
    model.unused.bfloat16(), model.used.bfloat16()
    optimizer = torch.optim.AdamW(masters.parameters(), lr=1e-3)
    for rows in ROWS:
        model.load_state_dict(masters.state_dict())
        used = [[each.scale, *each.used.parameters()] for each in (model, masters)]
        terms = [torch.autograd.grad(model(row[None].bfloat16()), used[0]) for row in rows]
        for master, own in zip(used[1], zip(*terms, strict=True), strict=True):
            master.grad = sum(each.float() for each in own)
        optimizer.step()
    model.load_state_dict(masters.state_dict())
    for weights, _ in ranks("1,1,1", train_mixed, torch.optim.AdamW, weight_dtype=torch.bfloat16):
        torch.testing.assert_close(weights, model.state_dict(), rtol=1e-6, atol=0)


@slow
def test_a_replica_with_no_room_for_another_part_leaves_a_copy_missing_and_says_so(ranks):
    parameters = tiny_model().num_parameters()
    policy = Policy(memory_limit=13 * parameters)  # two parts of four take 12, and three 14
    outcomes = survive(ranks, "1,1,1,1", "1,1,1", Fault(0, 2), policy=policy, **TWO)
    assert "room for only 1 of the optimizer's 2 copies" in str(outcomes[0].changes[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer_copies": 0}, "optimizer_copies must be a positive"),
        (BF16, "need optimizer_copies"),
        (TWO | {"weight_dtype": torch.bfloat16}, "need compute_dtype"),
        (TWO | {"weight_dtype": torch.float16}, "weight_dtype must be"),
    ],
)
def test_settings_that_make_no_sense_are_refused(options, message):
    job = ntp_ext.init(device="cpu")
    model = ntp_ext.parallelize(tiny_model(), job)
    with pytest.raises(ValueError, match=message):
        Trainer(model, make_optimizer("sgd", model), job, **options)


def test_a_change_to_a_bf16_weight_is_not_silently_undone():
    job = ntp_ext.init(device="cpu")
    model = ntp_ext.parallelize(tiny_model(), job)
    trainer = Trainer(model, make_optimizer("sgd", model), job, **TWO, **BF16)
    trainer.step(DATA[0])
    model.load_state_dict(model.state_dict())
    with pytest.raises(RuntimeError, match="its fp32 master was not"):
        trainer.step(DATA[1])
