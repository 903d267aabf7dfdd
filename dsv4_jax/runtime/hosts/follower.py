"""Runs a follower: any process but the first, which repeats the leader's worker calls."""

import itertools
from collections.abc import Callable
from functools import partial
from threading import Event, Thread
from typing import Any

from dsv4_jax.config.checks import check_address, check_integer
from dsv4_jax.config.settings import Settings
from dsv4_jax.runtime import jax_setup
from dsv4_jax.runtime.fit import Room
from dsv4_jax.runtime.hosts.link import HEARTBEAT_SECONDS, Link
from dsv4_jax.runtime.startup import load_worker, open_model


def follow(nnodes: int, node_rank: int, master_addr: str, master_port: int) -> None:
    """Serves as a follower until the leader exits. All other settings come from the leader."""
    check_integer("nnodes", nnodes, least=2)
    check_integer("node_rank", node_rank)
    check_address(master_addr, master_port)
    if not 0 < node_rank < nnodes:
        raise ValueError(f"node_rank must be from 1 to {nnodes - 1}; host 0 is the leader.")
    link, done = Link(master_addr, master_port, nnodes, node_rank), Event()
    pulse = Thread(target=_send_heartbeats, args=(link, done), name="dsv4-pulse", daemon=True)
    pulse.start()
    try:
        _serve_leader(link, nnodes)
    except BaseException as error:
        link.post("error", str(error) or type(error).__name__)
        raise
    finally:
        done.set()
        pulse.join()


def answer(call: Callable[[], Any]) -> tuple[Any, str | None]:
    """Returns `call`'s result and None, or None and the message of the ValueError it raised."""
    try:
        return call(), None
    except ValueError as error:
        return None, str(error)


def _send_heartbeats(link: Link, done: Event) -> None:
    beats = itertools.count()
    while not done.wait(HEARTBEAT_SECONDS):
        link.post("pulse", str(next(beats)))


def _serve_leader(link: Link, nnodes: int) -> None:
    """Loads a worker with the leader's settings, and makes its calls until it sends None."""

    def compile_together(compile_program: Callable[[], object]) -> None:
        compile_program()
        link.meet()

    def agree_on_room(local_room: Room) -> Room:
        link.send(local_room)
        return Room(*link.receive(0))

    settings = Settings(**link.receive(0))
    if settings.nnodes != nnodes:
        raise ValueError(f"nnodes is {nnodes} here, but {settings.nnodes} on the leader.")
    jax_setup.start_meshes(settings)  # first, since the leader's backend waits for this one
    worker, _ = load_worker(settings, open_model(settings), agree_on_room)
    worker.compile_together = compile_together
    while message := link.receive(0):
        name, args, keywords, wants_reply = message
        call = partial(getattr(worker, name), *args, **keywords)
        if wants_reply:
            link.send(answer(call))
        else:
            call()
