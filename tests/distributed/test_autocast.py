"""What a replica's collectives carry under autocast."""

import pytest
import torch
from oracle import batches, tiny_model
from test_compile import PATIENT, without_inductor
from test_masks import SHAPES
from torch.testing import assert_close

import ntp_ext
from ntp_ext.comm import copy_to_shards

pytestmark = pytest.mark.slow


def wide_collectives(job, family, modes):
    """Those of a pass that carry activations, and not in bf16."""
    (shape, own_modes), size = SHAPES[family].values(), {"layers": 1}
    model = ntp_ext.parallelize(tiny_model(**shape | size), job, **own_modes, **modes)
    seen, hidden = [], model.config.hidden_size

    def spy(name):
        def noted(first, *rest):
            tensors = [tensor for _, tensor in first] if name == "exchange" else [first]
            seen.extend((name, t.dtype) for t in tensors if t.shape[-1] == hidden and t.dim() > 1)
            return getattr(type(job.tp), name)(job.tp, first, *rest)

        setattr(job.tp, name, noted)

    for name in "all_reduce", "all_gather", "reduce_scatter", "exchange":
        spy(name)
    (batch,) = batches(steps=1, samples=3, length=6)
    with torch.autocast(job.device.type, torch.bfloat16):
        loss = model(**{name: tensor.to(job.device) for name, tensor in batch.items()}).loss
    loss.backward()
    assert loss.dtype == torch.float32 and len(seen) >= 6
    return [name for name, dtype in seen if dtype != torch.bfloat16]


def in_both_modes(job, families, **modes):
    """The embedding's sum is fp32, and so is the residual stream at both ends of the blocks."""
    for family in families:
        assert wide_collectives(job, family, modes) == ["all_reduce"], family
        lean = wide_collectives(job, family, modes | {"sequence_parallel": True})
        assert lean == ["all_reduce", "all_gather", "all_gather"], family


def test_activations_travel_in_bf16_in_every_family(ranks_on_each_device):
    ranks_on_each_device("2", in_both_modes, list(SHAPES))


def test_compiled_blocks_send_bf16_too(ranks_on_each_device):
    work = in_both_modes, ["qwen2_moe"]
    ranks_on_each_device("2", without_inductor, *work, compile=True, **PATIENT)


def test_autocast_rounds_alike_at_degree_one_and_leaves_other_types_alone(device):
    job = ntp_ext.init(device=device.type)
    tensors = [torch.ones(1, dtype=t, device=device) for t in (torch.float32, torch.float64, int)]
    assert_close([copy_to_shards(each, job) for each in tensors], tensors)
    with torch.autocast(device.type, torch.bfloat16):
        dtypes = [copy_to_shards(each, job).dtype for each in tensors]
    assert dtypes == [torch.bfloat16, torch.float64, torch.int64]


def mixture_outputs(job):
    """A token's experts do not depend on the rank that it is on, so no rounding may either."""
    shape = SHAPES["mixtral"]["shape"]
    model, outputs = ntp_ext.parallelize(tiny_model(**shape), job, sequence_parallel=True), []
    model.model.layers[0].mlp.register_forward_hook(lambda *call: outputs.append(call[-1].dtype))
    with torch.autocast("cpu", torch.bfloat16):
        model(**batches()[0])
    return outputs


def test_experts_round_their_output_at_every_degree(ranks):
    assert ranks("2,1", mixture_outputs) == [[torch.bfloat16]] * 3
