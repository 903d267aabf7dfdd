"""Defines how the runner calls the workers that hold the mesh, one in each process.

`Hosts` calls that of a single process. With several, `leader.py` sends each call to `follower.py`.
"""

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import jax
import numpy as np

from dsv4_jax.runtime.jax_setup import without_context_mesh
from dsv4_jax.runtime.worker import Worker

P = ParamSpec("P")
R = TypeVar("R")
Method = Callable[Concatenate[Worker, P], R]


class Hosts:
    """Calls the worker of this process. `Leader` extends the calls to other hosts."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker

    def run(self, method: Method[P, R], *args: P.args, **keywords: P.kwargs) -> R:
        """Calls a method on every worker, and returns this one's result without waiting."""
        return self._bound(method)(*args, **keywords)

    def ask(self, method: Method[P, R], *args: P.args, **keywords: P.kwargs) -> list[R]:
        """Calls a method on every worker, waits for them all, and returns their results by rank.

        A ValueError from the method leaves every worker usable.
        """
        return [self._bound(method)(*args, **keywords)]

    def to_host(self, arrays: Any) -> Callable[[], Any]:
        """Starts to copy a tree of arrays, and returns a function that waits for it."""
        jax.copy_to_host_async(arrays)
        return lambda: jax.tree.map(np.asarray, arrays)

    def check(self) -> None:
        """Raises ConnectionError if a host has been lost. Any thread may call it."""

    def close(self) -> None:
        """Lets go of the worker, which an open stream or a traceback could otherwise keep alive."""
        del self.worker

    def _bound(self, method: Method[P, R]) -> Callable[P, R]:
        """Looks `method` up by name, as a follower does, since a subclass may override it."""
        return without_context_mesh()(getattr(self.worker, method.__name__))
