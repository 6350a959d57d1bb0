"""What each rank of `ntp-ext train` does."""

from __future__ import annotations

import os
import time
from contextlib import ExitStack
from itertools import islice
from typing import Any

import torch

from ntp_ext.cli.inputs import Inputs, load_model
from ntp_ext.cli.progress import Display
from ntp_ext.cli.settings import Settings
from ntp_ext.comm import Assembly, Job
from ntp_ext.models import parallelize
from ntp_ext.plan import Layout
from ntp_ext.runtime import Trainer
from ntp_ext.runtime.metrics import MODEL, MetricsLog
from ntp_ext.runtime.start import start_job


def run_rank(settings: Settings, layout: Layout | None, inputs: Inputs, assembly: Assembly) -> None:
    with start_job(assembly, layout, settings.device) as job, ExitStack() as screen:
        torch.manual_seed(settings.seed)
        with assembly.all_or_none("train"):
            model: Any = parallelize(load_model(settings.model, inputs.config), job)
        torch.manual_seed(settings.seed + job.rank)  # the only dropout is on a rank's own heads
        trainer = _trainer(settings, model, job)
        steps = settings.steps or -(-len(inputs.samples) // settings.global_batch)
        pids = _pids(job)
        leads = job.rank == 0
        with assembly.all_or_none("train"):  # last, so that a refused run leaves nothing in the way
            if leads:
                log = MetricsLog(settings.out)
                log.layout(job.layout, pids)
                display = screen.enter_context(Display(job, inputs.samples, steps))

        seed = settings.seed if settings.shuffle else None
        for batch in islice(inputs.samples.batches(settings.global_batch, seed), steps):
            start = time.perf_counter()
            result = trainer.step(batch)
            if leads:
                seconds = time.perf_counter() - start
                log.step(result, seconds)
                display.step(result, seconds)

        model.save_pretrained(settings.out / MODEL)
        if leads:
            if inputs.tokenizer is not None:
                inputs.tokenizer.save_pretrained(settings.out / MODEL)
            display.done(settings.out / MODEL)


def _trainer(settings: Settings, model: torch.nn.Module, job: Job) -> Trainer:
    options: dict[str, Any] = {"lr": settings.lr}
    if settings.weight_decay is not None:
        options["weight_decay"] = settings.weight_decay
    kind = torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.SGD
    dtype = settings.dtype or ("bf16" if job.device.type == "cuda" else "fp32")
    return Trainer(
        model,
        kind(model.parameters(), **options),
        job,
        max_grad_norm=settings.max_grad_norm or None,
        micro_batch=settings.micro_batch,
        compute_dtype=torch.bfloat16 if dtype == "bf16" else torch.float32,
    )


def _pids(job: Job) -> list[int]:
    own = torch.tensor([os.getpid()], device=job.device)
    pids = job.world.all_gather(own, [1] * job.world.size)
    job.wait()
    return pids.tolist()
