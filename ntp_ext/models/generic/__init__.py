"""Sharding a model of any family, and checking that on a small twin. Begin at `recipe.py`."""
