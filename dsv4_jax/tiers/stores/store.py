"""What every store offers."""

from collections.abc import Mapping, Sequence
from typing import Protocol


class Store(Protocol):
    """A cache of bytes, keyed by lower-case hex digests, that drops the least recently used.

    One thread may read while another writes. A failure to reach the store or to write to it is an
    OSError, and a timeout is a TimeoutError. A `put` that fails may have kept some of its values.
    """

    name: str  # for logs and metric labels, so never with a password

    def contains(self, keys: Sequence[str]) -> list[bool]:
        """Counts as a use of each key, the last being the most recent."""

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        """Need not count as a use."""

    def put(self, values: Mapping[str, bytes]) -> None:
        """Overwrites. The last value is the most recently used."""
