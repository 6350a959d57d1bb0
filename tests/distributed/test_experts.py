"""Mixtures of experts at any degrees, against one process."""

from itertools import product
from math import inf

import pytest
import torch
from faults import Fault, assert_as_if_nothing_happened, survive, train
from oracle import assert_same_update, batches, check_parity, tiny_model, train_sharded, train_whole
from safetensors.torch import load_file, save_file
from test_dropout import assert_alike, seeded
from test_families import LEAN
from test_parallelize import assert_loads_as
from torch.testing import assert_close

import ntp_ext
from ntp_ext.comm import routing
from ntp_ext.layers import ParallelExperts
from ntp_ext.layers.grouped import grouped_product
from ntp_ext.models import vocabulary_recipe

pytestmark = pytest.mark.slow

MIXTRAL = {"family": "mixtral", "num_local_experts": 8, "ffn": 12}
FAMILIES = {
    "mixtral": MIXTRAL,
    "qwen3_moe": {
        "family": "qwen3_moe",
        "num_experts": 2,
        "num_experts_per_tok": 1,
        "moe_intermediate_size": 7,
        "mlp_only_layers": [1],
        "layers": 3,
    },
    "qwen2_moe": {
        "family": "qwen2_moe",
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 5,
        "shared_expert_intermediate_size": 11,
        "norm_topk_prob": True,
    },
}
BALANCED = MIXTRAL | {"num_local_experts": 4, "output_router_logits": True}


@pytest.mark.parametrize(("tp", "modes"), [("3,2", {}), ("4,1", LEAN)], ids=["plain", "lean"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_equals_one_process(ranks, family, tp, modes):
    """In the last step some ranks have no token, and of 2 experts on 3 ranks one has none."""
    data = [*batches(steps=2), *batches(steps=1, length=2)]
    check_parity(ranks, tp, FAMILIES[family], data, modes=modes)


def test_each_ranks_load_is_counted(ranks_on_each_backend):
    outcomes = check_parity(ranks_on_each_backend, "3,2", MIXTRAL, micro_batch=2, modes=LEAN)
    first, data = outcomes[0][0][0], batches()[0]["input_ids"]
    logits = tiny_model(**MIXTRAL)(data, output_router_logits=True).router_logits
    picks = [each.topk(2).indices.view(7, -1)[: first.samples[0]].flatten() for each in logits]
    counts = [each.bincount(minlength=8) for each in picks]
    owned = zip(counts[0].split([3, 3, 2]), counts[1].split([3, 2, 3]), strict=True)
    assert first.replicas[0].expert_load == tuple(int(a.sum() + b.sum()) for a, b in owned)
    assert sum(first.replicas[1].expert_load) == first.samples[1] * 9 * 2 * 2


def all_to_the_first(job):
    layer = ParallelExperts(8, 4, 4, job)
    scheduler = ntp_ext.ReshardScheduler(layer, job)
    tokens = torch.randn(3 * job.shard, 8, device=job.device, requires_grad=True)
    choices = torch.zeros(len(tokens), 1, dtype=torch.long, device=job.device)
    layer(tokens, choices, choices + 1.0).sum().backward()
    scheduler.finish()
    assert tokens.grad.count_nonzero() == tokens.numel()
    return [[bool(expert.any()) for expert in weight.grad] for weight in layer.parameters()]


def test_experts_without_a_token_have_a_zero_gradient(ranks_on_each_backend):
    expected = [[[True, False]] * 2, [[False, False]] * 2]
    assert ranks_on_each_backend("2", all_to_the_first) == expected


def derivatives(layer, tokens, choices, weights, learn_weights):
    """The result, its gradients, and those of their squares."""
    leaves = [tokens.requires_grad_(), weights.requires_grad_(learn_weights)][: 1 + learn_weights]
    output = layer(tokens, choices, weights)
    loss = (output * tokens).sum()
    plain = torch.autograd.grad(loss, leaves, retain_graph=True)
    first = torch.autograd.grad(loss, leaves, create_graph=True)
    second = torch.autograd.grad(sum(each.square().sum() for each in first), leaves)
    return output, *plain, *first, *second


def check_routing(job, experts, dtype, learn_weights):
    """Expert `e` multiplies by `e + 1`. Values are small integers, so that all sums are exact."""
    layer, count = ParallelExperts(8, 1, experts, job), [5, 0, 9][job.shard]
    factors = torch.arange(1, experts + 1, device=job.device).to(dtype)
    own = factors[slice(*layer.axis.marks(job.degree)[job.shard : job.shard + 2])]
    layer.transform = lambda rows, sizes: rows * own[torch.repeat_interleave(sizes), None]
    tokens, weights = (torch.randint(-2, 3, (count, n)).to(job.device, dtype) for n in (8, 3))
    inputs = tokens, torch.randint(experts, (count, 3)).to(job.device), weights, learn_weights

    def alone(tokens, choices, weights):
        return tokens * (factors[choices] * weights).sum(1, keepdim=True)

    assert_close(derivatives(layer, *inputs), derivatives(alone, *inputs), rtol=0, atol=0)


def check_each_route(job):
    torch.manual_seed(job.shard)
    for long_run, *case in product((0, inf), (2, 7), (torch.float32, torch.float64), (False, True)):
        routing.LONG_RUN_BYTES[job.device.type] = long_run
        check_routing(job, *case)
    return True


def test_routing_and_its_derivatives_are_exact_in_runs_and_in_bundles(ranks_on_each_backend):
    assert ranks_on_each_backend("3", check_each_route) == [True] * 3


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_rows_are_summed_in_fp32(dtype, autocast):
    layer = ParallelExperts(8, 1, 3, ntp_ext.init(device="cpu"))
    seen, tokens = [], torch.ones(2, 8, dtype=torch.float32 if autocast else dtype)
    layer.transform = lambda rows, sizes: seen.append(rows.dtype) or rows
    weights = torch.tensor([4096.0, 1, -4096], dtype=dtype).repeat(2, 1).requires_grad_()
    with torch.autocast("cpu", dtype, autocast):
        output = layer(tokens, torch.arange(3).repeat(2, 1), weights)
    output.sum().backward()
    assert seen == [dtype]
    assert_close((output, weights.grad), (tokens, torch.full_like(weights, 8)), rtol=0, atol=0)


def check_operators(job):
    choices = torch.tensor([[1, 0], [1, 1]], device=job.device)[: 2 * job.shard]
    places, counts = routing.sort_choices(choices, 2)
    table = routing.routing_table(counts, job.handle, 2)
    path, size = (choices, places, table, job.handle, [0, 1, 2]), [1, 3][job.shard]
    tokens, weights, rows = (
        torch.ones(shape, device=job.device, requires_grad=True)
        for shape in ((len(choices), 3), choices.shape, (size, 3))
    )
    constants = tokens.detach(), weights.detach(), tokens.detach().repeat(2, 1)
    for operator, arguments in (
        (routing.sort_choices, (choices, 2)),
        (routing.dispatch, (tokens, torch.bfloat16, None, *path)),
        (routing.combine, (rows, weights, torch.bfloat16, True, *path)),
        (routing.combine_backward, (*constants, torch.float32, size, *path)),
    ):
        torch.library.opcheck(operator, arguments)
    return True


def test_the_routing_operators_pass_opcheck(ranks):
    assert ranks("2", check_operators, timeout=400) == [True] * 2


def choose_badly(job):
    layer, ones = ParallelExperts(8, 1, 4, job), torch.ones(1, 8, device=job.device)
    for bad in -1, 4:
        with pytest.raises(ValueError, match="not from 0 to 3"):
            layer(ones, torch.tensor([[bad * job.shard]], device=job.device), ones[:, :1])
    return True


def test_one_ranks_bad_choice_is_refused_by_all(ranks_on_each_device):
    assert ranks_on_each_device("2", choose_badly) == [True] * 2


def norm_of_unit_gradients(job):
    layer = ParallelExperts(2, 2, 4, job)
    scheduler = ntp_ext.ReshardScheduler(layer, job)
    (layer.down_proj.sum() / 2).backward()
    return scheduler.finish().grad_norm


def test_each_expert_counts_once_in_the_norm(ranks):
    assert ranks("3", norm_of_unit_gradients) == [2] * 3


def masked_batches():
    data = batches(steps=2, length=6)
    data[1]["attention_mask"] = (torch.arange(6) < 6 - torch.arange(7)[:, None] % 3).long()
    return data


def train_balanced(job, coefficient, modes=(), **options):
    """Without a job, in plain transformers."""
    model = tiny_model(**BALANCED, router_aux_loss_coef=float(coefficient))
    if job:
        ntp_ext.parallelize(model, job, **dict(modes))
        trainer = ntp_ext.Trainer(model, torch.optim.SGD(model.parameters(), 0.1), job, **options)
        results = [trainer.step(batch) for batch in masked_batches()]
        assert not any(layer.mlp.routing for layer in model.model.layers)
        figures = [(r.loss + coefficient * r.balancing_loss, r.balancing_loss) for r in results]
        return figures, ntp_ext.full_state_dict(model, job)
    optimizer, figures = torch.optim.SGD(model.parameters(), 0.1), []
    for batch in masked_batches():
        (output := model(**batch)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        figures.append((output.loss.item(), output.aux_loss.item()))
    return figures, model.state_dict()


@pytest.mark.parametrize(
    ("tp", "coefficient", "options"),
    [
        *((tp, 0.01, {}) for tp in "123"),
        ("3,2", 5, {"micro_batch": 2, "modes": LEAN}),
        ("2,1,1", 5, {"speeds": [20, 9, 1]}),  # the last has no sample
        ("2/1,1", 5, {"micro_batch": 2, "modes": LEAN}),
        ("1/2,1/1", 5, {"speeds": [20, 1]}),
    ],
)
def test_the_balancing_loss_is_that_of_the_global_batch(ranks, tp, coefficient, options):
    figures, weights = ranks(tp, train_balanced, coefficient, **options)[0]
    expected_figures, expected = train_balanced(None, coefficient)
    assert_close(figures, expected_figures, rtol=1e-5, atol=0)
    assert_same_update(weights, expected, tiny_model(**BALANCED).state_dict())


def called_directly(job):
    model = tiny_model(**BALANCED, router_aux_loss_coef=5.0)
    model(**masked_batches()[0])  # which leaves transformers' own hooks on the routers
    model.router_aux_loss_coef = 3.0
    if job:
        scheduler = ntp_ext.ReshardScheduler(ntp_ext.parallelize(model, job), job)
    (output := model(**masked_batches()[1])).loss.backward()
    if job:
        scheduler.finish()
        with pytest.raises(ValueError, match="before parallelize"):
            model(**masked_batches()[1], output_router_logits=False)
    return (
        output.loss.detach(),
        output[1].detach(),
        model.model.layers[0].mlp.gate.weight.grad,
    )


def test_a_model_that_is_called_directly_has_transformers_balancing_loss(ranks):
    assert_close(list(ranks("3", called_directly)), [called_directly(None)] * 3)


def test_jitter_depends_on_neither_layout_nor_mode(ranks):
    shape = BALANCED | {"router_jitter_noise": 0.3}
    alone = ranks("1", seeded, shape)
    assert_alike(ranks("3,2", seeded, shape, micro_batch=2), alone, shape)
    assert_alike(ranks("2", seeded, shape, modes=LEAN), alone, shape)
    assert ranks("1", seeded, BALANCED)[0].results[0].loss != alone[0].results[0].loss


def test_a_balancing_loss_that_would_be_wrong_is_refused_and_keeps_no_activation():
    job, model = ntp_ext.init(device="cpu"), tiny_model(**BALANCED)

    def replicated(model, job, _):
        recipe = vocabulary_recipe(model, job, "model.layers")
        return recipe._replace(replicated=["model.layers", "model.norm"])

    with pytest.raises(ValueError, match="balancing loss would be lost"):
        ntp_ext.parallelize(model, job, recipe=replicated)
    ntp_ext.parallelize(model, job)
    twice = {"loss_fn": lambda m, batch: m(**batch).loss + m(**batch).loss, "count_fn": len}
    with pytest.raises(ValueError, match="only once"):
        ntp_ext.Trainer(model, torch.optim.SGD(model.parameters()), job, **twice).step(batches()[0])
    assert not any(layer.mlp.routing for layer in model.model.layers)


def test_lost_experts_and_their_moments_come_back_after_a_death_and_a_join(ranks_on_each_backend):
    outcomes = survive(
        *(ranks_on_each_backend, "4,4", "4,3", Fault(5, 2, "backward"), Fault(6, 5)),
        **{"shape": MIXTRAL, "joins": [3], "modes": LEAN},
    )
    held = [{name: local for name, _, _, local in each.held} for each in outcomes[4:]]
    assert sorted(len(each["model.layers.0.mlp.experts.down_proj"]) for each in held) == [2, 3, 3]


def test_a_checkpoint_resumes_at_another_layout(ranks, tmp_path):
    data, options = batches(steps=5), {"shape": FAMILIES["qwen2_moe"]}
    options["checkpoints"] = ntp_ext.Checkpoints(tmp_path, every=3)
    ranks("4", train, data[:3], **options)
    outcomes = ranks("3,2", train, data, **options)
    assert [result.step for result in outcomes[0].results] == [4, 5]
    assert_as_if_nothing_happened(outcomes, data, options["shape"])


def load_and_save(job, source, target):
    ntp_ext.from_pretrained(source, job).save_pretrained(target)


@pytest.mark.parametrize("family", FAMILIES)
def test_files_with_a_matrix_for_each_expert_load_and_so_does_the_export(ranks, tmp_path, family):
    (plain := tiny_model(**FAMILIES[family])).save_pretrained(tmp_path / "a", max_shard_size="4KB")
    ranks("3", load_and_save, tmp_path / "a", tmp_path / "b")
    ranks("2", load_and_save, tmp_path / "b", tmp_path / "c")
    assert_loads_as(tmp_path / "c", plain)
    published = {k: v for f in tmp_path.glob("a/*.safetensors") for k, v in load_file(f).items()}
    assert_close(load_file(tmp_path / "c/model.safetensors"), published, rtol=0, atol=0)


def test_a_missing_expert_is_refused_by_name(tmp_path):
    job, file = ntp_ext.init(device="cpu"), tmp_path / "model.safetensors"
    tiny_model(**MIXTRAL).save_pretrained(tmp_path)
    save_file({k: v for k, v in load_file(file).items() if ".experts.5.w3" not in k}, file)
    with pytest.raises(ValueError, match=r"lacks a part of expert 5 in .*gate_up_proj"):
        ntp_ext.from_pretrained(tmp_path, job)


def test_bf16_stays_near_one_process(ranks_on_each_backend):
    """With all experts chosen, so that rounding cannot change a choice."""
    shape = MIXTRAL | {"num_local_experts": 4, "num_experts_per_tok": 4, "ffn": 16}
    options = {"compute_dtype": torch.bfloat16, "modes": LEAN}
    (results, _, _), *_ = ranks_on_each_backend(
        "3,1", train_sharded, shape, batches(), "sgd", **options
    )
    figures = [figure for result in results for figure in (result.loss, result.grad_norm)]
    assert figures == pytest.approx(train_whole(tiny_model(**shape), batches()), rel=2**-5)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("inputs", "outputs"), [(16, 8), (16, 7), (3, 8)])
@pytest.mark.parametrize("sizes", [[3, 0, 6, 1], [0, 0], []], ids=str)
def test_the_grouped_product_takes_any_sizes(device, dtype, inputs, outputs, sizes):
    def small_integers(*shape):  # whose products and sums are exact
        return torch.randint(-2, 3, shape, device=device).to(dtype).requires_grad_()

    rows, weights = small_integers(sum(sizes), inputs), small_integers(len(sizes), outputs, inputs)
    groups = torch.tensor(sizes, dtype=torch.long)
    expected = (weights[torch.repeat_interleave(groups).to(device)] * rows[:, None]).sum(-1)
    result, upstream = grouped_product(rows, weights.mT, groups), small_integers(*expected.shape)
    assert torch.equal(result, expected)
    gradients = (
        torch.autograd.grad(each, (rows, weights), upstream) for each in (result, expected)
    )
    assert_close(*gradients, rtol=0, atol=0)
