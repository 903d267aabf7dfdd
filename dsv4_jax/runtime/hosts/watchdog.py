"""Turns a lost or frozen follower into an error for whoever waits on it.

JAX raises none itself: a collective whose peer has gone may block for ever.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import TypeVar

from absl import logging

from dsv4_jax.runtime.hosts.link import HEARTBEAT_SECONDS, Link
from dsv4_jax.tiers.daemons import DaemonExecutor

R = TypeVar("R")


class Watchdog:
    """Watches the followers' heartbeats and errors, and the deadlines of guarded calls.

    The first failure is permanent, since after it the hosts may disagree on what runs next.
    """

    def __init__(self, link: Link, timeout: float) -> None:
        self._link, self._timeout = link, timeout
        self._failure: futures.Future[str] = futures.Future()
        self._stopped = threading.Event()
        self._deadlines: dict[threading.Thread, float] = {}
        # One thread, so that a call which Ctrl-C left running ends before the next one starts.
        self._calls = DaemonExecutor(1, "dsv4-guarded")
        self._thread = threading.Thread(target=self._watch, name="dsv4-watchdog", daemon=True)
        self._thread.start()

    def check(self) -> None:
        """Raises ConnectionError if the mesh has failed."""
        if self._failure.done():
            raise ConnectionError(f"{self._failure.result()} Restart every host.")

    def guard(self, call: Callable[[], R]) -> R:
        """Runs a call that may block for ever, on a thread that is left behind on a failure."""
        self.check()
        outcome = self._calls.submit(self.timed()(call))
        futures.wait([outcome, self._failure], return_when=futures.FIRST_COMPLETED)
        self.check()
        return outcome.result()

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        """Fails the mesh if the block raises, or outlasts the timeout."""
        self.check()
        thread = threading.current_thread()
        self._deadlines[thread] = time.monotonic() + self._timeout
        try:
            yield
        except Exception as error:
            self._fail(f"The mesh has failed, as it does when a host is lost: {error}.")
        finally:
            del self._deadlines[thread]
        self.check()

    @contextlib.contextmanager
    def patience(self) -> Iterator[None]:
        """Suspends a guarded call's timeout, for loading and compiling, which can take long."""
        thread = threading.current_thread()
        self._deadlines[thread] = float("inf")
        try:
            yield
        finally:
            self._deadlines[thread] = time.monotonic() + self._timeout

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
        # A call that returns from C++ while Python is exiting aborts the process.
        futures.wait([self._calls.submit(lambda: None)], timeout=4 * HEARTBEAT_SECONDS)

    def _watch(self) -> None:
        heard = dict.fromkeys(self._link.followers, ("", time.monotonic()))
        while not self._stopped.wait(HEARTBEAT_SECONDS) and not self._failure.done():
            pulses, now = self._link.posts("pulse"), time.monotonic()
            for rank, error in self._link.posts("error").items():
                self._fail(f"Host {rank} has failed: {error}")
            for rank, (pulse, since) in heard.items():
                if pulses.get(rank, "") != pulse:
                    heard[rank] = pulses[rank], now
                elif now - since > self._timeout:
                    self._fail(f"Host {rank} has been silent for {self._timeout:g} s.")
            # A silent host is the likelier cause, and the better message, so it goes first.
            if now - 4 * HEARTBEAT_SECONDS > min(self._deadlines.copy().values(), default=now):
                self._fail(f"The mesh has not answered for {self._timeout:g} s.")

    def _fail(self, cause: str) -> None:
        with contextlib.suppress(futures.InvalidStateError):
            self._failure.set_result(cause)
            logging.error("%s", cause)
