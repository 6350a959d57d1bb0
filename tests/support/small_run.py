"""A small run of `ntp-ext train`, and what it must come to."""

import json
from itertools import cycle, islice

import pytest
from command import NTP_EXT, events
from oracle import IGNORED, assert_same_update, batches, tiny_model, train_whole
from transformers import AutoModelForCausalLM

SHAPE = {"family": "qwen2", "q": 6, "tie_word_embeddings": True}


def ragged_batches():
    data = batches()
    for batch in data:
        for sample, labels in enumerate(batch["labels"]):
            labels[9 - sample % 3 :] = IGNORED
    return data


def training_flags(tmp_path):
    """A model and rows of different lengths on disk, and the flags to train on them."""
    tiny_model(**SHAPE).save_pretrained(tmp_path / "start")
    rows = [
        {name: tensor[sample, : 9 - sample % 3].tolist() for name, tensor in batch.items()}
        for batch in ragged_batches()
        for sample in range(7)
    ]
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    paths = [
        "--model",
        tmp_path / "start",
        "--data",
        tmp_path / "data.jsonl",
        "--out",
        tmp_path / "out",
    ]
    rest = "--global-batch 7 --no-shuffle --optimizer sgd --lr 0.1 --max-grad-norm 0.5 --dtype fp32"
    return [*NTP_EXT, "train", *paths, *rest.split()]


def assert_equals_one_process(out, *layouts, steps=3, lr=0.1):
    model = tiny_model(**SHAPE)
    figures = train_whole(model, islice(cycle(ragged_batches()), steps), lr=lr)
    logged = events(out, "step")
    for layout, tp in zip(events(out, "layout"), layouts, strict=True):
        assert (layout["format"], layout["tp"], list(map(len, layout["pids"]))) == (1, tp, tp)
    assert [step["step"] for step in logged] == list(range(1, steps + 1))
    assert [s[key] for s in logged for key in ("loss", "grad_norm")] == pytest.approx(figures, 1e-4)
    exported = AutoModelForCausalLM.from_pretrained(out / "model").state_dict()
    assert_same_update(exported, model.state_dict(), tiny_model(**SHAPE).state_dict())
