"""Rows of mixed lengths, and reading samples as the tests like them."""

from ntp_ext.data.batch import Position
from ntp_ext.data.sources import SampleStream


def padded_batches(samples, size, seed, start=0):
    _, batches = SampleStream(samples, seed, 10**18, size).open(Position(start))
    return (batch.padded() for batch, _ in batches)
