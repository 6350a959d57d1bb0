"""transformers' Trainer, with the job in place of accelerate's processes."""

from __future__ import annotations

import gc
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
import transformers
from transformers.trainer import TRAINING_ARGS_NAME

import ntp_ext
from ntp_ext.integrations.transformers import evaluation, refusals
from ntp_ext.integrations.transformers.guard import WeightGuard
from ntp_ext.integrations.transformers.loop import Run
from ntp_ext.integrations.transformers.process import attach
from ntp_ext.layers import shards_of

T = TypeVar("T")

refusals.check_version()


def plain(model: Any) -> Any:
    """Give the transformers model within a PeftModel, or else the model itself."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def is_sharded(model: Any) -> bool:
    return hasattr(model, "whole_logits")


@contextmanager
def split_logits(model: Any, is_split: bool = True) -> Iterator[None]:
    """Leave each rank only its part of the logits, for code that knows."""
    before, model.whole_logits = model.whole_logits, model.whole_logits and not is_split
    try:
        yield
    finally:
        model.whole_logits = before


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Trains a causal language model on a job, through deaths, drains and joins.

    It takes the stock Trainer's arguments, and all workers make the same calls. For a subclass of
    the stock one, put this first: `class Mine(Trainer, Theirs)`.

    Args:
        job: From this package's `init`.
        data_parallel_size: How many `per_device_train_batch_size`, times the accumulation, make a
            step. By default the replicas at launch. No failure changes it.
        sharding: Options for `parallelize`, unless the model is sharded already.
        elastic: Options for `Elastic`, such as `policy`, `power` and `optimizer_copies`.

    Attributes:
        notes: The sums of what `noting` has yielded in committed steps and in evaluations.
    """

    limits: ClassVar[refusals.Limits] = refusals.LIMITS
    positional: ClassVar[tuple[str, ...]] = "model", "args"

    def __init__(
        self,
        *arguments: Any,
        job: ntp_ext.Job,
        data_parallel_size: int | None = None,
        sharding: Mapping[str, Any] | None = None,
        elastic: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if data_parallel_size is not None and data_parallel_size < 1:
            raise ValueError(f"data_parallel_size must be positive, not {data_parallel_size}")
        self.job, self.notes = job, Counter[str]()
        self._replicas = data_parallel_size or len(job.launched.degrees)
        self._sharding, self._elastic = sharding or {}, elastic or {}
        self.guard = WeightGuard(job)
        self._run: Run | None = None
        self._leader: int | None = None
        self._best_since: ntp_ext.Change | None = None  # the membership when the best was loaded
        attach(job)
        self.check(dict(zip(self.positional, arguments, strict=False)) | options)
        super().__init__(*arguments, **options)
        self.shard(self.model)

    def check(self, given: Mapping[str, Any]) -> None:
        """Refuse the constructor's arguments, before a model or data is loaded."""
        if given.get("model_init"):
            raise ValueError("ntp_ext cannot honour model_init: pass the model")
        if type(self)._save is not transformers.Trainer._save:
            raise ValueError("ntp_ext cannot honour a _save of your own: override save_model")
        if isinstance(given.get("args"), transformers.TrainingArguments):
            refusals.check_arguments(given["args"], self.limits, self.job)

    def shard(self, model: Any) -> None:
        """Shard a model that the loss calls, unless it is, and give the loss whole logits."""
        if not is_sharded(model):
            ntp_ext.parallelize(model, self.job, **self._sharding)
        plain(model).whole_logits = True
        self.guard.add(plain(model))

    @contextmanager
    def noting(self) -> Iterator[dict[str, Any]]:
        """Wrap some calls of the loss, and then fill the dict with terms to sum over replicas."""
        yield {}

    def retry(self, action: Callable[[], T]) -> T:
        """Call `action` on all workers, and again under a live leader if one dies meanwhile."""

        def attempt() -> T:
            self.follow_leader()
            if self._best_since and self._best_since is not self._membership:
                self._load_best_model()  # a rollback would have brought back the last one
            return action()

        return self.job.retry(attempt)

    def on_leader(self, action: Callable[[], object]) -> None:
        """Have the leader write files, and all workers raise if it cannot."""

        def attempt() -> None:
            problem = None
            try:
                if self.is_world_process_zero():
                    action()
            except (OSError, ValueError) as error:
                problem = [isinstance(error, OSError), str(error)]
            for is_io, message in filter(None, self.job.gather(problem)):
                raise (OSError if is_io else ValueError)(message)

        self.retry(attempt)

    def follow_leader(self) -> None:
        """Make the oldest worker process zero, the one that logs and saves."""
        job, change = self.job, self._membership
        before, self._leader = self._leader, min(change.workers) if change else None
        leads = job.worker == self._leader if change else job.rank == 0
        self._set_process_index(0 if leads else job.rank or 1)
        if not hasattr(self, "state"):
            return
        self.state.is_world_process_zero = self.state.is_local_process_zero = leads
        if leads and self.args.push_to_hub and not self.hub_model_id:
            self.init_hf_repo()
        if self._run and self.is_in_train and before not in (None, self._leader):
            for callback in self.callback_handler.callbacks if leads else ():
                if getattr(callback, "_initialized", False):  # a tracker, which did nothing here
                    callback._initialized = False
            self._run.begin_callbacks()

    def create_accelerator_and_postprocess(self) -> None:
        refusals.check_arguments(self.args, self.limits, self.job)  # a subclass may have made them
        self.args.accelerator_config.dispatch_batches = False
        super().create_accelerator_and_postprocess()
        refusals.check_accelerator(self.accelerator)
        self.accelerator.device_placement = False  # a replica uploads only its own batches
        self.follow_leader()

    def get_train_dataloader(self) -> Any:
        index = self.args.process_index
        self._set_process_index(0)  # which seeds the loader's processes
        try:
            return super().get_train_dataloader()
        finally:
            self._set_process_index(index)

    def train(
        self,
        resume_from_checkpoint: str | bool | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> Any:
        if trial is not None:
            raise ValueError("ntp_ext cannot honour a trial of a hyperparameter search")
        self._resume = resume_from_checkpoint
        return super().train(ignore_keys_for_eval=ignore_keys_for_eval)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        compute = super().compute_loss
        # Unless the model's own loss is all that is used, someone may read the logits.
        is_private = compute.__module__ == transformers.Trainer.__module__ and not return_outputs
        is_private &= self.compute_loss_func is None and self.label_smoother is None
        with split_logits(plain(model), is_private):
            return compute(model, inputs, return_outputs, num_items_in_batch=num_items_in_batch)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        arguments = dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        loop = partial(super().evaluation_loop, *arguments)
        is_shared = prediction_loss_only or self.args.prediction_loss_only
        output, notes = self.retry(
            partial(evaluation.evaluate, self, loop, f"{metric_key_prefix}_loss", is_shared)
        )
        self.notes.update(notes)
        return output

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = Path(output_dir or self.args.output_dir)

        def write_the_rest() -> None:
            if processor := self.processing_class or getattr(self.data_collator, "tokenizer", None):
                processor.save_pretrained(folder)
            torch.save(self.args, folder / TRAINING_ARGS_NAME)

        self.retry(partial(self.model.save_pretrained, folder))
        self.on_leader(write_the_rest)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def floating_point_ops(self, inputs: Mapping[str, Any]) -> int:
        tokens = inputs.get(self.model.main_input_name)
        return 0 if tokens is None else 6 * tokens.numel() * self._multiplied_weights

    @property
    def _membership(self) -> ntp_ext.Change | None:
        return self._run.elastic.membership if self._run else None

    @cached_property
    def _multiplied_weights(self) -> int:
        """Count the whole model's weights but for its embeddings, as the stock Trainer does."""
        kinds = torch.nn.Embedding, ntp_ext.VocabParallelEmbedding
        tables = {each.weight for each in self.model.modules() if isinstance(each, kinds)}
        shards = shards_of(self.model, self.job)
        return sum(math.prod(each.spec.shape) for each in shards if each.parameter not in tables)

    def _inner_training_loop(self, *_: Any, ignore_keys_for_eval: Any = None, **__: Any) -> Any:
        # To the Trainer's code and to the user's, this is one process with the whole global batch.
        per_replica = self.args.gradient_accumulation_steps
        self._run = self._best_since = None
        self.args.gradient_accumulation_steps *= self._replicas
        try:
            self._run = Run(self, self._resume, self._elastic)
            return self._run.train(ignore_keys_for_eval)
        finally:
            self.args.gradient_accumulation_steps = per_replica

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self.store_flos()
        if self.state.best_global_step == (step := self.state.global_step):
            self.state.best_model_checkpoint = str(Path(self.args.output_dir, f"checkpoint-{step}"))
        if self._run and not self.args.save_only_model:
            self._run.save()
        self.retry(partial(super()._save_checkpoint, model, trial))

    def _load_best_model(self) -> None:
        model, job, path = self.model, self.job, self.state.best_model_checkpoint

        def load_adapter() -> None:
            import peft

            saved = peft.load_peft_weights(path, "cpu").items()
            state = {k.replace(".weight", f".{model.active_adapter}.weight"): v for k, v in saved}
            ntp_ext.load_full_state_dict(model, job, state, strict=False)

        def load_model() -> None:
            options = {"trust_remote_code": model.is_remote_code(), **self._sharding}
            model.load_state_dict(ntp_ext.from_pretrained(path, job, **options).state_dict())
            gc.collect()  # the second model

        job.retry(load_model if model is plain(model) else load_adapter)
        self._best_since = self._membership

    def _set_process_index(self, index: int) -> None:
        # In a copy, as accelerate is to remain the first of one process.
        self.args.distributed_state = state = copy(self.args.distributed_state)
        state.process_index = state.local_process_index = index

    def _move_model_to_device(self, *_: Any) -> None:
        """Do nothing, as only shards go to the device."""

    def _save_optimizer_and_scheduler(self, *_: Any) -> None:
        """Do nothing, as they are in the job's checkpoint."""

    def _save_rng_state(self, *_: Any) -> None:
        """Do nothing, as each step seeds itself."""
