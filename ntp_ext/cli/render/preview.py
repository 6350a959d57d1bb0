"""What `ntp-ext train --dry-run` prints."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from rich.console import Console
from rich.text import Text

from ntp_ext.cli.profiles import profile_of
from ntp_ext.cli.training.inputs import Inputs
from ntp_ext.cli.training.settings import Settings
from ntp_ext.cli.training.source import loading, stop_at
from ntp_ext.data.ragged import Tokens
from ntp_ext.data.samples import Samples
from ntp_ext.layers.loss import IGNORED
from ntp_ext.models.pretrained import blank_model
from ntp_ext.models.weights import SavedWeights
from ntp_ext.plan import Layout

SHOWN = 3
EDGE = 300  # characters at each end of a long run of tokens


def preview(settings: Settings, layout: Layout | None, inputs: Inputs) -> None:
    """Check the weights as a rank would, and print the counts and the first samples."""
    source, samples, steps = inputs.source, inputs.samples, inputs.steps(settings)
    name, notes = settings.model or "the demo's model", inputs.notes(settings)
    with loading("config", name):
        parameters = sum(spec.numel for spec in profile_of(name, source.config).tensors)
    if source.folder:
        with loading("weights", name):
            model = blank_model(source.config, source.folder)
            if not settings.from_scratch:
                SavedWeights(source.folder, model).check(model)
        notes += filter(None, [stop_at(samples.turn_ends, model, source.tokenizer)])
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    console.print(f"{name}: {parameters:,} parameters, at layout {layout or 'by NVLink domain'}")
    console.print(f"data: {_counts(samples)}")
    if inputs.held_out:
        console.print(f"held out: {_counts(inputs.held_out)}")
    passes, size = float(steps * inputs.passes_in_a_step(settings)), settings.global_tokens
    step = _some(size, "token") if size else _some(settings.global_batch, "sample")
    console.print(f"{_some(steps, 'step')} of {step}: {passes:,.2f} passes")
    for note in notes:
        console.print(note)
    seed = settings.seed if settings.shuffle else None
    first = samples.read(samples.order(seed, 0, min(SHOWN, len(samples))))
    for number, (tokens, labels) in enumerate(first, 1):
        learnt = (labels[1:] != IGNORED).sum()
        console.print(
            f"\nsample {number}: {len(tokens):,} tokens, of which {learnt:,} are «learnt»"
        )
        console.print(Text.assemble(*_runs(tokens, labels, source.tokenizer)))


def _counts(samples: Samples) -> str:
    return (
        f"{_some(len(samples), 'sample')}, {samples.token_count:,} tokens, "
        f"of which {samples.target_count:,} are learnt"
    )


def _some(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _runs(tokens: Tokens, labels: Tokens, tokenizer: Any) -> Iterator[tuple[str, str]]:
    """Give each run of learnt tokens or of context, with its style. Nothing predicts the first."""
    pairs = zip(tokens.tolist(), [IGNORED, *labels[1:].tolist()], strict=True)
    seen: list[int] = []
    shown = 0
    for is_learnt, run in groupby(pairs, lambda pair: pair[1] != IGNORED):
        seen += [token for token, _ in run]
        # All so far, as a tokenizer may drop the space that a text begins with.
        whole = tokenizer.decode(seen).rstrip("\ufffd") if tokenizer else " ".join(map(str, seen))
        text, shown = whole[shown:], len(whole)
        if len(text) > 3 * EDGE:
            text = f"{text[:EDGE]} [{len(text) - 2 * EDGE:,} more characters] {text[-EDGE:]}"
        text = re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)
        yield (f"«{text}»", "green") if is_learnt else (text, "dim")
