"""What the fork server imports once, for all the ranks and commands that it starts."""

import gc
from contextlib import suppress
from importlib import import_module

import torch
from oracle import batches, tiny_model, train_whole
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from ntp_ext.models.families import RECIPES

for name in "faults", "small_run", "hypothesis", "ntp_ext.cli.training.worker":
    import_module(name)
with suppress(ImportError):
    import_module("peft")
    import_module("hf_runs")
for family in *RECIPES, "deepseek_v3", "gpt_oss", "granite", "phi3", "qwen3_next":
    AutoModelForCausalLM._model_mapping[type(AutoConfig.for_model(family))]
get_checkpoint_conversion_mapping("llama")
# A first step imports modules and fills caches, which each of thousands of ranks would do again.
torch.set_num_threads(1)  # a pool of threads does not survive a fork
with torch.profiler.record_function("first step"):
    train_whole(tiny_model(), batches(steps=1))
gc.freeze()  # or each process would copy every page that its collector looks at
