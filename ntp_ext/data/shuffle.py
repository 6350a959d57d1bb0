"""A seeded permutation that is computed for one position at a time, and never stored."""

from hashlib import blake2b

ROUNDS = 8


def permuted(position: int, size: int, key: str) -> int:
    """Return the item at `position` of the order of `range(size)` that `key` picks.

    A Feistel network permutes the numbers below a power of four. Applying it again until the result
    is below `size` permutes those alone. Resumed runs rely on the order, so it must never change.
    """
    bits = -(-size.bit_length() // 2)
    mask = (1 << bits) - 1
    while True:
        left, right = position >> bits, position & mask
        for turn in range(ROUNDS):
            noise = blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, (left + int.from_bytes(noise)) & mask
        position = left << bits | right
        if position < size:
            return position
