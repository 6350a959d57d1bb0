"""torch.compile with inductor. Compiling is slow, so each test shows several things."""

from functools import partial

import pytest
import torch
from faults import Fault, assert_as_if_nothing_happened, train
from oracle import assert_same_update, batches, check_parity, tiny_model
from test_experts import BALANCED, train_balanced
from test_families import LEAN, shape_and_modes
from torch import nn
from torch._dynamo.utils import counters
from torch.testing import assert_close

import ntp_ext
from ntp_ext import Axis, ColumnParallelLinear, Heads, RowParallelLinear
from ntp_ext.comm import operators, routing
from ntp_ext.layers import dropout, grouped

pytestmark = [pytest.mark.timeout(1200), pytest.mark.slow]
PATIENT = {"timeout": 400}


def check_operators(job):
    rows, shard = [2, 0, 1], job.shard

    table, marks = torch.tensor([[1, 1], [0, 0], [0, 1]]), [0, 1, 1, 2]

    def ones(count):
        return torch.ones(count, 3, 2, device=job.device, requires_grad=True)

    for operator, arguments in (
        (operators.all_reduce, (ones(2).mT, job.handle, "sum")),
        (operators.all_gather, (ones(rows[shard]), job.handle, rows, shard)),
        (operators.reduce_scatter, (ones(3), job.handle, rows, shard)),
        (dropout.dropout_mask, (ones(2).detach(), job.handle, 0.0, True)),
        (dropout.seed_device, (ones(2), job.handle, True)),
        (dropout.uniform_noise, (ones(0).detach(), job.handle)),
        (routing.routing_table, (table[shard], job.handle, 3)),
        (routing.all_to_all, (ones(rows[shard]), table, job.handle, marks, False, None)),
        (grouped.grouped_product, (ones(3)[..., 0].clone(), ones(2), torch.tensor([1, 2]))),
    ):
        yield set(torch.library.opcheck(operator, arguments).values())


def list_checks(job):
    return list(check_operators(job))


def test_operators_pass_opcheck(ranks):
    assert ranks("3", list_checks) == [[{"SUCCESS"}] * 9] * 3


class EveryLayer(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.job, ffn = job, Axis(5, rotation=1)
        self.embedding = ntp_ext.VocabParallelEmbedding(7, 8, job, padding_idx=1)
        self.attention = ntp_ext.ParallelAttention(8, Heads(1, 1, 4), job, dropout=0.25)
        self.fused = ColumnParallelLinear(8, [ffn, ffn], job)
        self.down, self.dropout = RowParallelLinear(ffn, 8, job), ntp_ext.Dropout(0.25, job)
        self.mixture = ntp_ext.MixtureOfExperts(8, 3, 1, job, top_k=1, normalize=False, jitter=0.1)
        self.whole = ColumnParallelLinear(8, 8, job, gather_output=True)
        self.head = ColumnParallelLinear(8, 7, job)

    def forward(self, tokens):
        x = self.embedding(tokens)
        gate, up = self.fused.split(self.fused(x))
        # Side by side, so that nothing but the operators' effects keeps their order.
        x = self.attention(x) + 2 * self.dropout(self.down(gate * up)) + self.mixture(x)
        return ntp_ext.vocab_parallel_cross_entropy(
            self.head(self.whole(x)), tokens.roll(1), 7, self.job, label_smoothing=0.1
        )


def eager_and_compiled(job):
    model, tokens, seen = (
        EveryLayer(job).to(job.device),
        torch.randint(7, (2, 5)).to(job.device),
        [],
    )
    for run in model, torch.compile(model, fullgraph=True):
        torch.manual_seed(1)
        loss = run(tokens)
        seen.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
    assert_close(*seen)
    return counters["stats"]["unique_graphs"]


def test_every_layer_compiles_into_one_graph_even_with_no_head_or_expert(ranks_on_each_device):
    assert ranks_on_each_device("2", eager_and_compiled, **PATIENT) == [1, 1]


def sizes_reduced(job):
    """To save memory, inductor would like to finish each branch before it begins the next."""
    seen, reduce = [], job.tp.all_reduce
    job.tp.all_reduce = lambda tensor, op: reduce(seen.append(len(tensor)) or tensor, op)

    def branches(inputs):
        first = [operators.all_reduce(x, job.handle, "sum") for x in inputs]
        return [operators.all_reduce(x[:-1], job.handle, "sum").sum() for x in first]

    torch.compile(branches, fullgraph=True)([torch.ones(n, 64) for n in (10, 300, 20)])
    return seen


def test_inductor_keeps_the_order_of_independent_collectives(ranks):
    assert ranks("1", sizes_reduced, **PATIENT) == [[10, 300, 20, 9, 299, 19]]


def compiled_through_a_death(job, data, shape):
    modes = {"compile": True, "recompute": True, "sequence_parallel": True}
    graphs = []

    def note_graphs(_):
        graphs.append(counters["stats"]["unique_graphs"])

    notes = [Fault(job.worker, step, "committed", note_graphs) for step in (1, len(data))]
    faults = [Fault(3, 2, "backward")] if job.worker == 3 else notes
    outcome = train(job, data, faults, shape, modes=modes)
    outcome.graphs = graphs
    return outcome


def test_blocks_share_a_graph_and_only_a_shrunken_replica_compiles_again(ranks_on_each_device):
    data, shape = batches(steps=3, samples=10), {"ffn": 20, "layers": 3}
    outcomes = ranks_on_each_device(
        "2,2", compiled_through_a_death, data, shape, heartbeat=3, **PATIENT
    )
    assert [result.samples for result in outcomes[0].results] == [(5, 5), (7, 3), (7, 3)]
    assert [outcome.graphs for outcome in outcomes] == [[1, 1], [1, 1], [1, 2]]
    assert_as_if_nothing_happened(outcomes, data, shape)


def backward_order(job):
    model = ntp_ext.parallelize(tiny_model(layers=3), job, compile=True)
    scheduler, order = ntp_ext.ReshardScheduler(model, job, bucket_bytes=2048), []

    def note(_, inputs):
        inputs[0].register_hook(lambda _: order.append(scheduler._launched))

    for layer in model.model.layers:
        layer.register_forward_pre_hook(note)
    model(**batches()[0]).loss.backward()
    scheduler.finish()
    return order


def test_the_sync_starts_while_compiled_blocks_are_still_to_run(ranks):
    ((first, second, third),) = ranks_without_inductor(ranks, "1", backward_order)
    assert first < second < third


@pytest.mark.parametrize("family", ["gpt2", "phi3", "gemma2", "olmo2", "gpt_neox"])
def test_every_family_traces_whole(ranks, family):
    """Without inductor, which the tests above cover, and which would take minutes more."""
    data = [*batches(steps=1), *batches(steps=2, length=6)]
    options = shape_and_modes(family, LEAN | {"compile": True})
    # Unless layers differ in kind, a second only has each rank trace the other one's shard too.
    options["shape"]["layers"] = 2 if family in ("gpt2", "gemma2") else 1
    check_parity(partial(ranks_without_inductor, ranks), "2", data=data, **options)


def test_experts_compile_with_their_balancing_loss(ranks_on_each_device):
    figures, weights = ranks_on_each_device(
        "2", train_balanced, 5, LEAN | {"compile": True}, **PATIENT
    )[0]
    expected_figures, expected = train_balanced(None, 5)
    assert_close(figures, expected_figures, rtol=1e-5, atol=0)
    assert_same_update(weights, expected, tiny_model(**BALANCED).state_dict())


def ranks_without_inductor(ranks, tp, work, *arguments, **options):
    return ranks(tp, without_inductor, work, *arguments, **options, **PATIENT)


def without_inductor(job, work, *arguments, **options):
    with torch.compiler.set_stance(force_backend="aot_eager"):
        return work(job, *arguments, **options)
