"""Every causal language model of the installed transformers at 3,2, against one process.

python benchmarks/families.py [TYPE...] [--sample N] [--seed N] [--table FILE]

Each type's default config is shrunk, given random weights and saved by transformers. Five real
ranks load it, train two steps and export it. Losses, norms and every update must be those of plain
transformers. The self-check runs once for all five. The target is 110 types, and none wrong.
"""

import random
import re
import warnings
from collections import Counter
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
import transformers
from harness import Count, launch
from oracle import assert_same_update, batches, make_optimizer, train_whole
from ranks import Ranks
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as TYPES

import ntp_ext
from ntp_ext.launch.local import fork_server
from ntp_ext.models import convert, self_check
from ntp_ext.models.families import known_recipe, whole_modules
from ntp_ext.models.generic.check import Verdict
from ntp_ext.models.generic.twin import twin_of
from ntp_ext.models.pretrained import meta_model

DATA = [
    {name: ids.where(ids < 0, ids + 3) for name, ids in each.items()} for each in batches(90, 2)
]
TOLERANCE = 2e-3
get_checkpoint_conversion_mapping("llama")  # once, and not in each rank that is forked
NEVER_SPLIT = r"gate|router|shared_expert_gate|q_a_proj|kv_a_proj_with_mqa|wpe|embed_positions"
# Some default configs leave these open, and then transformers itself cannot run them.
UNSET = {"head_dim": 128, "n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}


def small_model(kind: str) -> Any:
    config = transformers.AutoConfig.for_model(kind)
    usual = UNSET | {"num_key_value_heads": getattr(config, "num_attention_heads", None)}
    fields = config.to_dict()
    given = {name: value for name, value in usual.items() if fields.get(name, 0) is None}
    given |= {"is_decoder": True} if "is_decoder" in fields else {}
    torch.manual_seed(1)
    return twin_of(meta_model(transformers.AutoConfig.for_model(kind, **given)))


def train(job: ntp_ext.Job, folder: Path, verdict: Verdict) -> tuple[list[float], list[str]]:
    transformers.logging.set_verbosity_error()
    with patch.object(convert, "self_check", lambda *_, **__: verdict):
        model = ntp_ext.from_pretrained(folder / "start", job)
    trainer = ntp_ext.Trainer(model, make_optimizer("sgd", model), job, max_grad_norm=0.5)
    results = [trainer.step(batch) for batch in DATA]
    model.save_pretrained(folder / "out")
    return [x for each in results for x in (each.loss, each.grad_norm)], whole_modules(model)


def outcome(kind: str, folder: Path) -> tuple[str, str]:
    try:
        (model := small_model(kind)).save_pretrained(folder / "start")
        plain = type(model).from_pretrained(folder / "start", attn_implementation="eager")
    except Exception as error:
        return "not tried", last_line(error)
    try:
        verdict = Verdict() if known_recipe(model) else self_check(model)
        outcomes = Ranks()("3,2", train, folder, verdict)
    except ValueError as refusal:
        return "refused", last_line(refusal).partition("self-check: ")[2] or last_line(refusal)
    (figures, notes), start = outcomes[0], deepcopy(plain.state_dict())
    try:
        torch.testing.assert_close(
            figures, train_whole(plain.train(), DATA), rtol=TOLERANCE, atol=0
        )
        ours, report = type(model).from_pretrained(folder / "out", output_loading_info=True)
        assert not (report["missing_keys"] or report["unexpected_keys"]), report
        assert_same_update(ours.state_dict(), plain.state_dict(), start, TOLERANCE)
    except AssertionError as error:
        return "wrong", last_line(error)
    whole = dict.fromkeys(note.split()[0].removesuffix(".*").rpartition(".")[2] for note in notes)
    whole = [name for name in whole if not re.fullmatch(NEVER_SPLIT, name)]
    return ("partly whole", ", ".join(f"`{name}`" for name in whole)) if whole else ("equal", "")


def last_line(error: Exception) -> str:
    return (str(error).strip() or repr(error)).splitlines()[-1].strip().replace("|", "/")[:160]


def write_table(path: Path, outcomes: dict[str, tuple[str, str]]) -> None:
    def named(status: str, why: str | None = None) -> list[str]:
        return [f"`{k}`" for k, v in outcomes.items() if v[0] == status and why in (None, v[1])]

    version = transformers.__version__
    lines = [
        "# Families\n",
        f"`python benchmarks/families.py --table {path}` writes this page. It shrinks the default",
        f"config of each causal language model in transformers {version}, trains it",
        "at `3,2` on CPU, and compares losses, norms and the export with one process's. Routers,",
        "learnt positions and latent attention's first projections are always whole. Your own",
        "config may fare otherwise: ask `ntp-ext doctor --model`.",
        f"\n## Equal: {len(named('equal'))}\n",
        ", ".join(named("equal")),
    ]
    titles = {
        "partly whole": "what every rank runs whole",
        "wrong": "what differs",
        "refused": "why",
        "not tried": "why its default config gives no small model",
    }
    for status, column in titles.items():
        reasons = dict.fromkeys(why for own, why in outcomes.values() if own == status)
        title = "Equal, and partly whole" if status == "partly whole" else status.capitalize()
        lines += [f"\n## {title}: {len(named(status))}"]
        lines += [f"\n| type | {column} |\n|---|---|"] if reasons else []
        lines += [f"| {', '.join(named(status, why))} | {why} |" for why in reasons]
    path.write_text("\n".join(lines) + "\n")


def main(*types: str, sample: Count = 0, seed: int = 0, table: str = "") -> bool:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    chosen, outcomes = types or random.Random(seed).sample(sorted(TYPES), sample or len(TYPES)), {}
    with fork_server(["families"]), warnings.catch_warnings(action="ignore"):
        for kind in sorted(chosen):
            with TemporaryDirectory() as folder:
                outcomes[kind] = outcome(kind, Path(folder))
            print(f"{kind}: {': '.join(filter(None, outcomes[kind]))}", flush=True)
    if table:
        write_table(Path(table), outcomes)
    counts = Counter(status for status, _ in outcomes.values())
    print(", ".join(f"{count} {status}" for status, count in counts.most_common()))
    assert not counts["wrong"], "a type trains, and is wrong"
    return len(outcomes) < len(TYPES) or counts["equal"] + counts["partly whole"] >= 110


if __name__ == "__main__":
    launch(main)
