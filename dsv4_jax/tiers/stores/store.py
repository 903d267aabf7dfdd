"""Defines the interface that every store implements."""

from collections.abc import Mapping, Sequence
from typing import Protocol


class Store(Protocol):
    """Caches bytes under lower-case hex digests, and evicts the least recently used.

    One thread may read while another writes. A failure to reach the store or to write to it is an
    OSError, and a timeout is a TimeoutError. A `put` that fails may have kept some of its values.
    """

    name: str  # for logs and metric labels, so never with a password

    def contains(self, keys: Sequence[str]) -> list[bool]:
        """Returns whether each key is present, and marks them as used, the last most recently."""

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        """Returns each key's value, or None if it is absent. This need not count as a use."""

    def put(self, values: Mapping[str, bytes]) -> None:
        """Writes the values, replacing any old ones. The last is the most recently used."""
