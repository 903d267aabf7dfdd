"""Times GPU work from the profiler's record of it, so that JAX and PyTorch are timed one way."""

import re
import statistics
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dsv4_jax.bench.results import Result

FLUSH_BYTES = 256 << 20  # several times the L2 cache
REPEATS = 11


class Activity(NamedTuple):
    """Describes a kernel or a copy on the GPU. Times are in seconds."""

    start: float
    end: float
    name: str
    program: str  # the JAX program that launched it; empty for other frameworks


def record(run: Callable[[], Any]) -> list[Activity]:
    """Profiles `run`, which must wait for the GPU, and returns its activities by start time."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            run()
        (file,) = Path(folder).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(file))
    gpus = (plane for plane in profile.planes if plane.name.startswith("/device:GPU"))
    streams = (line for plane in gpus for line in plane.lines if line.name.startswith("Stream"))
    activities = []
    for event in (event for line in streams for event in line.events):
        program = str(dict(event.stats).get("hlo_module", ""))
        activities.append(Activity(event.start_ns * 1e-9, event.end_ns * 1e-9, event.name, program))
    return sorted(activities)


def busy_seconds(activities: Iterable[Activity]) -> dict[str, float]:
    """Returns the GPU's busy time by kernel name. An overlap goes to the one that started first."""
    seconds: dict[str, float] = {}
    reached = float("-inf")
    for start, end, name, _ in activities:
        seconds[name] = seconds.get(name, 0) + max(0, end - max(start, reached))
        reached = max(reached, end)
    return seconds


def by_kernel(phase: str, activities: list[Activity], steps: int) -> Iterator[Result]:
    """Yields each kernel's time in a step, longest first."""
    seconds: Counter[str] = Counter()
    # Streamed experts arrive beside the kernels, and would be given those kernels' time.
    kernels = (each for each in activities if not each.name.startswith("MemcpyH2D"))
    for name, spent in busy_seconds(kernels).items():
        ours = re.match(r"(\w+?)_mosaic_gpu_kernel", name)
        seconds.update({ours[1] if ours else "XLA's own kernels": spent})
    for name, spent in seconds.most_common():
        yield Result(f"{phase}: {name}", spent / steps * 1e3, "ms")


@jax.jit
def flush_cache(filler: Array) -> Array:
    return filler.sum()


def cold_seconds(calls: list[Callable[[], Any]]) -> list[float]:
    """Returns the median time that the GPU is busy with each call, which must wait for the GPU.

    The L2 cache is flushed before every repeat.
    """
    filler = jnp.ones(FLUSH_BYTES // 4, jnp.float32)

    def run(repeats: int) -> None:
        for call in calls * repeats:
            flush_cache(filler).block_until_ready()
            call()

    run(2)
    runs: list[list[Activity]] = [[]]
    for activity in record(lambda: run(REPEATS)):
        if "flush_cache" not in activity.program:
            runs[-1].append(activity)
        elif runs[-1]:
            runs.append([])
    if len(runs) != len(calls) * REPEATS:
        raise RuntimeError(f"The profiler saw {len(runs)} of {len(calls) * REPEATS} calls.")
    seconds = [sum(busy_seconds(activities).values()) for activities in runs]
    return [statistics.median(seconds[i :: len(calls)]) for i in range(len(calls))]


def copy_bandwidth() -> float:
    """Measures the GPU's memory bandwidth, as bytes read plus bytes written in a second."""
    source, negate = jax.random.normal(jax.random.key(0), (1 << 28,)), jax.jit(jnp.negative)
    (seconds,) = cold_seconds([lambda: negate(source).block_until_ready()])
    return 2 * source.nbytes / seconds
