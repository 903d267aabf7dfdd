"""Hashes n-grams to the numbers of their table rows, in NumPy since the products take 63 bits."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from dsv4_jax.config.layers import ModelConfig

_SEED_STEP = 10007  # a layer's multipliers are drawn with this times its index as the seed


class Addresses:
    """Maps n-grams to rows. Each column (an n-gram length and head) owns a prime number of rows."""

    def __init__(self, config: ModelConfig, token_map: np.ndarray) -> None:
        engram, layers = config.engram, config.engram_layers
        assert engram
        primes = np.fromiter(_primes(engram.least_prime), np.int64, len(layers) * engram.columns)
        self.primes = primes.reshape(len(layers), engram.longest - 1, engram.heads)
        ends = primes.reshape(len(layers), -1).cumsum(axis=1)
        self.table_rows: list[int] = ends[:, -1].tolist()
        self._offsets = ends.reshape(self.primes.shape) - self.primes
        bound = (2**63 - 1) // engram.compressed_vocab_size // 2
        draws = (np.random.default_rng(_SEED_STEP * layer) for layer in layers)
        self.multipliers = np.stack([2 * x.integers(bound, size=engram.longest) + 1 for x in draws])
        self._ids = np.append(token_map, token_map[engram.pad_token])  # so that the id -1 pads

    def of(self, grams: np.ndarray) -> np.ndarray:
        """Maps token ids [T, longest], newest first, to int64 row numbers [T, layers, columns]."""
        products = self._ids[grams][:, None] * self.multipliers
        hashes = np.bitwise_xor.accumulate(products, axis=-1)[..., 1:, None]
        rows = hashes % self.primes + self._offsets
        return rows.reshape(*rows.shape[:2], self.primes[0].size)


def _primes(least: int) -> Iterator[int]:
    for number in itertools.count(max(least, 2)):
        if (number % np.arange(2, math.isqrt(number) + 1)).all():
            yield number
