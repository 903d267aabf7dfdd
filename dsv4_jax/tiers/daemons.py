"""Runs calls that may never return, such as to a hung disk or server, without blocking the exit."""

import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any

_Call = tuple[Future[Any], Callable[[], Any]]


class DaemonExecutor(Executor):
    """Works like `ThreadPoolExecutor`, whose threads Python waits for at exit without a limit.

    Calls start in order. The threads end once the executor is collected and its calls are done.
    """

    def __init__(self, max_workers: int, name: str) -> None:
        self._calls: SimpleQueue[_Call | None] = SimpleQueue()
        self._unstarted, self._name, self._lock = max_workers, name, Lock()

    def submit(self, call: Callable[..., Any], /, *args: Any, **keywords: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._calls.put((future, partial(call, *args, **keywords)))
        with self._lock:
            if self._unstarted:
                self._unstarted -= 1
                weakref.finalize(self, self._calls.put, None).atexit = False
                Thread(target=_work, args=[self._calls], name=self._name, daemon=True).start()
        return future


def _work(calls: SimpleQueue[_Call | None]) -> None:
    while queued := calls.get():
        _run(*queued)
        del queued  # it may refer to the executor, which would then never be collected


def _run(future: Future[Any], call: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
