"""TRL's trainers on a job, against the stock ones in one process."""

import os
from pathlib import Path
from unittest.mock import patch

import hf_runs
import peft
import pytest
import torch
import trl
from command import torchrun
from faults import Fault
from hf_runs import Case, check_run, stock_run

import ntp_ext
from ntp_ext.integrations.transformers import Trainer

EVALUATES = {"eval_strategy": "steps", "eval_steps": 2}
ADAPTER = "adapter_model.safetensors"
EXPERTS = {"family": "mixtral", "num_local_experts": 3}


def lora():
    return {"peft_config": peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"])}


class WithEntropyBonus:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs, fused_lm_head=True)
        return -(outputs.log_probs + outputs.entropy).sum() / num_items_in_batch


@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_a_run_through_a_kill_is_the_stock_one(ranks_on_each_device, kind, tmp_path):
    case, fault = Case(kind, EVALUATES | {"logging_steps": 2}), Fault(1, 4, "backward")
    outcomes, stock = check_run(ranks_on_each_device, "3,2", case, tmp_path, [fault])
    assert [each.layout for each in outcomes] == ["2,2"] * 4
    assert all(each.events == stock.events for each in outcomes)


CASES = {
    "packing": Case("sft", {"packing": True, "max_length": 12}),
    "padding-free dft": Case("sft", {"padding_free": True, "max_length": None, "loss_type": "dft"}),
    "label smoothing": Case("sft", {"label_smoothing_factor": 0.1}),
    "a loss on the entropy": Case("sft", mixin=WithEntropyBonus),
    "scaled logits": Case("sft", shape={"family": "granite", "logits_scaling": 4.0}),
    "experts": Case("sft", shape=EXPERTS | {"output_router_logits": True}),
    "weighted pairs": Case("dpo", {"use_weighting": True, "loss_type": ["ipo", "sft"]}),
    "sorted pairs": Case("dpo", {"loss_type": ["aot"]}),
    "dpo without dropout": Case("dpo", shape={"family": "gpt2", "attn_pdrop": 0.5}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_other_losses_and_batches_are_the_stock_ones(ranks, name, tmp_path):
    check_run(ranks, "2,1", CASES[name], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_lora_ends_with_the_best_adapter(ranks, kind, tmp_path):
    worst = {"load_best_model_at_end": True, "greater_is_better": True}
    case = Case(kind, EVALUATES | worst | {"save_strategy": "steps", "save_steps": 2}, lora)
    check_run(ranks, "2,2", case, tmp_path, [Fault(1, 2, "sync")], ADAPTER)


def _from_shards(job, case, folder):
    model, reference = (ntp_ext.from_pretrained(folder / "start", job) for _ in range(2))
    return hf_runs.finish(case.trainer(folder, "ours", job, model, ref_model=reference)).log


@pytest.mark.slow
def test_models_may_come_sharded_and_run_in_bf16(ranks, tmp_path):
    case = Case("dpo", {"bf16": True, "max_steps": 2})
    stock = stock_run(case, tmp_path).log
    for log in ranks("2,1", _from_shards, case, tmp_path):
        assert log[0]["rewards/chosen"] == 0  # so the reference rounds as the policy does
        assert log[0]["logps/chosen"] == pytest.approx(stock[0]["logps/chosen"], rel=1e-2)
        assert log[1]["loss"] == pytest.approx(stock[1]["loss"], rel=1e-2)


def _refusals(job, folder):
    def make(kind, arguments=(), model=None, **options):
        return Case(kind, dict(arguments)).trainer(folder, "ours", job, model, **options)

    for name in "precompute_ref_log_probs", "sync_ref_model":
        with pytest.raises(ValueError, match=f"cannot honour {name}=True"):
            make("dpo", {name: True})
    adapted = peft.get_peft_model(hf_runs.load(folder / "start"), lora()["peft_config"])
    with pytest.raises(ValueError, match="needs a ref_model"):
        make("dpo", model=adapted)
    with pytest.raises(ValueError, match="give peft_config to from_pretrained"):
        make("sft", model=ntp_ext.from_pretrained(folder / "start", job), **lora())
    with pytest.raises(ValueError, match="needs output_router_logits"):
        make("sft", model=hf_runs.tiny_model(**EXPERTS))

    class KeepsItsHead(Trainer, trl.SFTTrainer):
        pass

    args = trl.SFTConfig(str(folder / "ours"), **hf_runs.ARGUMENTS, use_cpu=True)
    data = {"train_dataset": hf_runs.rows("sft", 4, 0), "processing_class": hf_runs.tokenizer()}
    trainer = KeepsItsHead(str(folder / "start"), args, **data, job=job)
    with pytest.raises(ValueError, match=r"the loss reads lm_head\.weight"):
        trainer.evaluate(data["train_dataset"])
    assert not torch.overrides._get_current_function_mode_stack()


def test_what_cannot_be_right_is_refused(ranks, tmp_path):
    Case("sft").model_in(tmp_path)
    assert len(ranks("2", _refusals, tmp_path)) == 2


@pytest.mark.slow
def test_the_example_runs_under_torchrun(tmp_path):
    Case("sft").model_in(tmp_path)
    hf_runs.rows("sft", 20, 0).to_json(tmp_path / "rows.jsonl")
    example = Path(__file__).parents[2] / "examples/trl_sft.py"
    paths = [tmp_path / name for name in ("start", "rows.jsonl", "out")]
    environment = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "cache")}
    with patch.dict(os.environ, environment):
        ((status, output),) = torchrun((2, ["-m", "ntp_ext", "run", example, "1,1", *paths]))
    assert status == 0, output
    assert output.count("'mean_token_accuracy'") == 2  # once a step, from one worker
    assert hf_runs.load(tmp_path / "out").lm_head.weight.shape == (23, 16)
