"""Carries messages between hosts, through the key-value store of `jax.distributed`."""

import itertools
from collections import Counter
from typing import Any

from flax import serialization

from dsv4_jax.runtime import jax_setup

HEARTBEAT_SECONDS = 0.25  # between a follower's heartbeats
_FOR_EVER_MS = 1000 * 60 * 60 * 24 * 365 * 10


class Link:
    """Gives the leader and each follower an ordered channel each way, and carries heartbeats."""

    def __init__(self, address: str, port: int, hosts: int, rank: int) -> None:
        self._store = jax_setup.join_hosts(address, port, hosts, rank)
        self.rank, self.followers = rank, range(1, hosts)
        self._messages: Counter[tuple[int, int]] = Counter()
        self._barriers = itertools.count()

    def send(self, message: Any) -> None:
        """Sends a message from the leader to every follower, or from a follower to the leader.

        It may hold dicts, lists, scalars and NumPy arrays. Nothing is pickled.
        """
        packed = serialization.msgpack_serialize(_as_lists(message), in_place=True)
        for rank in self.followers if self.rank == 0 else [0]:
            self._store.key_value_set_bytes(self._next_key(self.rank, rank), packed)

    def receive(self, rank: int) -> Any:
        """Waits for the next message from `rank`, with no timeout."""
        key = self._next_key(rank, self.rank)
        packed = self._store.blocking_key_value_get_bytes(key, _FOR_EVER_MS)
        self._store.key_value_delete(key)
        return serialization.msgpack_restore(packed)

    def end_receives(self) -> None:
        """Makes any `receive` that still waits for a follower return None."""
        for rank in self.followers:
            key = self._key(rank, self.rank)
            self._store.key_value_set_bytes(key, serialization.msgpack_serialize(None), True)

    def meet(self) -> None:
        """Waits at a barrier until every host has reached it."""
        self._store.wait_at_barrier(f"dsv4/meeting/{next(self._barriers)}", _FOR_EVER_MS)

    def wait_for_disconnects(self) -> None:
        """Waits until every other host has disconnected."""
        self._store.get_live_nodes([0, *self.followers])

    def post(self, board: str, text: str) -> None:
        """Publishes `text` as this host's entry under `board`, replacing any earlier one."""
        self._store.key_value_set(f"dsv4/{board}/{self.rank}", text, allow_overwrite=True)

    def posts(self, board: str) -> dict[int, str]:
        """Returns the latest entries under `board`, by rank."""
        entries = self._store.key_value_dir_get(f"dsv4/{board}/")
        return {int(key.rpartition("/")[2]): text for key, text in entries}

    def _next_key(self, sender: int, receiver: int) -> str:
        self._messages[sender, receiver] += 1
        return self._key(sender, receiver)

    def _key(self, sender: int, receiver: int) -> str:
        return f"dsv4/message/{sender}/{receiver}/{self._messages[sender, receiver]}"


def _as_lists(message: Any) -> Any:
    if isinstance(message, dict):
        return {key: _as_lists(value) for key, value in message.items()}
    return [*map(_as_lists, message)] if isinstance(message, list | tuple) else message
