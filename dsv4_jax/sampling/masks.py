"""Builds masks of allowed tokens: a bit for each, in uint32 words, lowest id in the lowest bit."""

from collections.abc import Collection

import numpy as np

MASK_BITS = 32


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // MASK_BITS)


def free_mask(vocab_size: int) -> np.ndarray:
    """Returns the mask that allows every token."""
    return ~np.zeros(mask_words(vocab_size), np.uint32)


def allows(mask: np.ndarray, token: int) -> bool:
    """Returns whether `mask` allows `token`. A negative one is no token, and is never allowed."""
    return token >= 0 and bool(int(mask[token // MASK_BITS]) >> token % MASK_BITS & 1)


def without(mask: np.ndarray, tokens: Collection[int]) -> np.ndarray:
    """Returns a mask that also bans `tokens`, and leaves `mask` unchanged."""
    if not tokens:
        return mask
    allowed = np.unpackbits(mask.view(np.uint8), bitorder="little")
    allowed[list(tokens)] = 0
    return np.packbits(allowed, bitorder="little").view(np.uint32)
