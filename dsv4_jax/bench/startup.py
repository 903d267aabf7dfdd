"""How long `dsv4 serve` takes to be ready, weights aside."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence

from dsv4_jax.bench.results import Result
from dsv4_jax.config.presets import CUTS
from dsv4_jax.engine.worker import LOADED

TARGETS = {"cold": 90, "with the compile cache": 20}  # seconds; the first start fills the cache
SERVE = sys.executable, "-m", "serving.cli", "serve", "--verbose", "--port=0", "--grpc-port=0"


def measure(cut: str) -> Iterator[Result]:
    preset, overrides = CUTS[cut]
    command = *SERVE, preset, "--load-format=dummy", f"--hf-overrides={json.dumps(overrides)}"
    with tempfile.TemporaryDirectory(prefix="dsv4-") as cache:
        for start, target in TARGETS.items():
            name, (ready, loading) = f"{cut}, server ready, {start}", time_start(command, cache)
            yield Result(f"{name}: weights", loading, "s")
            yield Result(name, ready - loading, "s, weights aside", at_most=target)


def time_start(command: Sequence[str], cache: str) -> tuple[float, float]:
    """The seconds until the server is ready, and those of them that it spent on the weights."""
    environment = os.environ | {"XDG_CACHE_HOME": cache}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)  # it would be used instead
    said, start = "", time.perf_counter()
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as server:
        try:
            for line in server.stdout or ():
                if line.startswith("Ready:"):
                    (loading,) = re.findall(LOADED % r"([\d.]+)", said)
                    return time.perf_counter() - start, float(loading)
                said += line
        finally:
            server.kill()
    raise RuntimeError(f"The server ended before it was ready:\n{said}")
