"""TRL's `SFTTrainer` and `DPOTrainer` on a job."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from types import MethodType
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor

try:
    import trl
except ModuleNotFoundError as error:
    raise ImportError("TRL's trainers need: pip install 'ntp-ext[trl]'") from error

import ntp_ext
from ntp_ext.integrations.transformers import Trainer, attach, init
from ntp_ext.integrations.transformers.refusals import OFF, Limits
from ntp_ext.integrations.transformers.trainer import is_sharded, plain, split_logits

__all__ = ["DPOTrainer", "SFTTrainer", "attach", "init"]

TESTED = "1.20."  # its losses take their terms from a private head, which we stand in for
IGNORED = -100
TOKENS = "train tokens"

if not trl.__version__.startswith(TESTED):
    raise ImportError(f"ntp_ext works with TRL {TESTED}x, and this is {trl.__version__}")


class _TrlTrainer(Trainer):
    """Gives TRL's losses a head for split logits, and sums their metrics over the replicas."""

    limits: ClassVar[Limits] = {
        **Trainer.limits,
        "activation_offloading": (OFF, "use sharding={'sequence_parallel': True}"),
    }
    fields: tuple[str, ...] = "entropy", "is_top1"
    _metrics: dict[str, dict[str, list[float]]]
    _total_train_tokens: int

    def check(self, given: Any) -> None:
        super().check(given)
        model, args = given.get("model"), given.get("args")
        if is_sharded(model) and given.get("peft_config"):
            raise ValueError("for a sharded model, give peft_config to from_pretrained as adapter")
        if self.job.device.type == "cuda":  # or TRL would load models over all of the host's GPUs
            if not hasattr(args, "model_init_kwargs"):
                raise ValueError("on a GPU, args must be TRL's own, such as an SFTConfig")
            args.model_init_kwargs = {**(args.model_init_kwargs or {}), "device_map": None}

    def shard(self, model: Any, fields: tuple[str, ...] | None = None) -> None:
        base = plain(model)
        balances = self.aux_loss_enabled and model is self.model
        if balances and not (base is model and model.config.get_text_config().output_router_logits):
            raise ValueError(
                "router_aux_loss_coef needs output_router_logits=True in the model's config, "
                "and no LoRA. Or set it to 0"
            )
        del base.forward  # TRL's head, which reads lm_head.weight
        super().shard(model)
        forward = _forward_with(base, self.job, self.fields if fields is None else fields)
        base.forward = MethodType(forward, base)

    @contextmanager
    def noting(self) -> Iterator[dict[str, float]]:
        notes: dict[str, float] = {}
        kept, self._metrics = self._metrics, defaultdict(lambda: defaultdict(list))
        self._total_train_tokens = 0
        try:
            yield notes
        finally:
            noted, self._metrics = self._metrics, kept
        for mode, metrics in noted.items():
            for name, values in metrics.items():
                notes |= {f"sum {mode} {name}": sum(values), f"count {mode} {name}": len(values)}
        notes[TOKENS] = self._total_train_tokens

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        mode, notes = "train" if self.model.training else "eval", self.notes
        for key in [key for key in notes if key.startswith(f"sum {mode} ")]:
            name = key.removeprefix(f"sum {mode} ")
            total, count = notes.pop(key), notes.pop(f"count {mode} {name}")
            if count:
                self._metrics[mode][name] = [
                    notes[TOKENS] if name == "num_tokens" else total / count
                ]
        super().log(logs, start_time)

    def _send_telemetry(self) -> None:
        if self.is_world_process_zero():
            super()._send_telemetry()


class SFTTrainer(_TrlTrainer, trl.SFTTrainer):  # type: ignore[misc]
    """Takes the arguments of TRL's `SFTTrainer`, and those that our `Trainer` adds."""


class DPOTrainer(_TrlTrainer, trl.DPOTrainer):  # type: ignore[misc]
    """Takes the arguments of TRL's `DPOTrainer`, and those that our `Trainer` adds."""

    positional = "model", "ref_model", "args"
    limits: ClassVar[Limits] = {
        **_TrlTrainer.limits,
        "precompute_ref_log_probs": (OFF, "the reference is sharded, and moves with the job"),
        "sync_ref_model": (OFF, "a recovery could apply its update twice"),
    }

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if self.ref_model is not None:
            self.shard(self.ref_model.requires_grad_(False), fields=())
            self.ref_model._is_accelerate_prepared = False  # its autocast went with TRL's head
            self.accelerator.prepare_model(self.ref_model, evaluation_mode=True)

    @property
    def fields(self) -> tuple[str, ...]:  # type: ignore[override]
        return "entropy", "is_top1", "mean_logits", *["log_sum_sq_probs"] * self.use_weighting

    def check(self, given: Any) -> None:
        super().check(given)
        model = given.get("model")
        if model is not plain(model) and given.get("ref_model") is None:
            raise ValueError("a PeftModel needs a ref_model, as a second adapter cannot be sharded")
        drops = getattr(model.config, "attn_pdrop", 0) if is_sharded(model) else 0
        if drops and getattr(given.get("args"), "disable_dropout", True):
            raise ValueError(
                "disable_dropout cannot reach a sharded attention: set attn_pdrop to 0"
            )


def _forward_with(model: Any, job: ntp_ext.Job, fields: tuple[str, ...]) -> Any:
    """Give a `forward` that answers `fused_lm_head=True` as TRL's does, from split logits."""
    stock = type(model).forward

    @wraps(stock)
    def forward(self: Any, *arguments: Any, fused_lm_head: bool = False, **options: Any) -> Any:
        if not fused_lm_head:
            return stock(self, *arguments, **options)
        labels, targets = options.pop("labels", None), options.pop("shift_labels", None)
        items = options.pop("num_items_in_batch", None)
        with split_logits(self):
            logits = stock(self, *arguments, **options).logits.as_subclass(Tensor)
        length = logits.shape[1] - (targets is None)
        if targets is None:  # which is cheaper than a slice of the logits
            targets = F.pad(labels[:, 1:], (0, 1), value=IGNORED)
        mask, where = targets != IGNORED, (self.vocabulary, job)
        terms = {name: _term(name, logits, targets, *where) for name in ("log_probs", *fields)}
        terms = {name: term.masked_fill(~mask, 0)[:, :length] for name, term in terms.items()}
        loss = -terms["log_probs"].sum() / (mask.sum().clamp(min=1) if items is None else items)
        return trl.trainer.utils.FusedCausalLMOutput(loss, label_mask=mask[:, :length], **terms)

    return forward


def _term(
    name: str, logits: Tensor, targets: Tensor, vocabulary: ntp_ext.Axis, job: ntp_ext.Job
) -> Tensor:
    """Compute one of the head's numbers for each token."""
    if name == "log_probs":
        return ntp_ext.vocab_parallel_log_probs(logits, targets, vocabulary, job)
    if name == "entropy":
        return ntp_ext.vocab_parallel_entropy(logits, vocabulary, job)
    logits = logits.detach()
    if name == "is_top1":
        return ntp_ext.vocab_parallel_argmax(logits, vocabulary, job) == targets
    if name == "mean_logits":
        return ntp_ext.vocab_parallel_sum(logits, vocabulary, job) / vocabulary.size
    log_mass = ntp_ext.vocab_parallel_logsumexp(logits, vocabulary, job)
    return ntp_ext.vocab_parallel_logsumexp(2 * logits, vocabulary, job) - 2 * log_mass
