"""Saving at one layout and going on at another, and all that can be wrong with a checkpoint."""

import errno
import json
import shutil
import threading
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from command import wait_until
from faults import (
    Fault,
    assert_as_if_nothing_happened,
    await_the_checkpoint,
    drain,
    kill,
    survive,
    train,
)
from host_syncs import watching
from hypothesis import given
from hypothesis import strategies as st
from oracle import batches, make_optimizer, tiny_model
from ranks import Ranks
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM

import ntp_ext
from ntp_ext import Checkpoints, ColumnParallelLinear, RowParallelLinear, Trainer
from ntp_ext.checkpoint import saving
from ntp_ext.checkpoint.export import export_model
from ntp_ext.checkpoint.manager import CheckpointManager
from ntp_ext.checkpoint.manifest import Checkpoint
from ntp_ext.comm import Refusal
from ntp_ext.control import JobStore
from ntp_ext.errors import RolledBack
from ntp_ext.state import TrainingState
from ntp_ext.state.codec import decode, encode

DATA = batches(steps=5)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture(scope="module")
def saved_once(preloaded, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder, Ranks()("4,4", train, DATA[:3], checkpoints=Checkpoints(folder, every=1))[0]


@pytest.fixture
def saved(saved_once, tmp_path):
    """Steps 2 and 3 of a run at 4,4."""
    return Path(shutil.copytree(saved_once[0], tmp_path / "checkpoints"))


def resume_alone(folder, data=DATA, **options):
    with ntp_ext.init(device="cpu") as job:
        return train(job, data, checkpoints=Checkpoints(folder), **options)


def test_only_the_newest_are_kept_and_each_element_is_written_once(saved):
    assert names(saved) == ["step-00000002", "step-00000003"]
    files = (saved / "step-00000003").glob("*.safetensors")
    pieces = [t for file in files for k, t in load_file(file).items() if not k.startswith("random")]
    assert sum(map(len, pieces)) == 3 * tiny_model().num_parameters()


@pytest.mark.parametrize("tp", ["4,3", "4,3,2"])
def test_a_resume_at_another_layout_equals_the_uninterrupted_run(ranks_on_each_backend, saved, tp):
    outcomes = ranks_on_each_backend(tp, train, DATA, checkpoints=Checkpoints(saved))
    assert [result.step for result in outcomes[0].results] == [4, 5]
    assert_as_if_nothing_happened(outcomes, DATA)


def test_loading_is_exact(ranks, saved, saved_once):
    loaded = ranks("3", train, DATA[:3], checkpoints=Checkpoints(saved))[0]
    torch.testing.assert_close(loaded.weights, saved_once[1].weights, rtol=0, atol=0)


def test_an_export_is_the_plain_model(saved, saved_once, tmp_path):
    export_model(Checkpoint(saved / "step-00000003"), tmp_path / "model", max_shard_size=5000)
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "model").state_dict()
    torch.testing.assert_close(exported, saved_once[1].weights, rtol=0, atol=0)


def gated(job, folder):
    """Row i of the gate is i + 1, row i of the up projection -(i + 1), and the moments follow."""
    layer = ColumnParallelLinear(2, [6, 6], job, bias=False)
    optimizer = torch.optim.AdamW(layer.parameters(), lr=0)
    rows = torch.arange(1.0, 7)[:, None].expand(6, 2)
    fresh = not any(folder.iterdir())
    if fresh:
        ntp_ext.load_full_state_dict(layer, job, {"weight": torch.cat([rows, -rows])})
    trainer = Trainer(
        layer,
        optimizer,
        job,
        checkpoints=Checkpoints(folder),
        loss_fn=lambda layer, _: layer.weight.square().sum() / 2,
        count_fn=lambda _: 1,
    )
    trainer.step({"x": torch.ones(1)})
    trainer.save()
    state = optimizer.state[layer.weight]
    return layer.weight.detach(), state["exp_avg"], state["exp_avg_sq"]


def test_a_fused_weight_keeps_its_signs_and_pairs_in_both_moments(ranks, tmp_path):
    ranks("3", gated, tmp_path)
    for shard, (weight, first, second) in enumerate(ranks("2", gated, tmp_path)):
        gate = torch.arange(1.0, 4)[:, None].expand(3, 2) + 3 * shard
        assert torch.equal(weight, torch.cat([gate, -gate]))
        torch.testing.assert_close((first, second), (0.1 * weight, 0.001 * weight**2))


def remove_a_file(path):
    (path / "rank-00001.safetensors").unlink()


def cut(name):
    return lambda path: (path / name).write_bytes((path / name).read_bytes()[:-9])


def flip_a_bit(path):
    data = bytearray((path / "rank-00001.safetensors").read_bytes())
    data[8 + int.from_bytes(data[:8], "little") + 5] ^= 1
    (path / "rank-00001.safetensors").write_bytes(data)


def edit_the_manifest(old, new):
    def edit(path):
        text = (path / "manifest.json").read_text()
        assert old in text
        (path / "manifest.json").write_text(text.replace(old, new))

    return edit


DAMAGE = [
    (
        remove_a_file,
        r"rank-00001\.safetensors is missing, which holds rows 6 to 11 of model",
    ),
    (cut("rank-00005.safetensors"), r"rank-00005\.safetensors, which holds .* is cut short"),
    (flip_a_bit, r"in rank-00001\.safetensors, the checksum fails for"),
    (cut("manifest.json"), r"its manifest\.json is cut short"),
    (lambda path: (path / "manifest.json").unlink(), r"cannot read its manifest\.json"),
    (edit_the_manifest('"steps": 3', '"steps": 4'), "does not match its checksum"),
]


@pytest.mark.parametrize(("spoil", "message"), DAMAGE)
def test_a_damaged_checkpoint_is_refused_by_name(saved, spoil, message):
    spoil(saved / "step-00000003")
    shutil.rmtree(saved / "step-00000002")
    with pytest.raises(Refusal, match=f"step-00000003 is damaged: .*{message}"):
        resume_alone(saved)
    assert names(saved) == ["step-00000003"]


def test_an_older_sound_checkpoint_is_used_and_the_damaged_one_is_kept(ranks, saved, capfd):
    remove_a_file(saved / "step-00000003")
    outcomes = ranks("3", train, DATA, checkpoints=Checkpoints(saved, every=1))
    assert outcomes[0].results[0].step == 3
    assert_as_if_nothing_happened(outcomes, DATA)
    assert names(saved)[0].startswith("damaged-step-00000003")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": {"ffn": 20}}, "intermediate_size is 19 there and 20 here"),
        ({"shape": {"rms_norm_eps": 0.1}}, "rms_norm_eps is 1e-06 there and 0.1 here"),
        ({"optimizer": "sgd"}, "the optimizer is AdamW there and SGD here"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused(saved, options, message):
    with pytest.raises(Refusal, match=f"step-00000003 is of another run: .*{message}"):
        resume_alone(saved, **options)


def test_a_later_format_is_refused_and_not_passed_over(saved):
    edit_the_manifest('"format": 1', '"format": 3')(saved / "step-00000003")
    with pytest.raises(Refusal, match=r"has format 3.*upgrade"):
        resume_alone(saved)


def test_a_manifest_that_an_editor_saved_again_still_opens(saved):
    manifest = saved / "step-00000003/manifest.json"
    text = json.dumps(json.loads(manifest.read_text()), indent=2).replace("\n", "\r\n")
    manifest.write_bytes(text.encode("utf-8-sig"))
    assert resume_alone(saved).results[0].step == 4


def test_a_checkpoint_of_format_1_opens(tmp_path):
    """These files were written by the first release. Never write them again."""
    folder = shutil.copytree(
        Path(__file__).parents[1] / "support/stored/format-1", tmp_path / "checkpoints"
    )
    with ntp_ext.init(device="cpu") as job:
        weight, first, _ = gated(job, folder)
    assert weight[:, 0].tolist() == [1, 2, 3, 4, 5, 6, -1, -2, -3, -4, -5, -6]
    torch.testing.assert_close(first, 0.1 * weight)


def with_dropout(folder, steps, data=DATA, passes=0):
    with ntp_ext.init(device="cpu") as job:
        torch.manual_seed(0)
        model = nn.Sequential(
            ColumnParallelLinear(9, 8, job), nn.Dropout(), RowParallelLinear(8, 1, job)
        )
        trainer = Trainer(
            model,
            make_optimizer("adamw", model),
            job,
            checkpoints=Checkpoints(folder, every=2),
            loss_fn=lambda model, batch: model(batch["input_ids"].float()).square().sum(),
            count_fn=lambda batch: len(batch["input_ids"]),
        )
        if passes:
            return [result for _ in range(passes) for result in trainer.run(data[:steps])]
        return [trainer.step(batch) for batch in data[:steps]]


@pytest.mark.parametrize("done", [0, 2, 4, 6])
def test_passes_over_the_data_follow_each_other_across_a_resume(tmp_path, done):
    whole = with_dropout(tmp_path / "whole", 9, DATA[:3] * 3)
    with_dropout(tmp_path / "parts", done, DATA[:3] * 3)
    assert with_dropout(tmp_path / "parts", 3, passes=3) == whole[done:]


def test_a_plain_loop_resumes_with_the_same_random_numbers(tmp_path):
    whole = with_dropout(tmp_path / "whole", 5)
    with_dropout(tmp_path / "parts", 3)
    resumed = with_dropout(tmp_path / "parts", 5)
    assert [result.skipped for result in resumed[:2]] == ["already trained"] * 2
    assert resumed[2:] == whole[2:]


def test_a_resume_on_other_batches_is_refused(tmp_path):
    with_dropout(tmp_path, 2)
    with pytest.raises(Refusal, match="batch 2 is not the one"):
        with_dropout(tmp_path, 5, DATA[2:])


def test_the_job_goes_back_by_itself_when_the_last_copy_is_lost(ranks_on_each_backend, tmp_path):
    faults = Fault(1, 3, "between", await_the_checkpoint), Fault(1, 4)
    checkpoints = Checkpoints(tmp_path, every=2)
    outcome, _ = survive(ranks_on_each_backend, "3", "2", *faults, checkpoints=checkpoints)
    assert [result.step for result in outcome.results] == [1, 2, 3, 3, 4, 5]
    assert outcome.changes[0].checkpoint == tmp_path / "step-00000002"
    assert "no worker holds" in outcome.changes[0].causes[1]


def roll_back_a_plain_loop(job, folder):
    model = ntp_ext.parallelize(tiny_model(), job)
    trainer = Trainer(model, make_optimizer("sgd", model), job, checkpoints=Checkpoints(folder))
    trainer.step(DATA[0])
    trainer.save()
    trainer.step(DATA[1])
    job.control.barrier("test")
    if job.worker == 1:
        kill(job)
    with pytest.raises(RolledBack, match="checkpoint of step 1"):
        trainer.step(DATA[2])
    return trainer.steps, trainer.step(DATA[1]).step


def test_a_plain_loop_is_told_to_go_back(ranks, tmp_path):
    assert ranks("2", roll_back_a_plain_loop, tmp_path) == [(1, 2)]


def test_a_death_in_a_save_leaves_no_half_of_a_checkpoint(ranks, tmp_path):
    # Training goes on beside the save, so it is not certain which of these fires.
    faults = [Fault(3, step, "save", optional=True) for step in (2, 3, 4)]
    survive(ranks, "2,2", "2,1", *faults, checkpoints=Checkpoints(tmp_path, every=1, keep=5))
    assert names(tmp_path)[-1] == "step-00000005"
    for path in tmp_path.iterdir():
        export_model(Checkpoint(path), tmp_path / f"model of {path.name}")


def save_to_a_full_disk(job, folder):
    def half_written(tensors, file):
        file.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with patch.object(saving, "save_file", half_written if job.rank == 1 else saving.save_file):
        outcome = train(job, DATA, checkpoints=Checkpoints(folder, every=1, keep=1))
        with pytest.raises(Refusal, match=r"cannot save .*step-00000005.*No space left"):
            job.script.elastic.save()
    return outcome


def test_a_full_disk_costs_neither_the_run_nor_the_earlier_checkpoints(ranks, saved):
    assert_as_if_nothing_happened(ranks("2,1", save_to_a_full_disk, saved), DATA)
    assert names(saved) == ["step-00000002", "step-00000003"]
    assert resume_alone(saved).results[0].step == 4


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
        lambda inner: (
            st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.integers(), inner)
        ),
    )
)
def test_state_dicts_go_through_strict_json(value):
    assert repr(decode(json.loads(json.dumps(encode(value, ""), allow_nan=False)))) == repr(value)


def test_a_state_that_would_need_pickle_is_refused_at_the_start():
    with ntp_ext.init(device="cpu") as job:
        model = ntp_ext.parallelize(tiny_model(), job)
        optimizer = make_optimizer("sgd", model)
        optimizer.param_groups[0]["hook"] = print
        with pytest.raises(Refusal, match="hook of the optimizer is a builtin_function"):
            Trainer(model, optimizer, job)


def saves_behind_a_slow_disk(job, folder):
    """The first save is written only once the next step has changed the weights."""
    model, weights, addresses = ntp_ext.parallelize(tiny_model(), job), [], []
    optimizer, changed, write = make_optimizer("adamw", model), threading.Event(), saving.save_file

    def slow_write(pieces, file):
        assert changed.wait(60)
        ours = [piece for name, piece in pieces.items() if not name.startswith("random")]
        assert all(piece.is_pinned() for piece in ours) or job.device.type == "cpu"
        addresses.extend(piece.untyped_storage() for piece in ours)  # so that none is freed
        write(pieces, file)

    def flush(archive, flush=CheckpointManager.flush):
        if len(weights) == 1:
            changed.set()
        flush(archive)

    with (
        patch.object(saving, "save_file", slow_write),
        patch.object(CheckpointManager, "flush", flush),
    ):
        trainer = Trainer(model, optimizer, job, checkpoints=Checkpoints(folder, every=1))
        for batch in DATA[:2]:
            trainer.step(batch)
            weights.append(ntp_ext.full_state_dict(model, job))
        trainer.save()
    return weights, len({storage.data_ptr() for storage in addresses})


def test_saves_share_one_buffer_and_none_overwrites_the_last(ranks_on_each_device, tmp_path):
    (weights, first), (_, second) = ranks_on_each_device("2", saves_behind_a_slow_disk, tmp_path)
    assert first == second == 1
    for path, expected in zip(sorted(tmp_path.iterdir()), weights, strict=True):
        export_model(Checkpoint(path), path / "model")
        saved = load_file(path / "model/model.safetensors")
        torch.testing.assert_close(saved, expected, rtol=0, atol=0)


def test_staging_grows_and_waits_once_for_pieces_of_any_type(device):
    job = ntp_ext.init(device=device.type)
    with watching(job, nn.Module()) as host:
        staging = saving.Staging(job)
        for size in 3, 1000, 1:
            pieces = [torch.randn(size).to(t) for t in (torch.bfloat16, torch.float64, torch.bool)]
            on_device = [piece.to(job.device) for piece in pieces]
            host.syncs.clear()
            assert all(map(torch.equal, staging.copy(on_device), pieces))
            assert len(host.syncs) == 1


def fused_on_a_gpu(job, *arguments, **options):
    with patch.object(torch.optim, "AdamW", partial(torch.optim.AdamW, fused=True)):
        return train(job, *arguments, **options)


@pytest.mark.gpu
def test_a_fused_optimizer_resumes_from_cpu_survives_a_death_and_a_join_and_goes_back(saved):
    """Its `step` tensors are on the GPU, and an unfused one's on the host."""
    data, checkpoints = batches(steps=7), Checkpoints(saved, every=6)
    options = {"joins": [5], "joiners": 1, "heartbeat": 3, "checkpoints": checkpoints}
    outcomes = Ranks("cuda")("2,2", fused_on_a_gpu, data, [Fault(3, 5)], **options)
    assert (outcomes[0].results[0].step, outcomes.workers) == (4, [0, 1, 2, 4])
    assert_as_if_nothing_happened(outcomes, data)
    back = resume_alone(saved, data)
    assert [result.step for result in back.results] == [7]
    assert_as_if_nothing_happened([back], data)


@pytest.mark.parametrize("fused", [False, True])
def test_metadata_passes_between_fused_and_unfused_optimizers(fused, device):
    job, states = ntp_ext.init(device=device.type), []
    for is_fused in not fused, fused:
        layer = nn.Linear(2, 2, bias=False, device=device)
        optimizer = torch.optim.AdamW(layer.parameters(), fused=is_fused)
        states.append(TrainingState(layer, optimizer, None, job))
    theirs, ours = states

    def update(state):
        state.model.weight.grad = state.model.weight.detach().clone()
        state.optimizer.step()

    update(theirs)
    ours.adopt(json.loads(json.dumps(theirs.metadata())))
    for source, entry in zip(theirs.tensors.entries(), ours.tensors.entries(), strict=True):
        ours.tensors.recut(entry, (1, 0)).copy_(theirs.tensors.tensor(source).view(-1))
    update(theirs), update(ours)
    step = ours.optimizer.state[ours.model.weight]["step"]
    assert (step.item(), step.device.type) == (2, device.type if fused else "cpu")
    assert ours.optimizer.param_groups[0]["fused"] == fused
    torch.testing.assert_close(ours.model.weight, theirs.model.weight)


def write_last_having_left(job, folder):
    hand_in = JobStore.hand_in

    def late(store, *arguments):
        wait_until(lambda: job.worker not in job.member._news.live, 60, "it did not leave")
        return hand_in(store, *arguments)

    with patch.object(JobStore, "hand_in", late if job.worker == 1 else hand_in):
        leave = Fault(1, 3, "between", drain)
        train(job, DATA[:3], [leave], checkpoints=Checkpoints(folder, every=2))


def test_a_drained_worker_can_be_the_one_that_completes_a_checkpoint(ranks, tmp_path):
    ranks("2", write_last_having_left, tmp_path)
    assert "step-00000002" in names(tmp_path)
