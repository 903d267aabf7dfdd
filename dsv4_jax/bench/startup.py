"""Times how long `dsv4 serve` takes to be ready, or to give its first token."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from dsv4_jax.bench.cuts import CUTS
from dsv4_jax.bench.results import Result
from dsv4_jax.bench.streams import drive, over_dsv4, over_http

TARGETS = {"cold": 90, "with the compile cache": 20}  # seconds; the first start fills the cache
FIRST_TOKEN_TARGETS = dict(zip(TARGETS, (120, 75), strict=True))
PROMPT, REPLY = list(range(2, 18)), {"max_tokens": 2, "ignore_eos": True}
SERVE = sys.executable, "-m", "serving.cli", "serve", "--verbose", "--port=0", "--grpc-port=0"


class Server(NamedTuple):
    """Describes a server that has just become ready."""

    ready: float  # the seconds since its command started
    loading: float  # those of them that it spent on the weights
    url: str  # of HTTP
    address: str  # of gRPC


def measure(cut: str) -> Iterator[Result]:
    with tempfile.TemporaryDirectory(prefix="dsv4-") as cache:
        for start, target in TARGETS.items():
            name = f"{cut}, server ready, {start}"
            with running(_command(cut), cache) as server:
                yield Result(f"{name}: weights", server.loading, "s")
                rest = server.ready - server.loading
                yield Result(name, rest, "s, weights aside", at_most=target)


def measure_first_token(cut: str, utilization: float) -> Iterator[Result]:
    """Times from the command's start to a first token over HTTP, loading the weights included."""
    command = *_command(cut), f"--gpu-memory-utilization={utilization}"
    with tempfile.TemporaryDirectory(prefix="dsv4-") as cache:
        for start, target in FIRST_TOKEN_TARGETS.items():
            name = f"{cut}, first token, {start}"
            with running(command, cache) as server:
                yield Result(f"{name}: weights", server.loading, "s")
                waited = drive(over_http, server.url, [PROMPT], REPLY).first_token
                yield Result(name, server.ready + waited, "s", at_most=target)
                reply = drive(over_dsv4, server.address, [PROMPT], REPLY).seconds
                yield Result(f"{name}: then a reply over gRPC", reply, "s")


def _command(cut: str) -> tuple[str, ...]:
    preset, overrides = CUTS[cut]
    return *SERVE, preset, "--load-format=dummy", f"--hf-overrides={json.dumps(overrides)}"


@contextmanager
def running(command: Sequence[str], cache: str) -> Iterator[Server]:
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
                if ports := re.match(r"Ready: HTTP at (\S+) and gRPC at (\S+)", line):
                    ready = time.perf_counter() - start
                    yield Server(ready, _loading_seconds(ports[1]), ports[1], ports[2])
                    return
        finally:
            server.kill()
    raise RuntimeError(f"The server ended before it was ready:\n{output}")


def _loading_seconds(url: str) -> float:
    without_proxies = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxies.open(f"{url}/metrics", timeout=30) as response:
        families = text_string_to_metric_families(response.read().decode())
    return next(x.samples[0].value for x in families if x.name == "dsv4:weight_loading_seconds")
