"""Where dropout's masks agree, where they differ, and that they repeat."""

from itertools import combinations

import pytest
import torch
from faults import Fault, train
from oracle import GPT2_DROPOUTS, assert_copies_identical, assert_same_update, batches, tiny_model
from torch import nn
from torch.utils.checkpoint import checkpoint

import ntp_ext
from ntp_ext.comm import JobFailure
from ntp_ext.layers import attend

pytestmark = pytest.mark.slow

RESIDUAL = {"family": "gpt2", "resid_pdrop": 0.5, "embd_pdrop": 0.2}
EVERYWHERE = {"family": "gpt2"} | dict.fromkeys(GPT2_DROPOUTS, 0.3)


def masks(job):
    """Attention over equal scores and one-hot values gives its own mask back."""
    heads, layer = ntp_ext.Heads(2, 2, 8), ntp_ext.Dropout(0.5, job)
    own = len(heads.pairing(job.degree, job.shard))
    values = torch.eye(8, device=job.device).expand(2, own, 8, 8)

    def block(ones):
        attention = attend(values * 0, values * 0, values, heads, job, causal=False, dropout=0.5)
        return attention, layer(ones), layer(ones)

    ones = torch.ones(2, 8, 8, device=job.device, requires_grad=True)
    attention, first, second = checkpoint(block, ones, use_reentrant=False)
    (again,) = torch.autograd.grad(second.sum(), ones)
    assert torch.equal(again, second) and set(first.unique().tolist()) == {0, 2}
    assert torch.equal(layer.eval()(ones), ones)
    return [(mask > 0).flatten().tolist() for mask in (attention, first, second)]


def test_masks_agree_within_a_replica_only_where_activations_do(ranks_on_each_backend):
    """Rank 2 has no head, and must stay in step all the same."""
    outcomes = ranks_on_each_backend("3,2", masks)
    attention, first, second = zip(*outcomes, strict=True)
    assert first[0] == first[1] == first[2] != first[3] == first[4]
    assert second[0] == second[2] != first[0]
    assert all(one != other for one, other in combinations(attention, 2))
    assert ranks_on_each_backend("3,2", masks) == outcomes


def seeded(job, shape, seeds=None, **options):
    def reseed(job):
        torch.manual_seed(seeds[job.worker])

    faults = [*options.pop("faults", ()), *[Fault(job.worker, 1, "between", reseed)] * bool(seeds)]
    return train(job, batches(steps=3), faults, shape, optimizer="sgd", **options)


def assert_alike(outcomes, expected, shape):
    assert_same_update(outcomes[0].weights, expected[0].weights, tiny_model(**shape).state_dict())
    assert_copies_identical([(each.results, outcomes[0].weights, each.held) for each in outcomes])


def test_residual_masks_depend_on_neither_layout_nor_mode_nor_a_death(ranks):
    alone = ranks("1", seeded, RESIDUAL)
    modes = {"sequence_parallel": True, "recompute": True}
    lean = ranks("3,3", seeded, RESIDUAL, modes=modes, micro_batch=2, faults=[Fault(4, 2)])
    assert_alike(lean, alone, RESIDUAL)
    without = ranks("1", seeded, {"family": "gpt2"})
    assert without[0].results[0].loss != pytest.approx(alone[0].results[0].loss, rel=1e-3)


@pytest.mark.parametrize(("tp", "interleave"), [("1/1/1,1", 1), ("1/1", 2)])
def test_masks_do_not_depend_on_the_cuts(ranks_on_each_device, tp, interleave):
    """A GPU's attention has one seed for a pass, so all take one sample at a time."""
    shape, modes = EVERYWHERE | {"layers": 4}, {"recompute": True}
    alone = ranks_on_each_device("1", seeded, shape, micro_batch=1)
    cut = ranks_on_each_device(tp, seeded, shape, micro_batch=1, modes=modes, interleave=interleave)
    assert_alike(cut, alone, shape)


def test_attention_masks_repeat_under_recomputation_and_follow_the_seed(ranks_on_each_backend):
    def run(seeds, **options):
        return ranks_on_each_backend("3,2", seeded, EVERYWHERE, seeds, **options)

    plain = run(range(1, 6))  # ranks with seeds of their own still agree
    assert_alike(run(range(1, 6), modes={"recompute": True}), plain, EVERYWHERE)
    assert run([9] * 5)[0].results[0].loss != plain[0].results[0].loss


def test_each_use_sample_and_step_has_its_own_mask_and_so_has_torchs_dropout():
    job, seen = ntp_ext.init(device="cpu"), []
    model = nn.ModuleList([ntp_ext.Dropout(0.5, job), nn.Linear(1, 1)])

    def loss(model, batch):
        seen.extend(drop(batch["x"]) for drop in (model[0], model[0], nn.Dropout(0.5)))
        return model[1](torch.ones(1)).sum()

    optimizer = torch.optim.SGD(model.parameters())
    trainer = ntp_ext.Trainer(model, optimizer, job, micro_batch=2, loss_fn=loss, count_fn=len)
    for _ in range(2):
        trainer.step({"x": torch.ones(4, 8, 32)})
    samples = torch.cat(seen)
    assert len(samples.unique(dim=0)) == len(samples) == 24
    assert samples.mean().item() == pytest.approx(1, abs=0.05)


def masks_of_parts(job):
    torch.manual_seed(0)
    block = nn.Sequential(nn.Dropout(0.5))
    ntp_ext.configure_blocks([block], job, sequence_parallel=True)
    return block(torch.ones(1, 4, 16)).tolist()


def test_torchs_dropout_in_a_sequence_parallel_block_masks_as_on_the_whole_sequence(ranks):
    assert ranks("2", masks_of_parts) == ranks("1", masks_of_parts) * 2


def between_sharded_layers(job, sharded):
    up, down = ntp_ext.ColumnParallelLinear(4, 6, job), ntp_ext.RowParallelLinear(6, 4, job)
    block = nn.Sequential(up, ntp_ext.Dropout(0.5, job, sharded=sharded), down)
    ntp_ext.configure_blocks([block], job, sequence_parallel=True)
    return block(torch.ones(1, 4, 4)).shape


def test_a_dropout_between_sharded_layers_must_say_so(ranks):
    assert ranks("2", between_sharded_layers, True) == [(1, 4, 4)] * 2
    with pytest.raises(JobFailure, match="sharded=True"):
        ranks("2", between_sharded_layers, False)


def draws_after_attention(job):
    ones = torch.ones(1, 1, 4, 8, device=job.device)
    attend(ones, ones, ones, ntp_ext.Heads(2, 2, 8), job, dropout=0.5)
    return torch.rand(4, device=job.device).tolist()


def test_the_devices_generator_agrees_again_after_attention(ranks_on_each_backend):
    first, second = ranks_on_each_backend("2", draws_after_attention)
    assert first == second
