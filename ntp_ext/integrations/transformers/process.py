"""Making each worker look like a lone process to accelerate."""

from __future__ import annotations

import os
from functools import cached_property
from typing import Any

import torch
from transformers import TrainingArguments

import ntp_ext

try:
    from accelerate.state import AcceleratorState, PartialState
except ModuleNotFoundError as error:
    raise ImportError("transformers' Trainer needs: pip install 'ntp-ext[transformers]'") from error

LAUNCHER_VARIABLES = "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"


def init(*arguments: Any, **options: Any) -> ntp_ext.Job:
    """Join the job as `ntp_ext.init` does, and `attach` it. Make `TrainingArguments` afterwards."""
    job = ntp_ext.init(*arguments, **options)
    attach(job)
    return job


def attach(job: ntp_ext.Job) -> None:
    """Give later `TrainingArguments` the job's device, and keep them from starting a group.

    torch.distributed's group would not survive a death. And left to themselves, the arguments of
    every worker would open a context on the host's first GPU.
    """
    for name in LAUNCHER_VARIABLES:
        os.environ.pop(name, None)
    os.environ["ACCELERATE_TORCH_DEVICE"] = str(job.device)

    def set_up_devices(args: Any) -> torch.device:
        if args.use_cpu and job.device.type != "cpu":
            raise ValueError("use_cpu is for init to say: pass it device='cpu'")
        AcceleratorState._reset_state(reset_partial_state=True)
        args.distributed_state = PartialState(cpu=job.device.type == "cpu")
        args._n_gpu = int(job.device.type == "cuda")
        return job.device

    TrainingArguments._setup_devices = devices = cached_property(set_up_devices)
    devices.__set_name__(TrainingArguments, "_setup_devices")
