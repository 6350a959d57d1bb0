"""Every kind of source comes back to the job's place, and a rank reads only its own rows."""

from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from ntp_ext.cli.training.settings import Settings
from ntp_ext.data.batch import Position, digest
from ntp_ext.data.feed import Feed, is_last_batch
from ntp_ext.data.reader import SampleReader
from ntp_ext.data.sources import Passes, SampleStream
from ntp_ext.errors import Refusal, RolledBack

SAMPLES = list(torch.arange(12.0)[:, None])


class Stream(IterableDataset):
    def __iter__(self):
        return (SAMPLES[index] + torch.rand(()) for index in torch.randperm(12))


class Tape:
    """Is an endless stream, which can go back only by its state."""

    def __init__(self):
        self.place = self.reads = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.place, self.reads = self.place + 1, self.reads + 1
        return torch.arange(4.0)[:, None] + 4 * self.place

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def torchdata(**options):
    loaders = pytest.importorskip("torchdata.stateful_dataloader")
    return loaders.StatefulDataLoader(SAMPLES, 4, shuffle=True, **options)


def streamed():
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"x": [[float(x)] for x in range(12)]})
    return rows.to_iterable_dataset(3).shuffle(0, buffer_size=5).batch(4).with_format("torch")


LOADERS = {
    "a list": lambda: list(torch.stack(SAMPLES).split(4)),
    "shuffle=True": lambda: DataLoader(SAMPLES, 4, shuffle=True),
    "its own generator": lambda: DataLoader(SAMPLES, 4, True, generator=torch.Generator()),
    "set_epoch": lambda: DataLoader(SAMPLES, 4, sampler=DistributedSampler(SAMPLES, 1, 0)),
    "a noisy stream": lambda: DataLoader(Stream(), 4),
    "a stateful stream": Tape,
    "torchdata": torchdata,
    "datasets": streamed,
}


def follow(feed, position, random=None, rows=None):
    """Take steps as the Trainer does. Yields each one's samples, and the job's state after it."""
    while feed.seek(position):
        if random is not None:
            torch.set_rng_state(random)
        if not (window := feed.window(position)):
            return
        taken = min(rows or window.size, window.available)
        torch.rand(())  # as a step with dropout does
        position, random = window.advance(position, taken), torch.get_rng_state()
        parts = (part["x"] if isinstance(part, dict) else part for part in window.parts(0, taken))
        yield torch.cat(list(parts)).flatten().tolist(), position, random


@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_goes_on_from_any_step_after_a_resume_or_a_rollback(kind):
    def feed(seed):
        torch.manual_seed(seed)
        return Feed(Passes(LOADERS[kind](), 0, 0, epochs=3))

    first = feed(0)
    start = None, Position(0), torch.get_rng_state()
    steps = [start, *islice(follow(first, *start[1:]), 9)]
    seen = [samples for samples, *_ in steps[1:]]
    assert len(seen) == 9 and (seen[:3] != seen[3:6] or kind == "a list")
    for done, (_, *state) in enumerate(steps):
        for each in first, feed(done):  # a new process has other random numbers
            assert [s for s, *_ in islice(follow(each, *state), 9 - done)] == seen[done:], done


@pytest.mark.parametrize("kind", [kind for kind in LOADERS if "noisy" not in kind])
def test_elastic_steps_go_on_in_the_middle_of_a_batch(kind):
    def feed():
        torch.manual_seed(0)
        return Feed(Passes(LOADERS[kind](), 0, 0, None))

    steps = list(islice(follow(feed(), Position(0), rows=3), 4))
    for done, (_, *state) in enumerate(steps, 1):
        again = islice(follow(feed(), *state, rows=3), 4 - done)
        assert [samples for samples, *_ in again] == [samples for samples, *_ in steps[done:]]


def test_a_stateful_loader_is_not_read_from_its_start():
    *_, (_, position, _) = islice(follow(Feed(Passes(Tape(), 0, 0, None)), Position(0)), 50)
    samples, *_ = next(follow(Feed(Passes(tape := Tape(), 0, 0, None)), position))
    assert (samples[0], tape.reads) == (4 * 51, 2)


def test_what_cannot_come_back_is_refused():
    batches = LOADERS["a list"]()
    steps = list(follow(feed := Feed(Passes(iter(batches), 0, 0, None)), Position(0)))
    with pytest.raises(RolledBack):
        feed.seek(steps[0][1])
    for other, epochs in (batches[::-1], None), (batches[:2], 1):
        with pytest.raises(Refusal, match="batch 3 is not the one"):
            Feed(Passes(other, 0, 0, epochs)).seek(steps[2][1])
    for shorter in batches[:2], iter(batches[:2]):  # as when a script is asked for fewer steps
        feed = Feed(Passes(shorter, 0, 0, None))
        assert not feed.seek(steps[2][1]) and feed.end == 2
    with pytest.raises(ValueError, match="an iterator can be read only once"):
        Passes(iter(batches), 0, 0, 2)


@pytest.fixture
def samples(tmp_path):
    lengths = np.random.default_rng(0).integers(2, 30, 40).tolist()
    lines = (f'{{"input_ids": {[row] * length}}}\n' for row, length in enumerate(lengths))
    (path := tmp_path / "a.jsonl").write_text("".join(lines))
    return SampleReader(None, 40, 30).read(path)


@pytest.mark.parametrize("tokens", [29, 100, 2000])
def test_steps_by_tokens_take_every_row_in_order_and_resume_anywhere(samples, tokens):
    steps = -(-2 * samples.token_count // tokens)
    stream = SampleStream(samples, 5, steps, 1, tokens)
    marked = list(stream.open(Position(0))[1])
    rows = np.concatenate([batch.indices for batch, _ in marked])
    assert len(rows) >= 80 and rows.tolist() == samples.order(5, 0, len(rows)).tolist()
    behind = tokens * np.arange(1, steps + 1) - np.cumsum([b.lengths.sum() for b, _ in marked])
    assert behind.min() >= 0 and behind.max() < samples.longest
    for done, (batch, mark) in enumerate(marked[:-1], 1):
        (feed := Feed(stream)).seek(position := Position(done, 0, batch.digest, mark))
        assert feed.window(position).digests == (marked[done][0].digest,)


@pytest.mark.parametrize("fails", [False, True])
def test_the_next_steps_rows_are_read_ahead_and_no_others(samples, fails):
    read, reads = samples.read, []
    samples.read = lambda indices: reads.append(indices.tolist()) or read(indices)

    def fetch(window):
        window.read([1, 2])
        return 1 // 0 if fails else 4

    (feed := Feed(SampleStream(samples, None, 9, 4))).seek(position := Position(0))
    feed.read_ahead(feed.window(position), position, fetch)
    feed.seek(position := Position(1))
    assert reads == [[1, 2], [5, 6]][: 2 - fails]
    assert [tokens[0] for tokens, _ in feed.window(position).read([1, 2])] == [5, 6]
    assert reads == [[1, 2], [5, 6]]


def test_the_digest_of_an_earlier_release_still_names_its_batch(samples):
    first, second = islice(samples.in_order(4), 2)
    position = Position(0, 2, digest(first.padded()))
    assert is_last_batch(first, position) and not is_last_batch(second, position)


def test_epochs_and_tokens_take_the_place_of_steps_and_samples():
    assert Settings.of({"epochs": 2}, steps=7).steps is None
    assert Settings.of({"steps": 7}, epochs=2).epochs is None
    assert Settings.of({"global_tokens": 99}).pack
    assert not Settings.of({"global_tokens": 99, "pack": False}).pack
    for given in {"epochs": 2, "steps": 7}, {"global_tokens": 99, "global_batch": 3}:
        with pytest.raises(ValueError, match="give either"):
            Settings.of(given).check()
