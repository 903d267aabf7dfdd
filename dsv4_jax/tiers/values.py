"""Encodes a page for a store: a header, a checksum, then the words as they lie in the pools."""

import hashlib

import numpy as np
import xxhash

from dsv4_jax.cache.keys import PageKey

FORMAT_VERSION = 1
HEADER = b"DSV4PAGE" + FORMAT_VERSION.to_bytes(8, "little")
WORDS_START = len(HEADER) + 16


def store_key(numerics: bytes, key: PageKey) -> str:
    """Returns a page's name in a store. `numerics` hashes all else that its bits depend on."""
    return hashlib.sha256(HEADER + numerics + key.digest + key.lifetime.name.encode()).hexdigest()


def encode(name: str, words: np.ndarray) -> bytes:
    return b"".join([HEADER, _checksum(name, words.data), words.data])


def is_intact(name: str, value: bytes, page_bytes: int) -> bool:
    """Returns whether a stored value has the right length, header and checksum."""
    body = memoryview(value)[WORDS_START:]
    return len(body) == page_bytes and value[:WORDS_START] == HEADER + _checksum(name, body)


def words_of(value: bytes) -> np.ndarray:
    return np.frombuffer(value, np.uint32, offset=WORDS_START)


def _checksum(name: str, body: memoryview) -> bytes:
    """Hashes the name with the body, so that an intact value under the wrong name is refused."""
    checksum = xxhash.xxh3_128(name.encode())
    checksum.update(body)
    return checksum.digest()
