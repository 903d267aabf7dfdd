"""Writes the server's log to standard error. The log holds no prompt and no reply."""

import dataclasses
import json
import logging
import os
import queue
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from dsv4_jax import SamplingParams

LONGEST_QUOTE = 300
BACKLOG_LINES = 10_000
FLUSH_SECONDS = 1
STANDARD_ERROR = 2

log = logging.getLogger("dsv4.serve")


def quoted(text: str) -> str:
    """Writes a caller's text so that it can neither end a line nor steer a terminal."""
    return json.dumps(text if len(text) <= LONGEST_QUOTE else f"{text[:LONGEST_QUOTE]}...")


@contextmanager
def stage(doing: str) -> Iterator[None]:
    """Logs when something slow begins, and how it ended."""
    log.info("%s ...", doing)
    start, ending = time.monotonic(), "not done"
    try:
        yield
        ending = "done"
    finally:
        log.info("%s: %s after %.1f s.", doing, ending, time.monotonic() - start)


def describe_params(params: SamplingParams) -> str:
    """Lists the options that differ from the defaults. Those that hold text are only named."""
    words, defaults = [], SamplingParams()
    for field in dataclasses.fields(params):
        if (value := getattr(params, field.name)) != getattr(defaults, field.name):
            is_plain = value is None or isinstance(value, int | float)
            words.append(f"{field.name}={value if is_plain else '...'}")
    return " ".join(words)


class Throughput:
    """Describes what the engine has done between two readings of its metrics."""

    def __init__(self) -> None:
        self._before = Counter[str]()

    def line(self, metrics: Iterable[Any], seconds: float) -> str | None:
        """Returns the log line for the last `seconds`, or None if the engine was idle."""
        scalars = (it for it in metrics if hasattr(it, "value"))
        now = Counter({it.name.removeprefix("vllm:"): it.value for it in scalars})
        gained, self._before = now - self._before, now
        running, waiting = now["num_requests_running"], now["num_requests_waiting"]
        if not (running or waiting or gained["prompt_tokens"] or gained["generation_tokens"]):
            return None
        hit_rate = gained["prefix_cache_hits"] / max(1, gained["prefix_cache_queries"])
        return (
            f"Prompts: {gained['prompt_tokens'] / seconds:.1f} tokens/s, "
            f"generation: {gained['generation_tokens'] / seconds:.1f} tokens/s, "
            f"running: {running}, waiting: {waiting}, "
            f"KV cache: {now['kv_cache_usage_perc']:.1%}, prefix cache hits: {hit_rate:.1%}"
        )


class _Backlog(logging.Handler):
    """Leaves the writing to a thread, so that a pipe which nobody reads loses only lines."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: queue.Queue[str | None] = queue.Queue(BACKLOG_LINES)

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            self.lines.put_nowait(self.format(record))

    def write_all(self) -> None:
        while (line := self.lines.get()) is not None:
            with suppress(OSError):
                os.write(STANDARD_ERROR, f"{line}\n".encode(errors="backslashreplace"))


@contextmanager
def writing() -> Iterator[None]:
    """Sends the log to standard error, with the warnings of the libraries and the engine."""
    backlog = _Backlog()
    backlog.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    writer = threading.Thread(target=backlog.write_all, name="dsv4-log", daemon=True)
    writer.start()
    log.setLevel(logging.INFO)
    logging.root.addHandler(backlog)
    try:
        yield
    finally:
        logging.root.removeHandler(backlog)
        log.setLevel(logging.NOTSET)
        with suppress(queue.Full):
            backlog.lines.put_nowait(None)
        writer.join(FLUSH_SECONDS)
