"""What the sync costs one healthy rank of Llama-3-8B at `8,8,8,7`, on a single GPU of 80 GB.

The rank has its real shards, plan, kernels and side streams. Its peers are missing: a message is a
local copy from or to a spare buffer, and a collective leaves its input as it is. So this shows what
the sync takes from backward on the chip, and nothing of the network or of NCCL's own kernels.
"""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Annotated, Any

import torch
from harness import Count, Row, in_turns, launch, publish
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

import ntp_ext
from ntp_ext.comm.communicator import Communicator, Messages, Solo, Transport
from ntp_ext.native.executor import Streams
from ntp_ext.plan import Layout
from ntp_ext.plan.rounds import Round
from ntp_ext.reshard.scheduler import BUCKET_BYTES

LAYOUT, PASSES, LENGTH = Layout.of("8,8,8,7"), 16, 8192
LLAMA_3_8B = {
    "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256,
    "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": LENGTH,
}  # fmt: skip
TINY = {"hidden_size": 64, "intermediate_size": 112, "num_hidden_layers": 2, "vocab_size": 256}
MODELS = {"8B": (LLAMA_3_8B, LENGTH), "tiny": (TINY, 8)}  # with the tokens of a pass


class LocalCopies(Solo):
    """Stands in for peers that all send zeros. `sent` counts the bytes for other domains."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.sent = 0
        self._zeros, self._sink = torch.zeros(2, BUCKET_BYTES // 4, device=device)

    def transport(self, hub: Communicator, rounds: Sequence[Round], memory: Tensor) -> Transport:
        def views(rows: Any) -> Messages:
            return [(peer, memory[at : at + count]) for peer, at, count in rows.tolist()]

        streams, copies = Streams.on(memory.device), []
        for sends, receives in ((views(each.sends), views(each.receives)) for each in rounds):
            to = [self._sink[: len(m)] for _, m in sends] + [m for _, m in receives]
            source = [m for _, m in sends] + [self._zeros[: len(m)] for _, m in receives]
            copies.append((to, source, sum(m.nbytes for p, m in sends if p not in LAYOUT.ranks(0))))

        def carry(index: int) -> None:
            to, source, sent = copies[index]
            self.sent += sent
            if to:
                with torch.cuda.stream(streams.exchange):
                    torch._foreach_copy_(to, source)  # one launch, as NCCL makes

        return Transport(streams, carry)

    def exchange(self, sends: Messages, receives: Messages) -> None:
        """Do nothing, as there is nothing to warm up."""


def measure(job: ntp_ext.Job, shape: dict[str, int], length: int, rounds: int) -> Row:
    job._place(job.control, LAYOUT, 0, ())
    world = LocalCopies(job.device)
    job.connect, job.world, job.tp = lambda ranks: Solo(), world, Solo()
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **shape))
    ntp_ext.parallelize(model.train(), job, seed=0)
    scheduler = ntp_ext.ReshardScheduler(model, job)
    scheduler._unverified.clear()  # that check needs real peers
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    own_words = len(model.get_input_embeddings().weight)
    passes = torch.randint(own_words, (PASSES, 1, length), device=job.device)

    def backward(tokens: Tensor) -> None:
        with torch.autocast(job.device.type, torch.bfloat16):
            loss = model(tokens, labels=tokens).loss / PASSES
        loss.backward()

    def step(sync: bool) -> float:
        model.zero_grad()
        for index, tokens in enumerate(passes, 1):
            with nullcontext() if sync and index == PASSES else scheduler.no_sync():
                backward(tokens)
        norm = scheduler.finish().grad_norm if sync else 0
        optimizer.step()
        return norm

    def check() -> None:
        before = world.sent
        assert 0 < step(sync=True) < float("inf"), "the gradient is not finite"
        sent = world.sent - before
        assert 1 <= sent / scheduler.network_bytes < 1.01, "the sync did not send what it planned"

    check()
    times = in_turns([lambda: step(sync=True), lambda: step(sync=False)], rounds)
    check()
    return Row(f"{PASSES * length:,} tokens, with the sync beside without", *times, at_most=1.01)


def main(model: Annotated[str, [*MODELS].index] = "8B", *, rounds: Count = 9) -> bool:
    if model != "tiny" and not torch.cuda.is_available():
        sys.exit("error: this benchmark needs a GPU")
    with ntp_ext.init() as job:
        row = measure(job, *MODELS[model], rounds)
    return publish("one_rank", f"A healthy rank's step for Llama {model} at {LAYOUT}", [row])


if __name__ == "__main__":
    launch(main)
