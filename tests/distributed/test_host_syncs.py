"""How often a step makes the host wait for the device."""

import pytest
import torch
from host_syncs import places_of_syncs, syncs_in_a_step, watching
from oracle import batches, tiny_model
from test_experts import BALANCED
from test_families import FAMILIES
from test_masks import KINDS, masked
from torch import nn

import ntp_ext
from ntp_ext.comm.transfers import download, on_host, rows_of, upload


def test_the_counter_sees_each_kind_of_sync(device):
    job, layer = ntp_ext.init(device=device.type), nn.Linear(3, 3).to(device)
    host_tensor = torch.ones(3)
    with watching(job, layer) as host:
        there = layer(torch.ones(3, device=job.device))
        made = torch.zeros(3, device=there.device)
        host_tensor.tolist(), host_tensor.sum().item(), upload(host_tensor, job.device)
        made[0] = download(there).new_ones(()).to(job.device, non_blocking=True).sum()
        assert len(host.syncs) == 1  # that upload was not pinned
        there.register_hook(lambda gradient: gradient * gradient.sum().item())
        for sync in (
            there.tolist,
            there.cpu,
            there[0].item,
            made.nonzero,
            job.wait,
            there.sum().backward,
            lambda: bool(made.any()),
            lambda: there[there > 0],
            lambda: host_tensor.to(there),
            lambda: host_tensor.to(job.device),
            lambda: host_tensor.copy_(made),
            lambda: torch.tensor([1], device=job.device),
            lambda: made.__setitem__(0, 1.0),
        ):
            host.syncs.clear()
            sync()
            assert len(host.syncs) == 1, sync


def counts(job):
    return [syncs_in_a_step(job, micro_batches) for micro_batches in (1, 2)]


def test_a_step_has_four_syncs_whatever_its_micro_batches(ranks_on_each_device):
    assert ranks_on_each_device("2,1", counts) == [[4, 4]] * 3


def test_stages_add_no_sync(ranks_on_each_device):
    data = batches(steps=1, samples=3)
    for (places,) in ranks_on_each_device("2/1", places_of_syncs, tiny_model(), data):
        assert len(places) == 4, places


def own_loss(model, batch):
    return model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits.sum()


def without_labels(batch):
    return {name: tensor for name, tensor in batch.items() if name != "labels"}


PADDED = masked("right", samples=2)
CASES = {
    # Gemma 2 has layers with and without a window.
    "masks": (
        {"family": "gemma2"} | FAMILIES["gemma2"],
        [without_labels(PADDED), *(masked(kind, samples=1) for kind in KINDS)],
        {},
    ),
    "own loss": ({"layers": 1}, [PADDED], {"loss_fn": own_loss, "count_fn": len}),
    "dropout and a pad token": (
        {"family": "gpt2", "layers": 1, "pad_token_id": 0, "resid_pdrop": 0.1},
        batches(steps=1, samples=2),
        {},
    ),
    "experts": (BALANCED | {"layers": 1}, [PADDED], {"compute_dtype": torch.bfloat16}),
}


@pytest.mark.parametrize("case", CASES)
def test_nothing_adds_a_sync_but_the_routing_table(case, device):
    (shape, data, options), job = CASES[case], ntp_ext.init(device=device.type)
    for places in places_of_syncs(job, tiny_model(**shape), data, **options):
        assert len(places) - places.count("routing_table") == 4, places


def step_with_only_known_waits(job):
    """torch raises at any sync but those for an event, and those that `job.wait` makes."""
    model = ntp_ext.parallelize(tiny_model(), job)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    options = {"micro_batch": 1, "max_grad_norm": 0.01, "compute_dtype": torch.bfloat16}
    trainer, wait, waits = ntp_ext.Trainer(model, optimizer, job, **options), job.wait, []
    trainer.step(masked("right"))

    def allowed_wait():
        torch.cuda.set_sync_debug_mode("default")
        waits.append(wait())
        torch.cuda.set_sync_debug_mode("error")

    job.wait = allowed_wait
    torch.cuda.set_sync_debug_mode("error")
    try:
        for kind in KINDS:
            trainer.step(masked(kind))
    finally:
        torch.cuda.set_sync_debug_mode("default")
        del job.wait
    return len(waits) / len(KINDS)


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda")], ids=["cuda"])
def test_torch_sees_no_other_sync(ranks_on_each_device):
    assert ranks_on_each_device("2,1", step_with_only_known_waits) == [3] * 3


def test_the_hosts_copy_of_an_upload_is_never_stale(device):
    source = torch.arange(4)
    uploaded = upload(source, device)
    source.zero_()
    first, second = rows_of(uploaded, 0, 2), rows_of(uploaded, 2, 4)
    assert on_host(second).tolist() == [2, 3]
    second.neg_()
    assert (on_host(first).tolist(), on_host(second).tolist()) == ([0, 1], [-2, -3])
    assert on_host(rows_of(uploaded, 1, 3)).tolist() == [1, -2]
    with torch.inference_mode():
        assert on_host(rows_of(upload(source, device), 0, 2).add_(1)).tolist() == [1, 1]
