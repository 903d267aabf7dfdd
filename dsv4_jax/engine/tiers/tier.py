"""One store, behind threads and deadlines, so that whatever goes wrong with it is only a miss."""

import atexit
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from threading import Lock
from typing import Any

from absl import logging

from dsv4_jax.engine.daemons import DaemonExecutor
from dsv4_jax.engine.tiers.values import is_sound
from dsv4_jax.stores import Store, open_store

TIMEOUT_SECONDS = 2.0  # for one call to a store
REST_SECONDS = 5.0  # for which a store that failed is left alone
EXIT_SECONDS = 5.0  # for which the process's exit waits for the writes of all tiers
BATCH_BYTES = 16 << 20  # the most that one call reads, unless one value is larger
BATCH_NAMES = 32  # likewise. While the engine traces, each file can cost a wait for the GIL
BACKLOG_BYTES = 1 << 30  # of values waiting to be written; further ones are dropped

MISSES = "absent", "damaged", "slow", "unreachable"
MOVES = "read", "written", "dropped"

_unfinished_writes: set[Future[None]] = set()


@atexit.register
def _finish_writes() -> None:
    wait(_unfinished_writes.copy(), EXIT_SECONDS)


class _Lane:
    """Reads or writes. They fail apart: a full disk can still be read."""

    def __init__(self, name: str) -> None:
        self.thread = DaemonExecutor(1, "dsv4-tier")
        self._name, self._fault, self._rests_until = name, "", 0.0

    @property
    def fault(self) -> str | None:
        return self._fault if time.monotonic() < self._rests_until else None

    def attempt(self, call: Callable[[], Any]) -> Any:
        """What `call` returns, or None if it fails or the lane is resting."""
        if self.fault:
            return None
        try:
            return call()
        except Exception as error:  # a cache must never cost a request
            logging.warning("%s failed, and rests for %g s: %r", self._name, REST_SECONDS, error)
            self._fault = "slow" if isinstance(error, TimeoutError) else "unreachable"
            self._rests_until = time.monotonic() + REST_SECONDS
            return None


class Tier:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.pages: Counter[str] = Counter(dict.fromkeys(MISSES + MOVES, 0))
        self._reads = _Lane(f"Reading from {store.name}")
        self._writes = _Lane(f"Writing to {store.name}")
        self._lock, self._backlog = Lock(), 0
        self._last_write: Future[None] | None = None
        self._overdue: Future[None] | None = None

    @classmethod
    def open(cls, spec: str) -> "Tier":
        return cls(open_store(spec, TIMEOUT_SECONDS))

    def contains(self, names: Sequence[str], counted: Sequence[bool]) -> list[bool]:
        """Waits, as `get` does. Only `counted` names are misses: most snapshots are never kept."""
        found: list[bool] = []
        for batch in _batches(names, BATCH_NAMES):
            held = self._read(self.store.contains, batch) or [False] * len(batch)
            pairs = zip(counted[len(found) :], held, strict=False)
            self._count(self._reads.fault or "absent", sum(c and not there for c, there in pairs))
            found += held
        return found

    def get(self, names: Sequence[str], page_bytes: int) -> list[bytes | None]:
        """Only values that are sound."""
        values, fitting = list[bytes | None](), max(1, BATCH_BYTES // max(1, page_bytes))
        for batch in _batches(names, min(fitting, BATCH_NAMES)):
            found = self._read(self.store.get, batch) or [None] * len(batch)
            for name, value in zip(batch, found, strict=True):
                if value is None:
                    outcome = self._reads.fault or "absent"
                else:
                    outcome = "read" if is_sound(name, value, page_bytes) else "damaged"
                self._count(outcome, 1)
                values.append(value if outcome == "read" else None)
        return values

    def put(self, values: Callable[[], Mapping[str, bytes]], pages: int, size: int) -> None:
        """Returns at once. The writing thread calls `values`, which may wait for the device."""

        def write() -> bool:
            self.store.put(values())
            return True

        def work() -> None:
            self._count("written" if self._writes.attempt(write) else "dropped", pages)
            with self._lock:
                self._backlog -= size

        with self._lock:
            if self._backlog + size > BACKLOG_BYTES:
                self.pages["dropped"] += pages
            else:
                self._backlog += size
                self._last_write = self._writes.thread.submit(work)
                _unfinished_writes.add(self._last_write)
                self._last_write.add_done_callback(_unfinished_writes.discard)

    def refresh(self, names: Sequence[str]) -> None:
        """Marks values as used, after the writes so far."""
        self._writes.thread.submit(self._writes.attempt, lambda: self.store.contains(names))

    def flush(self) -> None:
        """Waits a while for the writes so far, unless the last such wait is still unanswered."""
        last, behind = self._last_write, self._overdue and not self._overdue.done()
        if last and not behind and wait([last], TIMEOUT_SECONDS).not_done:
            self._overdue = last

    def _read(self, call: Callable[[Sequence[str]], Any], names: Sequence[str]) -> Any:
        """On a thread of its own, since a file system has no timeouts."""
        thread = self._reads.thread
        return self._reads.attempt(lambda: thread.submit(call, names).result(TIMEOUT_SECONDS))

    def _count(self, outcome: str, pages: int) -> None:
        with self._lock:
            self.pages[outcome] += pages


def _batches(names: Sequence[str], size: int) -> Iterator[Sequence[str]]:
    return (names[start : start + size] for start in range(0, len(names), size))
