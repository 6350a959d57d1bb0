"""A mixture of experts: a step at `4,3` beside `4,4`, and routing beside a bare all-to-all."""

from itertools import pairwise

import torch
from harness import Count, Row, in_turns, launch, publish
from oracle import batches, tiny_model
from ranks import Ranks
from torch import Tensor
from torch.testing import assert_close

import ntp_ext
from ntp_ext.comm.routing import all_to_all, routing_table
from ntp_ext.launch.local import fork_server
from ntp_ext.layers import ParallelExperts

MIXTRAL = {"family": "mixtral", "num_local_experts": 12, "hidden": 192, "ffn": 384, "q": 12}
EXPERTS, TOP_K = 12, 2  # for the routing
TARGET = 1.5


def step_times(job: ntp_ext.Job, length: int, rounds: int) -> tuple[list[float], list[float]]:
    """Return the seconds of the timed steps, and the loss of every step."""
    model = ntp_ext.parallelize(tiny_model(**MIXTRAL, dim=16, vocab=512), job)
    trainer = ntp_ext.Trainer(model, torch.optim.AdamW(model.parameters()), job, balance="off")
    (batch,) = batches(512, steps=1, samples=14, length=length)
    losses = [trainer.step(batch).loss]
    return in_turns([lambda: losses.append(trainer.step(batch).loss)], rounds, job)[0], losses


def inputs_of(shard: int, count: int, hidden: int, device: torch.device) -> list[Tensor]:
    """Make a rank's tokens, choices and weights, which any other rank can make too."""
    torch.manual_seed(shard)
    tokens, scores = torch.randn(count, hidden), torch.rand(count, EXPERTS).topk(TOP_K)
    return [each.to(device) for each in (tokens, scores.indices, scores.values)]


def routing_times(job: ntp_ext.Job, count: int, hidden: int, rounds: int) -> list[list[float]]:
    tokens, choices, weights = inputs_of(job.shard, count, hidden, job.device)
    marks = ntp_ext.Axis(EXPERTS).marks(job.degree)
    layer = ParallelExperts(hidden, 1, EXPERTS, job)

    counts = choices.flatten().bincount(minlength=EXPERTS)
    rows = tokens[choices.flatten().argsort(stable=True) // TOP_K]
    table = routing_table(counts, job.handle, job.degree)
    sizes = torch.stack([table[:, start:stop].sum(1) for start, stop in pairwise(marks)], dim=1)
    sent, received = sizes[job.shard].tolist(), sizes[:, job.shard].tolist()
    leaves = [each.detach().requires_grad_() for each in (tokens, weights)]
    upstream = torch.randn_like(tokens)

    def exchange(source: Tensor, out: list[int], back: list[int]) -> Tensor:
        target, peers = source.new_empty(sum(back), hidden), set(range(job.degree)) - {job.shard}
        parts, places = source.split(out), target.split(back)
        places[job.shard].copy_(parts[job.shard])
        job.tp.exchange([(p, parts[p]) for p in peers], [(p, places[p]) for p in peers])
        return target

    def bare() -> Tensor:
        return exchange(exchange(rows, sent, received), received, sent)

    def bare_twice() -> Tensor:
        bare()
        return bare()

    def sorted_rows() -> Tensor:
        route = routing_table(counts, job.handle, job.degree), job.handle, marks
        return all_to_all(all_to_all(rows, *route, False, None), *route, True, len(rows))

    def routed() -> Tensor:
        return layer(tokens, choices, weights)

    def with_backward() -> tuple[Tensor, ...]:
        return torch.autograd.grad(layer(leaves[0], choices, leaves[1]), leaves, upstream)

    def check_arrivals() -> None:
        """Check that rows reach their experts, which a round trip alone would not show."""
        experts, sources = range(*marks[job.shard : job.shard + 2]), range(job.degree)
        inputs = [inputs_of(source, count, hidden, job.device) for source in sources]
        runs = [[each[(picks == e).any(1)] for e in experts] for each, picks, _ in inputs]
        by_expert = torch.cat([run for column in zip(*runs, strict=True) for run in column])
        assert torch.equal(exchange(rows, sent, received), torch.cat([*map(torch.cat, runs)]))
        assert torch.equal(all_to_all(rows, table, job.handle, marks, False, None), by_expert)
        arrived = []
        layer.transform = lambda rows, sizes: arrived.append(rows) or rows
        routed()
        assert torch.equal(*arrived, by_expert)

    layer.transform = lambda rows, sizes: rows  # so that only the routing is left
    times = in_turns((bare, sorted_rows, routed, bare_twice, with_backward), rounds, job)
    assert all(torch.equal(trip(), rows) for trip in (bare, bare_twice, sorted_rows))
    total = weights.sum(1, keepdim=True)
    assert_close(routed(), tokens * total)
    of_tokens, of_weights = with_backward()
    assert_close(of_tokens, upstream * total)
    products = upstream.double() * tokens
    errors = (of_weights - products.sum(1, keepdim=True)).abs()
    assert (errors <= 1e-6 * products.abs().sum(1, keepdim=True)).all()
    check_arrivals()
    return times


def rows_for(degree: int, tokens: int, hidden: int, length: int, rounds: int) -> list[Row]:
    """Time steps, and the routing of `tokens` a rank, at `degree` and at one less."""
    ranks, layouts = Ranks("auto"), (f"{degree},{degree}", f"{degree},{degree - 1}")
    (whole, losses), (short, others) = (ranks(tp, step_times, length, rounds)[0] for tp in layouts)
    assert abs(losses[0] / others[0] - 1) < 1e-5
    assert_close(others, losses, rtol=1e-3, atol=0)  # as rounding can tip a later step's choices
    rows = [Row(f"a step at {layouts[1]}, beside {layouts[0]}", short, whole)]
    for tp in degree, degree - 1:
        times = ranks(str(tp), routing_times, tokens, hidden, rounds)[0]
        bare, moved, routed, bare_twice, with_backward = times
        rows += [
            Row(f"degree {tp}: sorted rows there and back", moved, bare),
            Row(f"degree {tp}: dispatch and combine", routed, bare, at_most=TARGET),
            Row(f"degree {tp}: with backward, beside four", with_backward, bare_twice),
        ]
    return rows


def main(
    degree: Count = 4,
    *,
    tokens: Count = 2048,
    hidden: Count = 1024,
    length: Count = 128,
    rounds: Count = 15,
) -> bool:
    with fork_server(["torch"]):
        rows = rows_for(degree, tokens, hidden, length, rounds)
    return publish("experts", "Time with experts; routing is beside two bare all-to-alls", rows)


if __name__ == "__main__":
    launch(main)
