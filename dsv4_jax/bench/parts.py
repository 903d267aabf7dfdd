"""Runs a benchmark's parts, so that none takes another's memory or results with it."""

import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from absl import logging

from dsv4_jax.bench.results import Result, require_hopper

PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"

MakePart = Callable[..., Iterable[Result]]
Parts = dict[str, Iterable[Result]]  # generators, so that each starts only when its turn comes


def require_hopper_for_others(memory_share: float = 0.9) -> None:
    """Checks for a Hopper GPU, but leaves its memory to the processes that this one starts."""
    environment = os.environ.copy()
    os.environ[PREALLOCATE] = "false"
    try:
        require_hopper(memory_share)
    finally:
        del os.environ[PREALLOCATE]
        os.environ.update(environment)


def run_all(parts: Parts) -> Iterator[Result]:
    """Runs the parts in order. If any fails, an error is raised only after the rest have run."""
    failed = []
    for name, part in parts.items():
        try:
            yield from part
        except Exception:
            logging.exception("The part %r failed.", name)
            failed.append(name)
    if failed:
        raise RuntimeError(f"These parts failed: {', '.join(failed)}.")


def in_subprocess(part: MakePart, *args: Any) -> Iterator[Result]:
    """Runs `part` in a new process, since JAX neither frees GPU memory nor forgets its peak."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send, args=(part, args, sender, logging.get_verbosity()))
    with receiver:
        with sender:
            process.start()
        try:
            while True:
                yield receiver.recv()
        except EOFError:
            process.join()
        finally:
            process.kill()
    if process.exitcode:
        raise RuntimeError(f"The part's process ended with status {process.exitcode}.")


def _send(part: MakePart, args: Any, sender: Connection, verbosity: int) -> None:
    logging.set_verbosity(verbosity)
    for result in part(*args):
        sender.send(result)
