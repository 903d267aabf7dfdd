"""Runs on threads the work whose cost a caller decides: templates, tokenising and grammars.

Unlike a `ThreadPoolExecutor`, `Workers` takes callers in rotation, drops work that nobody waits
for, and never keeps the process from exiting.
"""

import asyncio
import contextlib
import math
import os
import queue
import subprocess
import sys
import threading
import time
import traceback
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

IDLE_SECONDS = 2  # after which a thread with nothing to do ends
BURST_SECONDS = 0.001  # of processor time, after which a task pauses if others run beside it
NICENESS = 10  # of a child process, so that the engine has the processors first


class Task(Future[T]):
    """Holds a call and its result. It can be cancelled at any time, even while it runs."""

    def __init__(self, workers: "Workers", function: Callable[[], T], caller: Hashable) -> None:
        super().__init__()
        self.workers = workers
        self.function: Callable[[], T] | None = function  # until it starts
        self.caller = object() if caller is None else caller
        self.start_time = math.inf
        self.burst_start = 0.0  # by its thread's processor clock


_current: ContextVar[Task[Any] | None] = ContextVar("task", default=None)


def check_cancelled() -> None:
    """Raises CancelledError in a task that nobody waits for. Long loops should call it.

    It also paces the task. Python shares the GIL out by thread, so eight busy tasks would
    leave the engine a ninth of it. Each therefore pauses long enough for the others to have a
    burst, and together they ask for no more than one thread would.
    """
    if not (task := _current.get()):
        return
    if task.done():
        raise CancelledError
    if (burst := time.thread_time() - task.burst_start) > BURST_SECONDS:
        # A much longer burst was probably native code, which had released the GIL.
        time.sleep(min(burst, 5 * BURST_SECONDS) * (task.workers.counts[0] - 1))
        task.burst_start = time.thread_time()


def start_child(script: str, *args: str, **options: Any) -> "subprocess.Popen[bytes]":
    """Runs a Python file at a low priority, with its output piped. `options` are `Popen`'s."""
    command = sys.executable, "-P", script, *args
    child = subprocess.Popen(command, stdout=subprocess.PIPE, **options)
    # The parent sets the priority, since starting up is the child's costliest part.
    os.setpriority(os.PRIO_PROCESS, child.pid, os.getpriority(os.PRIO_PROCESS, 0) + NICENESS)
    return child


class Workers:
    """Runs `size` tasks at once, of which one caller gets at most half.

    A cancelled task stops at its next `check_cancelled`. Until then it runs on one of `spare`
    further threads, so that it keeps nobody waiting.
    """

    def __init__(self, name: str, size: int, spare: int) -> None:
        self._name, self._size, self._most_threads = name, size, size + spare
        self._lock = threading.Lock()
        self._queued: OrderedDict[Hashable, OrderedDict[Task[Any], None]] = OrderedDict()
        self._wanted: set[Task[Any]] = set()  # running, and not cancelled
        self._handed_over: queue.SimpleQueue[Task[Any]] = queue.SimpleQueue()
        self._threads = self._busy_threads = 0

    @property
    def counts(self) -> tuple[int, int]:
        """Returns how many tasks are running, wanted or not, and how many are waiting."""
        with self._lock:
            return self._busy_threads, sum(map(len, self._queued.values()))

    def submit(self, function: Callable[[], T], caller: Hashable = None) -> Task[T]:
        """Queues a call. A task without a `caller` counts as a separate caller."""
        task = Task(self, function, caller)
        task.add_done_callback(self._forget)
        with self._lock:
            self._queued.setdefault(task.caller, OrderedDict())[task] = None
            self._dispatch()
        return task

    async def run(
        self, function: Callable[[], T], caller: Hashable = None, seconds: float = math.inf
    ) -> T:
        """Awaits a call, and drops it if it is cancelled or has run for more than `seconds`."""
        task = self.submit(function, caller)
        result = asyncio.wrap_future(task)
        try:
            while not result.done():
                if time.monotonic() - task.start_time > seconds:
                    raise ValueError(f"The request took more than {seconds:g} s to prepare.")
                await asyncio.wait([result], timeout=min(seconds, 1))
            return result.result()
        finally:
            task.cancel()
            result.cancel()
            del task, result  # an error's traceback holds this frame, and both hold the error

    def fail_all(self, error: Callable[[], Exception]) -> None:
        """Ends every task that is waiting or running with an error."""
        with self._lock:
            tasks = [*(task for tasks in self._queued.values() for task in tasks), *self._wanted]
        for task in tasks:
            with contextlib.suppress(InvalidStateError):
                task.set_exception(error())

    def _forget(self, task: Any) -> None:
        with self._lock:
            task.function = None
            self._wanted.discard(task)
            self._unqueue(task)
            self._dispatch()

    def _unqueue(self, task: Task[Any]) -> None:
        if task in (tasks := self._queued.get(task.caller, OrderedDict())):
            del tasks[task]
            if not tasks:
                del self._queued[task.caller]

    def _dispatch(self) -> None:
        """Hands queued tasks to threads, taking callers in rotation, while there is room."""
        while len(self._wanted) < self._size and self._busy_threads < self._most_threads:
            caller = next(filter(self._has_share_left, self._queued), None)
            if caller is None:
                return
            task = next(iter(self._queued[caller]))
            self._queued.move_to_end(caller)
            self._unqueue(task)
            self._wanted.add(task)
            self._handed_over.put(task)
            self._busy_threads += 1
            if self._threads < self._busy_threads:
                self._threads += 1
                threading.Thread(target=self._work, name=self._name, daemon=True).start()

    def _has_share_left(self, caller: Hashable) -> bool:
        return 2 * sum(task.caller == caller for task in self._wanted) < self._size

    def _work(self) -> None:
        while True:
            try:
                _perform(self._handed_over.get(timeout=IDLE_SECONDS))
            except queue.Empty:
                with self._lock:
                    if self._threads > self._busy_threads:
                        self._threads -= 1
                        return
            else:
                with self._lock:
                    self._busy_threads -= 1
                    self._dispatch()


def _perform(task: Task[Any]) -> None:
    function, task.start_time = task.function, time.monotonic()
    if function is None:  # cancelled on its way here
        return
    _current.set(task)
    task.burst_start = time.thread_time()
    with contextlib.suppress(InvalidStateError):  # cancelled meanwhile
        try:
            task.set_result(function())
        except Exception as error:
            _clear_frames(error)
            task.set_exception(error)
        finally:
            _current.set(None)
            del task, function  # an error's traceback holds this frame too


def _clear_frames(error: BaseException | None) -> None:
    """Frees what the failed call had built, which its traceback would keep as local variables."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
