"""What the fork server imports once, for all the ranks and commands that it starts."""

import gc
from importlib import import_module

from transformers import AutoConfig, AutoModelForCausalLM

from ntp_ext.models.convert import RECIPES

for name in "faults", "small_run", "hypothesis", "ntp_ext.cli.training.worker":
    import_module(name)
for family in RECIPES:
    AutoModelForCausalLM._model_mapping[type(AutoConfig.for_model(family))]
gc.freeze()  # or each process would copy every page that its collector looks at
