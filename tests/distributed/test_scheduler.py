"""The scheduler in a user's own loop. The functions without `test_` run on the ranks."""

import time
from unittest import mock

import pytest
import torch
from oracle import batches, tiny_model
from torch import nn

import ntp_ext
from ntp_ext import ColumnParallelLinear, ReshardScheduler, RowParallelLinear
from ntp_ext.comm import Refusal
from ntp_ext.layers import mark_partial
from ntp_ext.native.executor import RoundExecutor

RUN = RoundExecutor.run


def mlps(job, count, hidden=8, ffn=24):
    pairs = [
        nn.Sequential(ColumnParallelLinear(hidden, ffn, job), RowParallelLinear(ffn, hidden, job))
        for _ in range(count)
    ]
    return nn.Sequential(*pairs)


def three_four_five(job, max_norm, scale):
    """A sharded gradient of norm 3 and a replicated one of norm 4, each replica giving its part."""
    model = nn.Sequential(ColumnParallelLinear(1, 9, job, bias=False), nn.LayerNorm(4, bias=False))
    scheduler = ReshardScheduler(model.to(job.device), job)
    loss = model[0].weight.sum() + 2 * model[1].weight.sum()
    (scale * loss / len(job.layout.degrees)).backward()
    norm = scheduler.finish(max_grad_norm=max_norm).grad_norm
    return norm, model[0].weight.grad.unique().item(), model[1].weight.grad.unique().item()


def test_the_norm_counts_sharded_and_replicated_elements_once(ranks_on_each_backend):
    expected = pytest.approx((5, 0.2, 0.4), rel=1e-6)
    assert ranks_on_each_backend("4,3", three_four_five, 1.0, 1) == [expected] * 7


def test_a_small_gradient_is_not_scaled_up(ranks):
    assert ranks("2", three_four_five, 6.0, 1) == [(5, 1, 2)] * 2


def clip_and_measure(job):
    """Returns the norm before and after, and the largest allocation that `finish` made."""
    model = nn.Sequential(ColumnParallelLinear(1000, 1000, job, bias=False), nn.LayerNorm(4))
    scheduler = ReshardScheduler(model, job, bucket_bytes=1 << 16)
    (model[0].weight.sum() / 100 + 0 * model[1].weight.sum()).backward()
    with torch.profiler.profile(profile_memory=True) as profile:
        before = scheduler.finish(max_grad_norm=1.0).grad_norm
    after = job.tp.all_reduce(model[0].weight.grad.double().square().sum()).sqrt().item()
    return before, after, max(event.cpu_memory_usage for event in profile.events())


@pytest.mark.parametrize("tp", ["2", "3"])
def test_one_call_clips_sharded_and_plain_modules_in_place(ranks, tp):
    for before, after, allocated in ranks(tp, clip_and_measure):
        assert (before, after) == pytest.approx((10, 1), rel=1e-6)
        assert 0 < allocated < 1000


def summed_early(job):
    """Backward's last op holds on until the last layer has its sum, or gives up after 30 s."""
    model, seen = mlps(job, 12).to(job.device), []
    scheduler = ReshardScheduler(model, job, bucket_bytes=256)
    weight = model[-1][1].weight

    def look(_):
        deadline = time.monotonic() + 30
        while (weight.grad != 3).any() and time.monotonic() < deadline:
            time.sleep(0.01)
        seen.append(weight.grad.unique().tolist())

    inputs = torch.ones(2, 8, device=job.device, requires_grad=True)
    inputs.register_hook(look)
    weight.register_hook(lambda gradient: torch.full_like(gradient, job.replica + 1))
    model(inputs).sum().backward()
    scheduler.finish()
    return seen


def test_sums_arrive_before_backward_ends(ranks_on_each_backend):
    assert ranks_on_each_backend("3,2", summed_early) == [[[3]]] * 5


def count_rounds(job):
    model, counts = mlps(job, 2), []
    scheduler = ReshardScheduler(model, job, bucket_bytes=256)
    for micro_batches in 1, 3:
        with mock.patch.object(RoundExecutor, "run", autospec=True, side_effect=RUN) as run:
            with scheduler.no_sync():
                for _ in range(micro_batches - 1):
                    model(torch.ones(1, 8)).sum().backward()
            model(torch.ones(1, 8)).sum().backward()
            norm = scheduler.finish().grad_norm
        rounds = sum(end - begin for (_, begin, end, _), _ in run.call_args_list)
        counts.append((rounds, round(norm / micro_batches, 3)))
        model.zero_grad(set_to_none=False)
    return counts


def test_accumulation_syncs_once(ranks):
    for single, accumulated in ranks("2,1", count_rounds):
        assert single == accumulated
        assert single[0] > 0


def launch_order(job):
    """What a GPU would be asked to do, in order, by a model with fewer heads than ranks."""
    model = ntp_ext.parallelize(tiny_model("qwen3", q=2, kv=1, ffn=3, vocab=3, layers=3), job)
    scheduler, events = ReshardScheduler(model, job, bucket_bytes=16), []
    executor, tp = scheduler._executor, job.tp
    release, all_reduce = executor.release, tp.all_reduce
    executor.release = lambda end: (events.append(range(end)), release(end))
    tp.all_reduce = lambda *arguments: (events.append("all-reduce"), all_reduce(*arguments))[1]
    model(**batches(vocab=3)[0]).loss.backward()
    scheduler.finish()
    return events


def test_ranks_with_empty_shards_launch_in_the_same_order(ranks):
    first, *others = ranks("5", launch_order)
    assert len({event for event in first if isinstance(event, range)}) > 6
    assert others == [first] * 4


def constant_gradients(model, job):
    return (job.replica + 1) * sum(parameter.sum() for parameter in model.parameters())


def collectives_and(model, job):
    """A loss with a collective for each layer's backward, and a gradient of `replica + 1`."""
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: torch.full_like(gradient, job.replica + 1))
    return model(torch.ones(2, 8, device=job.device)).sum()


def values(model):
    return torch.cat([p.grad.flatten() for p in model.parameters()]).unique().tolist()


def use_the_world_before_finish(job):
    model = mlps(job, 6).to(job.device)
    scheduler = ReshardScheduler(model, job, bucket_bytes=256)
    collectives_and(model, job).backward()
    ranks = job.world.all_gather(torch.tensor([job.rank], device=job.device), [1] * 3).tolist()
    scheduler.finish()
    return ranks, values(model)


def test_a_loop_may_use_the_world_between_backward_and_finish(ranks_on_each_backend):
    assert ranks_on_each_backend("2,1", use_the_world_before_finish) == [([0, 1, 2], [3])] * 3


def two_models(job):
    models = [mlps(job, 3, ffn=ffn).to(job.device) for ffn in (24, 40)]
    schedulers = [ReshardScheduler(model, job, bucket_bytes=256) for model in models]
    layers = nn.Sequential(*(layer for pair in zip(*models, strict=True) for layer in pair))
    collectives_and(layers, job).backward()
    for scheduler in schedulers:
        scheduler.finish()
    return values(layers)


def test_two_models_may_share_a_backward_pass(ranks_on_each_backend):
    assert ranks_on_each_backend("2,1", two_models) == [[3]] * 3


def replace_in_mid_step(job):
    """Only one replica has started the first scheduler's sync."""
    model = mlps(job, 3).to(job.device)
    ReshardScheduler(model, job, bucket_bytes=256)
    if job.replica == 0:
        constant_gradients(model, job).backward()
    vars(model)["_reshard_scheduler"].close()
    scheduler = ReshardScheduler(model, job, bucket_bytes=512)
    model.zero_grad()
    constant_gradients(model, job).backward()
    scheduler.finish()
    return values(model)


def test_a_sync_that_is_given_up_leaves_no_message_behind(ranks):
    assert ranks("2,1", replace_in_mid_step) == [[3]] * 3


def large_and_small(job, dtype, wire_dtype):
    """Whole numbers below 256, which bf16 holds exactly, and which tell each element's place."""
    model = nn.Sequential(*mlps(job, 1, 96, 600), *mlps(job, 2)).to(job.device, dtype)
    for parameter in model.parameters():
        parameter.data.mul_(400).round_().clamp_(-40, 40)
    scheduler = ReshardScheduler(model, job, bucket_bytes=1 << 15, wire_dtype=wire_dtype)
    for _ in range(2):
        model.zero_grad()
        for parameter in model.parameters():
            parameter.backward(parameter.detach() * (job.replica + 1))
        norm = scheduler.finish().grad_norm
    total = sum(range(len(job.layout.degrees) + 1))
    assert all(torch.equal(p.grad, p.detach() * total) for p in model.parameters())
    weights = ntp_ext.full_state_dict(model, job)
    squares = sum(weight.double().square().sum().item() for weight in weights.values())
    return norm / total, squares**0.5


@pytest.mark.parametrize(
    ("tp", "dtype", "wire_dtype"),
    [
        ("3,2,2", torch.float32, torch.float32),
        ("2,2", torch.float32, torch.float32),
        ("3,2", torch.float32, torch.bfloat16),
        ("2,2", torch.bfloat16, torch.float32),
        ("3,2", torch.bfloat16, torch.bfloat16),
    ],
    ids=str,
)
def test_large_and_small_tensors_get_exact_sums(ranks_on_each_backend, tp, dtype, wire_dtype):
    norm, expected = ranks_on_each_backend(tp, large_and_small, dtype, wire_dtype)[0]
    assert norm == pytest.approx(expected, rel=1e-12)


def opposite_orders(job):
    """Replicas fire their hooks in opposite orders, and one is late."""
    model = nn.ParameterList([torch.zeros(5) for _ in range(6)]).to(job.device)
    scheduler = ReshardScheduler(model, job, bucket_bytes=8)
    time.sleep(0.2 * job.replica)
    order = list(enumerate(model))[:: -1 if job.replica else 1]
    sum(index * parameter.sum() for index, parameter in order).backward()
    scheduler.finish()
    return [parameter.grad.unique().item() for parameter in model]


def test_hooks_may_fire_in_any_order(ranks_on_each_backend):
    assert ranks_on_each_backend("2,1", opposite_orders) == [[0, 2, 4, 6, 8, 10]] * 3


def sometimes_used(job):
    names = "always", "frozen", "never", "first_replica", "first_step"
    model = nn.ParameterDict({name: torch.zeros(3) for name in names})
    model["frozen"].requires_grad_(False)
    scheduler, seen = ReshardScheduler(model, job, bucket_bytes=8), []
    for step in range(2):
        used = ["always", "frozen"] + ["first_replica"] * (job.replica == 0)
        sum(model[name].sum() for name in used + ["first_step"] * (step == 0)).backward()
        scheduler.finish()
        seen.append([None if model[n].grad is None else model[n].grad[0].item() for n in names])
        model.zero_grad()
    return seen


def test_parameters_without_a_gradient_keep_none(ranks):
    assert ranks("2,1", sometimes_used) == [[[2, None, None, 1, 2], [2, None, None, 1, None]]] * 3


def mixed_precision(job):
    model = nn.ParameterList([torch.zeros(5), torch.zeros(5).bfloat16(), torch.zeros(())])
    scheduler = ReshardScheduler(model, job)
    sum(parameter.sum() * (job.replica + 1) for parameter in model).backward()
    norm = scheduler.finish().grad_norm
    return [(p.grad.dtype, p.grad.unique().item()) for p in model], norm**2


def test_parameters_may_have_different_dtypes(ranks):
    expected = [(torch.float32, 3), (torch.bfloat16, 3), (torch.float32, 3)], pytest.approx(99)
    assert ranks("2,1", mixed_precision) == [expected] * 3


def scratch_in_buckets(job):
    models = mlps(job, 4, 64, 256), mlps(job, 40, 64, 256), mlps(job, 1, 640, 2560)
    return [
        ReshardScheduler(m, job, bucket_bytes=1 << 16).scratch_bytes / (1 << 16) for m in models
    ]


def test_scratch_does_not_grow_with_the_model(ranks):
    assert max(map(max, ranks("4,3", scratch_in_buckets))) < 3


def per_shard_scale(job, marked):
    scale = nn.PReLU()
    model = mlps(job, 1)
    model[0].insert(1, mark_partial(scale) if marked else scale)
    scheduler = ReshardScheduler(model, job)
    model(torch.randn(4, 8)).square().sum().backward()
    scheduler.finish()
    return scale.weight.grad.item()


def test_a_plain_module_among_shards_must_be_marked(ranks):
    assert ranks("3", per_shard_scale, True) == pytest.approx(
        ranks("1", per_shard_scale, False) * 3
    )
    with pytest.raises(Refusal, match=r"0\.1\.weight is replicated.*mark_partial"):
        ranks("3,1", per_shard_scale, False)


def nudged(job, name, rank):
    model = ntp_ext.parallelize(tiny_model(), job)
    if job.rank == rank:
        model.get_parameter(name).data.view(-1)[0] += 1e-3
    ReshardScheduler(model, job)


@pytest.mark.parametrize(
    ("tp", "name", "rank"),
    [
        ("2,3", "model.layers.1.mlp.up_proj.weight", 3),
        ("4", "model.layers.0.self_attn.k_proj.weight", 1),
        ("2", "model.norm.weight", 1),
    ],
)
def test_copies_that_start_out_different_are_refused(ranks, tp, name, rank):
    with pytest.raises(Refusal, match=f"different values of {name}"):
        ranks(tp, nudged, name, rank)


def unlike_models(job):
    ReshardScheduler(mlps(job, 1, ffn=24 + job.replica), job)


def test_ranks_with_different_models_are_refused(ranks):
    with pytest.raises(Refusal, match=r"ranks disagree on 0\.0\.weight"):
        ranks("2,1", unlike_models)


@pytest.fixture
def alone():
    job = ntp_ext.init(device="cpu")
    return job, mlps(job, 1)


def test_a_second_backward_outside_no_sync_is_an_error(alone):
    job, model = alone
    ReshardScheduler(model, job)
    model(torch.ones(8)).sum().backward()
    with pytest.raises(RuntimeError, match="second gradient"):
        model(torch.ones(8)).sum().backward()


@pytest.mark.parametrize("used_again", [True, False])
def test_a_gradient_left_over_from_the_last_step_is_an_error(alone, used_again):
    job, model = alone
    scheduler = ReshardScheduler(model, job)
    model(torch.ones(8)).sum().backward()
    scheduler.finish(max_grad_norm=0.01)
    model[0][0].zero_grad()
    with pytest.raises(RuntimeError, match=r"0\.1\.\w+ still has the last step's gradient"):
        (model if used_again else model[0][0])(torch.ones(8)).sum().backward()
        scheduler.finish()


@pytest.mark.parametrize("in_place", [True, False])
def test_changing_a_gradient_in_flight_is_an_error(alone, in_place):
    job, model = alone
    scheduler, weight = ReshardScheduler(model, job), model[0][0].weight
    model(torch.ones(8)).sum().backward()
    weight.grad = weight.grad.div_(2) if in_place else weight.grad / 2
    with pytest.raises(RuntimeError, match="changed while it was being synced"):
        scheduler.finish()


def test_replaced_parameters_are_noticed(alone):
    job, model = alone
    scheduler = ReshardScheduler(model, job)
    model.load_state_dict(model.state_dict(), assign=True)
    with pytest.raises(RuntimeError, match="added or replaced"):
        scheduler.finish()


def test_unfreezing_needs_a_new_scheduler_which_takes_over(alone):
    job, model = alone
    model[0][0].requires_grad_(False)
    old = ReshardScheduler(model, job)
    model.requires_grad_(True)
    with pytest.raises(RuntimeError, match="was unfrozen"):
        old.finish()
    new = ReshardScheduler(model, job)
    model(torch.ones(8)).sum().backward()
    norm = nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    assert new.finish().grad_norm == pytest.approx(norm.item())
    with pytest.raises(RuntimeError, match="took over"):
        old.finish()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda model: model.double(), "only float32 and bfloat16"),
        (lambda model: model.requires_grad_(False), "no trainable parameter"),
        (lambda model: model.append(nn.Linear(1, 1, device="meta")), "is on meta"),
        (lambda model: nn.utils.parametrizations.weight_norm(model[0][0]), "no longer a plain"),
        (lambda model: setattr(model[0][1], "weight", model[0][0].weight), "not sharded alike"),
        (
            lambda model: model.register_parameter("t", nn.Parameter(torch.ones(2, 3).T)),
            "contiguous",
        ),
    ],
)
def test_parameters_that_cannot_be_synced_are_refused(alone, spoil, message):
    job, model = alone
    spoil(model)
    with pytest.raises(ValueError, match=message):
        ReshardScheduler(model, job)
