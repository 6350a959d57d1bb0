"""LoRA on shards, against PEFT in one process."""

from functools import partial

import pytest
from answers import call
from command import events, run
from faults import Fault, Script
from oracle import assert_same_update, batches, make_optimizer, tiny_model, train_whole
from small_run import SHAPE, ragged_batches
from test_generic import checked_once
from transformers import AutoModelForCausalLM

import ntp_ext
from ntp_ext.models import self_check

peft = pytest.importorskip("peft")  # a machine that is lent for its GPU may lack it
slow = pytest.mark.slow
DATA = batches(steps=4)


def adapted(shape, **options):
    options = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | options
    config = peft.LoraConfig(**options, init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(tiny_model(**shape), config)


def train(job, folder, shape, faults, modes, **lora):
    model = ntp_ext.parallelize(adapted(shape, **lora), job, **modes)
    optimizer, script = make_optimizer("adamw", model), Script(job, faults)
    with script.instrument(model, optimizer):
        options = {"max_grad_norm": 0.5, "micro_batch": 2, "optimizer_copies": 2}
        trainer = ntp_ext.Trainer(model, optimizer, job, **options)
        script.elastic = trainer._elastic
        results = list(trainer.run(DATA))
    model.save_pretrained(folder / "adapter")
    model.get_base_model().save_pretrained(folder / "merged")
    names = {parameter: name for name, parameter in model.named_parameters()}
    assert all(".lora_" in names[parameter] for parameter in optimizer.state)
    return [figure for each in results for figure in (each.loss, each.grad_norm)]


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("shape", "tp", "modes"),
    [
        ({"q": 8}, "3,1,1", {}),
        pytest.param({"family": "gpt2"}, "2/2,2", {"sequence_parallel": True}, marks=slow),
        pytest.param({"family": "phi3"}, "3,2", {"recompute": True}, marks=slow),
        pytest.param({"family": "granite", "q": 2}, "4,1", {}, marks=slow),
    ],
    ids=["llama", "gpt2", "fused", "generic"],
)
def test_it_equals_peft_through_a_death(ranks_on_each_device, tmp_path, shape, tp, modes):
    verdict = self_check(tiny_model(**shape)) if {"granite", "phi3"} & {*shape.values()} else None
    work = partial(checked_once, verdict, train)
    faults = [Fault(0, 3, "commit")]
    figures = ranks_on_each_device(tp, work, tmp_path, shape, faults, modes)[0]
    plain, start = adapted(shape), adapted(shape)
    assert figures == pytest.approx(train_whole(plain, DATA, "adamw"), rel=1e-4)
    loaded = peft.PeftModel.from_pretrained(tiny_model(**shape), tmp_path / "adapter")
    assert_same_update(loaded.state_dict(), plain.state_dict(), start.state_dict())
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged").state_dict()
    assert_same_update(merged, *(each.merge_and_unload().state_dict() for each in (plain, start)))


def test_dropout_on_a_column_layers_input_does_not_depend_on_the_layout(ranks, tmp_path):
    lora = {"lora_dropout": 0.3, "target_modules": ["q_proj", "up_proj"]}
    alone = ranks("1", train, tmp_path, {}, [], {}, **lora)[0]
    split = ranks("2,1", train, tmp_path, {}, [], {"sequence_parallel": True}, **lora)[0]
    assert split == pytest.approx(alone, rel=1e-4)
    assert alone != pytest.approx(train_whole(adapted({}, **lora).eval(), DATA, "adamw"), rel=1e-3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("config", "message"),
    [
        (lambda: peft.LoraConfig(use_dora=True), "LoRA with use_dora"),
        (lambda: peft.LoraConfig(modules_to_save=["lm_head"]), "LoRA with modules_to_save"),
        (
            lambda: peft.LoraConfig(target_modules=["embed_tokens"]),
            "model.embed_tokens, a Embedding",
        ),
        (lambda: peft.LoraConfig(target_modules=["lm_head"]), "adapter on lm_head"),
        (peft.IA3Config, "PEFT method IA3"),
        (
            lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
            "PROMPT_TUNING",
        ),
    ],
)
def test_other_methods_are_refused_by_name(config, message):
    model = peft.get_peft_model(tiny_model(), config())
    with pytest.raises(ValueError, match=message):
        ntp_ext.parallelize(model, ntp_ext.init(device="cpu"))


@slow
def test_the_command_trains_an_adapter_through_a_kill_and_goes_on_from_it(flags, tmp_path):
    first, second = tmp_path / "out", tmp_path / "second"
    lora = "--lora 2 --lora-targets q_proj,down_proj --tp 2,1 --inject-failure 2:0 --steps 3"
    for more in lora.split(), ["--adapter", first / "adapter", "--tp", 2, "--out", second]:
        status, output = run(*flags, *more)
        assert status == 0, output
    plain = peft.PeftModel.from_pretrained(
        tiny_model(**SHAPE), first / "adapter", is_trainable=True
    )
    assert plain.peft_config["default"].base_model_name_or_path == str(tmp_path / "start")
    assert all(each.any() for name, each in plain.named_parameters() if "lora_B" in name)
    figures = train_whole(plain, ragged_batches())
    assert [step["loss"] for step in events(second, "step")] == pytest.approx(figures[::2], 1e-4)
    assert call("export", second, tmp_path / "exported")[0] == 0
    expected = plain.merge_and_unload().state_dict()
    for folder in second / "model", tmp_path / "exported":
        merged = AutoModelForCausalLM.from_pretrained(folder).state_dict()
        assert_same_update(merged, expected, tiny_model(**SHAPE).state_dict())
    tiny_model(**SHAPE | {"layers": 3}).save_pretrained(tmp_path / "start")
    status, output = run(*flags, "--adapter", first / "adapter", "--tp", 1, "--out", tmp_path / "x")
    assert (status, "does not fit the model in" in output) == (2, True), output
