"""What Megatron needs to run without a GPU, and its stock model on one rank."""

from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from torch.overrides import TorchFunctionMode


@contextmanager
def shims(device):
    """Keeps the rotary tables on `device`, and Megatron's activations from being compiled."""
    is_cpu = device.type == "cpu"
    here = patch.object(torch.cuda, "current_device", lambda: "cpu") if is_cpu else nullcontext()
    with here, torch.compiler.set_stance("force_eager"):
        yield


class _MasksOnCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        moved = {"device": "cpu"} if kwargs.get("device") == "cuda" else {}
        return function(*args, **kwargs | moved)


@contextmanager
def one_stock_rank():
    with ExitStack() as stack:
        stack.enter_context(shims(torch.device("cpu")))
        stack.enter_context(_MasksOnCpu())
        tracker = tensor_parallel.get_cuda_rng_tracker()
        stack.enter_context(patch.object(tracker, "fork", nullcontext))
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        stack.callback(dist.destroy_process_group)
        parallel_state.initialize_model_parallel()
        stack.callback(parallel_state.destroy_model_parallel)
        yield


def stock_model(config, *sizes, **arguments):
    """Build it, and run it, within `one_stock_rank`."""
    spec = get_gpt_layer_local_spec(
        qk_layernorm=config.qk_layernorm,
        qk_l2_norm=config.qk_l2_norm,
        normalization=config.normalization,
    )
    config.use_cpu_initialization = True
    return GPTModel(config, spec, *sizes, **arguments)
