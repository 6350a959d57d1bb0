"""The flags of `ntp-ext train`."""

import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from ntp_ext.cli.errors import one_line_errors
from ntp_ext.cli.training.settings import Settings
from ntp_ext.console import relayed_console
from ntp_ext.textfile import TOKEN_RULES

DEMO_STEPS = 250
DEMO_LR = 3e-3
DEMO_SEQ_LEN = 64
FINE_TUNING_LR = 2e-5
FROM_SCRATCH_LR = 3e-4
SEQ_LEN = 256

PANEL = "Failures and checkpoints"


def _option(text: str, default: str | bool = True, **more: Any) -> Any:
    return typer.Option(help=text, show_default=default, **more)


_failures = partial(_option, rich_help_panel=PANEL)
_pace = partial(_option, rich_help_panel="Keeping replicas in step")
_fit = partial(_option, rich_help_panel="Memory and speed")
_watch = partial(_option, rich_help_panel="Watching a run")


def train(
    context: typer.Context,
    model: Annotated[
        str | None, _option("A transformers folder or hub id.", "a small new Llama")
    ] = None,
    revision: Annotated[
        str | None, _option("A branch, tag or commit of a --model on the Hub.", "main")
    ] = None,
    data: Annotated[
        list[Path] | None,
        _option(
            "Text, JSON Lines or tokens. May be repeated.",
            "Python's language reference",
            readable=False,
        ),
    ] = None,
    token_dtype: Annotated[
        str | None, _option("Of a raw token file: uint16, uint32, int32 or int64.", False)
    ] = None,
    token_rules: Annotated[int, typer.Option(hidden=True)] = TOKEN_RULES,  # for `join`
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the inputs, show some samples, and exit.")
    ] = False,
    from_scratch: Annotated[
        bool, _option("Take only the config and tokenizer of --model.")
    ] = False,
    tp: Annotated[
        str | None,
        _option(
            "Each replica's degree.", "a replica per NVLink domain; on CPU and in the demo, 4,3"
        ),
    ] = None,
    out: Annotated[
        Path | None, _option("For metrics, checkpoints and the model.", "runs/DATE-TIME")
    ] = None,
    steps: Annotated[
        int | None, _option("Optimizer steps.", f"one pass over --data, or else {DEMO_STEPS}")
    ] = None,
    global_batch: Annotated[int, _option("Samples in a step, over all replicas.")] = 14,
    micro_batch: Annotated[
        int | None, _option("The most samples in one forward pass.", "a replica's share at launch")
    ] = None,
    seq_len: Annotated[
        int | None, _option("The most tokens in a sample.", f"{SEQ_LEN}; demo {DEMO_SEQ_LEN}")
    ] = None,
    optimizer: Annotated[str, _option("adamw or sgd.")] = "adamw",
    lr: Annotated[
        float | None,
        _option(
            "The peak learning rate.",
            f"{FINE_TUNING_LR}; from scratch {FROM_SCRATCH_LR}; demo {DEMO_LR}",
        ),
    ] = None,
    warmup_steps: Annotated[int, _option("Steps in which the rate rises to --lr.")] = 0,
    lr_schedule: Annotated[
        str, _option("After those: constant, or cosine to --min-lr.")
    ] = "constant",
    min_lr: Annotated[float, _option("Where the cosine ends.")] = 0.0,
    weight_decay: Annotated[float | None, _option("The optimizer's.", "torch's")] = None,
    decay_norms_and_biases: Annotated[bool, _option("transformers' Trainer does not.")] = True,
    max_grad_norm: Annotated[float, _option("Clip the global norm to this; 0 for never.")] = 1.0,
    dtype: Annotated[
        str | None, _option("Compute in fp32 or bf16. Weights stay fp32.", "bf16 on a GPU")
    ] = None,
    export_dtype: Annotated[str, _option("Write OUT/model in fp32, bf16 or fp16.")] = "fp32",
    shuffle: Annotated[bool, _option("Shuffle the samples for each pass.")] = True,
    seed: Annotated[int, _option("For shuffling, dropout and a new model's weights.")] = 0,
    device: Annotated[str, _option("auto, cpu or cuda.")] = "auto",
    timeout: Annotated[float, _option("Seconds to wait for another rank.")] = 600.0,
    heartbeat_timeout: Annotated[
        float, _failures("Seconds after which a frozen worker or a silent host counts as dead.")
    ] = 10.0,
    on_failure: Annotated[
        str, _failures("shrink the replica, drop it, or restart from the last checkpoint.")
    ] = "shrink",
    min_tp: Annotated[int, _failures("Drop a replica that falls below this degree.")] = 1,
    memory_limit: Annotated[
        float | None,
        _failures("Drop a replica whose state would need more GiB per rank.", "what a GPU has"),
    ] = None,
    checkpoint_every: Annotated[
        int, _failures("Steps between checkpoints; with 0, only a signal to stop saves one.")
    ] = 500,
    keep: Annotated[int, _failures("How many checkpoints to keep.")] = 2,
    max_skipped_steps: Annotated[
        int, _failures("Stop after so many non-finite gradients in a row; 0 for never.")
    ] = 5,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the run in --out.", rich_help_panel=PANEL)
    ] = False,
    inject_failure: Annotated[
        list[str] | None,
        _failures("Kill a worker, by default the last, in a step.", False, metavar="STEP[:WORKER]"),
    ] = None,
    balance: Annotated[
        str,
        _pace("Shares follow measured speeds. fixed keeps the batch, elastic shrinks it; or off."),
    ] = "fixed",
    power_boost: Annotated[
        bool | None,
        _pace("Raise a degraded replica's power limits, which takes root.", "if given a budget"),
    ] = None,
    power_budget: Annotated[
        float | None, _pace("Watts for all the GPUs of a domain.", "their limits as found")
    ] = None,
    boost_cap: Annotated[float, _pace("The most that a limit is multiplied by.")] = 1.3,
    sequence_parallel: Annotated[bool, _fit("Split activations between layers by token.")] = False,
    recompute: Annotated[bool, _fit("Run each block again in backward, to save memory.")] = False,
    compile: Annotated[bool, _fit("Compile each block with torch.compile.")] = False,
    wire_dtype: Annotated[str, _fit("Send gradients as fp32, or rounded to bf16.")] = "fp32",
    eval_data: Annotated[
        list[Path] | None, _watch("Held-out data, read as --data is.", False, readable=False)
    ] = None,
    eval_every: Annotated[int, _watch("Steps between evaluations; with 0, at the end only.")] = 100,
    check_every: Annotated[
        int, _watch("Steps between checks that replicas have not drifted; 0 for never.")
    ] = 100,
    tensorboard: Annotated[bool, _watch("Write events to OUT/tensorboard.")] = False,
    profile: Annotated[
        int | None,
        _watch("Write each worker's trace of a step to OUT/traces.", False, metavar="STEP"),
    ] = None,
) -> None:
    """Train a language model on replicas of different degrees. With no flags, run a demo."""
    usual_lr = DEMO_LR if model is None else FROM_SCRATCH_LR if from_scratch else FINE_TUNING_LR
    settings = Settings(
        model=model,
        data=tuple(data or ()),
        tp=tp,
        out=out or Path("runs", time.strftime("%Y%m%d-%H%M%S")),
        steps=DEMO_STEPS if steps is None and not data else steps,
        global_batch=global_batch,
        micro_batch=micro_batch,
        seq_len=(DEMO_SEQ_LEN if model is None else SEQ_LEN) if seq_len is None else seq_len,
        optimizer=optimizer,
        lr=usual_lr if lr is None else lr,
        weight_decay=weight_decay,
        max_grad_norm=max_grad_norm,
        dtype=dtype,
        shuffle=shuffle,
        seed=seed,
        device=device,
        timeout=timeout,
        heartbeat_timeout=heartbeat_timeout,
        on_failure=on_failure,
        min_tp=min_tp,
        memory_limit=memory_limit,
        checkpoint_every=checkpoint_every,
        keep=keep,
        resume=resume,
        inject_failure=tuple(inject_failure or ()),
        balance=balance,
        power_boost=power_budget is not None if power_boost is None else power_boost,
        power_budget=power_budget,
        boost_cap=boost_cap,
        sequence_parallel=sequence_parallel,
        recompute=recompute,
        compile=compile,
        wire_dtype=wire_dtype,
        from_scratch=from_scratch,
        token_dtype=token_dtype,
        warmup_steps=warmup_steps,
        lr_schedule=lr_schedule,
        min_lr=min_lr,
        eval_data=tuple(eval_data or ()),
        eval_every=eval_every,
        check_every=check_every,
        tensorboard=tensorboard,
        profile=profile,
        revision=revision,
        export_dtype=export_dtype,
        decay_norms_and_biases=decay_norms_and_biases,
        max_skipped_steps=max_skipped_steps,
        token_rules=token_rules,
    )
    with nullcontext() if dry_run else relayed_console(), one_line_errors():
        if resume and out is None:
            raise ValueError("--resume needs the run's folder as --out")
        from ntp_ext.cli.training.start import complete, rehearse, start_training

        settings = complete(settings, partial(_is_omitted, context))
        status = rehearse(settings) if dry_run else start_training(settings, out is not None)
    raise typer.Exit(status)


def _is_omitted(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    is_implied = name == "power_boost" and not _is_omitted(context, "power_budget")
    return not is_implied and (source is None or source.name == "DEFAULT")
