"""Starting the workers of `ntp-ext train`, or being one that something else started."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ntp_ext.cli.training.folder import RunFolder
from ntp_ext.cli.training.record import Record
from ntp_ext.cli.training.settings import DEMO_TP, Settings
from ntp_ext.comm import Member
from ntp_ext.control.etcd import parse_url
from ntp_ext.integrations import nvrx
from ntp_ext.launch.hardware import count_gpus
from ntp_ext.launch.local import Launch, fork_server, run_worker
from ntp_ext.launch.start import device_type, enter, lacks_supervisor, usable_timeout
from ntp_ext.launch.supervisor import stop_signals
from ntp_ext.launch.torchrun import supervise
from ntp_ext.launch.worker import WORKER_SPEC
from ntp_ext.plan import Layout

MAX_LOCAL_RANKS = 128


def complete(given: Mapping[str, Any]) -> Settings:
    """Fill in the settings that are not given: for a resume, with those of its run."""
    settings = Settings.of(given)
    folder = RunFolder(settings.out)
    if settings.resume and (record := next(folder.records(), None)):
        settings = record.complete(given)
    elif settings.resume and folder.newest_checkpoint():
        settings = replace(settings, token_rules=1)  # later checkpoints have a record
    return replace(settings, timeout=usable_timeout(settings.timeout, "--timeout"))


def start_training(settings: Settings, has_out: bool) -> int:
    """Train as a launcher, a supervisor or a worker, and return the exit status."""
    if settings.store:
        parse_url(settings.store)
    if settings.nvrx and WORKER_SPEC not in os.environ:
        return nvrx.supervise(sys.orig_argv[1:], settings.store)
    if lacks_supervisor():
        return supervise(sys.orig_argv[1:], settings.store)
    settings.check()
    if not os.environ.get(WORKER_SPEC):
        with RunFolder(settings.out).held():
            return _start_workers(settings)
    run_worker(enter(settings.timeout), partial(_read_and_train, settings, has_out))
    return 0


def rehearse(settings: Settings) -> int:
    """Check the inputs and show them, with no worker and no change to the run's folder."""
    settings.check()
    records = RunFolder(settings.out).check(settings)
    layout, size = _choose_layout(settings, records)
    from ntp_ext.cli.render.preview import preview
    from ntp_ext.cli.training.inputs import read_inputs
    from ntp_ext.cli.training.source import read_source

    inputs = read_inputs(settings, read_source(settings, layout))
    inputs.check_resume(settings, records)
    settings.failures(size, inputs.steps(settings))
    preview(settings, layout, inputs)
    return 0


def _choose_layout(settings: Settings, records: list[Record]) -> tuple[Layout | None, int]:
    """Give the layout, unless the workers are to find it, and how many they are."""
    kind = device_type(settings.device)
    gpus = count_gpus(kind) if settings.model else 0  # the demo is to show two replicas
    default = records[0].layout if records else None if gpus else DEMO_TP
    tp = default if settings.tp is None else settings.tp
    layout = None if tp is None else Layout.of(tp, settings.pp)
    size = layout.world_size if layout else gpus
    if layout and min(layout.degrees) < settings.min_tp:
        raise ValueError(f"layout {layout} starts below min_tp of {settings.min_tp}")
    return layout, size


def _start_workers(settings: Settings) -> int:
    """Check all that one process can, and then run the workers on this host."""
    records = RunFolder(settings.out).check(settings)
    layout, size = _choose_layout(settings, records)
    if size > MAX_LOCAL_RANKS:
        raise ValueError(
            f"layout {layout} has {size} ranks, and one host takes at most "
            f"{MAX_LOCAL_RANKS}: start it on several with torchrun"
        )
    settings.failures(size, settings.steps)
    # Importing transformers may touch CUDA, so on a GPU each rank does that for itself.
    on_cpu = device_type(settings.device) == "cpu"
    modules = (
        ["ntp_ext.cli.training.worker", "transformers.models.llama.modeling_llama"]
        if on_cpu
        else ["torch"]
    )
    for number in set(stop_signals()) - {signal.SIGINT}:
        signal.signal(number, lambda number, _: sys.exit(128 + number))  # ends the server too
    with fork_server(modules):
        from ntp_ext.cli.training.inputs import read_inputs
        from ntp_ext.cli.training.source import read_source
        from ntp_ext.cli.training.worker import run_rank

        inputs = read_inputs(settings, read_source(settings, layout))
        inputs.check_resume(settings, records)
        work = partial(run_rank, settings, layout, inputs)
        return Launch(work, size, settings.timeout, settings.store).run()


def _read_and_train(settings: Settings, has_out: bool, member: Member) -> None:
    from ntp_ext.cli.training.inputs import read_inputs
    from ntp_ext.cli.training.source import read_source
    from ntp_ext.cli.training.worker import run_rank

    control, records = member.control, []
    control.agree("train", settings.shared() | {"having --out": has_out})
    if not has_out:  # the default has the time in it
        settings = replace(settings, out=Path(control.broadcast(str(settings.out.absolute()))))
    with ExitStack() as stack:
        with control.all_or_none("train"):
            layout = None if settings.tp is None else Layout.of(settings.tp, settings.pp)
            folder = RunFolder(settings.out)
            if member.joiner:
                records = [folder.read_record()]
            elif control.rank == 0:
                stack.enter_context(folder.held())
                records = folder.check(settings)
        with control.all_or_none("train"):
            source = read_source(settings, layout, member)
        # Tokenizing may take any time, and on each host another.
        with control.all_or_none("train"), member.epoch.store.downloading(not member.joiner):
            control.barrier("train")  # or a quick worker would not wait for a slow one
            inputs = read_inputs(settings, source)
            if control.rank == 0:
                inputs.check_resume(settings, records)
        control.agree("train", inputs.shared())
        run_rank(settings, layout, inputs, member)
