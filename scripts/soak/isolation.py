"""Measures what each greedy neighbour costs another caller, and what it leaves behind."""

import http.client
import itertools
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from threading import Event
from typing import NamedTuple

import psutil

from scripts.soak.neighbours import COMPLETIONS, NEIGHBOURS, TEMPLATE, Visit, posts
from scripts.soak.process import PATIENCE_SECONDS, ServerProcess, wait_until

GAPS = 200  # at least, of which the 99th percentile is taken
SLOWDOWN = 3
GROWTH = 20  # for ten times the size. Work that grows with its square would take 100
CPU_NOISE_SECONDS, MEMORY_NOISE_MIB = 0.2, 32
REST_SECONDS = 3  # by when an idle server has given its freed memory back


class Cost(NamedTuple):
    seconds: float  # on the processor
    peak_mib: float  # above what the server had before


def measure(server_flags: list[str]) -> dict[str, bool]:
    """Prints a row for each neighbour, and returns the verdicts."""
    steady, rests, scales = [], [], []
    with ServerProcess("nano", "--chat-template", TEMPLATE, *server_flags) as server:
        process = psutil.Process(server.process.pid)
        # The first grammar loads a library and indexes the vocabulary, and both stay.
        posts(200, prompt="The", structured_outputs={"choice": ["a", "b"]})(server)
        for name, size, make in NEIGHBOURS:
            usual, tenfold = make(size), make(10 * size)
            before = _at_rest(server, process)
            small, large = _cost(server, process, usual), _cost(server, process, tenfold)
            alone, beside = _gap(server, Event()), _gap_beside(server, tenfold)
            kept = _at_rest(server, process) - before
            print(
                f"{name.format(f'{10 * size:,}')}: gap {1e3 * alone:.0f} ms alone and "
                f"{1e3 * beside:.0f} beside it; {large.seconds:.2f} s and {large.peak_mib:.0f} MiB "
                f"({small.seconds:.2f} and {small.peak_mib:.0f} at a tenth); {kept:+.0f} MiB kept",
                flush=True,
            )
            steady.append(beside <= SLOWDOWN * alone)
            rests.append(kept <= MEMORY_NOISE_MIB)
            scales.append(large.seconds <= GROWTH * small.seconds + CPU_NOISE_SECONDS)
            scales.append(large.peak_mib <= GROWTH * small.peak_mib + MEMORY_NOISE_MIB)
        return {
            f"Beside each neighbour, the gap is within {SLOWDOWN} times that alone": all(steady),
            "After each, memory returns to rest": all(rests),
            f"Ten times the size costs at most {GROWTH} times as much": all(scales),
            "No neighbour leaves a traceback in the log": "Traceback" not in server.log,
        }


def _mib(process: psutil.Process) -> float:
    return process.memory_info().rss / 2**20


def _at_rest(server: ServerProcess, process: psutil.Process) -> float:
    wait_until(server.is_idle)
    time.sleep(REST_SECONDS)
    return _mib(process)


def _cost(server: ServerProcess, process: psutil.Process, visit: Visit) -> Cost:
    before = peak = _mib(process)
    start = sum(process.cpu_times()[:2])
    with ThreadPoolExecutor(1) as pool:
        visiting = pool.submit(visit, server)
        while not wait([visiting], 0.005).done:
            peak = max(peak, _mib(process))
    visiting.result()
    wait_until(server.is_idle)
    return Cost(sum(process.cpu_times()[:2]) - start, peak - before)


def _gap_beside(server: ServerProcess, visit: Visit) -> float:
    """The neighbour comes again and again, and its first visit is timed to the end."""
    in_first, timed = Event(), Event()

    def keep_visiting() -> None:
        while not timed.is_set():
            try:
                visit(server)
            finally:
                in_first.clear()

    in_first.set()
    with ThreadPoolExecutor(1) as pool:
        visiting = pool.submit(keep_visiting)
        try:
            gap = _gap(server, in_first)
        finally:
            timed.set()
    visiting.result()
    return gap


def _gap(server: ServerProcess, go_on: Event) -> float:
    """Returns the 99th percentile of the seconds between a stream's tokens."""
    body = {"prompt": "The", "max_tokens": GAPS + 1, "ignore_eos": True, "stream": True}
    gaps: list[float] = []
    while len(gaps) < GAPS or go_on.is_set():
        host = server.url.removeprefix("http://")
        with closing(http.client.HTTPConnection(host, timeout=PATIENCE_SECONDS)) as connection:
            connection.request("POST", COMPLETIONS, json.dumps(body))
            lines = connection.getresponse()
            times = [time.perf_counter() for line in lines if line.startswith(b"data: ")]
        if not times:
            raise AssertionError(f"The timed stream got the status {lines.status}.")
        gaps += (later - earlier for earlier, later in itertools.pairwise(times))
    return statistics.quantiles(gaps, n=100)[-1]
