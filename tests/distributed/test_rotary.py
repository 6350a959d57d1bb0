"""Rotary embeddings that depend on length: each sample is as if alone in a fresh plain model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from host_syncs import places_of_syncs
from oracle import assert_same_update, tiny_model
from own_family import neox_recipe
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

import ntp_ext
from ntp_ext.models import needs_mask

CONTEXT = 6
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10.0}
LONG = {"rope_type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [3.0, 7.0]}
SHAPES = {
    "dynamic": {"rope_parameters": DYNAMIC, "max_position_embeddings": CONTEXT},
    "longrope": {
        "family": "phi3",
        "rope_parameters": LONG | {"rope_theta": 10.0},
        "original_max_position_embeddings": CONTEXT,
        "max_position_embeddings": 24,
    },
}
each_rope = pytest.mark.parametrize("rope", SHAPES)


def fresh(rope, **more):
    return tiny_model(**copy.deepcopy(SHAPES[rope]) | more)


def rows():
    """The longest comes first, for a model that remembers. Others lie about the context's end."""
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(23, (length,), generator=generator) for length in (14, 7, 6, 3, 9)]


def padded(side="right"):
    def pad(tensors):
        return pad_sequence(tensors, batch_first=True, padding_side=side)

    mask = pad([torch.ones_like(row) for row in rows()])
    return {"input_ids": pad(rows()), "attention_mask": mask}


def packed():
    positions = torch.cat([torch.arange(len(row)) for row in rows()])
    return {"input_ids": torch.cat(rows())[None], "position_ids": positions[None]}


def assert_as_if_alone(model, make_plain, device="cpu"):
    expected = torch.cat([make_plain()(row[None]).logits[0] for row in rows()])
    left = padded("left")
    placed = left | {"position_ids": (left["attention_mask"].cumsum(-1) - 1).clamp(min=0)}
    for batch in padded(), left, placed, packed():
        logits = model(**{name: tensor.to(device) for name, tensor in batch.items()}).logits.cpu()
        real = batch.get("attention_mask", torch.ones(logits.shape[:2])).bool()
        assert_close(logits[real], expected)
    in_turn = [model(row[None].to(device)).logits[0].cpu() for row in rows()]
    assert_close(torch.cat(in_turn), expected)


@each_rope
def test_neither_padding_nor_packing_nor_earlier_calls_change_a_sample(rope, device):
    used = fresh(rope)
    used(rows()[0][None])
    model = ntp_ext.parallelize(used, ntp_ext.init(device=device.type))
    assert_as_if_alone(copy.deepcopy(model), lambda: fresh(rope), device)


@each_rope
def test_a_model_from_files_and_positions_with_an_offset(rope, tmp_path):
    fresh(rope).save_pretrained(tmp_path)
    model = ntp_ext.from_pretrained(tmp_path, ntp_ext.init(device="cpu"))
    tokens, positions = rows()[3].expand(3, 3), torch.arange(3) + torch.tensor([[9], [0], [5]])
    expected = [fresh(rope)(tokens[:1], position_ids=each[None]).logits for each in positions]
    for mask in None, torch.ones_like(tokens):
        assert_close(model(tokens, mask, positions).logits, torch.cat(expected))


def test_a_family_of_ones_own_gets_the_same():
    def neox():
        return fresh("dynamic", family="gpt_neox", dim=8, hidden=32, rotary_pct=0.5)

    model = ntp_ext.parallelize(neox(), ntp_ext.init(device="cpu"), recipe=neox_recipe)
    assert_as_if_alone(model, neox)


def test_an_embedding_with_other_tables_is_kept_and_warned_of():
    def unusual():
        model = fresh("dynamic")
        model.model.rotary_emb.register_forward_hook(lambda _, __, tables: tables[::-1])
        return model

    with pytest.warns(UserWarning, match="depends on the other samples"):
        model = ntp_ext.parallelize(unusual(), ntp_ext.init(device="cpu"))
    assert_close(model(rows()[0][None]).logits, unusual()(rows()[0][None]).logits)


def evaluate_and_step(job):
    outcomes = {}
    for rope in SHAPES:
        model = ntp_ext.parallelize(fresh(rope), job, sequence_parallel=True, recompute=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        trainer = ntp_ext.Trainer(model, optimizer, job, micro_batch=2)
        losses = [trainer.evaluate([padded()]), trainer.step(padded()).loss]
        outcomes[rope] = losses, ntp_ext.full_state_dict(model, job)
    return outcomes


def test_replicas_and_micro_batches_change_neither_a_step_nor_an_evaluation(ranks_on_each_device):
    targets = sum(len(row) - 1 for row in rows())
    for rope, (losses, weights) in ranks_on_each_device("2,1", evaluate_and_step)[0].items():
        start, total = fresh(rope).state_dict(), 0.0
        expected = copy.deepcopy(start)
        for row in rows():
            plain = fresh(rope)
            logits = plain(row[None]).logits[0, :-1]
            loss = F.cross_entropy(logits, row[1:], reduction="sum") / targets
            loss.backward()
            total += loss.item()
            for name, parameter in plain.named_parameters():
                expected[name] -= 0.1 * parameter.grad
        assert losses == pytest.approx([total] * 2, rel=1e-5)
        assert_same_update(weights, expected, start)


@each_rope
def test_the_host_does_not_wait_for_a_length(rope, device):
    job = ntp_ext.init(device=device.type)
    for places in places_of_syncs(job, fresh(rope, layers=1), [padded(), packed()]):
        assert len(places) == 4, places


def test_which_models_need_a_mask_for_padding_on_the_right():
    assert all(needs_mask(fresh(rope).config) for rope in SHAPES)
    assert needs_mask(tiny_model("mixtral", output_router_logits=True).config)
    linear = tiny_model(rope_parameters=DYNAMIC | {"rope_type": "linear"})
    assert not any(
        needs_mask(m.config) for m in (linear, tiny_model("gpt2"), tiny_model("mixtral"))
    )
