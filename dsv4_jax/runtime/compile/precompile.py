"""Compiles the slow programs in parallel, ahead of their first use.

The arrays may be abstract, so this need not wait for the weights.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from rich import progress as bars
from rich.console import Console

from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Params
from dsv4_jax.parallel.sharding import BY_REPLICA, REPLICATED, mesh_part
from dsv4_jax.runtime.compile.programs import Programs
from dsv4_jax.runtime.ffn_split.joint import ffn_mesh_of, joint_mesh
from dsv4_jax.runtime.ffn_split.programs import joint_types
from dsv4_jax.sampling.masks import mask_words
from dsv4_jax.scheduler.capacity import Capacity
from dsv4_jax.step.plan import SCORE_ROWS, HeldInputs, blank_draft_plan, blank_inputs
from dsv4_jax.step.state import State

Lowering = Callable[[], jax.stages.Lowered]


class Signatures(NamedTuple):
    """Lists programs, each with the arguments that a worker will call it with."""

    programs: Programs
    model: Model
    mesh: Mesh
    capacity: Capacity
    params: Params
    state: State  # with the expert bank, if there is one

    def steps(self, buckets: Iterable[int]) -> Iterator[Lowering]:
        """Yields the steps of those buckets."""
        for bucket in buckets:
            for upper_rows in self.capacity.upper_row_counts(bucket):
                yield self._step(bucket, upper_rows)

    def everything(self) -> Iterator[Lowering]:
        """Yields every step, largest first since that takes longest, and the other programs."""
        capacity = self.capacity
        yield from self.steps(reversed(capacity.buckets))
        if capacity.traces:
            yield self._step(capacity.traced_bucket, None, traced=True)
        yield from self._proposals()
        yield from self._on_tiles()

    def _proposals(self) -> Iterator[Lowering]:
        """Yields the draft head's programs, if there is one."""
        for bucket in self.capacity.draft_buckets:
            plan = blank_draft_plan(bucket, self.capacity)
            yield partial(self.programs.propose.lower, *self._outside_backbone, plan)

    @property
    def _outside_backbone(self) -> tuple[Params, State]:
        """Returns the weights and the state as they are for programs that run no backbone layer."""
        params = mesh_part(self.params, self.model.layout)
        return params.replace(adapters=None), self.state.replace(bank=None)

    def _step(self, bucket: int, upper_rows: int | None, *, traced: bool = False) -> Lowering:
        inputs = blank_inputs(bucket, self.capacity, self.model.config, traced=traced)
        arrays = self.params, self.state
        if self.model.layout.ffn:
            arrays = joint_types(arrays, joint_mesh(self.mesh, ffn_mesh_of(self.params)))
        lower = self.programs.step.lower
        return partial(lower, *arrays, inputs, bucket=bucket, upper_rows=upper_rows)

    def _on_tiles(self) -> Iterator[Lowering]:
        """Yields the programs that take a tile of a step's rows."""
        config, rows = self.model.config, self.capacity.replicas * SCORE_ROWS
        by_replica, whole = (NamedSharding(self.mesh, spec) for spec in (BY_REPLICA, REPLICATED))
        like, shape = jax.ShapeDtypeStruct, (rows, config.streams, config.hidden_size)
        streams = like(shape, self.model.dtype, sharding=by_replica)
        tile = streams, like((rows,), np.int32, sharding=by_replica)
        new_tokens = like(self.state.last_tokens.shape, np.int32, sharding=whole)
        params, state = self._outside_backbone
        arrays = state, *tile, new_tokens, np.zeros((rows, 3), np.int32)
        yield partial(self.programs.score.lower, params, *tile)
        yield partial(self.programs.score_processed.lower, params, *arrays)
        shape = rows, len(config.tapped), config.hidden_size
        taps = like(shape, self.model.dtype, sharding=by_replica) if config.tapped else None
        for bucket in self.capacity.held_buckets:
            packed = blank_inputs(bucket, self.capacity, config).packed
            size = self.capacity.replicas * bucket, mask_words(config.vocab_size)
            inputs = HeldInputs(packed, np.zeros(size, np.uint32), streams, taps, new_tokens)
            yield partial(self.programs.sample_held.lower, params, state, inputs, bucket=bucket)


@contextmanager
def compiling(lowerings: Iterable[Lowering], *, progress: bool = False) -> Iterator[None]:
    """Compiles in the background while the body runs, and then waits for what is left."""
    pool = ThreadPoolExecutor(os.cpu_count(), "dsv4-compiling")
    try:
        jobs = [pool.submit(lambda lower: lower().compile(), lower) for lower in lowerings]
        yield
        columns = bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeElapsedColumn()
        console, hidden = Console(stderr=True), not (progress and jobs)
        with bars.Progress("Compiling", *columns, console=console, disable=hidden) as bar:
            for job in bar.track(as_completed(jobs), len(jobs)):
                job.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
