"""Layers against plain torch modules, which the same seed gives the same weights."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import ntp_ext
from ntp_ext import (
    Axis,
    ColumnParallelLinear,
    Heads,
    ReshardScheduler,
    RowParallelLinear,
    VocabParallelEmbedding,
    full_state_dict,
    vocab_parallel_cross_entropy,
)
from ntp_ext.layers import attend
from ntp_ext.layers.sharded import shards_of
from ntp_ext.layers.state import full_tensor


def seeded(build):
    torch.manual_seed(0)
    return build()


def assert_same_gradients(job, plain, model, loss_of, inputs):
    """Each replica takes its share of `inputs`; the plain model takes all."""
    assert_close(full_state_dict(model, job), plain.state_dict(), rtol=0, atol=0)
    expected = loss_of(plain, inputs)
    expected.backward()
    scheduler = ReshardScheduler(model, job, bucket_bytes=64)
    loss = loss_of(model, inputs[job.share(len(inputs))].to(job.device))
    loss.backward()
    result = scheduler.finish(loss)
    norm = nn.utils.get_total_norm([parameter.grad for parameter in plain.parameters()])
    assert_close((result.loss, result.grad_norm), (expected.item(), norm.item()), rtol=1e-5, atol=0)
    for name, parameter, spec in shards_of(model, job):
        assert_close(full_tensor(parameter.grad, spec, job), plain.get_parameter(name).grad)


def squared_output(model, inputs):
    return model(inputs).square().sum()


def mlp(job):
    plain = seeded(
        lambda: nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 7), nn.GELU(), nn.Linear(7, 4))
    )
    model = seeded(
        lambda: nn.Sequential(
            nn.LayerNorm(4),
            ColumnParallelLinear(4, 7, job),
            nn.GELU(),
            RowParallelLinear(7, 4, job),
        )
    )
    assert_same_gradients(job, plain, model.to(job.device), squared_output, torch.randn(5, 4))
    assert model[3].weight.is_contiguous()
    return len(model[1].weight), tuple(model[3].weight.shape)


def test_an_mlp_of_seven_columns_on_three_ranks(ranks_on_each_backend):
    assert ranks_on_each_backend("3", mlp) == [(3, (3, 4)), (2, (2, 4)), (2, (2, 4))]


def test_ranks_with_no_column(ranks):
    assert [columns for columns, _ in ranks("9,2", mlp)] == [1] * 7 + [0, 0, 4, 3]


class FusedBlock(nn.Module):
    """Fused QKV with copied KV heads, and fused gate and up. Plain without a job."""

    heads = Heads(query=6, kv=2, dim=2, rotation=1)
    ffn = Axis(11, block=2)

    def __init__(self, job=None):
        super().__init__()
        self.job, query, kv = job, self.heads.query_axis, self.heads.kv_axis
        self.qkv = ColumnParallelLinear(5, [query, kv, kv], job) if job else nn.Linear(5, 20)
        self.out = RowParallelLinear(query, 5, job) if job else nn.Linear(12, 5)
        self.gate_up = ColumnParallelLinear(5, [self.ffn] * 2, job) if job else nn.Linear(5, 22)
        self.down = RowParallelLinear(self.ffn, 5, job) if job else nn.Linear(11, 5)

    def forward(self, x):
        parts = self.qkv.split(self.qkv(x)) if self.job else self.qkv(x).split([12, 4, 4], -1)
        qkv = [part.unflatten(-1, (part.shape[-1] // 2, 2)).transpose(1, 2) for part in parts]
        if self.job:
            mixed = attend(*qkv, self.heads, self.job)
        else:
            mixed = F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True)
        both = self.gate_up(x + self.out(mixed.transpose(1, 2).flatten(2)))
        gate, up = self.gate_up.split(both) if self.job else both.chunk(2, -1)
        return self.down(F.silu(gate) * up)


def fused(job):
    plain, model = seeded(FusedBlock), seeded(lambda: FusedBlock(job))
    assert_same_gradients(job, plain, model, squared_output, torch.randn(9, 3, 5))
    other = FusedBlock().state_dict()
    ntp_ext.load_full_state_dict(model, job, other)
    assert_close(full_state_dict(model, job), other, rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"out.weight has shape \(12, 5\), expected \(5, 12\)"):
        ntp_ext.load_full_state_dict(model, job, other | {"out.weight": other["out.weight"].T})
    return len(model.out.weight) // 2


def test_fused_weights_keep_their_parts_paired(ranks):
    assert ranks("7,4,2", fused) == [1, 1, 1, 1, 1, 0, 1, 1, 1, 2, 2, 3, 3]


def gathered(job):
    plain = seeded(lambda: nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 7)))
    model = seeded(
        lambda: nn.Sequential(
            nn.Linear(3, 3), ColumnParallelLinear(3, [5, 2], job, gather_output=True)
        )
    )
    inputs = torch.randn(4, 2, 3)
    assert_same_gradients(job, plain, model, lambda m, x: m(x).cumsum(-1).square().sum(), inputs)
    return (model(inputs) - plain(inputs)).abs().max().item()


def test_gathered_output_is_whole_and_in_order(ranks):
    assert max(ranks("3,2", gathered)) < 1e-6


def bias_alone(job):
    layer = RowParallelLinear(12, 2, job)
    nn.init.zeros_(layer.weight)
    nn.init.ones_(layer.bias)
    return layer(torch.randn(len(layer.weight))).tolist()


def test_a_row_bias_is_added_once(ranks):
    assert ranks("4,3", bias_alone) == [[1, 1]] * 7


def cross_entropy(job, vocab, smoothing):
    whole = (torch.randn(2, vocab + 1, vocab) * 30).requires_grad_()
    target = torch.tensor([*range(vocab), -100]).repeat(2, 1)  # on every edge of every shard
    upstream, rows = torch.rand(target.shape), Axis(vocab).spans(job.degree)[job.shard]
    for reduction in "none", "sum", "mean":
        options = {"reduction": reduction, "label_smoothing": smoothing}
        logits = whole.detach()[..., rows.start : rows.stop].to(job.device).requires_grad_()
        loss = vocab_parallel_cross_entropy(logits, target.to(job.device), vocab, job, **options)
        expected = F.cross_entropy(whole.transpose(1, 2), target, **options)
        assert_close(loss.cpu(), expected)
        (gradient,) = torch.autograd.grad((loss.cpu() * upstream).mean(), logits)
        (expected,) = torch.autograd.grad((expected * upstream).mean(), whole)
        assert_close(gradient.cpu(), expected[..., rows.start : rows.stop])
    return len(rows)


@pytest.mark.parametrize(
    ("tp", "vocab", "smoothing", "rows"),
    [("3,2", 11, 0.0, [4, 4, 3, 6, 5]), ("3", 11, 0.1, [4, 4, 3]), ("3", 2, 0.1, [1, 1, 0])],
)
def test_cross_entropy_matches_torch_with_no_padding(
    ranks_on_each_backend, tp, vocab, smoothing, rows
):
    assert ranks_on_each_backend(tp, cross_entropy, vocab, smoothing) == rows


def tied(job, vocab):
    plain = seeded(
        lambda: nn.Sequential(nn.Embedding(vocab, 8, 1), nn.Linear(8, vocab, bias=False))
    )
    model = seeded(
        lambda: nn.Sequential(
            VocabParallelEmbedding(vocab, 8, job, padding_idx=1),
            ColumnParallelLinear(8, vocab, job, bias=False),
        )
    )
    plain[1].weight, model[1].weight = plain[0].weight, model[0].weight

    def loss_of(each, tokens):
        if each is plain:
            return F.cross_entropy(each(tokens) / 8, (tokens + 1) % vocab, reduction="sum")
        return vocab_parallel_cross_entropy(
            each(tokens) / 8, (tokens + 1) % vocab, vocab, job, reduction="sum"
        )

    assert_same_gradients(job, plain, model, loss_of, torch.arange(2 * vocab) % vocab)
    return [shard.name for shard in shards_of(model, job)]


@pytest.mark.parametrize("vocab", [11, 2])
def test_tied_weights_get_both_gradients_and_count_once(ranks, vocab):
    assert ranks("3,2", tied, vocab) == [["0.weight"]] * 5


def test_tokens_outside_the_vocabulary_are_not_taken_as_zero():
    job = ntp_ext.init(device="cpu")
    for token in -1, 11:
        with pytest.raises(RuntimeError, match="outside the vocabulary of 11"):
            VocabParallelEmbedding(11, 4, job)(torch.tensor([token]))
        with pytest.raises(RuntimeError, match="outside the vocabulary of 11"):
            vocab_parallel_cross_entropy(torch.zeros(1, 11), torch.tensor([token]), 11, job)


def test_layers_import_without_the_heavy_packages():
    script = (
        "import sys, ntp_ext.plan; assert 'torch' not in sys.modules;"
        "from ntp_ext import *; import ntp_ext.integrations;"
        "print({'transformers', 'typer', 'rich', 'trl', 'accelerate', 'megatron',"
        "'nvidia_resiliency_ext'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
