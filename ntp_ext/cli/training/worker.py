"""What each worker of `ntp-ext train` does."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, replace
from pathlib import Path

import torch

from ntp_ext.checkpoint.manifest import checkpoints_in, step_of
from ntp_ext.cli.render.progress import Display
from ntp_ext.cli.training.folder import TOKENIZER, RunFolder
from ntp_ext.cli.training.inputs import Inputs
from ntp_ext.cli.training.record import Record
from ntp_ext.cli.training.settings import Settings
from ntp_ext.cli.training.source import load_model, stop_at
from ntp_ext.cli.training.trainer import make_trainer
from ntp_ext.comm import Job, JobFailure, Member, Refusal
from ntp_ext.console import stamp_warnings
from ntp_ext.control import Address
from ntp_ext.elastic.transaction import Unreadable
from ntp_ext.errors import RolledBack
from ntp_ext.launch.start import start_job
from ntp_ext.metrics import StepResult
from ntp_ext.models.families import whole_modules
from ntp_ext.models.lora import base_of
from ntp_ext.plan import Layout
from ntp_ext.train import Trainer


def run_rank(settings: Settings, layout: Layout | None, inputs: Inputs, member: Member) -> None:
    stamp_warnings()
    folder = RunFolder(settings.out)
    steps = inputs.steps(settings)
    job = start_job(
        *(member, layout, settings.device, settings.heartbeat_timeout, settings.policy),
        pp=settings.pp,
        interleave=settings.interleave,
    )
    with job, Display(job.worker, steps) as display:
        torch.manual_seed(settings.seed)
        with job.control.all_or_none("train"):
            settings.failures(member.log.launched, steps)
            model = load_model(settings, inputs.source, job)
        stops = stop_at(inputs.samples.turn_ends, model, inputs.source.tokenizer)
        record = _record(settings, layout, inputs, job)
        trainer = make_trainer(settings, steps, model, job, display.change, record.note())
        with job.control.all_or_none("train"):  # last: a refused run leaves nothing in the way
            if trainer.membership and job.worker == trainer.membership.writer:
                _open(settings, record, inputs, trainer, display)
                for note in filter(None, [stops, *whole_modules(model)]):
                    display.say(note)

        def export() -> None:
            base_of(model).save_pretrained(folder.model, dtype=settings.export_dtype)
            if settings.has_adapter:
                model.save_pretrained(folder.adapter)
            with job.control.all_or_none("train"):
                if display.leads:
                    inputs.source.write_files(folder.model)

        while True:
            with suppress(RolledBack):  # a death after the last step can cost steps too
                _train(settings, inputs, steps, trainer, display)
                with _failing("training is done"):
                    job.retry(export)
                with _failing(f"the model is in {folder.model}"):
                    if settings.checkpoint_every:
                        trainer.save()
                break
        if display.leads:
            display.done(folder.model)


def _train(
    settings: Settings, inputs: Inputs, steps: int, trainer: Trainer, display: Display
) -> None:
    job, traces = trainer.job, RunFolder(settings.out).traces
    failures = settings.failures(job.member.log.launched, steps)

    def take_step() -> StepResult | None:
        try:
            return next(results, None)
        except Unreadable as error:  # as at a bad token in a token file
            can_save = settings.checkpoint_every and trainer.steps
            saved = f"; the run is saved in {trainer.save()}" if can_save else ""
            raise Refusal(f"{error}{saved}") from None

    def evaluate() -> None:
        if inputs.held_out:
            loss = trainer.evaluate(lambda: inputs.held_out_batches(settings))
            display.say(f"step {done}: held-out loss {loss:.4f}")

    results, evaluated = trainer.run(inputs.batches(settings, steps)), None
    done = trainer.membership.step if trainer.membership else 0
    # Elastic steps take less than a batch, so without --steps the end of the data ends this.
    while not settings.steps or done < settings.steps:
        if (done + 1, job.worker) in failures:
            os.kill(os.getpid(), signal.SIGKILL)
        trace = traces / f"step-{done + 1}-worker-{job.worker}.json"
        began = time.perf_counter()
        with _profiled(trace) if done + 1 == settings.profile else nullcontext():
            result, seconds = take_step(), time.perf_counter() - began
        if not result:
            break
        done = result.step
        display.step(result, seconds)
        if 0 < settings.max_skipped_steps <= trainer.non_finite_steps:
            job.retry(lambda: job.control.barrier("train"))  # the log has the step by then
            raise _diverged(settings, trainer)
        if settings.eval_every and done % settings.eval_every == 0:
            evaluate()
            evaluated = done
    if evaluated != done:
        evaluate()


def _diverged(settings: Settings, trainer: Trainer) -> JobFailure:
    """Name a checkpoint from before the last update, which is what ruined the weights."""
    last_update = trainer.steps - trainer.non_finite_steps
    saved = checkpoints_in(RunFolder(settings.out).checkpoints)
    sound = next((path for path in saved if step_of(path) < last_update), None)
    way_back = (
        f"`ntp-ext export {sound} MODEL` gives the model from before, to train with a lower --lr"
        if sound
        else "There is no checkpoint from before"
    )
    return JobFailure(
        f"the run has diverged: the gradient was not finite in {trainer.non_finite_steps} steps "
        f"in a row after step {last_update} (see --max-skipped-steps). {way_back}"
    )


@contextmanager
def _profiled(trace: Path) -> Iterator[None]:
    every_thread = torch.profiler._ExperimentalConfig(profile_all_threads=True)  # the sync has one
    with torch.profiler.profile(experimental_config=every_thread) as profile:
        yield
    trace.parent.mkdir(exist_ok=True)
    profile.export_chrome_trace(str(trace))


@contextmanager
def _failing(achieved: str) -> Iterator[None]:
    """Turn a refusal into a failure, as a full disk at the end is no fault of the input."""
    try:
        yield
    except Refusal as refusal:
        raise JobFailure(f"{achieved}, but {refusal}") from None


def _record(settings: Settings, layout: Layout | None, inputs: Inputs, job: Job) -> Record:
    # With the workers that were left out, whose GPUs may be sound again at a resume.
    launched = job.member.log.launched
    whole = "/".join([str(launched // (settings.pp or 1))] * (settings.pp or 1))
    tp = layout or (job.layout if job.layout.world_size == launched else whole)
    flags = settings.recorded() | {"revision": inputs.source.commit}
    return Record(flags, inputs.checksum(), str(tp))


def _open(
    settings: Settings, record: Record, inputs: Inputs, trainer: Trainer, display: Display
) -> None:
    """Claim the run's folder, and say how the run begins."""
    job, start, folder = trainer.job, trainer.membership, RunFolder(settings.out)
    assert start
    if settings.steps and start.step > settings.steps:
        raise ValueError(
            f"--steps is {settings.steps}, and {start.checkpoint} is already past that"
        )
    store = job.member.store
    record = replace(record, address=asdict(Address.of(store)), token=store.mark())
    folder.claim(record, settings.resume)
    display.follow(start)
    inputs.source.write_files(folder.checkpoints / TOKENIZER)
    display.introduce(job, inputs.samples)
    for note in inputs.notes(settings):
        display.say(note)
    if start.checkpoint:
        display.say(f"resumed from {start.checkpoint}")
    elif settings.resume:
        display.say(f"{folder.path} has no checkpoint yet, so the run starts at step 1")
