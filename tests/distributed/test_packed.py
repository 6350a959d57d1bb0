"""Packed rows train as the same rows do unpacked in one process, whatever the layout."""

import json
from unittest.mock import patch

import numpy as np
import pytest
import torch
from command import NTP_EXT, events, run
from faults import Fault, Script, assert_as_if_nothing_happened, train
from oracle import IGNORED, assert_same_update, make_optimizer, tiny_model, train_whole
from small_data import mixed_batches
from test_experts import BALANCED
from test_masks import SHAPES, spy_on_attention
from torch.nn.attention.flex_attention import create_block_mask
from torch.testing import assert_close
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

import ntp_ext
from ntp_ext.elastic import timing
from ntp_ext.layers import packing
from ntp_ext.layers.packing import Packing
from ntp_ext.train.objective import causal_lm_loss

WINDOWED = {"family": "gemma2", "dim": 16, "sliding_window": 150, "attn_logit_softcapping": 0.3}


def step_of(model, job, batch, **options):
    trainer = ntp_ext.Trainer(
        model, make_optimizer("sgd", model), job, max_grad_norm=0.5, **options
    )
    return trainer.step(batch), ntp_ext.full_state_dict(model, job)


def assert_as_unpacked(shape, device, batch, modes=(), **options):
    job = ntp_ext.init(device=device.type)
    model = ntp_ext.parallelize(tiny_model(**shape), job, **dict(modes))
    result, weights = step_of(model, job, ntp_ext.pack(batch), **options)
    assert_close(
        [result.loss, result.grad_norm],
        train_whole(plain := tiny_model(**shape), [batch]),
        rtol=1e-4,
        atol=0,
    )
    assert_same_update(weights, plain.state_dict(), tiny_model(**shape).state_dict())


@pytest.mark.parametrize("family", [name for name in SHAPES if name != "gpt_neox"])
def test_every_family_keeps_rows_apart_with_no_mask_over_them(family, device):
    shape = SHAPES[family]["shape"] | {"output_router_logits": False}
    with spy_on_attention() as spy:
        assert_as_unpacked(shape, device, *mixed_batches(1), micro_batch=3)
    assert all(call.args[0].shape[2] <= 14 for call in spy.call_args_list)


def test_a_family_that_may_not_keep_rows_apart_is_refused():
    (shape, modes), job = SHAPES["gpt_neox"].values(), ntp_ext.init(device="cpu")
    model = ntp_ext.parallelize(tiny_model(**shape), job, **modes)
    with pytest.raises(ValueError, match="not known to keep packed rows apart"):
        step_of(model, job, ntp_ext.pack(*mixed_batches(1)))


def test_padding_anywhere_is_dropped_and_is_no_target():
    mask, tokens = torch.tensor([[0, 1, 1, 1], [1, 1, 0, 0]]), torch.arange(8).view(2, 4)
    rows = ntp_ext.pack({"input_ids": tokens, "attention_mask": mask})
    assert [labels.tolist() for _, labels in rows.read([0, 1])] == [[IGNORED, 2, 3], [IGNORED, 5]]
    for batch, cause in [
        ({"input_ids": tokens}, "an attention_mask"),
        ({"input_ids": tokens, "attention_mask": mask[:1]}, "all \\[samples, length\\]"),
        ({"input_ids": tokens, "attention_mask": 0 * mask}, "sample 0 is all padding"),
    ]:
        with pytest.raises(ValueError, match=cause):
            ntp_ext.pack(batch)


@pytest.mark.parametrize("window", [None, 1, 128, 300])
@pytest.mark.parametrize("lengths", [(5,), (128, 128), (1, 700, 3, 64, 256), (600, 41)])
def test_the_block_mask_is_the_one_that_torch_finds(lengths, window):
    rows = torch.repeat_interleave(torch.tensor(lengths))
    starts = torch.cat([rows[:1], rows.diff()]).bool()[None]
    ours, size = Packing.of(starts, window, torch.device("cpu")).blocks, len(rows)

    def is_visible(sample, head, query, key):
        return (key <= query) & (rows[query] == rows[key]) & (query - key < (window or size))

    theirs, places = create_block_mask(is_visible, 1, 1, size, size, "cpu"), torch.arange(size)
    for name in "kv_num_blocks", "full_kv_num_blocks", "q_num_blocks", "full_q_num_blocks":
        assert torch.equal(getattr(ours, name), getattr(theirs, name)), name
    assert torch.equal(ours.to_dense(), theirs.to_dense())
    assert torch.equal(ours.full_kv_indices, theirs.full_kv_indices)
    pairs = 0, 0, places[:, None], places
    assert torch.equal(ours.mask_mod(*pairs), is_visible(*pairs))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("is_packed", [True, False])
def test_flex_attention_goes_forward_as_the_plain_model_does(is_packed):
    """On CPU it has no backward pass, and runs here without its kernel."""
    plain, tokens = tiny_model(**WINDOWED), torch.randint(23, (2, 200))
    model = ntp_ext.parallelize(tiny_model(**WINDOWED), ntp_ext.init(device="cpu"))
    positions = {"position_ids": torch.arange(200)[None] % 170} if is_packed else {}
    with (
        torch.no_grad(),
        patch("ntp_ext.models.masks.can_flex"),
        patch.object(packing, "_compiled_flex", return_value=packing._flex) as flex,
    ):
        expected = plain(tokens, **positions, use_cache=False).logits
        assert_close(model(tokens, **positions).logits, expected, rtol=0, atol=5e-5)
    assert flex.call_count == 2


@pytest.mark.gpu
@pytest.mark.parametrize("modes", [{}, {"compile": True, "recompute": True}], ids=["", "compiled"])
@pytest.mark.parametrize("shape", [WINDOWED, {"dim": 64, "q": 6}], ids=["gemma2", "llama"])
def test_flex_attention_trains_as_the_plain_model_does(shape, modes):
    with spy_on_attention() as spy:
        (batch,) = mixed_batches(1, longest=300)
        assert_as_unpacked(shape, torch.device("cuda"), batch, modes, micro_batch=2)
    assert not any(call.args[0].is_cuda for call in spy.call_args_list)


def test_rows_that_go_one_by_one_are_not_compiled_for_each_pass():
    with pytest.warns(UserWarning, match="compiled only with flex attention"):
        assert_as_unpacked({}, torch.device("cpu"), *mixed_batches(1), {"compile": True})


def noisy_step(job, shape, packs, **modes):
    model, (batch,) = ntp_ext.parallelize(tiny_model(**shape), job, **modes), mixed_batches(1)
    torch.manual_seed(1)
    result, _ = step_of(model, job, ntp_ext.pack(batch) if packs else batch, micro_batch=2)
    return [result.loss, result.grad_norm, result.balancing_loss or 0]


def noisy_steps(job):
    lean = {"sequence_parallel": True, "recompute": True}
    return noisy_step(job, BALANCED | {"router_jitter_noise": 0.1}, True, **lean)


@pytest.mark.slow
def test_noise_and_the_balancing_loss_do_not_depend_on_the_layout(ranks):
    (alone,) = ranks("1", noisy_steps)
    for figures in ranks("2/1,1/1", noisy_steps):
        assert figures == pytest.approx(alone, 1e-4)


@pytest.mark.parametrize("shape", [BALANCED, {"family": "gpt2", "resid_pdrop": 0.3}])
def test_packing_changes_neither_dropout_nor_the_balancing_loss(shape):
    def figures(packs):
        with ntp_ext.init(device="cpu") as job:
            return noisy_step(job, shape, packs)

    assert figures(True) == pytest.approx(figures(False), 1e-4)


def test_attention_drops_scores_in_packed_rows(device):
    def loss(rate):
        with ntp_ext.init(device=device.type) as job:
            return noisy_step(job, {"attention_dropout": rate}, True)[0]

    assert loss(1e-9) == pytest.approx(loss(0), 1e-4)
    assert loss(0.5) == pytest.approx(loss(0.5), 1e-5) != loss(0)


class Clock:
    """Gives a token 1.3 times as long on the second replica."""

    def __init__(self, job):
        self.now, self._job = 0, job

    def perf_counter(self):
        return self.now

    def loss(self, model, batch):
        self.now += batch["input_ids"].numel() * (1.3 if self._job.worker > 1 else 1)
        return causal_lm_loss(model, batch)


def train_slowed(job, data, faults):
    clock, options = Clock(job), {"count_fn": lambda b: (b["labels"][:, 1:] != IGNORED).sum()}
    with patch.object(timing, "time", clock):
        return train(job, [*map(ntp_ext.pack, data)], faults, loss_fn=clock.loss, **options)


@pytest.mark.slow
def test_shares_follow_a_slow_replica_and_a_death_changes_no_update(ranks):
    data = mixed_batches(steps=12, samples=24)
    outcomes = ranks("2,2", train_slowed, data, [Fault(1, 12)])

    def slowest(result):  # over the time of a perfect split
        fast, slow = (replica.compute for replica in result.replicas)
        return max(fast, slow) * (1 + 1 / 1.3) / (fast + slow / 1.3)

    assert slowest(outcomes[0].results[0]) > 1.1 and slowest(outcomes[0].results[10]) < 1.03
    assert outcomes.workers == [0, 2, 3]
    assert_as_if_nothing_happened(outcomes, data)


def shuffled():
    (batch,) = mixed_batches(1, samples=12)
    torch.manual_seed(3)
    return DataLoader([{k: v[row] for k, v in batch.items()} for row in range(12)], 4, True)


def train_shuffled(job, folder):
    model, saved = ntp_ext.parallelize(tiny_model(), job), ntp_ext.Checkpoints(folder, every=2)
    optimizer, script = make_optimizer("sgd", model), Script(job, [Fault(1, 4)], saved)
    options = {"max_grad_norm": 0.5, "checkpoints": saved, "policy": ntp_ext.Policy("restart")}
    loader = shuffled()
    with script.instrument(model, optimizer):
        trainer = ntp_ext.Trainer(model, optimizer, job, **options)
        script.elastic = trainer._elastic
        steps = [result.step for result in trainer.run(loader, epochs=2)]
    return steps, ntp_ext.full_state_dict(model, job)


@pytest.mark.slow
def test_plain_shuffling_comes_through_a_rollback_into_the_pass_before(ranks, tmp_path):
    (steps, weights), *_ = ranks("2,1", train_shuffled, tmp_path)
    assert steps == [1, 2, 3, 3, 4, 5, 6]
    model, loader = tiny_model(), shuffled()
    train_whole(model, [*loader, *loader])
    assert_same_update(weights, model.state_dict(), tiny_model().state_dict())


@pytest.mark.slow
def test_the_command_takes_steps_by_tokens_through_a_kill_and_a_resume(tmp_path, device):
    (batch,), out = mixed_batches(1, samples=20), tmp_path / "out"
    lengths = batch["attention_mask"].sum(1)
    rows = [{name: each[row].tolist() for name, each in batch.items()} for row in range(20)]
    (tmp_path / "rows.json").write_text(json.dumps(rows, indent=1))
    tiny_model().save_pretrained(tmp_path / "start")
    flags = "--model start --data rows.json --eval-data rows.json --global-tokens 60 --no-shuffle"
    flags += f" --optimizer sgd --lr 0.1 --max-grad-norm 0.5 --dtype fp32 --device {device.type}"
    for more in f"{flags} --tp 1,2 --steps 2 --inject-failure 2", "--resume --tp 1,1 --epochs 2":
        status, output = run(*NTP_EXT, "train", "--out", out, *more.split(), cwd=tmp_path)
        assert status == 0, output
    steps = -(-2 * int(lengths.sum()) // 60)
    step_of_row, order = (lengths.repeat(3).cumsum(0) - 1) // 60, torch.arange(20).repeat(3)
    data = [{k: v[order[step_of_row == step]] for k, v in batch.items()} for step in range(steps)]
    figures = train_whole(model := tiny_model(), data)
    assert [step["loss"] for step in events(out, "step")] == pytest.approx(figures[::2], 1e-4)
    exported = AutoModelForCausalLM.from_pretrained(out / "model").state_dict()
    assert_same_update(exported, model.state_dict(), tiny_model().state_dict())
    assert f"held-out loss {model(**batch).loss:.3f}"[:-1] in output


@pytest.mark.slow
def test_a_bad_token_that_one_replica_reads_stops_all_and_saves_the_run(tmp_path):
    tokens = np.ones(10**6, np.uint16)
    tokens[5000] = 99  # between the blocks that are checked at the start
    np.save(tmp_path / "a.npy", tokens)
    tiny_model().save_pretrained(tmp_path / "start")
    flags = "--model start --data a.npy --seq-len 64 --global-batch 40 --no-shuffle --tp 1,1"
    status, output = run(*NTP_EXT, "train", "--out", "out", *flags.split(), cwd=tmp_path)
    assert status == 2 and "index [5000] of uint16: token 99" in output, output
    assert "the run is saved in" in output and "step-00000001" in output
