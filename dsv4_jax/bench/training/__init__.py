"""Times a gradient against the engine's prefill, and an update against a copy of the masters."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dsv4_jax.bench.results import Result, require_hopper
from dsv4_jax.bench.timing import busy_seconds, record
from dsv4_jax.bench.training.rig import Rig

PRESET, CUT = "deepseek-v4-flash", {"num_hidden_layers": 4, "n_routed_experts": 64}
TOKENS, REPEATS, KERNELS_SHOWN = 8192, 3, 20
GRADIENT_TARGET, UPDATE_TARGET = 5, 3


def measure(*, profile: bool) -> Iterator[Result]:
    """Yields how many bits differ before and after an update, and the times."""
    require_hopper(memory_share=0.95)
    rig = Rig(PRESET, CUT, TOKENS)
    for when in ("as loaded", "after an update"):
        engine, trainer = rig.train()
        differing = int((engine.view(np.uint32) != trainer.view(np.uint32)).sum())
        yield Result(f"{when}: scores that differ", differing, "tokens", at_most=0)
        yield Result(f"{when}: loss", float(-trainer.mean()), "nats")

    copy = jax.jit(lambda params: jax.tree.map(jnp.negative, params))
    pairs = {
        ("forward and backward", "prefill", GRADIENT_TARGET): (rig.gradient, rig.prefill),
        ("update", "copy of the masters", UPDATE_TARGET): (
            lambda: rig.llm.update_weights(rig.params),
            lambda: jax.block_until_ready(copy(rig.params)),
        ),
    }
    for (name, other, target), calls in pairs.items():
        seconds, baseline = map(_seconds, calls)
        yield Result(name, seconds * 1e3, "ms")
        yield Result(other, baseline * 1e3, "ms")
        yield Result(name, seconds / baseline, f"x a {other}", at_most=target)
        if profile:
            busy = sorted(busy_seconds(record(calls[0])).items(), key=lambda item: -item[1])
            yield from (Result(f"{name}: {x[:60]}", s * 1e3, "ms") for x, s in busy[:KERNELS_SHOWN])
    peak = jax.devices()[0].memory_stats()["peak_bytes_in_use"]
    yield Result("peak memory", peak / 2**30, "GiB")


def _seconds(call: Callable[[], Any]) -> float:
    """Returns the median time of a call that waits for the device, after one to warm up."""
    times = []
    for _ in range(1 + REPEATS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])
