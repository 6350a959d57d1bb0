"""What the fork server imports once, for all the ranks and commands that it starts."""

import gc
from contextlib import suppress
from importlib import import_module

from transformers import AutoConfig, AutoModelForCausalLM
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from ntp_ext.models.families import RECIPES

for name in "faults", "small_run", "hypothesis", "ntp_ext.cli.training.worker":
    import_module(name)
with suppress(ImportError):
    import_module("peft")
for family in *RECIPES, "deepseek_v3", "gpt_oss", "granite", "phi3", "qwen3_next":
    AutoModelForCausalLM._model_mapping[type(AutoConfig.for_model(family))]
get_checkpoint_conversion_mapping("llama")
gc.freeze()  # or each process would copy every page that its collector looks at
