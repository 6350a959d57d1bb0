"""What the fork server imports once, for all the ranks and commands that it starts."""

import ctypes
import gc
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import torch
from oracle import batches, tiny_model, train_whole
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from ntp_ext.models.families import RECIPES

HUGE_PAGE, MADV_COLLAPSE = 2 << 20, 25


def use_huge_pages():
    """Shrink the page tables, which each rank copies and tears down. A kernel may refuse."""
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, rights, _, _, _, *file = line.split()
        if rights == "rw-p" and file in ([], ["[heap]"]):
            start, end = (int(address, 16) for address in span.split("-"))
            for page in range(start + -start % HUGE_PAGE, end - HUGE_PAGE + 1, HUGE_PAGE):
                madvise(page, HUGE_PAGE, MADV_COLLAPSE)


for name in "faults", "small_run", "hypothesis", "ntp_ext.cli.training.worker":
    import_module(name)
for name in "peft", "torch._dynamo.repro.after_dynamo", "torch._inductor.compile_fx":
    with suppress(ImportError):
        import_module(name)
    import_module("hf_runs")
for family in *RECIPES, "deepseek_v3", "gpt_oss", "granite", "phi3", "qwen3_next":
    AutoModelForCausalLM._model_mapping[type(AutoConfig.for_model(family))]
get_checkpoint_conversion_mapping("llama")
# A first step imports modules and fills caches, which each of thousands of ranks would do again.
torch.set_num_threads(1)  # a pool of threads does not survive a fork
with torch.profiler.record_function("first step"):
    train_whole(tiny_model(), batches(steps=1))
gc.freeze()  # or each process would copy every page that its collector looks at
use_huge_pages()
