"""`ntp-ext train`: its flags, and starting its ranks."""

import signal
import sys
import time
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from ntp_ext.cli.settings import Settings
from ntp_ext.plan import Layout

DEMO_TP = "4,3"
DEMO_STEPS = 250
DEMO_LR = 3e-3
DEMO_SEQ_LEN = 64
FINE_TUNING_LR = 2e-5
SEQ_LEN = 256
MAX_LOCAL_RANKS = 128

FAILED, REFUSED = 1, 2


def _option(text: str, default: str | bool = True, **more: Any) -> Any:
    return typer.Option(help=text, show_default=default, **more)


def train(
    model: Annotated[
        str | None, _option("A transformers folder or hub id.", "a small new Llama")
    ] = None,
    data: Annotated[
        Path | None, _option("Text or JSON Lines.", "Python's language reference", readable=False)
    ] = None,
    tp: Annotated[
        str | None, _option("Each replica's degree.", "4,3; under torchrun, a replica per host")
    ] = None,
    out: Annotated[Path | None, _option("For metrics and the model.", "runs/DATE-TIME")] = None,
    steps: Annotated[
        int | None, _option("Optimizer steps.", f"one pass over --data, or else {DEMO_STEPS}")
    ] = None,
    global_batch: Annotated[int, _option("Samples in a step, over all replicas.")] = 14,
    micro_batch: Annotated[
        int | None, _option("The most samples in one forward pass.", "a replica's whole share")
    ] = None,
    seq_len: Annotated[
        int | None, _option("The most tokens in a sample.", f"{SEQ_LEN}; new model {DEMO_SEQ_LEN}")
    ] = None,
    optimizer: Annotated[str, _option("adamw or sgd.")] = "adamw",
    lr: Annotated[
        float | None, _option("A constant learning rate.", f"{FINE_TUNING_LR}; new model {DEMO_LR}")
    ] = None,
    weight_decay: Annotated[float | None, _option("For all parameters.", "torch's")] = None,
    max_grad_norm: Annotated[float, _option("Clip the global norm to this; 0 for never.")] = 1.0,
    dtype: Annotated[
        str | None, _option("Compute in fp32 or bf16. Weights stay fp32.", "bf16 on a GPU")
    ] = None,
    shuffle: Annotated[bool, _option("Shuffle the samples for each pass.")] = True,
    seed: Annotated[int, _option("For shuffling, dropout and a new model's weights.")] = 0,
    device: Annotated[str, _option("auto, cpu or cuda.")] = "auto",
    timeout: Annotated[float, _option("Seconds to wait for another rank.")] = 600.0,
) -> None:
    """Train a language model on replicas of different degrees. With no flags, run a demo."""
    settings = Settings(
        model=model,
        data=data,
        tp=tp,
        out=out or Path("runs", time.strftime("%Y%m%d-%H%M%S")),
        steps=DEMO_STEPS if steps is None and data is None else steps,
        global_batch=global_batch,
        micro_batch=micro_batch,
        seq_len=(DEMO_SEQ_LEN if model is None else SEQ_LEN) if seq_len is None else seq_len,
        optimizer=optimizer,
        lr=(DEMO_LR if model is None else FINE_TUNING_LR) if lr is None else lr,
        weight_decay=weight_decay,
        max_grad_norm=max_grad_norm,
        dtype=dtype,
        shuffle=shuffle,
        seed=seed,
        device=device,
        timeout=timeout,
    )
    from ntp_ext.runtime.launch import RankFailure
    from ntp_ext.runtime.start import has_launcher

    try:
        _join_ranks(settings) if has_launcher() else _start_ranks(settings)
    except (ValueError, RankFailure, TimeoutError) as error:
        _say(error)
        raise typer.Exit(REFUSED if isinstance(error, ValueError) else FAILED) from None


def _start_ranks(settings: Settings) -> None:
    """Check all that can be checked in this one process first."""
    from ntp_ext.runtime.launch import fork_server, launch
    from ntp_ext.runtime.metrics import check_unused
    from ntp_ext.runtime.start import device_type

    settings.check()
    layout = Layout.of(DEMO_TP if settings.tp is None else settings.tp)
    if layout.world_size > MAX_LOCAL_RANKS:
        raise ValueError(
            f"layout {layout} has {layout.world_size} ranks, and one host takes at most "
            f"{MAX_LOCAL_RANKS}: start it on several with torchrun"
        )
    check_unused(settings.out)
    # Importing transformers may touch CUDA, so on a GPU each rank does that for itself.
    on_cpu = device_type(settings.device) == "cpu"
    modules = (
        ["ntp_ext.cli.rank", "transformers.models.llama.modeling_llama"] if on_cpu else ["torch"]
    )
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # ends the ranks too
    with fork_server(modules):
        from ntp_ext.cli.inputs import read_inputs
        from ntp_ext.cli.rank import run_rank

        work = partial(run_rank, settings, layout, read_inputs(settings))
        launch(work, layout.world_size, settings.timeout)


def _join_ranks(settings: Settings) -> None:
    from ntp_ext.cli.inputs import read_inputs
    from ntp_ext.cli.rank import run_rank
    from ntp_ext.comm import Refusal
    from ntp_ext.runtime.metrics import check_unused
    from ntp_ext.runtime.start import assemble

    assembly = assemble(settings.timeout)
    try:
        with assembly.all_or_none("train"):
            settings.check()
            layout = None if settings.tp is None else Layout.of(settings.tp)
            if assembly.rank == 0:
                check_unused(settings.out)
        assembly.agree("train", settings.shared())
        with assembly.all_or_none("train"):
            inputs = read_inputs(settings)
        assembly.agree("train", inputs.shared())
        run_rank(settings, layout, inputs, assembly)
    except Refusal as refusal:
        if assembly.local_rank == 0:
            _say(refusal)
        assembly.barrier("exit")  # torchrun ends every rank when the first one exits
        raise typer.Exit(REFUSED) from None


def _say(error: Exception) -> None:
    typer.echo(f"error: {error}", err=True)
