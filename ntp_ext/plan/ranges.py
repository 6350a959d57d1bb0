"""Refusing a number that is out of range, by its name."""

import math


def require(name: str, value: float, least: float, most: float = math.inf) -> None:
    """Refuse a value outside `least` to `most`. NaN and infinity are outside every range."""
    if not (least <= value <= most and abs(value) != math.inf):
        bounds = f"at least {least:,}" if most == math.inf else f"from {least:,} to {most:,}"
        raise ValueError(f"`{name}` must be {bounds}, not {value:,}")
