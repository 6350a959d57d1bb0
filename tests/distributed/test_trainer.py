"""The Trainer's weighting, skipping and refusals. Functions without `test_` run on the ranks."""

import math

import pytest
import torch
import transformers
from oracle import IGNORED, batches, check_parity, tiny_model
from torch import nn

import ntp_ext
from ntp_ext import Trainer, parallelize
from ntp_ext.cli.training.settings import OptimizerSettings
from ntp_ext.cli.training.trainer import make_optimizer
from ntp_ext.comm import Refusal
from ntp_ext.elastic.optimizers import ELEMENTWISE
from ntp_ext.models.families import RECIPES


def weighted(job):
    model = nn.ParameterList([torch.ones(())])
    trainer = Trainer(
        model,
        torch.optim.SGD(model.parameters(), lr=1),
        job,
        loss_fn=lambda model, batch: (model[0] * batch["losses"]).sum(),
        count_fn=lambda batch: batch["losses"].count_nonzero(),
    )
    result = trainer.step({"losses": torch.tensor([[1.0] * 6, [3, 3, 0, 0, 0, 0]])})
    return result.samples, result.loss, model[0].grad.item()


def test_replicas_weigh_by_their_tokens(ranks):
    assert ranks("2,2", weighted) == [((1, 1), 1.5, 1.5)] * 4


def test_a_replica_without_labels_adds_nothing(ranks):
    (batch,) = batches(steps=1, samples=2, length=6)
    batch["labels"] = torch.stack([batch["input_ids"][0], torch.full((6,), IGNORED)])
    both = check_parity(ranks, "2,2", data=[batch])[0][0][0]
    alone = check_parity(ranks, "2", data=[{k: v[:1] for k, v in batch.items()}])[0][0][0]
    assert both.tokens == 5
    assert (both.loss, both.grad_norm) == pytest.approx((alone.loss, alone.grad_norm))


def around_a_bad_step(job, fault):
    """Two good steps, with `fault` between them."""
    model = parallelize(tiny_model(), job)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    trainer = Trainer(model, optimizer, job, max_grad_norm=1.0, lr_scheduler=schedule)
    first, bad, last = batches()
    results = [trainer.step(first)]
    if fault == "no labels":
        results.append(trainer.step(bad | {"labels": torch.full_like(bad["labels"], IGNORED)}))
    elif fault is not None:
        weight = model.model.layers[0].mlp.up_proj.weight
        with weight.register_hook(lambda grad: grad + (fault if job.rank == 4 else 0)):
            results.append(trainer.step(bad))
    results.append(trainer.step(last))
    return results, ntp_ext.full_state_dict(model, job)


@pytest.mark.parametrize("fault", ["no labels", math.inf, math.nan])
def test_all_ranks_skip_a_bad_step_without_a_trace(ranks, fault):
    (_, expected), *_ = ranks("3,2", around_a_bad_step, None)
    for results, weights in ranks("3,2", around_a_bad_step, fault):
        reason = "no labelled tokens" if fault == "no labels" else "non-finite gradient"
        assert [(r.step, r.skipped) for r in results] == [(1, None), (2, reason), (3, None)]
        assert math.isfinite(results[1].loss)
        torch.testing.assert_close(weights, expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ELEMENTWISE, ids=lambda kind: kind.__name__)
def test_accepted_optimizers_give_the_same_bits_on_any_shards(kind, device):
    torch.manual_seed(0)
    whole = torch.randn(7 * 100, device=device, requires_grad=True)
    shards = [part.clone().requires_grad_() for part in whole.detach().split(7)]
    options = {} if kind is torch.optim.Rprop else {"weight_decay": 0.1}
    optimizers = kind([whole], lr=0.01, **options), kind(shards, lr=0.01, **options)
    for _ in range(8):
        whole.grad = torch.randn_like(whole)
        for shard, gradient in zip(shards, whole.grad.split(7), strict=True):
            shard.grad = gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert torch.equal(whole, torch.cat(shards))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes", [[7] * 100, [0, 1, 4, 65536, 3, 131073, 6, 0]], ids=["odd", "any"]
)
def test_fused_adamw_gives_the_same_bits_on_any_shards_of_a_gpu(sizes):
    """Its kernel has one path for whole, aligned vectors, and another for the rest."""
    torch.manual_seed(0)
    whole = torch.randn(-(-sum(sizes) // 4) * 4, device="cuda", requires_grad=True)
    sizes = [*sizes, len(whole) - sum(sizes)]
    shards = [part.clone().requires_grad_() for part in whole.detach().split(sizes)]
    optimizers = [torch.optim.AdamW(each, lr=0.01, fused=True) for each in ([whole], shards)]
    for _ in range(8):
        whole.grad = torch.randn_like(whole)
        for shard, gradient in zip(shards, whole.grad.split(sizes), strict=True):
            shard.grad = gradient  # a view at any offset, as in a bucket
        for optimizer in optimizers:
            optimizer.step()
    assert torch.equal(whole, torch.cat(shards))


@pytest.mark.parametrize(
    ("name", "device", "fused"),
    [("adamw", "cuda", True), ("adamw", "cpu", None), ("sgd", "cuda", None)],
)
def test_the_commands_adamw_is_fused_on_a_gpu(name, device, fused):
    settings = OptimizerSettings(
        optimizer=name, lr=0.1, weight_decay=None, decay_norms_and_biases=True
    )
    optimizer = make_optimizer(settings, nn.Linear(1, 1), torch.device(device))
    assert optimizer.defaults["fused"] is fused


@pytest.mark.parametrize("family", RECIPES)
def test_the_command_spares_from_decay_what_transformers_does(family):
    settings = OptimizerSettings(
        optimizer="adamw", lr=0.1, weight_decay=0.2, decay_norms_and_biases=False
    )
    plain = tiny_model(family)
    expected = set(transformers.Trainer.get_decay_parameter_names(None, plain))
    with ntp_ext.init(device="cpu") as job:
        model = ntp_ext.parallelize(plain, job)
        groups = make_optimizer(settings, model, job.device).param_groups
    decay = {parameter: group["weight_decay"] for group in groups for parameter in group["params"]}
    for name, parameter in model.named_parameters():
        assert decay[parameter] == 0.2 * (name in expected), name


class Custom(torch.optim.SGD):
    """Could do anything in its step."""


@pytest.fixture
def alone():
    job = ntp_ext.init(device="cpu")
    return job, parallelize(tiny_model(), job)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda model: torch.optim.Adafactor(model.parameters()), "Adafactor is not known"),
        (lambda model: ntp_ext.ChainedOptimizer(Custom(model.parameters())), "Custom is not known"),
        (lambda model: [torch.optim.SGD(model.parameters())], "join several in a Chained"),
        (lambda model: torch.optim.LBFGS(model.parameters()), "LBFGS is not known"),
        (lambda model: Custom(model.parameters()), "assume_elementwise"),
        (lambda model: torch.optim.AdamW(model.parameters(), fused=True), "fused optimizer on CPU"),
        (lambda model: torch.optim.SGD(model.bfloat16().parameters()), "keep weights in float32"),
        (lambda model: torch.optim.SGD(tiny_model().parameters()), "create it after parallelize"),
    ],
)
def test_optimizers_that_would_differ_on_shards_are_refused(alone, make, message):
    job, model = alone
    with pytest.raises(ValueError, match=message):
        Trainer(model, make(model), job)


def test_a_user_can_vouch_for_an_optimizer(alone):
    job, model = alone
    trainer = Trainer(model, Custom(model.parameters(), lr=0.1), job, assume_elementwise=True)
    assert trainer.step(batches()[0]).loss > trainer.step(batches()[0]).loss


@pytest.mark.parametrize(
    "options",
    [
        {"max_grad_norm": 0},
        {"max_grad_norm": math.nan},
        {"micro_batch": 0},
        {"compute_dtype": torch.float16},
        {"speeds": [1, 1]},
        {"speeds": [0]},
        {"loss_fn": print},
    ],
    ids=str,
)
def test_bad_settings_are_refused_by_name(alone, options):
    job, model = alone
    with pytest.raises(ValueError, match=next(iter(options))):
        Trainer(model, torch.optim.SGD(model.parameters()), job, **options)


TOKENS = torch.tensor([[1, 2, 3], [4, 5, 6]])


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (
            {"input_ids": TOKENS * 4},
            "sample 1 has 24 in its input_ids, outside the vocabulary of 23",
        ),
        ({"input_ids": TOKENS, "labels": -TOKENS}, "sample 0 has -2 in its labels"),
        ({"input_ids": TOKENS, "labels": TOKENS[:1]}, "one number of samples"),
        ({"input_ids": TOKENS[0]}, r"\[samples, length\]"),
        ({"input_ids": TOKENS.tolist()}, "must be a tensor"),
        ({"tokens": TOKENS}, "needs input_ids"),
    ],
)
def test_bad_batches_are_refused(alone, batch, message):
    job, model = alone
    with pytest.raises(ValueError, match=message):
        Trainer(model, torch.optim.SGD(model.parameters()), job).step(batch)


def test_without_labels_every_token_but_padding_is_a_target(alone):
    job, model = alone
    trainer = Trainer(model, torch.optim.SGD(model.parameters()), job)
    assert trainer.step({"input_ids": TOKENS}).tokens == 4
    mask = torch.tensor([[1, 1, 0], [0, 1, 1]])
    assert trainer.step({"input_ids": TOKENS, "attention_mask": mask}).tokens == 2


def test_a_step_trains_in_training_mode_and_says_when_an_earlier_one_broke(alone):
    job, model = alone
    trainer = Trainer(model, torch.optim.SGD(model.parameters()), job)
    model.eval()
    with model.model.norm.weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        trainer.step(batches()[0])
    assert model.training
    with pytest.raises(RuntimeError, match="earlier step failed midway"):
        trainer.step(batches()[0])


def disagree(job, on):
    odd = job.rank == 2
    model = parallelize(tiny_model(), job)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.5 * (odd and on == "momentum"))
    trainer = Trainer(model, optimizer, job, max_grad_norm=1 + (odd and on == "max_grad_norm"))
    optimizer.param_groups[0]["lr"] += odd and on == "the learning rate"
    trainer.step(batches()[odd and on == "the batch"])


@pytest.mark.parametrize("on", ["momentum", "max_grad_norm", "the learning rate", "the batch"])
def test_ranks_that_disagree_are_refused(ranks, on):
    with pytest.raises(Refusal, match=f"ranks disagree on {on}"):
        ranks("2,1", disagree, on)
