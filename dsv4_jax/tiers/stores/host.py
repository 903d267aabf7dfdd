"""Stores values in this process's memory."""

import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence


class HostStore:
    name = "host"

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._values: OrderedDict[str, bytes] = OrderedDict()  # least recently used first
        self._size = 0
        self._lock = threading.Lock()

    def contains(self, keys: Sequence[str]) -> list[bool]:
        with self._lock:
            for key in keys:
                if key in self._values:
                    self._values.move_to_end(key)
            return [key in self._values for key in keys]

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        with self._lock:
            return [self._values.get(key) for key in keys]

    def put(self, values: Mapping[str, bytes]) -> None:
        with self._lock:
            for key, value in values.items():
                if len(value) > self.limit:
                    continue
                self._size += len(value) - len(self._values.pop(key, b""))
                self._values[key] = value
                while self._size > self.limit:
                    _, oldest = self._values.popitem(last=False)
                    self._size -= len(oldest)
