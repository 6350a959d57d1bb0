"""A Llama's step on the generic recipe, beside the one that is written for it.

python benchmarks/generic.py [LAYOUT [MODEL...]] [--most-rounds N]
"""

from typing import Annotated

import torch
from harness import Action, Count, Degrees, Row, launch, one_of, publish
from oracle import tiny_model
from ranks import Ranks
from steps import ADAMW, MODELS, time_same_steps

import ntp_ext
from ntp_ext.launch.local import fork_server
from ntp_ext.models.generic.recipe import generic_recipe
from ntp_ext.models.llama import llama_recipe
from ntp_ext.models.recipe import Family


def measure(job: ntp_ext.Job, name: str, most_rounds: int) -> Row:
    shape, length, rounds = MODELS[name]
    tokens = torch.randint(shape["vocab"], (2 * len(job.layout.degrees), length))

    def stepper(recipe: Family) -> Action:
        model = ntp_ext.parallelize(tiny_model(**shape), job, recipe=recipe)
        scheduler = ntp_ext.ReshardScheduler(model, job)
        optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)

        def step() -> tuple[float, float]:
            own = tokens[job.share(len(tokens))].to(job.device)
            (loss := model(own, labels=own).loss * len(own) / len(tokens)).backward()
            result = scheduler.finish(loss, max_grad_norm=1)
            optimizer.step()
            model.zero_grad()
            return result.loss, result.grad_norm

        return step

    steps = stepper(generic_recipe), stepper(llama_recipe)
    return Row(name, *time_same_steps(steps, min(rounds, most_rounds), job), at_most=1.02)


def main(
    tp: Degrees = "2", *models: Annotated[str, one_of(MODELS)], most_rounds: Count = 61
) -> bool:
    with fork_server(["steps"]):
        rows = [Ranks("auto")(tp, measure, name, most_rounds)[0] for name in models or MODELS]
    return publish("generic", f"Time of a step at {tp}, generic over Llama's own", rows)


if __name__ == "__main__":
    launch(main)
