"""Samples from files, global batches from samples, and the position in those."""
