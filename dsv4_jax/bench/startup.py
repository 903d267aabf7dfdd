"""Times how long `dsv4 serve` takes to be ready, or to give its first token."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from dsv4_jax.bench.cuts import CUTS
from dsv4_jax.bench.results import Result
from dsv4_jax.bench.streams import drive, over_dsv4, over_http
from dsv4_jax.runtime.startup import LOADED

TARGETS = {"cold": 90, "with the compile cache": 20}  # seconds; the first start fills the cache
FIRST_TOKEN_TARGETS = dict(zip(TARGETS, (120, 75), strict=True))
PROMPT, REPLY = list(range(2, 18)), {"max_tokens": 2, "ignore_eos": True}
SERVE = sys.executable, "-m", "serving.cli", "serve", "--verbose", "--port=0", "--grpc-port=0"


class Server(NamedTuple):
    """Describes a server that has just become ready."""

    started: float  # by `time.perf_counter`
    loading: float  # the seconds that it spent on the weights
    said: str  # all that it printed until it was ready


def measure(cut: str) -> Iterator[Result]:
    command = _command(cut)
    with tempfile.TemporaryDirectory(prefix="dsv4-") as cache:
        for start, target in TARGETS.items():
            name, (ready, loading) = f"{cut}, server ready, {start}", time_start(command, cache)
            yield Result(f"{name}: weights", loading, "s")
            yield Result(name, ready - loading, "s, weights aside", at_most=target)


def measure_first_token(cut: str, utilization: float) -> Iterator[Result]:
    """Times from the command's start to a first token over HTTP, loading the weights included."""
    command = *_command(cut), f"--gpu-memory-utilization={utilization}"
    with tempfile.TemporaryDirectory(prefix="dsv4-") as cache:
        for start, target in FIRST_TOKEN_TARGETS.items():
            yield from time_first_token(f"{cut}, first token, {start}", command, cache, target)


def time_first_token(
    name: str, command: Sequence[str], cache: str, target: float
) -> Iterator[Result]:
    """Starts the server once, and asks it for a reply over HTTP and then over gRPC."""
    with _running(command, cache) as server:
        ready = time.perf_counter() - server.started
        ((url, address),) = re.findall(r"Ready: HTTP at (\S+) and gRPC at (\S+)", server.said)
        yield Result(f"{name}: weights", server.loading, "s")
        waited = drive(over_http, url, [PROMPT], REPLY).first_token
        yield Result(name, ready + waited, "s", at_most=target)
        reply = drive(over_dsv4, address, [PROMPT], REPLY).seconds
        yield Result(f"{name}: then a reply over gRPC", reply, "s")


def time_start(command: Sequence[str], cache: str) -> tuple[float, float]:
    """Returns the seconds until the server is ready, and how many of them went on the weights."""
    with _running(command, cache) as server:
        return time.perf_counter() - server.started, server.loading


def _command(cut: str) -> tuple[str, ...]:
    preset, overrides = CUTS[cut]
    return *SERVE, preset, "--load-format=dummy", f"--hf-overrides={json.dumps(overrides)}"


@contextmanager
def _running(command: Sequence[str], cache: str) -> Iterator[Server]:
    """Starts the server with `cache` for its compilation cache, and kills it on leaving."""
    environment = os.environ | {"XDG_CACHE_HOME": cache}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)  # it would be used instead
    output, start = "", time.perf_counter()
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as server:
        try:
            for line in server.stdout or ():
                output += line
                if line.startswith("Ready:"):
                    (loading,) = re.findall(LOADED % r"([\d.]+)", output)
                    yield Server(start, float(loading), output)
                    return
        finally:
            server.kill()
    raise RuntimeError(f"The server ended before it was ready:\n{output}")
