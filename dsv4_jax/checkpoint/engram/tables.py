"""Looks up the rows of n-grams in Engram's tables."""

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import xxhash

from dsv4_jax.checkpoint.engram.addresses import Addresses
from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.families.tensors.deepseek_names import table_names

TOKEN_MAP = "engram.token_map"

# A lookup waits on memory or on the disk, so each thread takes this many tokens of a long one.
_TOKENS_A_TASK = 512


class EngramTables:
    """Holds the tables (by released name) and the token map as `arrays`, which never change."""

    def __init__(self, config: ModelConfig, arrays: Mapping[str, np.ndarray]) -> None:
        self.config, self.arrays, self.token_map = config, arrays, arrays[TOKEN_MAP]
        self.addresses = Addresses(config, self.token_map)
        self._tables = [[arrays[x].view(np.uint8) for x in pair] for pair in table_names(config)]
        self._digest: bytes | None = None

    def rows(self, grams: np.ndarray) -> np.ndarray:
        """Looks up token ids [T, longest n-gram], giving uint32 [T, Engram layers, columns, words].

        Each n-gram runs back from its own token, with -1 before the start of the text. A row is its
        e4m3 codes and then its E8M0 scales, padded with zeros to a whole word.
        """
        numbers = self.addresses.of(grams)
        size = sum(part.shape[1] for part in self._tables[0])
        out = np.zeros((*numbers.shape, size + -size % 4), np.uint8)
        if len(out) <= _TOKENS_A_TASK:
            self._gather(numbers, out)
        else:
            cuts = range(_TOKENS_A_TASK, len(out), _TOKENS_A_TASK)
            with ThreadPoolExecutor() as pool:
                list(pool.map(self._gather, np.split(numbers, cuts), np.split(out, cuts)))
        return out.view(np.uint32)

    def digest(self) -> bytes:
        """Returns a 32-byte digest of the tables and token map. The first call reads them all."""
        if self._digest is None:
            arrays = [self.token_map, *(part for table in self._tables for part in table)]
            with ThreadPoolExecutor() as pool:
                parts = pool.map(lambda array: xxhash.xxh3_128_digest(array.data), arrays)
                self._digest = hashlib.sha256(b"".join(parts)).digest()
        return self._digest

    def _gather(self, numbers: np.ndarray, out: np.ndarray) -> None:
        for layer, (codes, scales) in enumerate(self._tables):
            rows, width = numbers[:, layer] % len(codes), codes.shape[1]  # dummy tables are short
            out[:, layer, :, :width] = codes.take(rows, axis=0)
            out[:, layer, :, width : width + scales.shape[1]] = scales.take(rows, axis=0)
