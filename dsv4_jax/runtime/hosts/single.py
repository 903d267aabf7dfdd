"""How the runner reaches its workers, when there is only this process's."""

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import jax
import numpy as np

from dsv4_jax.runtime.worker import Worker

P = ParamSpec("P")
R = TypeVar("R")
Method = Callable[Concatenate[Worker, P], R]


class Hosts:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker

    def run(self, method: Method[P, R], *args: P.args, **keywords: P.kwargs) -> R:
        """Calls a method on every worker, and returns this one's result without waiting."""
        return self._own(method)(*args, **keywords)

    def ask(self, method: Method[P, R], *args: P.args, **keywords: P.kwargs) -> list[R]:
        """The same, and waits for every worker's answer. A ValueError leaves them all usable."""
        return [self._own(method)(*args, **keywords)]

    def to_host(self, arrays: Any) -> Callable[[], Any]:
        """Starts to copy a tree of arrays, and returns a function that waits for it."""
        jax.copy_to_host_async(arrays)
        return lambda: jax.tree.map(np.asarray, arrays)

    def check(self) -> None:
        """Raises ConnectionError if a host has been lost. Any thread may call it."""

    def close(self) -> None:
        """Lets go of the worker, which an open stream or a traceback could otherwise keep alive."""
        del self.worker

    def _own(self, method: Method[P, R]) -> Callable[P, R]:
        """By name, as a follower finds it: the worker may be of a subclass."""
        return getattr(self.worker, method.__name__)
