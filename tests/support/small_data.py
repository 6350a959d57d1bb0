"""Rows of mixed lengths, and reading samples as the tests like them."""

import torch

from ntp_ext.data.batch import Position
from ntp_ext.data.sources import SampleStream


def padded_batches(samples, size, seed, start=0):
    _, batches = SampleStream(samples, seed, 10**18, size).open(Position(start))
    return (batch.padded() for batch, _ in batches)


def mixed_batches(steps=3, samples=11, longest=14, vocab=23):
    """Rows of 1 to `longest` tokens, padded on the right, with prompts of any length."""
    generator, places, made = torch.Generator().manual_seed(2), torch.arange(longest), []
    for _ in range(steps):
        tokens = torch.randint(vocab, (samples, longest), generator=generator)
        lengths = torch.randint(1, longest + 1, (samples, 1), generator=generator)
        prompts = (torch.rand(samples, 1, generator=generator) * lengths / 2).long()
        labels = tokens.masked_fill((places >= lengths) | (places < prompts), -100)
        mask = (places < lengths).long()
        made.append({"input_ids": tokens, "labels": labels, "attention_mask": mask})
    return made
