"""A `dsv4 serve` process on free loopback ports. The tests use it too."""

import re
import ssl
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
READY = re.compile(r"Ready: HTTP at (\S+) and gRPC at (\S+)\n")
PATIENCE_SECONDS = 120  # bounds a wait that should end at once


class ServerProcess:
    """`launcher` is what Python runs to get the `dsv4` command."""

    def __init__(
        self,
        *arguments: str,
        launcher: Sequence[str] = ("-m", "serving.cli"),
        trust: ssl.SSLContext | None = None,
    ) -> None:
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115 (closed on exit)
        ports = "--port", "0", "--grpc-port", "0"
        self.process = subprocess.Popen(
            [sys.executable, *launcher, "serve", *ports, *arguments],
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        direct = urllib.request.ProxyHandler({})
        self.opener = urllib.request.build_opener(
            direct, urllib.request.HTTPSHandler(context=trust)
        )

    def __enter__(self) -> Self:
        try:
            if not (ready := next(filter(None, map(READY.fullmatch, self.process.stdout)), None)):
                raise RuntimeError(f"The server did not start:\n{self.log}")
        except BaseException:
            self.__exit__()
            raise
        self.url, self.target = ready.groups()
        return self

    def __exit__(self, *_: object) -> None:
        with self.process, self._log:
            self.process.kill()

    @property
    def log(self) -> str:
        self._log.seek(0)
        return self._log.read()

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples that have this name and these labels."""
        with self.opener.open(f"{self.url}/metrics", timeout=PATIENCE_SECONDS) as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = [each for family in families for each in family.samples if each.name == name]
        if not samples:
            raise KeyError(name)
        return sum(each.value for each in samples if labels.items() <= each.labels.items())

    def is_idle(self) -> bool:
        """Nothing is queued or running, and every page is free."""
        gauges = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
        held = "requests_in_flight", "preparations_running", "request_body_bytes"
        names = *(f"dsv4:{name}" for name in held), *(f"vllm:{gauge}" for gauge in gauges)
        return not any(map(self.metric, names))


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} is still false.")
        time.sleep(0.02)
