"""The settings of `ntp-ext train`. Its flags, `--config` and `run.json` all come from these."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ntp_ext.cli.training.declaration import declared_in, flag, setting
from ntp_ext.data.hub import HubDataset
from ntp_ext.plan.balance import BALANCES
from ntp_ext.plan.placement import ACTIONS, Policy
from ntp_ext.power import PowerBoost
from ntp_ext.textfile import TOKEN_RULES

DEMO_TP, DEMO_STEPS, DEMO_SEQ_LEN, SEQ_LEN = "4,3", 250, 64, 256
DEMO_LR, FROM_SCRATCH_LR, FINE_TUNING_LR, LORA_LR = 3e-3, 3e-4, 2e-5, 2e-4
MAX_BATCH_TOKENS = 1 << 30
DTYPES = "fp32", "bf16"


@dataclass(frozen=True)
class RunSettings:
    """Says where the run trains, for how long, and where it writes."""

    out: Path = setting(  # noqa: RUF009
        Path("runs"),
        "For metrics, checkpoints and the model.",
        shown="runs/DATE-TIME",
        per_host=True,
        recorded=False,
    )
    resume: bool = setting(False, "Go on with the run in --out.", recorded=False)
    tp: str | None = setting(
        None,
        "Each replica's degree, as 8,7 or 8x64, or its stages', as 8/8,8/7.",
        shown=f"a replica per NVLink domain; on CPU and in the demo, {DEMO_TP}",
        per_host=True,
    )
    pp: int | None = setting(
        None, "Give each replica of --tp so many stages.", shown="as --tp says", least=1
    )
    steps: int | None = setting(
        None, "Optimizer steps.", shown=f"one pass over --data, or else {DEMO_STEPS}", least=1
    )
    epochs: float | None = setting(None, "Passes over --data, in place of --steps.", positive=True)
    seed: int = setting(0, "For shuffling, dropout and a new model's weights.", least=0, fixed=True)
    device: str = setting("auto", "auto, cpu or cuda.", per_host=True)


@dataclass(frozen=True)
class ModelSettings:
    """Says which model is trained, and in which precision."""

    model: str | None = setting(
        None, "A transformers folder or hub id.", shown="a small new Llama", per_host=True
    )
    revision: str | None = setting(
        None, "A branch, tag or commit of a --model on the Hub.", shown="main"
    )
    trust_remote_code: bool = setting(False, "Run the Python code that comes with --model.")
    from_scratch: bool = setting(False, "Take only the config and tokenizer of --model.")
    dtype: str | None = setting(None, "Of the computation.", shown="bf16 on a GPU", choices=DTYPES)
    weight_dtype: str = setting(
        "fp32", "bf16 needs --optimizer-copies, and keeps fp32 masters there.", choices=DTYPES
    )
    export_dtype: str = setting("fp32", "Of OUT/model.", choices=(*DTYPES, "fp16"))


@dataclass(frozen=True)
class LoraSettings:
    """Says which adapter is trained in place of the model's own weights."""

    lora: int | None = setting(
        None, "Train a new LoRA of this rank.", metavar="RANK", least=1, fixed=True
    )
    lora_alpha: float | None = setting(
        None, "Its scale, times the rank.", shown="twice the rank", positive=True, fixed=True
    )
    lora_dropout: float = setting(0.0, "On its inputs.", least=0, most=1)
    lora_targets: str | None = setting(
        None, "Its layers' names, as q_proj,v_proj.", shown="the blocks' linear layers", fixed=True
    )
    adapter: str | None = setting(
        None, "Go on training the LoRA in this PEFT folder.", per_host=True
    )

    @property
    def has_adapter(self) -> bool:
        return bool(self.lora or self.adapter)


@dataclass(frozen=True)
class DataSettings:
    """Says what is learnt, and how it is cut into batches."""

    data: tuple[Path, ...] = setting(
        (),
        "A file, folder or glob of text, rows or tokens, or OWNER/NAME:SPLIT on the Hub.",
        shown="Python's language reference",
        per_host=True,
    )
    column: tuple[str, ...] = setting(
        (), "Read your column as one of ours, as in text=body.", metavar="NAME=YOURS"
    )
    token_dtype: str | None = setting(None, "Of a raw token file: uint16, uint32, int32 or int64.")
    token_rules: int = setting(TOKEN_RULES, None)  # a flag only for `join`
    global_batch: int = setting(14, "Samples in a step, over all replicas.", least=1, fixed=True)
    global_tokens: int | None = setting(
        None, "Tokens in a step, in place of --global-batch.", least=2, fixed=True
    )
    pack: bool = setting(
        False, "Share out rows by their cost, and pad none.", shown="with --global-tokens"
    )
    seq_len: int = setting(
        SEQ_LEN,
        "The most tokens in a sample.",
        shown=f"{SEQ_LEN}; demo {DEMO_SEQ_LEN}",
        least=2,
        fixed=True,
    )
    shuffle: bool = setting(True, "Shuffle the samples for each pass.", fixed=True)


@dataclass(frozen=True)
class OptimizerSettings:
    """Says how the weights are updated."""

    optimizer: str = setting(
        "adamw",
        "The algorithm. muon is for the hidden matrices, with adamw for the rest.",
        choices=("adamw", "sgd", "muon"),
        fixed=True,
    )
    optimizer_copies: int = setting(
        0, "Shard its state, with copies in so many domains.", shown="0, for all replicas", least=0
    )
    lr: float = setting(
        FINE_TUNING_LR,
        "The peak learning rate.",
        shown=f"{FINE_TUNING_LR}; LoRA {LORA_LR}; from scratch {FROM_SCRATCH_LR}; demo {DEMO_LR}",
        least=0,
        fixed=True,
    )
    warmup_steps: int = setting(0, "Steps in which the rate rises to --lr.", least=0)
    lr_schedule: str = setting("constant", "The rate after those.", choices=("constant", "cosine"))
    min_lr: float = setting(0.0, "Where the cosine ends.", least=0)
    weight_decay: float | None = setting(
        None, "The optimizer's.", shown="torch's", least=0, fixed=True
    )
    decay_norms_and_biases: bool = setting(True, "transformers' Trainer does not.", fixed=True)
    max_grad_norm: float = setting(
        1.0, "Clip the global norm to this; 0 for never.", least=0, most=math.inf
    )


@dataclass(frozen=True)
class FailuresSettings:
    """Says when a worker counts as dead, what the job does then, and what it can go back to."""

    store: str | None = setting(
        None,
        "An etcd, with which the job survives the loss of any host.",
        shown="on the first host",
        metavar="etcd://HOST:PORT,...",
    )
    nvrx: bool = setting(False, "Send heartbeats to NVRx's ft_launcher.", recorded=False)
    timeout: float = setting(600.0, "Seconds to wait for another rank.", per_host=True)
    heartbeat_timeout: float = setting(
        10.0, "Seconds after which a frozen worker or a silent host counts as dead.", least=1
    )
    hang_timeout: float = setting(
        30.0, "The least seconds after which a stuck worker counts as dead; 0 for never.", least=0
    )
    on_failure: str = setting(
        "shrink",
        "For a replica that loses a worker. A restart is from the last checkpoint.",
        choices=ACTIONS,
    )
    min_tp: int = setting(1, "Drop a replica that falls below this degree.", least=1)
    memory_limit: float | None = setting(
        None,
        "Drop a replica whose state would need more GiB per rank.",
        shown="what a GPU has",
        positive=True,
    )
    checkpoint_every: int = setting(
        500, "Steps between checkpoints; with 0, only a signal to stop saves one.", least=0
    )
    keep: int = setting(2, "How many checkpoints to keep.", least=1)
    max_skipped_steps: int = setting(
        5, "Stop after so many non-finite gradients in a row; 0 for never.", least=0
    )
    inject_failure: tuple[str, ...] = setting(
        (), "Kill a worker, by default the last.", metavar="STEP[:WORKER]", recorded=False
    )

    @property
    def policy(self) -> Policy:
        action: Any = self.on_failure
        limit = max(round(self.memory_limit * 2**30), 1) if self.memory_limit else None
        return Policy(action, self.min_tp, limit)

    def failures(self, workers: int, steps: int | None) -> set[tuple[int, int]]:
        """Give the (step, worker) of each failure to inject."""
        found = set()
        for text in self.inject_failure:
            if not (match := re.fullmatch(r"([0-9]{1,18})(?::([0-9]{1,18}))?", text)):
                raise ValueError(f"--inject-failure takes STEP or STEP:WORKER, not {text!r}")
            step, worker = int(match[1]), int(match[2] or workers - 1)
            if not 1 <= step <= (steps or step):
                raise ValueError(f"--inject-failure {text}: the run has no step {step}")
            if worker >= workers:
                raise ValueError(f"--inject-failure {text}: the workers are 0 to {workers - 1}")
            found.add((step, worker))
        return found


@dataclass(frozen=True)
class PaceSettings:
    """Says how replicas of different speeds are kept in step."""

    balance: str = setting(
        "fixed",
        "Shares follow measured speeds: fixed keeps the batch, and elastic shrinks it.",
        choices=BALANCES,
    )
    power_boost: bool = setting(
        False, "Raise a degraded replica's power limits, as root.", shown="if given a budget"
    )
    power_budget: float | None = setting(
        None, "Watts for all the GPUs of a domain.", shown="their limits as found"
    )
    boost_cap: float = setting(1.3, "The most that a limit is multiplied by.")

    @property
    def power(self) -> PowerBoost | None:
        return PowerBoost(self.power_budget, self.boost_cap) if self.power_boost else None


@dataclass(frozen=True)
class PerformanceSettings:
    """Says how memory, computation and bandwidth are traded for each other."""

    micro_batch: int | None = setting(
        None,
        "The most samples in one forward pass.",
        shown="a replica's share at launch; with stages, 4 passes a stage",
        least=1,
    )
    interleave: int = setting(1, "Chunks of layers in a stage. More shrink the bubble.", least=1)
    sequence_parallel: bool = setting(False, "Split activations between layers by token.")
    recompute: bool = setting(False, "Run each block again in backward, to save memory.")
    compile: bool = setting(False, "Compile each block with torch.compile.")
    wire_dtype: str = setting("fp32", "Of gradients on the network.", choices=DTYPES)


@dataclass(frozen=True)
class MonitoringSettings:
    """Says what is measured and checked while the run goes on."""

    eval_data: tuple[Path, ...] = setting((), "Held-out data, read as --data is.", per_host=True)
    eval_every: int = setting(100, "Steps between evaluations; with 0, at the end only.", least=0)
    check_every: int = setting(
        100, "Steps between checks that replicas have not drifted; 0 for never.", least=0
    )
    tensorboard: bool = setting(False, "Write events to OUT/tensorboard.")
    profile: int | None = setting(
        None, "Write each worker's trace to OUT/traces.", metavar="STEP", least=1, recorded=False
    )


@dataclass(frozen=True)
class Settings(
    RunSettings,
    ModelSettings,
    LoraSettings,
    DataSettings,
    OptimizerSettings,
    FailuresSettings,
    PaceSettings,
    PerformanceSettings,
    MonitoringSettings,
):
    """Holds every group's settings in one namespace, as the flags and `run.json` do."""

    @classmethod
    def of(cls, given: Mapping[str, Any], **inherited: Any) -> Settings:
        """Take what the user has given, then what a resume inherits, and then the defaults."""
        usual: dict[str, Any] = {"out": cls.out / time.strftime("%Y%m%d-%H%M%S")}
        if "model" not in given:
            usual |= {"lr": DEMO_LR, "seq_len": DEMO_SEQ_LEN}
        elif given.get("from_scratch"):
            usual["lr"] = FROM_SCRATCH_LR
        elif given.get("lora") or given.get("adapter"):
            usual["lr"] = LORA_LR
        if not given.get("data"):
            usual["steps"] = DEMO_STEPS
        implied: dict[str, Any] = {"power_boost": True} if "power_budget" in given else {}
        implied |= {"pack": True} if "global_tokens" in given else {}
        implied |= {"steps": None, "epochs": None} if given.keys() & {"steps", "epochs"} else {}
        return cls(**{**usual, **inherited, **implied, **given})

    def check(self) -> None:
        """Refuse values that make no sense, each by itself or together."""
        for name, declared in SETTINGS.items():
            if (value := getattr(self, name)) is not None:
                declared.check(value)
        if not 1 <= self.token_rules <= TOKEN_RULES:
            raise ValueError(f"the run has token rules {self.token_rules}: upgrade ntp_ext")
        if self.global_batch * self.seq_len > MAX_BATCH_TOKENS:
            raise ValueError(f"--global-batch times --seq-len must be at most {MAX_BATCH_TOKENS:,}")
        if (self.global_tokens or 0) > MAX_BATCH_TOKENS:
            raise ValueError(f"--global-tokens must be at most {MAX_BATCH_TOKENS:,}")
        if self.global_tokens and self.global_batch != DataSettings.global_batch:
            raise ValueError("give either --global-batch or --global-tokens")
        if self.steps and self.epochs:
            raise ValueError("give either --steps or --epochs")
        if self.nvrx and not self.resume:
            raise ValueError("--nvrx needs --resume and --out, or a restart could not go on")
        if 0 < self.hang_timeout < 1:
            raise ValueError(f"--hang-timeout must be 0 or at least 1, not {self.hang_timeout}")
        PowerBoost(self.power_budget, self.boost_cap)
        if self.min_lr and (self.min_lr > self.lr or self.lr_schedule != "cosine"):
            raise ValueError("--min-lr is for --lr-schedule cosine, and must be at most --lr")
        if (self.lr_schedule, self.balance, self.steps) == ("cosine", "elastic", None):
            raise ValueError("--lr-schedule cosine needs --steps, as an elastic pass takes more")
        if self.weight_dtype == "bf16" and (not self.optimizer_copies or self.dtype == "fp32"):
            raise ValueError("--weight-dtype bf16 needs --optimizer-copies, and --dtype bf16")
        if self.lora and self.adapter:
            raise ValueError("give --lora for a new adapter, or --adapter for one that exists")
        if not self.lora and (self.lora_alpha or self.lora_dropout or self.lora_targets):
            raise ValueError("--lora-alpha, --lora-dropout and --lora-targets need --lora")
        if self.has_adapter and (self.model is None or self.from_scratch):
            raise ValueError("an adapter needs the weights of a --model")
        if self.has_adapter and not find_spec("peft"):
            raise ValueError("an adapter needs that package: pip install peft")
        if self.tensorboard and not find_spec("tensorboard"):
            raise ValueError("--tensorboard needs that package: pip install tensorboard")

    def recorded(self) -> dict[str, Any]:
        """Give the `flags` of `run.json`, with paths that are good in any working directory."""
        flags = {name: getattr(self, name) for name, each in SETTINGS.items() if each.recorded}
        if self.model is not None and Path(self.model).exists():
            flags["model"] = str(Path(self.model).absolute())
        if self.adapter:
            flags["adapter"] = str(Path(self.adapter).absolute())
        for name in (name for name in flags if SETTINGS[name].kind is Path):
            files = [str(p if HubDataset.named(p) else p.absolute()) for p in flags[name]]
            flags[name] = files if len(files) > 1 else next(iter(files), None)
        return flags

    def shared(self) -> dict[str, object]:
        """Give what all ranks must have in common, by flag."""
        return {flag(k): getattr(self, k) for k, each in SETTINGS.items() if not each.per_host}


SETTINGS = {each.name: each for group in Settings.__bases__ for each in declared_in(group)}
