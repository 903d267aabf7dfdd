"""Wraps one store in threads and deadlines, so that any failure of it is only a cache miss."""

import atexit
import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial
from threading import Lock
from typing import Any, TypeVar

from absl import logging

from dsv4_jax.tiers.daemons import DaemonExecutor
from dsv4_jax.tiers.stores import Store, open_store
from dsv4_jax.tiers.stores.host import HostStore
from dsv4_jax.tiers.values import is_intact

TIMEOUT_SECONDS = 2.0  # for one call to a store
OPEN_SECONDS = 30.0  # for a directory to answer at the start, when it may have to be mounted
REST_SECONDS = 5.0  # how long a store is left alone after a failure
STALLED_SECONDS = 10.0  # for one write that a handoff waits for. It may have to make room first
EXIT_SECONDS = 5.0  # how long the process's exit waits for the writes of all tiers
BATCH_BYTES = 16 << 20  # the most that one call reads, unless one value is larger
BATCH_NAMES = 32  # the most in one call: during JAX tracing, each file can cost a wait for the GIL
BACKLOG_BYTES = 1 << 30  # the most that may wait for the writer; further writes are dropped
QUEUED_CALL_BYTES = 2048  # the overhead of a queued call, mostly for its future

MISSES = "absent", "damaged", "slow", "unreachable"
MOVES = "read", "written", "dropped"

T = TypeVar("T")

_unfinished_writes: set[Future[None]] = set()


@atexit.register
def _finish_writes() -> None:
    wait(_unfinished_writes.copy(), EXIT_SECONDS)


class _Lane:
    """Runs either a store's reads or its writes, and pauses them for a while after a failure.

    The two fail separately, since a full disk can still be read.
    """

    def __init__(self, name: str) -> None:
        self.thread = DaemonExecutor(1, "dsv4-tier")
        self._name, self._fault, self._rests_until = name, "", 0.0

    @property
    def fault(self) -> str | None:
        return self._fault if time.monotonic() < self._rests_until else None

    def attempt(self, call: Callable[[], Any]) -> Any:
        """Returns the result of `call`, or None if it fails or the lane is paused."""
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
    """Reads and writes the pages of one store, and counts the outcomes in `pages`."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.pages: Counter[str] = Counter(dict.fromkeys(MISSES + MOVES, 0))
        self._reads = _Lane(f"Reading from {store.name}")
        self._writes = _Lane(f"Writing to {store.name}")
        self._lock, self._backlog = Lock(), 0
        self._last_write: Future[None] | None = None
        self._overdue_write: Future[None] | None = None
        self._overdue_read: Future[Any] | None = None
        self._writing_since = math.inf  # when the writing thread's present call to the store began

    @property
    def is_shared(self) -> bool:
        """Says whether other processes can read the store."""
        return not isinstance(self.store, HostStore)

    @property
    def is_stalled(self) -> bool:
        return time.monotonic() - self._writing_since > STALLED_SECONDS

    @classmethod
    def open(cls, spec: str) -> "Tier":
        """Opens a tier. Raises ValueError for a bad spec or a directory not made in time."""
        if not spec.startswith("dir:"):  # no other kind touches anything outside the process yet
            return cls(open_store(spec, TIMEOUT_SECONDS))
        opening = DaemonExecutor(1, "dsv4-tier").submit(open_store, spec, TIMEOUT_SECONDS)
        if wait([opening], OPEN_SECONDS).not_done:
            raise ValueError(
                f"Cannot open the store {spec!r}: its file system has not answered in "
                f"{OPEN_SECONDS:g} s. Check its mount, or leave it out of kv_tiers."
            )
        return cls(opening.result())

    def contains(self, names: Sequence[str], counted: Sequence[bool]) -> list[bool]:
        """Waits for the store, and returns whether it has each name.

        Only `counted` names add to the misses, because most snapshots are never saved.
        """
        found: list[bool] = []
        for batch in _batches(names, BATCH_NAMES):
            present = self._read(self.store.contains, batch) or [False] * len(batch)
            pairs = zip(counted[len(found) :], present, strict=False)
            self._count(self._reads.fault or "absent", sum(c and not hit for c, hit in pairs))
            found += present
        return found

    def get(self, names: Sequence[str], page_bytes: int) -> list[bytes | None]:
        """Waits for the store, and returns each name's value, or None if it is not read intact."""
        values, batch_size = list[bytes | None](), max(1, BATCH_BYTES // max(1, page_bytes))
        for batch in _batches(names, min(batch_size, BATCH_NAMES)):
            found = self._read(self.store.get, batch) or [None] * len(batch)
            for name, value in zip(batch, found, strict=True):
                if value is None:
                    outcome = self._reads.fault or "absent"
                else:
                    outcome = "read" if is_intact(name, value, page_bytes) else "damaged"
                self._count(outcome, 1)
                values.append(value if outcome == "read" else None)
        return values

    def put(self, values: Callable[[], Mapping[str, bytes]], pages: int, size: int) -> None:
        """Queues a write. The writing thread calls `values`, which may wait for the device."""

        def write() -> bool:
            self._timed(self.store.put, values())
            return True

        def work() -> None:
            self._count("written" if self._writes.attempt(write) else "dropped", pages)

        if queued := self._queue(work, size):
            self._last_write = queued
            _unfinished_writes.add(queued)
            queued.add_done_callback(_unfinished_writes.discard)
        else:
            self._count("dropped", pages)

    def refresh(self, names: Sequence[str]) -> None:
        """Marks values as recently used, once the writes queued so far are done."""
        size = QUEUED_CALL_BYTES + sum(map(sys.getsizeof, names))
        self._queue(partial(self._contains_after_writes, names), size)

    def find_lacking(self, pages: Mapping[str, T]) -> Future[list[T]]:
        """Finds the `pages` whose names the store lacks, once the writes queued so far are done.

        The result is an OSError if the store fails, or one of those writes did.
        """

        def find() -> list[T]:
            if (found := self._contains_after_writes([*pages])) is None:
                raise OSError("A tier failed, or was too slow, when it was written to.")
            return [
                page for page, present in zip(pages.values(), found, strict=True) if not present
            ]

        return self._writes.thread.submit(find)

    def flush(self) -> None:
        """Waits briefly for the queued writes, unless an earlier flush's are still overdue."""
        last, behind = self._last_write, _is_pending(self._overdue_write)
        if last and not behind and wait([last], TIMEOUT_SECONDS).not_done:
            self._overdue_write = last

    def _queue(self, call: Callable[[], Any], size: int) -> Future[None] | None:
        """Hands the writing thread a call that holds `size` bytes, unless the backlog is full."""

        def work() -> None:
            call()
            with self._lock:
                self._backlog -= size

        with self._lock:
            if self._backlog + size > BACKLOG_BYTES:
                return None
            self._backlog += size
            return self._writes.thread.submit(work)

    def _contains_after_writes(self, names: Sequence[str]) -> list[bool] | None:
        return self._writes.attempt(partial(self._timed, self.store.contains, names))

    def _timed(self, call: Callable[[Any], T], argument: Any) -> T:
        """Calls the store on the writing thread, so that `is_stalled` can tell if it hangs."""
        self._writing_since = time.monotonic()
        try:
            return call(argument)
        finally:
            self._writing_since = math.inf

    def _read(self, call: Callable[[Sequence[str]], Any], names: Sequence[str]) -> Any:
        """Reads on a thread of its own, since a file system has no timeouts."""

        def read() -> Any:
            if not _is_pending(self._overdue_read):  # otherwise this one would only queue behind it
                reading = self._reads.thread.submit(call, names)
                if wait([reading], TIMEOUT_SECONDS).done:
                    return reading.result()
                self._overdue_read = reading
            raise TimeoutError

        return self._reads.attempt(read)

    def _count(self, outcome: str, pages: int) -> None:
        with self._lock:
            self.pages[outcome] += pages


def _is_pending(future: Future[Any] | None) -> bool:
    return future is not None and not future.done()


def _batches(names: Sequence[str], size: int) -> Iterator[Sequence[str]]:
    return (names[start : start + size] for start in range(0, len(names), size))
