"""Replicas of several stages, against one process."""

import copy
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from oracle import (
    assert_same_update,
    batches,
    check_parity,
    make_optimizer,
    tiny_model,
    train_sharded,
    train_whole,
)
from test_experts import FAMILIES as MIXTURES
from test_families import FAMILIES, LEAN, shape_and_modes
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import ntp_ext
from ntp_ext.comm import JobFailure, Refusal
from ntp_ext.models.weights import SavedWeights
from ntp_ext.pipeline.gates import Handoff
from ntp_ext.reshard.executor import SyncExecutor
from ntp_ext.train.objective import causal_lm_loss, count_targets

TIED = {"layers": 5, "q": 6, "hidden": 24, "tie_word_embeddings": True}
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("tp", "interleave", "options"),
    [
        ("2/1,1/2/1,1", 1, {"micro_batch": 1}),
        pytest.param("1/2,1/1,1", 2, {"micro_batch": 1, "modes": LEAN}, marks=slow),
        pytest.param("2/2,2/2", 1, {}, marks=slow),
    ],
)
def test_stages_equal_one_process(ranks_on_each_backend, tp, interleave, options):
    check_parity(ranks_on_each_backend, tp, TIED, interleave=interleave, **options)


@slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_can_be_cut(ranks, family):
    """Gemma 2's layers differ, so each stage must build the masks of its own."""
    data, case = batches(steps=2), shape_and_modes(family, LEAN)
    data[1]["attention_mask"] = (torch.arange(9) >= torch.arange(7)[:, None] % 3).long()
    data[1]["labels"][:, :3] = -100
    check_parity(ranks, "1/2/1", case["shape"] | {"layers": 3}, data, modes=case["modes"])


@slow
@pytest.mark.parametrize("family", MIXTURES)
def test_a_mixture_can_be_cut(ranks, family):
    (results, *_), *_ = check_parity(ranks, "3/2", MIXTURES[family])
    assert len(results[0].replicas[0].expert_load) == 5


@slow
@pytest.mark.parametrize("interleave", [1, 2])
def test_a_replica_may_have_any_number_of_micro_batches(ranks, interleave):
    data = [batches(steps=1, samples=samples)[0] for samples in (1, 2, 3, 5, 11)]
    outcomes = check_parity(ranks, "1/1,1/1", TIED, data, micro_batch=1, interleave=interleave)
    assert [result.samples for result in outcomes[0][0]][:3] == [(1, 0), (1, 1), (2, 1)]


@slow
def test_fewer_tokens_than_ranks_cross_a_cut(ranks):
    check_parity(ranks, "3/1/3", TIED, batches(length=2), modes=LEAN)


@slow
@pytest.mark.parametrize("stage", ["first", "last"])
def test_a_stage_may_be_frozen(ranks, stage):
    parts = ("embed", ".0.") if stage == "first" else (".1.", "model.norm", "lm_head")
    names = [name for name, _ in tiny_model().named_parameters()]
    frozen = [name for name in names if any(part in name for part in parts)]
    check_parity(ranks, "1/2,1/1", frozen=frozen, optimizer="adamw")


@slow
def test_a_tied_embedding_may_be_all_that_trains(ranks_on_each_backend):
    frozen = [name for name, _ in tiny_model(**TIED).named_parameters() if "embed" not in name]
    check_parity(ranks_on_each_backend, "1/1", TIED, frozen=frozen, timeout=20)


@slow
def test_compiled_stages_equal_one_process(ranks_on_each_device):
    options = {"modes": {"compile": True}, "timeout": 300, "micro_batch": 4}
    check_parity(ranks_on_each_device, "1/1", data=batches(samples=8, steps=2), **options)


@slow
def test_a_cut_changes_no_bit_in_bf16(ranks_on_each_device):
    options = {"compute_dtype": torch.bfloat16, "micro_batch": 2}
    (whole, *_), (cut, *_) = (
        ranks_on_each_device(tp, train_sharded, {}, batches(steps=1), "sgd", **options)[0]
        for tp in ("2", "2/2")
    )
    assert cut[0].loss == whole[0].loss
    assert cut[0].grad_norm == pytest.approx(whole[0].grad_norm, rel=1e-6)


def train_with_unused_weights(job):
    model = ntp_ext.parallelize(tiny_model(layers=6), job, stages=False)
    for block in model.model.layers:
        block.unused = nn.Parameter(torch.ones(3, device=job.device))
    ntp_ext.cut_into_stages(model, model.model.layers, job)
    options = {"micro_batch": 1, "reshard": {"bucket_bytes": 1024}, "on_change": pytest.fail}
    trainer = ntp_ext.Trainer(model, make_optimizer("sgd", model), job, **options)
    return trainer.step(batches(samples=9)[0]).grad_norm


@slow
def test_rounds_never_wait_for_a_pass_that_queues_behind_them(ranks_on_each_backend):
    """The stand-in for NCCL runs one operation at a time, which is the worst that a GPU can do."""
    _, norm = train_whole(tiny_model(layers=6), batches(samples=9)[:1])
    norms = ranks_on_each_backend(
        "1/1/1,1/1,1", train_with_unused_weights, interleave=2, timeout=30
    )
    assert norms == [pytest.approx(norm, rel=1e-4)] * 6


def watch_a_step(job):
    """The bytes sent to each rank of another stage, and the rounds released before the end."""
    model, sent, early = ntp_ext.parallelize(tiny_model(layers=8), job), {}, []
    scheduler = ntp_ext.ReshardScheduler(model, job, bucket_bytes=1024)
    exchange, drain = job.pipeline.exchange, SyncExecutor.drain

    def note(sends, receives):
        for peer, tensor in sends:
            sent[peer] = sent.get(peer, 0) + tensor.numel()
        exchange(sends, receives)

    def note_drain(executor):
        own = [
            index
            for index, route in enumerate(scheduler._plan.routes)
            if route.numel and index < executor.released
        ]
        early.append(len(own) / sum(bool(route.numel) for route in scheduler._plan.routes))
        return drain(executor)

    with (
        patch.object(job.pipeline, "exchange", note),
        patch.object(SyncExecutor, "drain", note_drain),
    ):
        tokens = torch.zeros(2, 1, 6, dtype=torch.int64)
        ntp_ext.forward_backward(lambda x: model(x, labels=x).loss, tokens, job, scheduler)
        scheduler.finish()
    return sent, early[0]


@slow
def test_every_rank_sends_a_slice_and_the_sync_starts_in_backward(ranks):
    sent, early = zip(*ranks("3/2,1/1", watch_a_step), strict=True)
    # Two micro-batches of 96 elements, in thirds one way and in halves the other.
    assert sent[:5] == ({3: 64}, {3: 32, 4: 32}, {4: 64}, {0: 64, 1: 32}, {1: 32, 2: 64})
    assert min(early) > 0.8


def load_and_save(job, folder):
    read, names = SavedWeights.read, set()

    def note(saved, tied):
        names.update(tied)
        return read(saved, tied)

    with patch.object(SavedWeights, "read", note):
        model = ntp_ext.from_pretrained(folder / "start", job)
    assert names == {n for n, p in model.named_parameters(remove_duplicate=False) if p.numel()}
    state = ntp_ext.full_state_dict(model, job)
    ntp_ext.load_full_state_dict(model, job, {name: 2 * each for name, each in state.items()})
    model.save_pretrained(folder / "doubled")
    return names


@slow
def test_a_rank_reads_only_its_own_layers_and_the_export_has_them_all(ranks, tmp_path):
    start = tiny_model(**TIED)
    start.save_pretrained(tmp_path / "start")
    first, middle, _, last = ranks("1/2/1", load_and_save, tmp_path)
    assert first & last == {"model.embed_tokens.weight", "lm_head.weight"}
    assert not middle & (first | last) and "model.norm.weight" in last - first
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "doubled").state_dict()
    assert_close(saved, {name: 2 * each for name, each in start.state_dict().items()})


def evaluate(job):
    model = ntp_ext.parallelize(tiny_model(**TIED), job)
    trainer = ntp_ext.Trainer(model, make_optimizer("sgd", model), job, micro_batch=1)
    return trainer.evaluate(batches(steps=1))


@slow
def test_evaluation_goes_through_the_stages(ranks):
    loss, _ = train_whole(tiny_model(**TIED), batches(steps=1))
    assert ranks("2/1,1/1", evaluate, interleave=2) == [pytest.approx(loss, rel=1e-5)] * 5


def train_on_shuffled_rows(job):
    """The order of the rows changes nothing, unless the stages draw different ones."""

    def loss_fn(model, batch):
        order = torch.randperm(len(batch["labels"]), device=job.device)
        return causal_lm_loss(model, {name: tensor[order] for name, tensor in batch.items()})

    model, count = ntp_ext.parallelize(tiny_model(**TIED), job), partial(count_targets, 23, None)
    model.gradient_checkpointing_enable()
    torch.manual_seed(job.rank)
    options = {"loss_fn": loss_fn, "count_fn": count, "micro_batch": 4}
    trainer = ntp_ext.Trainer(model, make_optimizer("sgd", model), job, **options)
    held_out, result = trainer.evaluate(batches(steps=1)), trainer.step(batches()[0])
    return [held_out, result.loss, result.grad_norm]


@slow
def test_all_stages_draw_the_same_noise_for_a_micro_batch(ranks_on_each_device):
    loss, norm = train_whole(tiny_model(**TIED), batches(steps=1))
    for figures in ranks_on_each_device("1/1", train_on_shuffled_rows, interleave=2):
        assert figures == pytest.approx([loss, loss, norm], rel=1e-4)


class Noisy(nn.Linear):
    def __init__(self):
        super().__init__(64, 64)
        self.dropout, self.mask = nn.Dropout(0.5), None

    def forward(self, x):
        self.mask = F.dropout(torch.ones(64)).tolist()
        return self.dropout(self.dropout(super().forward(x)))


def draw_masks(job):
    model = nn.Sequential(Noisy(), Noisy())
    ntp_ext.cut_into_stages(model, model, job)
    with pytest.warns(UserWarning, match="give each use a Dropout of its own"):
        ntp_ext.forward_backward(lambda x: model(x).sum(), [torch.ones(1, 2, 64)], job)
    return model[job.stage].mask


@slow
def test_stages_draw_masks_of_their_own_and_warn_of_those_that_they_cannot_count(ranks):
    first, second = ranks("1/1", draw_masks)
    assert first != second


def distil(job):
    """A loop of one's own, with a teacher. Without a job, in plain transformers."""
    student, teacher = tiny_model(**TIED), tiny_model(layers=3).requires_grad_(False)

    def loss_of(batch):
        wanted = teacher(batch["input_ids"]).logits.softmax(-1).flatten(0, 1)
        logits = student(batch["input_ids"]).logits.flatten(0, 1)
        return F.cross_entropy(logits, wanted, reduction="sum") / 63

    if not job:
        optimizer, losses = make_optimizer("sgd", student), []
        for batch in batches():
            (loss := loss_of(batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append((loss.item(), {"before": 7, "after": 7}))
        return losses, student.state_dict()

    def backward(attempt):
        def counted(batch):
            attempt.record(before=len(batch["input_ids"]))
            loss = loss_of(batch)
            attempt.record(after=len(batch["input_ids"]))
            return loss

        attempt.forward_backward(counted, size=1)

    ntp_ext.parallelize(student, job, whole_logits=True)
    ntp_ext.parallelize(teacher, job, whole_logits=True, stages=False)
    optimizer = make_optimizer("sgd", student)
    elastic = ntp_ext.Elastic(student, optimizer, job, state={"teacher": teacher})
    results = [elastic.step(backward, batches()[index]) for index in elastic.loop(3)]
    return [(each.loss, each.metrics) for each in results], ntp_ext.full_state_dict(student, job)


@slow
def test_a_loop_of_ones_own_counts_each_metric_once(ranks):
    expected_figures, expected = distil(None)
    for figures, weights in ranks("2/1,1/1", distil, interleave=2):
        assert_close(figures, expected_figures, rtol=1e-5, atol=0, check_dtype=False)
        assert_same_update(weights, expected, tiny_model(**TIED).state_dict())


class Own(nn.Module):
    """Has parameters that belong to no block, and code between its blocks."""

    def __init__(self, flaw=""):
        super().__init__()
        torch.manual_seed(0)
        self.flaw = flaw
        self.head, self.scale = nn.Linear(6, 3), nn.Parameter(torch.tensor(0.7))
        self.embedding = nn.Embedding(5, 6)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.ReLU(inplace=index == 2), nn.Linear(6, 6)) for index in range(4)
        )
        self.norm = nn.LayerNorm(6)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, tokens):
        x = first = self.embedding(tokens)
        x = self.norm(x) if self.flaw == "early" else x
        for block in self.blocks:
            x = x + block(x.clone()) if self.flaw == "residual" else block(x) * self.scale
            x = x[:, 1:] if self.flaw == "shape" else x
        if self.flaw == "buffer":
            self.calls += 1
        return self.head(self.norm(x + first if self.flaw == "skip" else x)).square().sum()


def own_gradients(job):
    model, tokens = Own(), torch.arange(24).view(6, 1, 4) % 5
    whole = copy.deepcopy(model)
    (loss := whole(tokens.flatten(0, 1))).backward()
    ntp_ext.cut_into_stages(model, model.blocks, job)
    scheduler = ntp_ext.ReshardScheduler(model, job)
    losses = ntp_ext.forward_backward(model, tokens[job.share(6)], job, scheduler)
    assert bool(losses) == job.is_last_stage
    assert scheduler.finish(sum(losses)).loss == pytest.approx(loss.item(), rel=1e-5)
    held = {name: each.grad for name, each in model.named_parameters() if each.numel()}
    assert_close(held, {name: whole.get_parameter(name).grad for name in held})
    return {name.rpartition(".")[0] for name in held}


def test_a_model_of_ones_own_trains_without_elastic(ranks):
    first, last, whole = ranks("1/1,1", own_gradients, interleave=2)
    assert first == {"", "head", "embedding", "blocks.0.1", "blocks.2.1"}
    assert last == {"", "head", "blocks.1.1", "blocks.3.1", "norm"}
    assert whole == first | last


def misuse(job, flaw):
    model = Own(flaw)
    blocks = {"one": model.blocks[:1], "repeated": [model.blocks[0]] * 2}.get(flaw, model.blocks)
    if flaw != "uncut":
        with job.control.all_or_none("test"):
            ntp_ext.cut_into_stages(model, blocks, job)
    elastic = ntp_ext.Elastic(model, make_optimizer("sgd", model), job)

    def swallowing(tokens):
        try:
            return model(tokens)
        except Handoff:
            return model.scale * 1

    def backward(attempt):
        if flaw == "direct":
            model(*attempt.micro_batches()).backward()
        losses = {"twice": lambda tokens: model(tokens) + model(tokens), "swallowed": swallowing}
        attempt.forward_backward(losses.get(flaw, model))

    for _ in elastic.loop(1):
        elastic.step(backward, torch.zeros(1, 4, dtype=torch.int64))


@slow
@pytest.mark.parametrize(
    ("flaw", "words"),
    [
        ("one", "1 layers, which is too few for 2 stages"),
        ("repeated", "each of which runs once"),
        ("uncut", "call cut_into_stages"),
        ("direct", "call it through attempt.forward_backward"),
        ("twice", "a loss calls one model, once"),
        ("swallowed", "let its exceptions pass"),
        ("residual", "other than as the next block's first argument"),
        ("skip", "other than as the next block's first argument"),
        ("shape", "its first block takes"),
        ("early", "norm.bias is on the last stage"),
        ("buffer", "changes the buffer calls"),
    ],
)
def test_what_would_train_wrongly_is_refused(ranks, flaw, words):
    with pytest.raises((Refusal, JobFailure), match=words):
        ranks("1/1", partial(misuse, flaw=flaw))


def gather_alone(job):
    model = ntp_ext.parallelize(tiny_model(), job)
    trainer = ntp_ext.Trainer(model, make_optimizer("sgd", model), job)
    if job.rank == 0:
        ntp_ext.full_state_dict(model, job)
    trainer.step(batches()[0])


@slow
def test_a_stage_that_gathers_the_model_alone_is_found_out(ranks):
    with pytest.raises(Refusal, match="rank 0 is in full_state_dict and rank 1 is in step 1"):
        ranks("1/1", gather_alone)
