"""Times one device's share of a mesh's step on a single GPU, and projects the mesh's step from it.

The device runs its real program on its real share of the weights, but each collective hands back
its own data in place of its peers'. So it computes as many rows as it would in an evenly loaded
mesh, and its results mean nothing. The projection adds the collectives' bytes at NVLink's rate.
"""

import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dsv4_jax.backends.hopper import HOPPER
from dsv4_jax.bench.mesh.stand_ins import alone, keep_rows
from dsv4_jax.bench.results import Result, require_hopper
from dsv4_jax.bench.timing import by_kernel, record
from dsv4_jax.bench.workload import CONTEXT, PROFILED_STEPS, room_for
from dsv4_jax.checkpoint.dummy import DummySource
from dsv4_jax.checkpoint.loading.pieces import Piece, held_as, item_count
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.config.cards import COLLECTIVE_SECONDS, NVLINK
from dsv4_jax.config.settings import Settings
from dsv4_jax.families.registry import describe_params
from dsv4_jax.families.tensors.spec import ParamSpec, map_specs, specs_of
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Params
from dsv4_jax.parallel.layout import ONE_DEVICE, Layout
from dsv4_jax.planning.traffic import step_traffic
from dsv4_jax.runtime.compile.programs import compiler_options
from dsv4_jax.runtime.fit.capacity import ACCELERATOR, plan_capacity
from dsv4_jax.sampling.controls import pack_controls
from dsv4_jax.sampling.noise import noise_key
from dsv4_jax.sampling.params import SamplingParams
from dsv4_jax.scheduler.sequence import LAST_SAMPLED
from dsv4_jax.step import step
from dsv4_jax.step.plan import UNUSED, StepInputs, plan_words, unpack_plan
from dsv4_jax.step.state import State, blank_state
from pallas_kernels.ops import Ops

PRESET, BATCH, TIMED_STEPS = "deepseek-v4-flash", 64, 64


def flash_mesh(cards: int) -> Layout:
    """Returns the mesh that is timed for an even number of cards: two replicas."""
    return Layout(data=2, context=cards // 2, expert_parallel=True)


class Share:
    """Runs the first device's share of a mesh's prefill and decode steps, with `BATCH` requests."""

    def __init__(self, model: Model, context: int = CONTEXT, batch: int = BATCH) -> None:
        layout, self.context, self.batch = model.layout, context, batch
        self.model, self.requests = model, batch // layout.data
        self.chunk = min(context, ACCELERATOR.step_tokens_for(layout))
        sizes = room_for(self.requests, context + layout.context * 2 * TIMED_STEPS)
        settings = Settings(**sizes, enable_prefix_caching=False)
        capacity = plan_capacity(settings, model, None)
        pages = self.requests * capacity.table_width
        self.capacity = replace(capacity, entry_pages=pages, window_pages=pages)

    def trace(self, rows: int) -> jax.stages.Traced:
        """Traces the step of that many rows."""
        model = replace(self.model, ops=replace(self.model.ops, send_rows=keep_rows))
        options = compiler_options(ONE_DEVICE.mesh(jax.devices()[:1]))
        program = jax.jit(
            partial(step.step, model, bucket=rows), donate_argnums=1, compiler_options=options
        )
        arrays = jax.eval_shape(lambda: (map_specs(self._shard, self._description), self._state()))
        with alone(model.layout):
            return program.trace(*arrays, self._inputs(np.zeros(rows, int), 0, 0))

    def measure(self, prefill: Any, decode: Any, *, profile: bool = False) -> Iterator[Result]:
        """Prefills every request and then decodes, with those two compiled steps."""
        params, state, random = self._params(), jax.jit(self._state)(), np.random.default_rng(0)

        def run(program: Any, inputs: StepInputs, steps: int = 1) -> float:
            nonlocal state
            start = time.perf_counter()
            for _ in range(steps):
                state, result = program(params, state, inputs)
            if not jnp.isfinite(result.streams).all():
                raise RuntimeError("The step's values are not finite, so the timing is void.")
            return (time.perf_counter() - start) / steps

        def chunk(slot: int) -> StepInputs:
            tokens = random.integers(self.model.config.vocab_size, size=self.chunk)
            return self._inputs(np.full(self.chunk, slot), np.arange(self.chunk), tokens)

        layout, steps = self.model.layout, self.context // self.chunk
        slots = np.repeat(np.arange(self.requests), steps)
        seconds = [run(prefill, chunk(slot)) for slot in slots[:-1]]
        name = f"{layout.devices} cards, prefill of {layout.data * self.chunk} tokens"
        yield from self._results(name, statistics.median(seconds), self.chunk, 1)
        activities = record(partial(run, prefill, chunk(slots[-1])))
        yield from by_kernel(name, activities, 1) if profile else ()

        inputs = self._inputs(np.arange(self.requests), 0, LAST_SAMPLED)
        name = f"{layout.devices} cards, decode of {self.batch}"
        run(decode, inputs, PROFILED_STEPS)
        step_seconds = run(decode, inputs, TIMED_STEPS)
        yield from self._results(name, step_seconds, self.requests, self.requests)
        if profile:
            activities = record(partial(run, decode, inputs, PROFILED_STEPS))
            yield from by_kernel(name, activities, PROFILED_STEPS)

    def _results(self, name: str, seconds: float, rows: int, requests: int) -> Iterator[Result]:
        reference = Model(self.model.config, self.model.dtype, Ops(), self.model.layout)
        (traffic,) = step_traffic(reference, self.capacity, rows, self.context, requests)
        yield Result(f"{name}: one card's share", seconds * 1e3, "ms")
        yield Result(f"{name}: each card sends", traffic.within / 2**20, "MiB")
        yield Result(f"{name}: in", traffic.collectives, "collectives")
        projected = seconds + traffic.within / NVLINK
        latency = traffic.collectives * COLLECTIVE_SECONDS
        yield Result(f"{name}: projected", projected * 1e3, "ms")
        yield Result(f"{name}: projected, with latency", (projected + latency) * 1e3, "ms")

    @property
    def _description(self) -> Params:
        return describe_params(self.model.config)

    def _params(self) -> Params:
        specs = specs_of(self._description)
        with ThreadPoolExecutor() as pool:
            shards = dict(zip((x.name for x in specs), pool.map(self._shard, specs), strict=True))
        return jax.device_put(map_specs(lambda spec: shards[spec.name], self._description))

    def _shard(self, spec: ParamSpec) -> Any:
        """Makes the first device's shard of a parameter."""
        mesh = self.model.layout.abstract_mesh()
        shape = jax.NamedSharding(mesh, spec.partition(self.model.layout)).shard_shape(spec.shape)
        shard = spec.shard(range(shape[1]))
        piece = Piece(range(len(spec.prefixes)), range(item_count(shard)))
        held = held_as(spec, spec.released, self.model.dtype)
        return DummySource(self.model.config, 0).read(shard, held, piece)

    def _state(self) -> State:
        """Returns a state in which every slot has all its pages, and samples at temperature 1."""
        state = blank_state(self.model, capacity=self.capacity)
        table = jnp.arange(self.capacity.entry_pages).reshape(state.tables.entries.shape)
        keys = (noise_key(0, slot) for slot in range(self.requests))
        return state.replace(
            tables=state.tables.replace(entries=table, window=table),
            limits=state.limits + self.capacity.max_model_len,
            controls=jnp.array([pack_controls(SamplingParams(), key, 0) for key in keys]),
        )

    def _inputs(self, slots: np.ndarray, offsets: Any, tokens: Any) -> StepInputs:
        """Plans a step of these rows, which samples after each slot's last."""
        sizes = len(slots), self.requests, 0
        plan = unpack_plan(packed := np.full(plan_words(*sizes), UNUSED, np.int32), *sizes)
        plan.rows[:] = np.stack(np.broadcast_arrays(slots, offsets, tokens, 0), axis=1)
        last_rows = np.flatnonzero(np.diff(slots, append=UNUSED))
        plan.sampled_rows[: len(last_rows)] = last_rows
        return StepInputs(packed)


def _compile_shares(cards: Sequence[int]) -> list[tuple[Share, Any, Any]]:
    """Returns the share of each mesh, with its compiled prefill and decode steps."""
    config = open_checkpoint(PRESET, load_format="dummy").config
    for count in cards:
        flash_mesh(count).check(config)
    shares = [Share(HOPPER.model(config, flash_mesh(count))) for count in cards]
    with ThreadPoolExecutor() as pool:
        jobs = [
            [pool.submit(x.trace(n).lower().compile) for n in (x.chunk, x.requests)] for x in shares
        ]
    return [(x, pair[0].result(), pair[1].result()) for x, pair in zip(shares, jobs, strict=True)]


def measure(cards: Sequence[int], *, profile: bool = False) -> Iterator[Result]:
    require_hopper()
    for share, prefill, decode in _compile_shares(cards):
        yield from share.measure(prefill, decode, profile=profile)
