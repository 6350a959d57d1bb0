"""Muon on shards, beside torch's on whole matrices.

Its bf16 iteration blows the last bit of a gradient up, so these tests give both the very same
gradients, and ask for the very same weights.
"""

import pytest
import torch
from faults import Fault, Script
from oracle import tiny_model

import ntp_ext
from ntp_ext import ChainedOptimizer, Checkpoints
from ntp_ext.layers.sharded import shard_of, shards_of

STEPS, MAX_NORM = 4, 20.0
UNUSED = "model.layers.1.mlp.up_proj.weight"
SHAPE = {"q": 4, "kv": 4, "layers": 3}  # its attention's matrices are square


def make_optimizer(model):
    layers = [[p for p in each.parameters() if p.dim() == 2] for each in model.model.layers]
    other = {"nesterov": False, "momentum": 0.8, "adjust_lr_fn": "match_rms_adamw"}
    groups = [{"params": layers[0], **other}, {"params": layers[1] + layers[2]}]
    rest = [p for p in model.parameters() if not any(p is q for each in layers for q in each)]
    optimizer = ChainedOptimizer(torch.optim.Muon(groups, lr=0.02), torch.optim.AdamW(rest))
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def gradients(step):
    generator, whole = torch.Generator().manual_seed(step), tiny_model(**SHAPE)
    shapes = {name: p.shape for name, p in whole.named_parameters() if name != UNUSED}
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def train_whole(norms, device):
    model = tiny_model(**SHAPE).to(device)
    optimizer, schedule = make_optimizer(model)
    for step, norm in enumerate(norms):
        for name, gradient in gradients(step).items():
            model.get_parameter(name).grad = gradient.to(device) * (MAX_NORM / (norm + 1e-6))
        for each in optimizer.optimizers:
            each.step()
        optimizer._opt_called = True
        schedule.step()
    return {name: each.cpu() for name, each in model.state_dict().items()}


def train(job, faults=(), steps=STEPS, norms=(), **options):
    model = ntp_ext.parallelize(tiny_model(**SHAPE), job)
    (optimizer, schedule), script, norms = make_optimizer(model), Script(job, faults), [*norms]

    def backward(_):
        for name, parameter, spec in shards_of(model, job) if job.replica == 0 else ():
            if name in given and job.stage == job.stage_of(spec):
                (parameter * shard_of(given[name], spec, job).to(job.device)).sum().backward()

    with script.instrument(model, optimizer):
        script.elastic = elastic = ntp_ext.Elastic(
            model, optimizer, job, max_grad_norm=MAX_NORM, lr_scheduler=schedule, **options
        )
        for index in elastic.loop(steps):
            given = gradients(index)
            norms.append(elastic.step(backward).grad_norm)
    assert min(norms) > MAX_NORM
    weights = job.retry(lambda: ntp_ext.full_state_dict(model, job))
    torch.testing.assert_close(weights, train_whole(norms, job.device), rtol=0, atol=0)
    return norms


@pytest.mark.parametrize("copies", [None, 2])
def test_a_death_while_matrices_travel_changes_no_bit(ranks_on_each_backend, copies):
    faults = [Fault(1, 3, "orthogonalize", nth=4)]
    outcomes = ranks_on_each_backend("3,1,1", train, faults, optimizer_copies=copies)
    assert (outcomes.status, outcomes.workers) == (0, [0, 2, 3, 4])


def test_stages_and_a_resume_at_other_copies_change_no_bit(ranks_on_each_device, tmp_path):
    options = {"checkpoints": Checkpoints(tmp_path, every=2)}
    faults = [Fault(2, 2, "optimizer")]
    norms = ranks_on_each_device("1/1,2,1", train, faults, 2, optimizer_copies=2, **options)[0]
    assert len(ranks_on_each_device("2/1", train, norms=norms, **options)[0]) == STEPS


def test_a_chain_shares_its_groups_and_its_state_with_its_optimizers():
    model = tiny_model(**SHAPE)
    chain, schedule = make_optimizer(model)
    model(torch.ones(1, 3, dtype=torch.int64)).logits.sum().backward()
    chain.step()
    chain.load_state_dict(chain.state_dict())
    schedule.step()
    muon, adamw = chain.optimizers
    assert [g["lr"] for g in muon.param_groups + adamw.param_groups] == [0.02 * 0.9] * 2 + [
        1e-3 * 0.9
    ]
    assert "exp_avg" in adamw.state[model.lm_head.weight]
    with pytest.raises(ValueError, match="more than one parameter group"):
        ChainedOptimizer(adamw, torch.optim.SGD(model.parameters()))
