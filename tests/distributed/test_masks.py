"""Padding and packing: the results of one process, with a dense mask only where one is needed."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from oracle import IGNORED, batches, tiny_model
from test_experts import BALANCED
from test_experts import FAMILIES as MIXTURES
from test_families import FAMILIES, shape_and_modes
from torch.testing import assert_close

import ntp_ext

# Whether attention needs a mask for each.
KINDS = {
    "right": False,
    "right, with positions": False,
    "right, with labels on padding": True,
    "left": True,
    "holes": True,
    "packed": False,
    "packed, under a mask": False,  # transformers then attends across sequences
    "positions": False,
}


def masked(kind, samples=4):
    (batch,) = batches(steps=1, samples=samples)
    places = torch.arange(9).expand(samples, 9)
    gaps = 2 + torch.arange(samples)[:, None] % 3
    masks = {"right": places < 9 - gaps, "left": places >= gaps, "holes": places != gaps}
    if (mask := masks.get(kind.partition(",")[0])) is not None:
        batch["attention_mask"] = mask.long()
        if "labels" not in kind:
            batch["labels"] = batch["input_ids"].masked_fill(~(mask & mask.roll(1, 1)), IGNORED)
    if kind.startswith("packed"):
        batch["position_ids"] = places.where(places < gaps, places - gaps)
    elif "positions" in kind:
        batch["position_ids"] = places + gaps if mask is None else places.where(mask, 1)
    if "under a mask" in kind:
        batch["attention_mask"] = torch.ones_like(places)
    return batch


def spy_on_attention():
    return patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention)


def has_mask(spy):
    return any(call.args[3] is not None for call in spy.call_args_list)


SHAPES = {name: shape_and_modes(name, {}) for name in FAMILIES} | {
    name: {"shape": {"family": name} | shape, "modes": {}}
    for name, shape in (MIXTURES | {"llama": {}, "qwen2": {}, "mistral": {}}).items()
}


@pytest.mark.parametrize("family", SHAPES)
def test_every_kind_of_batch_gives_the_plain_models_results(family, device):
    shape, modes = SHAPES[family].values()
    plain, job = tiny_model(**shape), ntp_ext.init(device=device.type)
    model = ntp_ext.parallelize(tiny_model(**shape), job, **modes)
    for kind, needs_mask in KINDS.items():
        batch = masked(kind)
        expected = plain(**batch, use_cache=False)
        with spy_on_attention() as spy:
            output = model(**{name: tensor.to(device) for name, tensor in batch.items()})
        real = batch.get("attention_mask", torch.ones(4, 9)).bool()
        assert_close(output.logits.cpu()[real], expected.logits[real], rtol=0, atol=5e-5, msg=kind)
        assert_close(output.loss.cpu(), expected.loss, msg=kind)
        if spy.called:  # Gemma 2 has no fused kernel
            needs_mask |= kind == "packed" and "recipe" in modes  # transformers' own
            assert has_mask(spy) == (needs_mask or "sliding_window" in shape), kind
    assert model.config._attn_implementation == "sdpa"


def test_padding_stays_hidden_from_attention_that_looks_ahead():
    plain, batch = tiny_model(is_causal=False), masked("right")
    model = ntp_ext.parallelize(tiny_model(is_causal=False), ntp_ext.init(device="cpu"))
    assert_close(model(**batch).loss, plain(**batch).loss)


def test_targets_on_padding_are_found_however_they_are_passed():
    plain, model = tiny_model(), ntp_ext.parallelize(tiny_model(), ntp_ext.init(device="cpu"))
    tokens, labels, mask = masked("right").values()
    for options in {"labels": labels, "shift_labels": tokens}, {"labels": tokens}:
        assert_close(model(tokens, mask, **options).loss, plain(tokens, mask, **options).loss)
    assert_close(
        model.forward(tokens, mask, labels=tokens).loss, plain(tokens, mask, labels=tokens).loss
    )
    arguments = tokens, mask, None, None, None, tokens
    assert_close(model(*arguments).loss, plain(*arguments).loss)


def test_embeddings_in_place_of_tokens_need_no_mask_either():
    plain, model = tiny_model(), ntp_ext.parallelize(tiny_model(), ntp_ext.init(device="cpu"))
    batch = masked("right")
    batch["inputs_embeds"] = plain.model.embed_tokens(batch.pop("input_ids"))
    with spy_on_attention() as spy:
        loss = model(**batch).loss
    assert spy.called and not has_mask(spy)
    assert_close(loss, plain(**batch).loss)


def padded_step(job):
    model = ntp_ext.parallelize(tiny_model(**BALANCED), job, sequence_parallel=True)
    trainer = ntp_ext.Trainer(model, torch.optim.SGD(model.parameters()), job, micro_batch=1)
    with spy_on_attention() as spy:
        result = trainer.step({k: v for k, v in masked("right").items() if k != "labels"})
    return [result.loss, result.balancing_loss, result.grad_norm], spy.called and not has_mask(spy)


def test_the_balancing_loss_still_leaves_out_padding_that_attention_sees(ranks_on_each_device):
    plain = tiny_model(**BALANCED)
    output = plain(**masked("right"))
    output.loss.backward()
    loss = output.loss - plain.router_aux_loss_coef * output.aux_loss
    norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1)
    for figures, is_unmasked in ranks_on_each_device("2,1", padded_step):
        assert figures == pytest.approx(
            [each.item() for each in (loss, output.aux_loss, norm)], 1e-4
        )
        assert is_unmasked
