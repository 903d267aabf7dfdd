"""Runs the leader: process 0 of several, which sends each of its worker calls to the followers."""

import atexit
import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

from dsv4_jax.checkpoint.checkpoint import Checkpoint
from dsv4_jax.config.settings import Settings
from dsv4_jax.runtime import jax_setup
from dsv4_jax.runtime.fit import Room
from dsv4_jax.runtime.hosts import Hosts, Method, P, R
from dsv4_jax.runtime.hosts.follower import answer
from dsv4_jax.runtime.hosts.link import Link
from dsv4_jax.runtime.hosts.watchdog import Watchdog
from dsv4_jax.runtime.startup import load_worker
from dsv4_jax.runtime.worker import Worker


class Leader(Hosts):
    """Implements `Hosts` over several processes, with a watchdog on every wait."""

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        self._link = link = Link(settings.master_addr, settings.master_port, settings.nnodes, 0)
        self._watchdog = Watchdog(link, settings.distributed_timeout_seconds)
        atexit.register(self._dismiss)
        # Tiers are the leader's alone, and their URLs may hold passwords.
        shared = dataclasses.asdict(settings) | {"kv_tiers": None, "kv_transfer_config": None}
        # Pin the commit, since a branch may move between the starts of two hosts.
        link.send(shared | {"revision": checkpoint.commit})
        worker, self.capacity = load_worker(settings, checkpoint, self._agree_on_room)
        super().__init__(worker)
        self.worker.compile_together = self._compile_together
        local_digest, *others = self.ask(Worker.installation)
        if differing := [rank for rank, other in enumerate(others, 1) if other != local_digest]:
            raise ValueError(
                f"Host {differing[0]} would compute other bits than host 0. Their devices, the "
                "model's config, XLA_FLAGS and the versions of JAX and dsv4-jax must be the same."
            )

    def run(self, method: Method[P, R], *args: P.args, **keywords: P.kwargs) -> R:
        def everywhere() -> R:
            self._link.send([method.__name__, args, keywords, False])
            return self._bound(method)(*args, **keywords)

        return self._watchdog.guard(everywhere)

    def ask(self, method: Method[P, R], *args: P.args, **keywords: P.kwargs) -> list[R]:
        def everywhere() -> tuple[Any, str | None]:
            self._link.send([method.__name__, args, keywords, True])
            return answer(lambda: self._bound(method)(*args, **keywords))

        answers = self._gather(everywhere)
        for rank, (_, refusal) in enumerate(answers):
            if refusal is not None:
                raise ValueError(f"On host {rank}: {refusal}")
        return [value for value, _ in answers]

    def to_host(self, arrays: Any) -> Callable[[], Any]:
        read = super().to_host(arrays)

        def wait() -> Any:
            with self._watchdog.timed():
                jax_setup.poll_until_ready(arrays, self.check)
                return read()

        return wait

    def check(self) -> None:
        self._watchdog.check()

    def close(self) -> None:
        """Has the followers exit, and lets go of the worker."""
        atexit.unregister(self._dismiss)
        self._dismiss()
        super().close()

    def _gather(self, local_reply: Callable[[], Any]) -> list[Any]:
        """Returns this host's reply and then each follower's, however long they take."""

        def gather() -> list[Any]:
            with self._watchdog.patience():
                return [local_reply(), *map(self._link.receive, self._link.followers)]

        return self._watchdog.guard(gather)

    def _agree_on_room(self, local_room: Room) -> Room:
        room = Room.least(self._gather(lambda: local_room))
        self._link.send(room)
        return room

    def _compile_together(self, compile_program: Callable[[], object]) -> None:
        with self._watchdog.patience():
            compile_program()
            self._link.meet()

    def _dismiss(self) -> None:
        """Tells the followers to exit, and waits until they have disconnected.

        JAX aborts a follower that is still connected when the leader goes.
        """
        self._link.send(None)
        with contextlib.suppress(ConnectionError):
            self._watchdog.guard(self._link.wait_for_disconnects)
        self._link.end_receives()
        self._watchdog.stop()
