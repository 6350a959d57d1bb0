"""Sharded training against plain transformers: losses, norms, weights, and identical copies."""

import pytest
import torch
from oracle import (
    IGNORED,
    assert_copies_identical,
    assert_same_update,
    batches,
    check_parity,
    tiny_model,
    train_sharded,
    train_whole,
)


def rows_held(outcomes, suffix):
    return [
        next(len(t) for name, _, _, t in held if name.endswith(suffix)) for *_, held in outcomes
    ]


@pytest.mark.parametrize("tp", ["4,3", "2,2"])
def test_every_backend(ranks_on_each_backend, tp):
    check_parity(
        ranks_on_each_backend, tp, {"q": 9, "kv": 3, "hidden": 18, "tie_word_embeddings": True}
    )


def test_eight_heads_on_three_ranks(ranks):
    outcomes = check_parity(ranks, "3", {"q": 8, "kv": 8, "dim": 4})
    assert rows_held(outcomes, "q_proj.weight") == [12, 12, 8]


def test_kv_groups_split_across_ranks(ranks):
    outcomes = check_parity(ranks, "8,7", {"q": 64, "kv": 8, "dim": 2, "hidden": 64, "layers": 1})
    assert max(rows_held(outcomes, "q_proj.weight")) == 10 * 2


def test_more_ranks_than_kv_heads(ranks):
    outcomes = check_parity(ranks, "4", {"q": 8, "kv": 2, "dim": 8})
    assert rows_held(outcomes, "k_proj.weight") == [8] * 4


def test_kv_biases_stay_identical_under_adamw(ranks):
    check_parity(ranks, "4,3", {"family": "qwen2"}, batches(steps=5), "adamw")


def test_one_kv_head_sums_over_all_queries(ranks):
    shape = {"q": 6, "kv": 1, "hidden": 12, "attention_bias": True, "mlp_bias": True}
    check_parity(ranks, "3,2", shape)


def test_per_head_norms_are_summed_once_under_accumulation(ranks):
    check_parity(ranks, "2", {"family": "qwen3"}, batches(samples=4), micro_batch=2)


def test_ranks_with_nothing_and_replicas_with_no_sample(ranks_on_each_backend):
    shape = {"family": "qwen3", "q": 2, "kv": 1, "ffn": 3, "vocab": 3}
    outcomes = check_parity(ranks_on_each_backend, "4,2,1", shape, batches(vocab=3, samples=2))
    assert outcomes[0][0][0].samples == (1, 1, 0)  # with two heads, four ranks gain little on two
    assert rows_held(outcomes, "q_proj.weight")[:4] == [4, 4, 0, 0]


def test_four_degrees(ranks):
    check_parity(
        ranks, "8,7,5,1", {"q": 14, "hidden": 28, "layers": 1}, batches(steps=2, samples=21)
    )


@pytest.mark.parametrize(
    "shape",
    [
        {"family": "mistral", "sliding_window": 3},
        {
            "family": "qwen2",
            "use_sliding_window": True,
            "sliding_window": 2,
            "max_window_layers": 1,
        },
        {"pad_token_id": 9, "hidden_act": "gelu"},
        {"ffn": 1030, "vocab": 517},
    ],
    ids=["window", "window-in-some-layers", "padding-row", "blocks-of-several"],
)
def test_family_features(ranks, shape):
    check_parity(ranks, "3,2", shape)


def test_left_padding_is_masked(ranks):
    data = batches()
    for batch in data:
        batch["attention_mask"] = (batch["labels"].roll(-1, 1) != IGNORED).long()
        batch["attention_mask"][:, -1] = 1
    check_parity(ranks, "3,2", data=data)


def test_packed_sequences_do_not_see_each_other(ranks):
    positions = torch.tensor([0, 1, 2, 3, 0, 1, 2, 0, 1]).repeat(7, 1)
    check_parity(ranks, "3,2", data=[batch | {"position_ids": positions} for batch in batches()])


def test_frozen_parameters(ranks):
    frozen = (
        "model.embed_tokens.weight",
        "model.layers.0.self_attn.k_proj.weight",
        "model.norm.weight",
    )
    check_parity(ranks, "3,2", optimizer="adamw", frozen=frozen)


def test_speeds_set_the_shares(ranks):
    outcomes = check_parity(ranks, "2,1", speeds=[2.0, 5.0], micro_batch=3)
    assert outcomes[0][0][0].samples == (2, 5)


GROUPINGS = [
    ("2,2,2,1", ((0,), (1,), (2,), (3,)), False),
    ("2,2,2,1", ((0, 1), (2,), (3,)), False),
    ("2,2,2,1", ((0, 2), (1,), (3,)), False),
    ("2,2,2,1", ((0,), (1, 2), (3,)), False),
    ("2,2,2,1", ((0, 1, 2), (3,)), False),
    ("2,2,2,1", ((0, 1, 2), (3,)), True),
    ("2,2,2,1", ((2, 0), (1,), (3,)), True),
    ("2,2,2,1", ((3,), (0, 1, 2)), True),
    ("3,3,2,2", ((0, 1), (2, 3)), False),
    ("3,3,2,2", ((0, 1), (2, 3)), True),
]


@pytest.mark.parametrize(("tp", "cohorts", "hub"), GROUPINGS, ids=str)
@pytest.mark.slow
def test_each_grouping_keeps_copies_bit_identical(ranks, tp, cohorts, hub):
    shape = {"family": "qwen3", "q": 6, "kv": 1, "attention_bias": True}
    check_parity(ranks, tp, shape, batches(steps=4), "adamw", cohorts=(cohorts, hub))


def test_a_hub_and_its_guest_run_at_once(ranks_on_each_backend):
    check_parity(ranks_on_each_backend, "2,2,1", cohorts=(((0, 1), (2,)), True))


@pytest.mark.parametrize(
    "options",
    [{"compute_dtype": torch.bfloat16}, {"sync": {"wire_dtype": torch.bfloat16}}],
    ids=["compute", "wire"],
)
@pytest.mark.slow
def test_bf16_is_close_and_keeps_copies_bit_identical(ranks_on_each_backend, options):
    shape = {"family": "qwen3"}
    outcomes = ranks_on_each_backend("3,2", train_sharded, shape, batches(), "sgd", **options)
    assert_copies_identical(outcomes)
    model, start = tiny_model(**shape), tiny_model(**shape).state_dict()
    train_whole(model, batches())
    assert_same_update(outcomes[0][1], model.state_dict(), start, tolerance=0.1)
    with pytest.raises(AssertionError):  # or bf16 was never used
        assert_same_update(outcomes[0][1], model.state_dict(), start)
