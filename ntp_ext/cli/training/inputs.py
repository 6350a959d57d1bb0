"""The model and the data of `ntp-ext train`, from the user's files or the demo's."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

from ntp_ext.checkpoint.manifest import Checkpoint
from ntp_ext.cli.training import demo
from ntp_ext.cli.training.folder import RunFolder
from ntp_ext.cli.training.record import Record, changed_flag
from ntp_ext.cli.training.settings import Settings
from ntp_ext.cli.training.source import Source
from ntp_ext.data.batch import Batch, Position
from ntp_ext.data.feed import is_last_batch
from ntp_ext.data.reader import SampleReader
from ntp_ext.data.rows import parse_columns
from ntp_ext.data.samples import Samples
from ntp_ext.data.sources import SampleStream
from ntp_ext.models import needs_mask
from ntp_ext.state.codec import decode
from ntp_ext.textfile import TOKEN_RULES


@dataclass(frozen=True)
class Inputs:
    """Holds all of a run's inputs but the weights, which each rank loads itself."""

    source: Source
    samples: Samples
    held_out: Samples | None

    def checksum(self) -> list[int]:
        return self.samples.checksum()

    def shared(self) -> dict[str, object]:
        """Give what all ranks must have in common."""
        config = self.source.config.to_dict()
        held_out = self.held_out and self.held_out.checksum()
        return {"the data's checksum": self.checksum(), "that of --eval-data": held_out} | {
            f"the model's {key}": config[key] for key in config if key != "_name_or_path"
        }

    def steps(self, settings: Settings) -> int:
        passes = Fraction(str(settings.epochs or 1))  # as typed, or 0.1 of 30 would be over 3
        return settings.steps or math.ceil(passes / self.passes_in_a_step(settings))

    def passes_in_a_step(self, settings: Settings) -> Fraction:
        if settings.global_tokens:
            return Fraction(settings.global_tokens, self.samples.token_count)
        return Fraction(settings.global_batch, len(self.samples))

    def batches(self, settings: Settings, steps: int) -> SampleStream:
        seed, config = settings.seed if settings.shuffle else None, self.source.config
        masked = needs_mask(config)
        if settings.token_rules == 1:  # a checkpoint knows its last batch, mask and all
            masked = getattr(config, "output_router_logits", False)
        sizes = settings.global_batch, settings.global_tokens
        return SampleStream(self.samples, seed, steps, *sizes, masked, settings.pack)

    def held_out_batches(self, settings: Settings) -> Iterator[Batch]:
        """Give each held-out sample once, in batches about as large as training's."""
        samples, size = self.held_out, settings.global_batch
        assert samples
        if settings.global_tokens:
            size = max(settings.global_tokens * len(samples) // samples.token_count, 1)
        return samples.in_order(size, needs_mask(self.source.config), settings.pack)

    def notes(self, settings: Settings) -> list[str]:
        """List what the user should know of how the data was read."""
        notes = []
        if settings.token_rules < TOKEN_RULES and settings.data:
            notes.append(
                f"the run began under token rules {settings.token_rules} and keeps them, so its "
                "tokens stay as they were: see Token rules in docs/data.md"
            )
        if (longest := longest_sample(settings, self.source)) < settings.seq_len:
            notes.append(f"--seq-len is taken as {longest}, as the model has no more positions")
        if self.samples.cut:
            notes.append(f"samples cut to --seq-len: {self.samples.cut:,}")
        if self.held_out and self.held_out.cut:
            notes.append(f"held-out samples cut to --seq-len: {self.held_out.cut:,}")
        of_files = *self.samples.notes, *(self.held_out.notes if self.held_out else ())
        return [*notes, *dict.fromkeys(of_files)]

    def check_resume(self, settings: Settings, records: list[Record]) -> None:
        """Refuse data that is not the run's."""
        for record in records:
            record.check_data(self.checksum())
        is_bare = settings.resume and not records
        if is_bare and (checkpoint := RunFolder(settings.out).newest_checkpoint()):
            self._check_bare(settings, checkpoint)

    def _check_bare(self, settings: Settings, checkpoint: Checkpoint) -> None:
        """Compare what a checkpoint with no record knows: the optimizer's rates and a batch."""
        metadata = checkpoint.content["ledger"]
        group, last = decode(metadata["groups"])[0], decode(metadata["last"])
        rates = {"lr": group.get("initial_lr", group["lr"]), "weight_decay": group["weight_decay"]}
        for name, before in rates.items():
            if (now := getattr(settings, name)) not in (before, None):
                raise changed_flag(checkpoint.path, name, before, now)
        position = Position.after(metadata["steps"], last)
        index = position.last_batch
        _, batches = self.batches(settings, index + 1).open(Position(index))
        if last and not is_last_batch(next(batches)[0], position):
            raise ValueError(
                f"batch {index + 1} is not the one that {checkpoint.path} was trained on: resume "
                "it with the data, --global-batch, --seq-len and order that it began with"
            )


def read_inputs(settings: Settings, source: Source) -> Inputs:
    reader = SampleReader(
        source.tokenizer,
        source.config.get_text_config().vocab_size,
        longest_sample(settings, source),
        settings.token_dtype,
        settings.token_rules,
        parse_columns(settings.column),
    )
    held_out = reader.read_all(settings.eval_data) if settings.eval_data else None
    if held_out:
        held_out.check()  # which must not wait until the run's end
    if settings.data:
        samples = reader.read_all(settings.data)
    else:
        samples = reader.from_text(demo.text(), "the demo's text")
    if settings.global_tokens and settings.global_tokens < samples.longest:
        raise ValueError(
            f"--global-tokens is {settings.global_tokens:,}, and a sample has {samples.longest:,}: "
            "raise it, or lower --seq-len"
        )
    return Inputs(source, samples, held_out)


def longest_sample(settings: Settings, source: Source) -> int:
    """Give --seq-len, or less for a model that has fewer learnt positions."""
    return min(settings.seq_len, getattr(source.config, "n_positions", settings.seq_len))
