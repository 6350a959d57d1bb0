"""`ntp-ext doctor`."""

from __future__ import annotations

import os
import platform
from collections.abc import Iterator
from importlib.metadata import version
from typing import Annotated

import typer

from ntp_ext import __version__
from ntp_ext.cli.render.answers import printable
from ntp_ext.power.nvml import Host, NvmlError


def doctor(
    model: Annotated[
        str | None, typer.Option(help="Only check that this model is sharded rightly.")
    ] = None,
    trust_remote_code: Annotated[bool, typer.Option(help="Run the code that it brings.")] = False,
) -> None:
    """Say what was built and what this machine offers. Fails if training could not start."""
    try:
        for name, finding in _of_model(model, trust_remote_code) if model else _findings():
            typer.echo(f"{name:<14}{finding}")
    except (ImportError, RuntimeError, ValueError) as error:
        typer.echo(printable(f"{'problem':<14}{error}"))
        raise typer.Exit(1) from None


def _findings() -> Iterator[tuple[str, str]]:
    yield "ntp_ext", __version__
    yield "Python", platform.python_version()
    import torch

    from ntp_ext.launch.start import device_type
    from ntp_ext.native import Nccl, SegmentTable, build_info

    yield (
        "torch",
        f"{torch.__version__}, " + (f"CUDA {v}" if (v := torch.version.cuda) else "no CUDA"),
    )
    yield "transformers", version("transformers")
    build = build_info()
    built = f"{' '.join(build.cuda_architectures)}, with nvcc {build.cuda_version}"
    yield "CUDA kernels", built if build.cuda_version else "not built"
    cores = len(os.sched_getaffinity(0))
    yield "CPU", f"{cores} cores, {torch.backends.cpu.get_cpu_capability()}"
    device = torch.device(device_type("auto"))
    if device.type == "cpu":
        yield "GPUs", "none that torch can use"
    else:
        for index in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(index)
            memory = f"{gpu.total_memory / 2**30:.0f} GiB"
            yield f"GPU {index}", f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {memory}"
        yield "NCCL", ".".join(map(str, Nccl().version))
    yield "NVML", _nvml()
    terms, total = torch.arange(2000.0, device=device), torch.zeros(1000, device=device)
    SegmentTable([(0, 0, 1000), (0, 1000, 1000)], device).copy(total, terms)
    if not torch.equal(total, terms[:1000] + terms[1000:]):
        raise RuntimeError(f"the sum kernel gave a wrong result on {device}")
    yield "self-test", f"the sum kernel is right on {device}"
    yield (
        "training uses",
        "CUDA kernels and NCCL" if device.type == "cuda" else "CPU kernels and gloo",
    )


def _of_model(name: str, trust_remote_code: bool) -> Iterator[tuple[str, str]]:
    from ntp_ext.cli.profiles import read_model, sharded_on_paper
    from ntp_ext.models import self_check
    from ntp_ext.models.families import whole_modules

    model = read_model(name, trust_remote_code)
    yield "model", f"{type(model).__name__}, with {model.num_parameters():,} parameters"
    verdict = self_check(model)
    yield "self-check", "a small twin gives the same outputs and gradients when sharded"
    yield "packing", "keeps rows apart" if verdict.packs else "is refused, as rows would mix"
    for mode, flag in ("sequence_parallel", "--sequence-parallel"), ("stages", "stages"):
        try:
            self_check(model, **{mode: True})  # type: ignore[arg-type]
            yield "also with", flag
        except ValueError as refusal:
            yield "not with", f"{flag}: {str(refusal).partition(', as ')[2]}"
    yield from (("cannot split", f"{kind}: {cause}") for kind, cause in verdict.whole.items())
    sharded_on_paper(model, verdict)
    yield from (("whole", note) for note in whole_modules(model))


def _nvml() -> str:
    try:
        host = Host.find()
    except NvmlError as error:
        return f"out of reach ({error}): no health checks and no power boost"
    return f"{len(host.gpus)} GPUs, and {len(host.lost)} lost: see `ntp-ext power`"
