"""Steps an engine in a thread of its own, for callers on event loops."""

import contextlib
import queue
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, InvalidStateError, wait
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, get_args

from absl import logging

from dsv4_jax.engine.core import Engine
from dsv4_jax.engine.errors import EngineError
from dsv4_jax.engine.job import Job
from dsv4_jax.engine.request import Request
from dsv4_jax.outputs import RequestOutput

WATCH_SECONDS = 0.5  # between two polls of the watchdog
JOIN_SECONDS = 10


Mode = Literal["wait", "abort", "keep"]  # what happens to the requests that came before a call


@dataclass(eq=False)
class AdminCall:
    """Holds a call that runs between steps. Whatever is submitted after it waits for it.

    With "wait" it runs once the earlier requests have finished, or at once if they are paused. With
    "keep" they go on afterwards. With "abort" they take no further step, unless it is refused.
    """

    call: Callable[[], Any]
    mode: Mode
    # The errors after which it has changed nothing. Any other fails the engine.
    refusals: tuple[type[Exception], ...] = ValueError, OSError
    result: Future[Any] = field(default_factory=Future)

    def __post_init__(self) -> None:
        if self.mode not in get_args(Mode):
            raise ValueError(f"mode is one of {', '.join(get_args(Mode))}; not {self.mode!r}.")


class EngineThread:
    """Owns the one thread that steps an engine. Any thread may call the public methods."""

    def __init__(self, engine: Engine) -> None:
        self.stopped: Future[EngineError] = Future()  # the error that callers get once it stops
        self.stopped.set_running_or_notify_cancel()  # so that no waiter can cancel it
        self.paused = False  # whether no step runs and no job starts. Only an admin call sets it
        self.asleep = bool(engine.sleep.obstacle)  # which holds them back in the same way
        self._engine = engine
        self._inbox: queue.SimpleQueue[Callable[[], Any]] = queue.SimpleQueue()
        self._backlog: deque[Job | AdminCall] = deque()
        self._jobs: dict[Request, tuple[Job, int]] = {}  # each request's job, and its index there
        self._current_step: object | None = None  # a new object for each step, for the watchdog
        self._lock = threading.Lock()
        self._awaited: set[Job | AdminCall] = set()
        self._thread = threading.Thread(target=self._run, name="dsv4-engine", daemon=True)
        self._thread.start()

    def check(self) -> None:
        """Raises EngineError if the engine has failed or was shut down."""
        if self.stopped.done():
            error = self.stopped.result()
            raise EngineError(*error.args) from error.__cause__

    def submit(self, work: Job | AdminCall) -> None:
        with self._lock:
            self.check()
            self._awaited.add(work)
            self._engine.metrics.held += work.sequences if isinstance(work, Job) else 0
        self._inbox.put(partial(self._backlog.append, work))

    def abort(self, job: Job) -> None:
        """Ends the unfinished choices of `job` with the reason "abort"."""
        job.aborted = True
        self._inbox.put(partial(self._abort, job))

    def release(self, work: Job | AdminCall) -> None:
        """Forgets `work` once nobody waits for it, and aborts what is left of a job."""
        with self._lock:
            self._awaited.discard(work)
        if isinstance(work, Job):
            self.abort(work)

    def watch(self, timeout: float) -> None:
        """Starts a watchdog that fails the engine on a lost host or a step of `timeout` seconds."""
        threading.Thread(target=self._watch, args=[timeout], name="dsv4-watch", daemon=True).start()

    def shut_down(self) -> None:
        self._stop("The engine was shut down.")
        if self._thread is not threading.current_thread():  # a finaliser may run on any thread
            self._thread.join(JOIN_SECONDS)

    def _run(self) -> None:
        try:
            while not self.stopped.done():
                if not (self._has_steps or self._next_work()):
                    self._inbox.get()()
                for _ in range(self._inbox.qsize()):
                    self._inbox.get()()
                self._drain_backlog()
                if self._has_steps:
                    self._step(self._engine.step)
            self._engine.tiers.flush()
        except BaseException as error:
            self._fail(error)

    @property
    def _has_steps(self) -> bool:
        return not (self._engine.idle or self.paused or self.asleep)

    def _step(self, step: Callable[[], list[Request]]) -> None:
        self._current_step = object()
        updated = step()
        self._current_step = None
        self._report(updated)

    def _next_work(self) -> Job | AdminCall | None:
        """Returns the first of the backlog, passing over the jobs that a pause holds back."""
        held = Job if self.paused or self.asleep else ()
        return next((work for work in self._backlog if not isinstance(work, held)), None)

    def _drain_backlog(self) -> None:
        while work := self._next_work():
            if isinstance(work, Job):
                self._start(work)
            elif work.mode == "wait" and self._has_steps and not work.result.cancelled():
                return
            elif work.result.set_running_or_notify_cancel():
                self._run_admin_call(work)
            self._backlog.remove(work)

    def _start(self, job: Job) -> None:
        with self._lock:
            self._engine.metrics.held -= job.sequences
        for index, request in enumerate(job.requests):
            self._jobs[request] = job, index
            self._engine.add(request, job.caller)
        if job.aborted:
            self._end(job)

    def _abort(self, job: Job) -> None:
        if job in self._backlog:  # it need not wait its turn just to be aborted
            self._backlog.remove(job)
            self._start(job)
        else:
            self._end(job)

    def _end(self, job: Job) -> None:
        unfinished = [request for request in job.requests if request in self._jobs]
        for request in unfinished:
            self._engine.abort(request)
        self._report(unfinished)

    def _run_admin_call(self, admin_call: AdminCall) -> None:
        self._step(self._engine.settle)
        try:
            settle = partial(admin_call.result.set_result, admin_call.call())
        except admin_call.refusals as error:
            self._engine.runner.check_health()
            settle = partial(admin_call.result.set_exception, error)
        else:
            if admin_call.mode == "abort":
                for job in {job for job, _ in self._jobs.values()}:
                    self._end(job)
        self.asleep = bool(self._engine.sleep.obstacle)
        with contextlib.suppress(InvalidStateError):  # shut down meanwhile
            settle()

    def _report(self, updated: Iterable[Request]) -> None:
        """Sends the deltas of `updated` requests to their jobs, waking each event loop once."""
        by_loop = defaultdict(list)
        for request in updated:
            finished = request.finished
            job, index = self._jobs.pop(request) if finished else self._jobs[request]
            if (job.streams or finished) and (delta := request.take_delta()):
                by_loop[job.loop].append((job, index, delta))
        for loop, deliveries in by_loop.items():
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(_deliver, deliveries)

    def _watch(self, timeout: float) -> None:
        """Runs the watchdog. It counts polls, not clock time, so suspension causes no timeout."""
        watched, polls = None, 0
        while not wait([self.stopped], WATCH_SECONDS).done:
            step = self._current_step
            watched, polls = step, (polls + 1 if step and step is watched else 0)
            try:
                self._engine.runner.check_health()
                if polls * WATCH_SECONDS >= timeout:
                    raise TimeoutError(f"A step has been stuck for {timeout:g} s.")
            except OSError as error:
                self._fail(error)

    def _fail(self, error: BaseException) -> None:
        logging.error("The engine failed.", exc_info=error)
        self._stop(f"The engine failed: {error!r}", error)

    def _stop(self, message: str, cause: BaseException | None = None) -> None:
        error = EngineError(message)
        error.__cause__ = cause
        with self._lock:
            if self.stopped.done():
                return
            self.stopped.set_result(error)
            awaited, self._awaited = self._awaited, set()
        self._inbox.put(lambda: None)  # wakes the thread
        for work in awaited:
            with contextlib.suppress(RuntimeError, InvalidStateError):  # its caller has gone
                if isinstance(work, Job):
                    work.loop.call_soon_threadsafe(work.fail, error)
                else:
                    work.result.set_exception(error)


def _deliver(deliveries: list[tuple[Job, int, RequestOutput]]) -> None:
    for job, index, delta in deliveries:
        job.deliver(index, delta)
