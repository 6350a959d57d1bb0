"""Schedules, evaluation, the drift check, charts and traces."""

import json
import math
from itertools import cycle, islice

import numpy as np
import pytest
import torch
from command import events, run
from faults import kill
from oracle import assert_same_update, batches, tiny_model, train_whole
from small_run import SHAPE, ragged_batches
from transformers import AutoModelForCausalLM

import ntp_ext
from ntp_ext.checkpoint.manifest import checkpoints_in
from ntp_ext.comm import JobFailure, Refusal


def mean_loss(model, data):
    model.eval()
    counts = [(batch["labels"][:, 1:] != -100).sum().item() for batch in data]
    losses = [model(**batch).loss.item() for batch in data]
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


HELD_OUT = [*batches(steps=2, samples=5), *batches(steps=1, samples=1, length=4)]


def evaluate_through_a_death(job):
    model = ntp_ext.parallelize(tiny_model("gpt2", resid_pdrop=0.5), job, sequence_parallel=True)
    trainer = ntp_ext.Trainer(model.train(), torch.optim.SGD(model.parameters()), job)
    if job.worker == 3:
        model.lm_head.register_forward_hook(lambda *_: kill(job))
    before = torch.get_rng_state()
    loss = trainer.evaluate(iter(HELD_OUT))
    return loss, str(job.layout), model.training, torch.equal(before, torch.get_rng_state())


def test_evaluation_weighs_by_token_and_survives_a_death(ranks_on_each_backend):
    expected = pytest.approx(mean_loss(tiny_model("gpt2", resid_pdrop=0.5), HELD_OUT), 1e-5)
    outcomes = ranks_on_each_backend("2,2", evaluate_through_a_death)
    assert outcomes == [(expected, "2,1", True, True)] * 3


def evaluate_own_batches(job):
    model = ntp_ext.parallelize(tiny_model(), job)
    ntp_ext.Trainer(model, torch.optim.SGD(model.parameters()), job).evaluate([HELD_OUT[job.rank]])


def test_ranks_that_evaluate_different_batches_are_refused(ranks):
    with pytest.raises(Refusal, match="ranks disagree on the batches"):
        ranks("1,1", evaluate_own_batches)


def flip_a_bit(job, folder):
    model = ntp_ext.parallelize(tiny_model(), job)
    trainer = ntp_ext.Trainer(
        *(model, torch.optim.SGD(model.parameters(), lr=0), job),
        checkpoints=ntp_ext.Checkpoints(folder, every=2),
        check_every=2,
    )
    for result in trainer.run(batches(steps=6)):
        if (result.step, job.rank) == (3, 3):
            job.handler.flush()
            model.model.layers[1].mlp.down_proj.weight.data.view(torch.int32)[0, 0] ^= 1


def test_one_flipped_bit_ends_the_job_before_it_is_saved(ranks, tmp_path):
    with pytest.raises(
        JobFailure, match=r"layers\.1\.mlp\.down_proj\.weight have drifted .* step 4"
    ):
        ranks("3,2", flip_a_bit, tmp_path)
    assert not list(tmp_path.glob("*step-*4*"))


COSINE = "--warmup-steps 2 --lr-schedule cosine --min-lr 0.02"


def test_the_command_with_every_control_and_a_death_equals_one_process(flags, tmp_path):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    out, more = tmp_path / "out", ["--eval-data", tmp_path / "data.jsonl", "--eval-every", 4]
    more += ["--tp", "2,2", "--steps", "6", *COSINE.split()]
    more += ["--inject-failure", "3:0", "--check-every", "1", "--tensorboard", "--profile", "5"]
    status, output = run(*flags, *more, "--sequence-parallel", "--recompute")
    assert status == 0, output

    rates = [0.05, 0.1, *(0.02 + 0.04 * (1 + math.cos(math.pi * n / 4)) for n in range(5))]
    assert [step["lr"] for step in events(out, "step")] == pytest.approx(rates[:6])
    model = tiny_model(**SHAPE)
    train_whole(
        model,
        islice(cycle(ragged_batches()), 6),
        schedule=lambda o: torch.optim.lr_scheduler.LambdaLR(o, lambda n: rates[n] / 0.1),
    )
    exported = AutoModelForCausalLM.from_pretrained(out / "model").state_dict()
    assert_same_update(exported, model.state_dict(), tiny_model(**SHAPE).state_dict())
    earlier, last = events(out, "eval")
    assert (earlier["step"], last["step"]) == (4, 6)
    assert last["loss"] == pytest.approx(mean_loss(model, ragged_batches()), 1e-4)

    charts = accumulator.EventAccumulator(str(out / "tensorboard")).Reload()
    charted = {point.step: point.value for point in charts.Scalars("train/loss")}
    for step in events(out, "step")[2:]:  # the first writer died, perhaps before it had flushed
        assert charted[step["step"]] == pytest.approx(step["loss"])
    assert [point.step for point in charts.Scalars("eval/loss")] == [4, 6]

    trace = json.loads((out / "traces/step-5-worker-1.json").read_text())["traceEvents"]
    threads = {event["name"]: event["tid"] for event in trace if event["name"].startswith("ntp/")}
    assert threads.keys() == {
        f"ntp/{n}" for n in ("forward", "backward", "sync", "commit", "optimizer")
    }
    assert threads["ntp/sync"] != threads["ntp/backward"]


def test_the_command_trains_a_new_model_on_a_token_file_and_names_a_stray_token(flags, tmp_path):
    (tmp_path / "start/model.safetensors").unlink()
    tokens = (np.arange(10**6) % 23).astype(np.uint16)
    tokens[300 * 7 * 2 + 5] = 23  # in step 3, and in none of the blocks that are read at the start
    tokens.tofile(file := tmp_path / "tokens.bin")
    more = "--from-scratch --tp 2,1 --seq-len 300 --token-dtype uint16"
    with_tokens = [file if flag == tmp_path / "data.jsonl" else flag for flag in flags]
    status, output = run(*with_tokens, *more.split())
    assert (status, len(events(tmp_path / "out", "step"))) == (2, 2)
    assert output.splitlines()[-1].startswith(f"error: {file}") and "token 23" in output
    assert output.endswith(f"saved in {checkpoints_in(tmp_path / 'out/checkpoints')[0]}\n")
    assert events(tmp_path / "out", "step")[0]["loss"] == pytest.approx(math.log(23), 0.05)

    status, output = run(*flags, "--eval-data", file, *more.split(), "--out", tmp_path / "other")
    assert status == 2 and "token 23" in output and not (tmp_path / "other").exists()


def test_a_longer_cosine_holds_from_the_resume_on_and_samples_fit_the_positions(flags, tmp_path):
    tiny_model("gpt2", n_positions=8).save_pretrained(tmp_path / "start")
    status, output = run(*flags, "--tp", "1", "--steps", "3", *COSINE.split())
    assert status == 0 and "--seq-len is taken as 8" in output, output
    assert run(*flags, "--steps", "4", "--resume")[0] == 0
    rates = [step["lr"] for step in events(tmp_path / "out", "step")]
    assert rates == pytest.approx([0.05, 0.1, 0.1, 0.06])


@pytest.mark.parametrize(
    "more",
    [
        *("--lr-schedule linear", "--lr-schedule cosine --balance elastic"),
        *("--min-lr 0.01", "--warmup-steps -1", "--boost-cap 0.5"),
    ],
)
def test_controls_that_make_no_sense_are_refused(flags, more):
    status, output = run(*flags, *more.split())
    assert (status, output.count("\n")) == (2, 1)
    assert more.split()[0].strip("-").replace("boost-", "boost ") in output
