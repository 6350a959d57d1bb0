"""Small models and batches, and training them whole in one process and sharded in many."""

import torch
import torch.nn.functional as F
import transformers.models.llama.modeling_llama  # noqa: F401  (preloaded for the ranks)
from transformers import AutoConfig, AutoModelForCausalLM

import ntp_ext
from ntp_ext.layers.sharded import shards_of
from ntp_ext.plan import Grouping

IGNORED = -100
GPT2_DROPOUTS = "attn_pdrop", "resid_pdrop", "embd_pdrop"
TOLERANCE = 1e-3  # of a tensor's whole update


def tiny_model(family="llama", q=4, kv=2, dim=4, hidden=16, ffn=19, vocab=23, layers=2, **more):
    torch.manual_seed(0)
    sizes = {"num_key_value_heads": kv, "head_dim": dim, "intermediate_size": ffn}
    if family == "gpt2":
        sizes = {"n_inner": ffn, "n_positions": 16} | dict.fromkeys(GPT2_DROPOUTS, 0.0)
    config = AutoConfig.for_model(
        family,
        **{"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None} | sizes | more,
        num_attention_heads=q,
        hidden_size=hidden,
        vocab_size=vocab,
        num_hidden_layers=layers,
    )
    # Some releases of transformers take SDPA for Gemma 2, and then leave out its cap.
    eager = {"attn_implementation": "eager"} if family == "gemma2" else {}
    if (
        "moe" in family or any("experts" in name for name in more) or family == "mixtral"
    ):  # its grouped product takes only some sizes
        eager = {"experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_config(config, **eager)
    for parameter in model.parameters():  # zero biases and unit norms would hide mistakes
        parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def batches(vocab=23, steps=3, samples=7, length=9):
    """Samples have different numbers of labels, so that a mean of means would be wrong."""
    generator = torch.Generator().manual_seed(1)
    made = []
    for _ in range(steps):
        tokens = torch.randint(vocab, (samples, length), generator=generator)
        prompt = torch.randint(length - 1, (samples, 1), generator=generator)
        labels = tokens.masked_fill(torch.arange(length) < prompt, IGNORED)
        made.append({"input_ids": tokens, "labels": labels})
    return made


def make_optimizer(kind, model, lr=None):
    if kind == "sgd":
        return torch.optim.SGD(model.parameters(), lr=lr or 0.1)
    # With the default epsilon, Adam blows rounding noise in a zero gradient up into a whole step.
    return torch.optim.AdamW(model.parameters(), lr=lr or 1e-2, eps=1e-4)


def freeze(model, frozen):
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    return model


def train_whole(model, data, optimizer="sgd", max_grad_norm=0.5, schedule=None, lr=None):
    """Each step's loss and gradient norm, from torch alone."""
    optimizer, figures = make_optimizer(optimizer, model, lr), []
    schedule = schedule and schedule(optimizer)
    for batch in data:
        logits = model(**{k: v for k, v in batch.items() if k != "labels"}, use_cache=False).logits
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        if schedule:
            schedule.step()
        figures += [loss.item(), norm.item()]
    return figures


def train_sharded(
    job, shape, data, optimizer, frozen=(), cohorts=None, sync=(), modes=(), **options
):
    model = ntp_ext.parallelize(freeze(tiny_model(**shape), frozen), job, **dict(modes))
    grouping = cohorts and Grouping(job.layout, *cohorts)
    sync = {"bucket_bytes": 2048, "grouping": grouping} | dict(sync)
    trainer = ntp_ext.Trainer(
        model,
        make_optimizer(optimizer, model),
        job,
        max_grad_norm=0.5,
        reshard=sync,
        **options,
    )
    results = [trainer.step(batch) for batch in data]
    return results, ntp_ext.full_state_dict(model, job), held_by(model, job)


def held_by(model, job):
    return [
        (name, spec, spec.rows(job.degree, job.shard), parameter.detach().cpu())
        for name, parameter, spec in shards_of(model, job)
        if spec.is_in(job.slot.chunks)
    ]


def assert_copies_identical(outcomes):
    """What every rank holds, KV heads and norms included, is a slice of rank 0's model."""
    first_results, weights, _ = outcomes[0]
    for results, _, held in outcomes:
        assert results == first_results
        for name, spec, rows, local in held:
            full = weights[name].T if spec.transposed else weights[name]
            expected = torch.cat([full[r.start : r.stop] for r in rows]) if rows else full
            assert torch.equal(local, expected), name


def assert_same_update(weights, expected, start, tolerance=TOLERANCE):
    assert weights.keys() == expected.keys()
    for name, weight in weights.items():
        if torch.equal(weight, expected[name]):  # as for a buffer of whole numbers
            continue
        scale = (expected[name] - start[name]).norm() + 1e-4 * start[name].norm()
        assert (weight - expected[name]).norm() <= tolerance * scale, name


def check_parity(ranks, tp, shape=(), data=None, optimizer="sgd", frozen=(), **options):
    """Train both ways and compare. Returns what each rank ended with."""
    shape = dict(shape)
    data = data or batches(shape.get("vocab", 23))
    outcomes = ranks(tp, train_sharded, shape, data, optimizer, frozen, **options)
    model = freeze(tiny_model(**shape), frozen)
    figures = train_whole(model, data, optimizer)
    results, weights, _ = outcomes[0]
    got = [figure for result in results for figure in (result.loss, result.grad_norm)]
    torch.testing.assert_close(got, figures, rtol=1e-4, atol=0)
    assert_same_update(weights, model.state_dict(), tiny_model(**shape).state_dict())
    assert_copies_identical(outcomes)
    return outcomes
