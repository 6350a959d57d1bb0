"""The Trainer's training loop, on `Elastic`."""

from __future__ import annotations

import time
import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import BatchEncoding
from transformers.optimization import GreedyLR
from transformers.trainer import TRAINER_STATE_NAME

import ntp_ext
from ntp_ext.integrations.transformers.checkpoints import Folders
from ntp_ext.integrations.transformers.feed import Feed, reseed
from ntp_ext.integrations.transformers.progress import Progress

LEFT_OUT = "losses that are not finite"
STEPPED_BY_EVALUATION = torch.optim.lr_scheduler.ReduceLROnPlateau, GreedyLR


class Run:
    """Makes one call of `train`, with the stock loop's events in the stock loop's order.

    Args:
        options: For `Elastic`.
    """

    def __init__(self, trainer: Any, resume: str | bool | None, options: Mapping[str, Any]) -> None:
        self._trainer, self._job = trainer, trainer.job
        torch.manual_seed(trainer.args.seed)  # which the sampler takes for its own
        args, loader = trainer.args, trainer.get_train_dataloader()
        per_step = args.gradient_accumulation_steps
        self._feed = Feed(loader, per_step, args.seed)
        sizes = trainer.set_initial_training_values(args, loader)
        self._epochs, epoch_steps, _, self._samples, batch, self._epoch_batches, self._steps = sizes
        self._prepare(loader, epoch_steps)

        self._progress = Progress(trainer, [per_step, args.train_batch_size])
        self._is_newcomer = self._job.is_joining
        self._progress.loads_callbacks = (
            self._is_newcomer or args.restore_callback_states_from_checkpoint
        )
        self._folders = Folders(args.output_dir)
        if not self._is_newcomer:
            trainer.on_leader(partial(self._folders.begin, resume))
        self.elastic = ntp_ext.Elastic(
            *(trainer.model, trainer.optimizer, self._job),
            max_grad_norm=args.max_grad_norm if args.max_grad_norm > 0 else None,
            state={"lr_scheduler": trainer.lr_scheduler, "progress": self._progress},
            checkpoints=self._folders.checkpoints,
            settings={"seed": args.seed, "the steps": self._steps, "the batch size": batch},
            **options,
        )
        self._began, self._ignored_keys = time.time(), None
        self._epoch: int | None = None  # that callbacks know to have begun

    def train(self, ignore_keys_for_eval: Any) -> Any:
        trainer, progress = self._trainer, self._progress
        self.elastic.join()
        trainer.follow_leader()
        self._began, self._ignored_keys = time.time(), ignore_keys_for_eval
        trainer._initial_global_step, losses = trainer.state.global_step, progress.losses
        trainer._initial_num_input_tokens_seen = trainer.state.num_input_tokens_seen
        self.begin_callbacks()
        try:
            with trainer.optimizer.register_step_pre_hook(self._before_update):
                while True:
                    try:
                        self._loop()
                        trainer.retry(self._look_for_best)  # also, a live leader reports the end
                        break
                    except ntp_ext.RolledBack:
                        trainer.control.should_training_stop = False
        except SystemExit as stop:
            if stop.code and trainer.is_world_process_zero():  # the job has saved for a signal
                self._folders.collect()
            raise
        trainer._total_loss_scalar = progress.losses - losses - trainer._tr_loss.item()
        return trainer._finalize_training(None, self._samples, self._began)

    def begin_callbacks(self) -> None:
        """Call `on_train_begin`, which is where the leader's callbacks open their logs."""
        kept, stops = self._progress.callback_states(), self._trainer.control.should_training_stop
        self._fire("on_train_begin")
        if self.elastic.steps:
            self._progress.load_callback_states(kept)
            self._trainer.control.should_training_stop |= stops

    def save(self) -> None:
        """Put the job's checkpoint into the Trainer's folder for this step."""
        self.elastic.save()
        self._trainer.on_leader(self._folders.collect)

    def _prepare(self, loader: Any, epoch_steps: int) -> None:
        trainer = self._trainer
        trainer._init_training_state(self._steps, epoch_steps, self._epochs, None, None)
        trainer._tr_loss = torch.zeros((), dtype=torch.float64, device="cpu")
        trainer._total_loss_scalar = trainer._globalstep_last_logged = 0
        if trainer._created_lr_scheduler:  # by an earlier run
            trainer.lr_scheduler = None
        trainer.create_optimizer()
        trainer.create_scheduler(self._steps)
        for group in trainer.optimizer.param_groups:
            if group.get("fused") and self._job.device.type == "cpu":
                group["fused"] = False  # the same update, but it rounds alike on all shards
        trainer.accelerator.prepare_model(trainer.model)  # for autocast
        handler = trainer.callback_handler
        handler.optimizer, handler.lr_scheduler = trainer.optimizer, trainer.lr_scheduler
        handler.train_dataloader = loader

    def _loop(self) -> None:
        trainer, progress = self._trainer, self._progress
        for _ in self.elastic.loop(self._steps):
            if progress.epoch >= self._epochs or trainer.control.should_training_stop:
                break
            if self._epoch is None and trainer.args.eval_on_start and not self._is_newcomer:
                trainer._evaluate(None, self._ignored_keys, skip_scheduler=True)
            if self._epoch != progress.epoch:
                self._epoch = progress.epoch
                self._fire("on_epoch_begin")
            batches, ends_epoch = self._feed.take(progress.epoch, progress.batches)
            if not batches:
                raise ValueError(f"the training data has no batch in epoch {progress.epoch}")
            if (result := self._step(batches)).committed:
                self._after_step(batches, ends_epoch, result)

    def _look_for_best(self) -> None:
        """Forget a best checkpoint that has been moved, or whose model was never written."""
        best = self._trainer.state.best_model_checkpoint
        if not all(self._job.gather(not best or Path(best, TRAINER_STATE_NAME).exists())):
            warnings.warn(f"the best checkpoint, {best}, has no model any more", stacklevel=1)
            self._trainer.state.best_model_checkpoint = None

    def _step(self, batches: list[Any]) -> ntp_ext.StepResult:
        trainer = self._trainer
        _, items = trainer.get_batch_samples(iter(batches), len(batches), trainer.args.device)
        trainer.current_gradient_accumulation_steps = len(batches)
        trainer.model.train()
        self._fire("on_step_begin")
        backward = partial(self._backward, items, batches)
        return self.elastic.step(backward, ntp_ext.MicroBatches(batches))

    def _backward(self, items: Any, batches: list[Any], attempt: ntp_ext.Attempt) -> None:
        trainer, share = self._trainer, attempt.share
        assert isinstance(share, slice)
        for index, inputs in enumerate(attempt.micro_batches(), share.start):
            is_last = index == share.stop - 1
            trainer.accelerator.gradient_state._set_sync_gradients(is_last)
            reseed(trainer.args.seed, self.elastic.steps, index, 0)
            if isinstance(batches[index], BatchEncoding):
                inputs = BatchEncoding(inputs)
            with trainer.noting() as notes, trainer.guard.watching():
                loss = trainer.training_step(trainer.model, inputs, items)
            if trainer.args.logging_nan_inf_filter:
                notes[LEFT_OUT], loss = ~loss.isfinite(), loss.nan_to_num(0, 0, 0)
            attempt.record(loss=loss, **notes)
            if not is_last:
                self._fire("on_substep_end")

    def _before_update(self, *_: object) -> None:
        self._fire("on_pre_optimizer_step")

    def _after_step(self, batches: list[Any], ends_epoch: bool, result: ntp_ext.StepResult) -> None:
        trainer, state, progress = self._trainer, self._trainer.state, self._progress
        progress.loads_callbacks = True
        trainer.follow_leader()
        self._fire("on_optimizer_step")
        rate = trainer._get_learning_rate()
        if not isinstance(trainer.lr_scheduler, STEPPED_BY_EVALUATION):
            trainer.lr_scheduler.step()
        trainer.model.zero_grad()

        notes = dict(result.metrics)
        if finite := len(batches) - notes.pop(LEFT_OUT, 0):  # these stand in for the others
            loss = result.loss * len(batches) / finite
        else:
            unlogged = state.global_step - trainer._globalstep_last_logged
            loss = trainer._tr_loss.item() / max(unlogged, 1)
        trainer._tr_loss += loss
        progress.losses += loss
        progress.notes.update(notes)
        for inputs in batches:
            trainer.current_flos += float(trainer.floating_point_ops(inputs))
            trainer._track_num_input_tokens(inputs)
        progress.batches += len(batches)
        state.global_step = result.step
        state.epoch = progress.epoch + progress.batches / self._epoch_batches
        self._fire("on_step_end")
        self._report(result.grad_norm, rate, ends_epoch or trainer.control.should_epoch_stop)

    def _report(self, grad_norm: float, rate: float, ends_epoch: bool) -> None:
        """Log, evaluate and save, for the step and then for any epoch that it ends."""
        trainer, args, progress = self._trainer, self._trainer.args, self._progress
        report = partial(
            trainer._maybe_log_save_evaluate,
            *(trainer._tr_loss, grad_norm, trainer.model, None, self._epoch),
            *(self._ignored_keys, self._began, rate),
        )
        owes_save = False
        if ends_epoch:
            progress.epoch, progress.batches = progress.epoch + 1, 0
            # A run that went on from an earlier save would miss the epoch's figures.
            if "epoch" in (args.eval_strategy, args.logging_strategy):
                owes_save, trainer.control.should_save = trainer.control.should_save, False
        report()
        if ends_epoch or trainer.control.should_training_stop:
            self._fire("on_epoch_end")
            trainer.control.should_save |= owes_save
            report()

    def _fire(self, event: str) -> None:
        trainer = self._trainer
        handle = getattr(trainer.callback_handler, event)
        trainer.control = handle(trainer.args, trainer.state, trainer.control)
