"""The training loop. Its schedule follows the clock, so that it always ends on time."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from typing import Any

import jax
import numpy as np
import optax
from jax import Array

from dsv4_jax import functional
from dsv4_jax.checkpoint.masters.params import Masters
from dsv4_jax.families.registry import describe_params
from scripts.train_nano.data import Batch, Rows
from scripts.train_nano.objective import Ratios, objective
from scripts.train_nano.optimizer import optimizer
from scripts.train_nano.weights import backbone_model

# Short rows attend to every entry, so attention can learn before the indexer has. From
# `LONG_FROM` on, every other batch has long rows, which attend to the indexer's picks.
SHORT = Rows(count=24, length=640, recall=0.5, tool=0.15)
LONG = Rows(count=6, length=2560, recall=0.85, tool=0.08)
LONG_FROM, DECAY_FROM = 0.35, 0.55  # as shares of the time
EVERY_SHORT_ENTRY = 256  # picks: no fewer than a short row has entries
WARM_UP_STEPS = 100
REPORT_SECONDS = 5

# Tuning each matrix product would take longer than the training that it speeds up.
_QUICK_COMPILE = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def train(
    weights: Masters,
    short_batches: Iterator[Batch],
    long_batches: Iterator[Batch],
    deadline: float,  # on the monotonic clock
) -> Masters:
    """Gradients are taken at the weights as stored, and applied to float32 master weights."""
    rules = optimizer(describe_params(weights.formats.config))

    def update(weights: Masters, state: Any, slopes: Masters, rate: Array) -> Any:
        updates, state = rules.update(slopes.weights, state, weights.weights)
        moved = optax.apply_updates(weights.weights, jax.tree.map(lambda x: rate * x, updates))
        return Masters.of(moved, weights.formats), state

    state = jax.jit(rules.init)(weights.weights)
    compiler = ThreadPoolExecutor()

    def compiled(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
        """Starts compiling in the background. Call the result to wait for the program."""
        lowered = jax.jit(function).lower(*arguments)
        return compiler.submit(lowered.compile, _QUICK_COMPILE).result

    without_selection = backbone_model(index_topk=EVERY_SHORT_ENTRY)
    short = compiled(partial(gradients, without_selection), weights, next(short_batches))
    apply = compiled(update, weights, state, weights, np.float32(0))
    long = compiled(partial(gradients, backbone_model()), weights, next(long_batches))
    short(), apply()  # the long rows' program can finish while training starts

    start, reported, recent = time.monotonic(), 0.0, []
    if start >= deadline:
        raise SystemExit("Compiling left no time to train. Raise --seconds.")
    for step in count(1):
        elapsed = time.monotonic() - start
        if (progress := elapsed / (deadline - start)) >= 1:
            break
        is_long = progress > LONG_FROM and step % 2 == 0
        program, batches = (long, long_batches) if is_long else (short, short_batches)
        slopes, ratios = program()(weights, next(batches))
        rate = min(step / WARM_UP_STEPS, 1, (1 - progress) / (1 - DECAY_FROM))
        weights, state = apply()(weights, state, slopes, np.float32(rate))
        recent.append((is_long, ratios))
        if elapsed - reported > REPORT_SECONDS:
            _report(f"{elapsed:4.0f} s {step:6} steps", recent)
            reported, recent = elapsed, []
    return weights


def gradients(model: functional.Model, weights: Masters, batch: Batch) -> tuple[Masters, Ratios]:
    return jax.grad(partial(objective, model), has_aux=True)(weights, batch)


def _report(when: str, recent: list[tuple[bool, Ratios]]) -> None:
    """Prints the loss, then the shares of tokens predicted and of attention picked."""
    for name, long in (("short", False), ("long", True)):
        if steps := [ratios for is_long, ratios in recent if is_long == long]:
            totals = jax.tree.map(lambda *parts: sum(parts), *jax.device_get(steps[-32:]))
            figures = (
                f"{key} {part / max(whole, 1e-9):.3f}" for key, (part, whole) in totals.items()
            )
            print(when, f"{name:5}", *figures, sep="  ", flush=True)
