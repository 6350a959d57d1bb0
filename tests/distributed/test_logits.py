"""Losses of one's own: functions of split logits, whole logits, and the warning between them."""

import copy
import io
import re
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from faults import kill
from host_syncs import places_of_syncs
from oracle import IGNORED, assert_same_update, batches, tiny_model
from torch.testing import assert_close

import ntp_ext
from ntp_ext import Axis
from ntp_ext.comm import gather_from_shards
from ntp_ext.layers.partial import Alarm, marked

MANUAL = Path(__file__).parents[2] / "docs/library.md"


def by_ntp_ext(logits, target, *where):
    log_softmax = ntp_ext.vocab_parallel_log_softmax(logits, *where)
    return {
        "logsumexp": ntp_ext.vocab_parallel_logsumexp(logits, *where),
        "log_probs": ntp_ext.vocab_parallel_log_probs(logits, target, *where),
        "entropy": ntp_ext.vocab_parallel_entropy(logits, *where),
        "argmax": ntp_ext.vocab_parallel_argmax(logits, *where),
        "sum": ntp_ext.vocab_parallel_sum(log_softmax.exp().square(), *where),
        "log_softmax": log_softmax,
    }


def by_torch(logits, target):
    logits = logits.float()
    log_softmax = logits.log_softmax(-1)
    return {
        "logsumexp": logits.logsumexp(-1),
        "log_probs": -F.cross_entropy(logits.movedim(-1, 1), target, reduction="none"),
        "entropy": -(log_softmax.exp() * log_softmax.clamp(min=-1e4)).sum(-1),
        "argmax": logits.argmax(-1),
        "sum": logits.softmax(-1).square().sum(-1),
        "log_softmax": log_softmax,
    }


def awkward_logits(size):
    """Each token is the target of an ordinary row, of one with ties, and of ones with bans."""
    logits, only = torch.randn(5, size, size) * 3, torch.eye(size, dtype=torch.bool)
    logits[1] = torch.ones(size, size).triu()
    logits[2].masked_fill_(~only, -torch.inf)
    logits[3].masked_fill_(~(only | only.flip(0)), torch.finfo(torch.bfloat16).min)
    logits[4] += 500
    target = torch.arange(size).repeat(5, 1)
    target[0, 0] = target[2, -1] = IGNORED
    return logits, target


def compare_functions(job):
    for axis in Axis(11), Axis(7, block=3, rotation=1), Axis(2, rotation=1):
        span, device = axis.spans(job.degree)[job.shard], job.device
        own = ..., slice(span.start, span.stop)
        for dtype in torch.float32, torch.bfloat16:
            whole, target = awkward_logits(axis.size)
            whole = whole.to(dtype).requires_grad_()
            part = whole.detach()[own].to(device).requires_grad_()
            with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
                results = by_ntp_ext(part, target.to(device), axis, job)
            for name, expected in by_torch(whole, target).items():
                mine = own if name == "log_softmax" else ...
                assert_close(results[name].cpu(), expected[mine], msg=f"{name} {axis} {dtype}")
                if name != "argmax":
                    upstream = torch.rand(expected.shape)
                    ours = results[name], part, upstream[mine].to(device)
                    (gradient,) = torch.autograd.grad(*ours, retain_graph=True)
                    (wanted,) = torch.autograd.grad(expected, whole, upstream, retain_graph=True)
                    # torch's own logsumexp loses digits in the gradient of the row at 500.
                    if name == "logsumexp":
                        wanted = (whole.float().softmax(-1) * upstream[..., None]).to(dtype)
                    assert_close(gradient.cpu(), wanted[own], msg=f"{name} {axis} {dtype}")
    nothing = torch.full((1, len(span)), -torch.inf, device=device)
    assert ntp_ext.vocab_parallel_logsumexp(nothing, axis, job).isneginf()
    assert ntp_ext.vocab_parallel_argmax(nothing, axis, job) == 0
    return len(span)


def test_each_function_and_its_gradient_are_torchs(ranks_on_each_backend):
    assert ranks_on_each_backend("3,1", compare_functions) == [1, 0, 1, 2]


def test_logits_that_are_not_this_ranks_part_are_refused():
    with pytest.raises(ValueError, match=r"expected logits of shape \(2, 5\).*model.vocabulary"):
        ntp_ext.vocab_parallel_logsumexp(torch.zeros(2, 4), 5, ntp_ext.init(device="cpu"))


def test_entropy_keeps_no_copy_of_the_logits_and_compiles_whole():
    job, logits = ntp_ext.init(device="cpu"), torch.randn(3, 5, requires_grad=True)
    entropy = ntp_ext.vocab_parallel_entropy(logits, 5, job)
    (kept,) = [each for each in entropy.grad_fn.saved_tensors if each.shape == logits.shape]
    assert kept.data_ptr() == logits.data_ptr()
    compiled = torch.compile(ntp_ext.vocab_parallel_entropy, backend="aot_eager", fullgraph=True)
    results = entropy, compiled(logits, Axis(5), job)
    assert_close(*(torch.autograd.grad(each.square().sum(), logits) for each in results))


def pairs():
    return [{k: v.view(5, 2, -1) for k, v in each.items()} for each in batches(samples=10)]


def plain_z_loss(model, batch):
    logits, targets = model(batch["input_ids"]).logits[:, :-1], batch["labels"][:, 1:]
    z_loss = logits.logsumexp(-1)[targets != IGNORED].square().mean()
    return F.cross_entropy(logits.transpose(1, 2), targets) + 1e-4 * z_loss


def plain_dpo_loss(model, batch):
    def score(model, side):
        logits = model(batch["input_ids"][:, side]).logits[:, :-1].transpose(1, 2)
        return -F.cross_entropy(logits, batch["labels"][:, side, 1:], reduction="none").sum(-1)

    reference = tiny_model().requires_grad_(False)
    chosen, rejected = (score(model, side) - score(reference, side) for side in (0, 1))
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


RECIPES = {"with_z_loss": (batches, plain_z_loss), "dpo_loss": (pairs, plain_dpo_loss)}


def from_the_manual(job, name):
    blocks = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    (code,) = [block for block in blocks if f"def {name}(" in block]
    model = ntp_ext.parallelize(tiny_model(), job, sequence_parallel=True, recompute=True)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    names = {"torch": torch, "F": F, "ntp_ext": ntp_ext, "job": job, "batches": RECIPES[name][0]()}
    warnings.filterwarnings("error", ".*whole_logits")
    exec(code, names := names | {"copy": copy, "model": model, "optimizer": optimizer})
    for result in names["trainer"].run(names["batches"]):
        losses.append(result.loss)
        if job.worker == 1:
            kill(job)
    return str(job.layout), losses, job.retry(lambda: ntp_ext.full_state_dict(model, job))


@pytest.mark.parametrize("name", RECIPES)
def test_the_manuals_losses_train_as_one_process_does_through_a_death(ranks_on_each_device, name):
    layout, losses, weights = ranks_on_each_device("3,1", from_the_manual, name)[0]
    (data, loss_of), plain, expected = RECIPES[name], tiny_model(), []
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.5)
    for batch in data():
        optimizer.zero_grad()
        (loss := loss_of(plain, batch)).backward()
        optimizer.step()
        expected.append(loss.item())
    assert layout == "2,1"
    assert losses == pytest.approx(expected, rel=1e-5)
    assert_same_update(weights, plain.state_dict(), tiny_model().state_dict())


def train_on_whole_logits(job):
    shape = {"family": "gemma2", "final_logit_softcapping": 2.0}
    model = tiny_model(**shape)
    start, (batch,) = copy.deepcopy(model.state_dict()), batches(steps=1)

    def loss_fn(model, batch):
        output = model(**batch, num_items_in_batch=1)
        return output.loss + output.logits.logsumexp(-1).square().sum()

    if job is None:
        (loss := loss_fn(model, batch) / 7).backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        return loss.item(), model.state_dict(), start
    warnings.filterwarnings("error", ".*whole_logits")
    ntp_ext.parallelize(model, job, whole_logits=True, sequence_parallel=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    options = {"loss_fn": loss_fn, "count_fn": lambda batch: len(batch["labels"])}
    loss = ntp_ext.Trainer(model, optimizer, job, **options).step(batch).loss
    return loss, ntp_ext.full_state_dict(model, job)


def test_whole_logits_serve_torchs_functions_and_the_models_own_loss(ranks_on_each_device):
    expected_loss, expected, start = train_on_whole_logits(None)
    loss, weights = ranks_on_each_device("3,1", train_on_whole_logits)[0]
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert_same_update(weights, expected, start)


def every_function(model, batch, job):
    logits = model(batch["input_ids"]).logits.float()[:, :-1] / 2
    results = by_ntp_ext(logits, batch["labels"][:, 1:], model.vocabulary, job)
    return sum(result.sum() for name, result in results.items() if name != "log_softmax")


def count_syncs(job):
    options = {"loss_fn": lambda *both: every_function(*both, job), "count_fn": len}
    return places_of_syncs(job, tiny_model(layers=1), batches(steps=1, samples=2), **options)[0]


def test_no_function_makes_the_host_wait(ranks_on_each_device):
    assert [len(places) for places in ranks_on_each_device("2", count_syncs)] == [4, 4]


def warnings_of(action, *arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action(*arguments)
    return [each for each in caught if "whole_logits=True" in str(each.message)]


TARGET = torch.zeros(4, 4, dtype=torch.long)
WRONG = """x.logsumexp(-1); torch.logsumexp(x, dim=2); x.log_softmax(-1); F.softmax(x / 0.7, dim=-1)
torch.special.log_softmax(x, -1); x.argmax(-1); x.float()[:, :-1].max(-1); x.topk(4); x.sort()
x.view(-1, 4).amax(1); x.flatten().sum(); x.mean(); x.square().sum((1, 2)); x.cumsum(-1)
x.transpose(1, 2).contiguous().softmax(1); x.permute(2, 0, 1)[:, 0].sum(0); x.mT.sum(1)
F.cross_entropy(x.flatten(0, 1), TARGET.flatten()); x.gather(-1, TARGET[..., None])
x[TARGET == 0].softmax(1); x[..., 2]; x[0, torch.arange(4), TARGET[0]]; x[..., :2]
x.chunk(2)[1].double().detach().clone().std(-1); torch.cat([x, x]).logsumexp(-1)
(1 - x).mul_(2).norm(dim=-1); torch.linalg.vector_norm(x, dim=-1); x[:2, :3] @ torch.ones(4, 3)
torch.distributions.Categorical(logits=x); x[0].exp().multinomial(1); (x > 0).sum(-1)
x.__setitem__((..., 0), 0); torch.where(TARGET[..., None] == 0, x, 0).sum(-1)"""
RIGHT = """x.float() / 2; x[:, :-1]; x[0]; x[:, -1, :]; x[TARGET == 0]; x[None, ..., :]; x.sum(1)
x.mean((0, 1)); x.softmax(1); x.transpose(1, 2).sum(-1); x.reshape(-1, 4).sum(0); x.unbind(1)
x.isfinite().all(); torch.max(x, x); x.new_zeros(3).sum(); torch.ones(3).to(x).sum(); repr(x)
x.tolist(); x.shape.numel(); x.grad; x.gather(1, TARGET[..., None].expand(4, 4, 4))
copy.deepcopy(x); x.size().numel()"""


@pytest.mark.parametrize(("expressions", "count"), [(WRONG, 1), (RIGHT, 0)], ids=["wrong", "right"])
def test_only_what_runs_over_the_vocabulary_warns(device, expressions, count):
    """All dimensions have one size, so that a result's shape does not give the answer away."""
    for expression in re.split("; |\n", expressions):
        x = marked(torch.randn(4, 4, 4, device=device), Alarm())
        names = globals() | {"x": x, "TARGET": TARGET.to(device)}
        with torch.device(device):
            assert len(warnings_of(eval, expression, names)) == count, expression


def test_marked_logits_are_saved_as_a_plain_tensor():
    torch.save(marked(torch.ones(2), Alarm()), file := io.BytesIO())
    assert type(torch.load(io.BytesIO(file.getvalue()), weights_only=True)) is torch.Tensor


def warned(job):
    model = ntp_ext.parallelize(tiny_model("gemma2", layers=1), job)
    batch = {name: tensor.to(job.device) for name, tensor in batches()[0].items()}
    widths = [len(span) for span in model.vocabulary.spans(job.degree)]

    def rightly():
        output = model(**batch)
        whole = gather_from_shards(output.logits, widths, job)
        (output.loss + whole.logsumexp(-1).sum() + every_function(model, batch, job)).backward()

    def wrongly():
        for _ in range(2):
            logits = model(**batch, return_dict=False)[1]
            ntp_ext.vocab_parallel_log_softmax(logits, model.vocabulary, job).sum(-1)
            logits.argmax(-1)

    return [[(w.filename, str(w.message)[:3]) for w in warnings_of(f)] for f in (rightly, wrongly)]


def test_a_model_warns_once_at_the_users_line_and_only_if_it_is_split(ranks_on_each_device):
    once = [[], [(__file__, "sum")]]
    assert ranks_on_each_device("2,1", warned) == [once, once, [[], []]]


def compiled(job):
    model = ntp_ext.parallelize(tiny_model(layers=1), job)
    batch = {name: tensor.to(job.device) for name, tensor in batches()[0].items()}

    def right(logits):
        results = by_ntp_ext(logits[:, :-1] / 2, batch["labels"][:, 1:], model.vocabulary, job)
        return sum(result.sum() for name, result in results.items() if name != "log_softmax")

    def run(forward, function):
        loss = function(forward(**batch).logits)
        return [loss, *torch.autograd.grad(loss, list(model.parameters()))]

    def compare(forward, function):
        assert_close(run(forward, trace(function)), run(model, function))

    def trace(function):
        return torch.compile(function, fullgraph=True, backend="aot_eager")

    wrong = trace(lambda logits: logits.float().logsumexp(-1).sum())
    return len(warnings_of(compare, trace(model), right)), len(warnings_of(run, model, wrong))


@pytest.mark.slow
def test_the_model_and_a_loss_compile_whole_and_still_warn(ranks_on_each_device):
    assert ranks_on_each_device("2", compiled, timeout=400) == [(0, 1)] * 2
