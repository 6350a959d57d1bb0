"""What a job cannot honour of transformers' Trainer."""

from __future__ import annotations

import os
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import transformers

from ntp_ext import Job

TESTED = "5.17 and 5.27"
# The Trainer's private methods that we call or replace.
RELIED_ON = (
    *("_evaluate", "_finalize_training", "_init_training_state", "_inner_training_loop"),
    *("_load_best_model", "_maybe_log_save_evaluate", "_move_model_to_device"),
    *("_save_checkpoint", "_save_optimizer_and_scheduler", "_save_rng_state"),
    *("_save", "_track_num_input_tokens"),
)
SHARDS_ITSELF = "the job shards the model. For the optimizer, pass elastic={'optimizer_copies': 2}"
NO_DDP = "the job syncs gradients without DDP"
WHOLE_BATCH = "all workers must read the same batches in the same order"
# By argument: the values that hold, and why no other does.
Limits = Mapping[str, tuple[tuple[object, ...], str]]
OFF = None, False
LIMITS: Limits = {
    "deepspeed": (OFF, SHARDS_ITSELF),
    "deepspeed_plugin": (OFF, SHARDS_ITSELF),
    "fsdp": ((*OFF, "", []), SHARDS_ITSELF),
    "parallelism_config": (OFF, "the layout is for init to say"),
    "fp16": (OFF, "there is no loss scaling. Use bf16"),
    "fp16_full_eval": (OFF, "it would round the weights that are trained"),
    "bf16_full_eval": (OFF, "it would round the weights that are trained"),
    "torch_compile": (OFF, "pass sharding={'compile': True}, which compiles each block"),
    "use_liger_kernel": (OFF, "its kernels take whole weights"),
    "auto_find_batch_size": (OFF, WHOLE_BATCH),
    "ignore_data_skip": (OFF, WHOLE_BATCH),
    "dataloader_in_order": ((True,), WHOLE_BATCH),
    "train_sampling_strategy": (("random", "sequential", "group_by_length"), WHOLE_BATCH),
    "accelerator_config.split_batches": (OFF, "replicas take whole micro-batches"),
    "accelerator_config.dispatch_batches": (OFF, WHOLE_BATCH),
    "average_tokens_across_devices": ((True,), "the loss is the mean over the global batch"),
    "batch_eval_metrics": (OFF, "an evaluation that starts again would count batches twice"),
    "save_on_each_node": (OFF, "all hosts must share output_dir"),
    "enable_jit_checkpoint": (OFF, "a job that is told to stop saves by itself"),
    "ddp_backend": (OFF, NO_DDP),
    "ddp_broadcast_buffers": (OFF, NO_DDP),
    "ddp_static_graph": (OFF, NO_DDP),
    "ddp_bucket_cap_mb": (OFF, "pass elastic={'reshard': {'bucket_bytes': ...}}"),
    "ddp_timeout": ((1800,), "pass timeout to init"),
}


def check_version() -> None:
    for name in RELIED_ON:
        if not hasattr(transformers.Trainer, name):
            raise ImportError(
                f"ntp_ext cannot work with transformers {transformers.__version__}, whose Trainer "
                f"has no {name}. It was tested with {TESTED}"
            )


def check_arguments(args: Any, limits: Limits, job: Job) -> None:
    for name, (allowed, reason) in limits.items():
        # Releases of transformers add and drop arguments.
        if hasattr(args, name.partition(".")[0]) and attrgetter(name)(args) not in allowed:
            raise ValueError(f"ntp_ext cannot honour {name}={attrgetter(name)(args)!r}: {reason}")
    if args.world_size > 1 or args.n_gpu > 1 or args.device != job.device:
        raise ValueError(
            "these arguments have chosen their own devices: make them after "
            "ntp_ext.integrations.transformers.init, which takes the place of ntp_ext.init"
        )
    if "wandb" in args.report_to and os.getenv("WANDB_LOG_MODEL", "false").lower() != "false":
        raise ValueError("ntp_ext cannot honour WANDB_LOG_MODEL, as one worker cannot save alone")
    if job.launched.has_stages:
        raise ValueError(f"transformers' Trainer has no pipeline stages, as {job.launched} needs")


def check_accelerator(accelerator: Any) -> None:
    """Refuse what came from the environment, as `accelerate launch` sets it."""
    if accelerator.mixed_precision not in ("no", "bf16"):
        raise ValueError(f"ntp_ext cannot honour mixed_precision={accelerator.mixed_precision!r}")
    if (backend := accelerator.state.dynamo_plugin.backend.value) != "NO":
        raise ValueError(f"ntp_ext cannot honour the dynamo backend {backend}")
