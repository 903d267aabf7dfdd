"""One process's devices, with the weights and the state on them.

Every process of a mesh calls the same methods in the same order, so they take only plain values.
"""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import jax
import numpy as np
from absl import logging
from jax import Array
from jax.sharding import Mesh, NamedSharding

from dsv4_jax.cache.pools import Lifetime, Pools
from dsv4_jax.checkpoint import (
    Checkpoint,
    EngramTables,
    open_checkpoint,
    stage_tables,
    stage_update,
)
from dsv4_jax.checkpoint.pieces import host_device
from dsv4_jax.checkpoint.tpu import repack
from dsv4_jax.checkpoint.update import Swap
from dsv4_jax.config.settings import Settings
from dsv4_jax.engine import runtime
from dsv4_jax.engine.capacity import SCORE_ROWS, Capacity
from dsv4_jax.engine.plan import Plans, blank_plans
from dsv4_jax.engine.programs import programs
from dsv4_jax.engine.state import State
from dsv4_jax.engine.step import StepResult
from dsv4_jax.engine.tiers.numerics import installation_digest, numerics_digest
from dsv4_jax.model.backend import build_model
from dsv4_jax.model.layers import Model
from dsv4_jax.model.params import Params
from dsv4_jax.model.step import Choices
from dsv4_jax.parallel.layout import Layout
from dsv4_jax.parallel.sharding import BY_REPLICA, WHOLE, mesh_part
from dsv4_jax.sampling.controls import TokenRules
from dsv4_jax.sampling.logprobs import Ranking

LOADED = "The weights were loaded in %s s."


def open_model(settings: Settings) -> Checkpoint:
    """Reads the config, and checks the settings against it. No device is touched."""
    checkpoint = open_checkpoint(
        settings.model,
        load_format=settings.load_format,
        hf_overrides=settings.hf_overrides,
        seed=settings.seed,
        speculation=settings.speculation,
    )
    config = checkpoint.config
    if (settings.max_model_len or 0) > config.max_positions:
        raise ValueError(
            f"max_model_len is {settings.max_model_len}, but the model has only "
            f"{config.max_positions} positions."
        )
    Layout.of(settings).check(config)
    return checkpoint


class Worker:
    state: State  # from `allocate` on

    def __init__(
        self,
        settings: Settings,
        model: Model,
        mesh: Mesh,
        params: Params,
        tables: EngramTables | None = None,
    ) -> None:
        self.settings, self.model, self.mesh = settings, model, mesh
        self.params = repack(params) if model.tpu_formats else params
        self.engram_tables, self.programs = tables, programs(model, mesh)
        # On several hosts: calls a function that compiles, then waits until all have done so.
        self.compile_together: Callable[[Callable[[], object]], None] | None = None
        self._compiled: set[tuple[Any, ...]] = set()
        self._result: StepResult | None = None
        self._staged: tuple[Swap, EngramTables | None] | None = None

    @classmethod
    def load(cls, settings: Settings, checkpoint: Checkpoint) -> Self:
        mesh, ffn_mesh = runtime.start_meshes(settings)
        layout, device = Layout.of(settings), jax.local_devices()[0]
        model = build_model(checkpoint.config, settings.dtype, settings.kernels, device, layout)
        if model.tpu_formats:
            from dsv4_jax.model.tpu import check_kernels

            check_kernels(model, device, host_device())
        tables = checkpoint.engram_tables(settings.tokenizer)
        start = time.perf_counter()
        params = checkpoint.load(model.dtype, layout, mesh, ffn_mesh)
        logging.info(LOADED, round(time.perf_counter() - start, 2))
        return cls(settings, model, mesh, params, tables)

    def free_bytes(self) -> int | None:
        share = self.settings.gpu_memory_utilization
        return runtime.least(runtime.free_bytes(each, share) for each in self.mesh.local_devices)

    def installation(self) -> bytes:
        return installation_digest(self.model, jax.local_devices()[0], self.settings.kernels)

    def numerics(self) -> bytes:
        tables = self.engram_tables.digest() if self.engram_tables else b""
        return numerics_digest(self.model, self.params, self.settings.kernels) + tables

    def allocate(self, sizes: dict[str, Any]) -> None:
        """`sizes` are the fields of a `Capacity`."""
        sizes = {name: tuple(x) if isinstance(x, list) else x for name, x in sizes.items()}
        self._capacity = Capacity(**sizes)
        self.state = self._run(self.programs.blank_state, capacity=self._capacity)
        self._walls = [runtime.leave_a_gap(device) for device in self.mesh.local_devices]

    def compile_steps(self, buckets: list[int]) -> None:
        """Side by side, where each would otherwise compile at its first use."""

        def compile_step(bucket: int, decoded: int | None) -> None:
            arrays = self.params, self.state, blank_plans(bucket, self._capacity, self.model.config)
            self.programs.step.lower(*arrays, bucket=bucket, decoded=decoded).compile()

        shapes = [(each, rows) for each in buckets for rows in self._capacity.decoders(each)]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(compile_step, *zip(*shapes, strict=True)))

    def compile_steps_and_scoring(self, buckets: list[int]) -> None:
        """Scoring is the next slowest to compile, and need not wait for the steps."""
        with ThreadPoolExecutor() as pool:
            jobs: list[Future[Any]] = [pool.submit(self.compile_steps, buckets)]
            jobs += (pool.submit(lowered.compile) for lowered in self._lower_scoring())
        for job in jobs:
            job.result()

    def recover(self) -> None:
        """After an interruption, which may fall between donating the state and getting it back."""
        try:
            jax.block_until_ready(self.state)
        except RuntimeError:
            for array in jax.tree.leaves(self.state):
                array.delete()  # there is no room for two
            self.state = self.programs.blank_state(capacity=self._capacity)

    def step(
        self, packed: np.ndarray, ngrams: np.ndarray | None, bucket: int, decoded: int | None
    ) -> tuple[Array, Array | None]:
        """Each slot's new tokens, replica by replica, and any drafts that the host must know."""
        self._result = None  # or two steps' streams would be held at once
        arrays = self.params, self.state, self._plans(packed, ngrams)
        self.state, result = self._run(self.programs.step, *arrays, bucket=bucket, decoded=decoded)
        self._result = result
        return result.tokens, result.drafts

    def traced_step(
        self, packed: np.ndarray, ngrams: np.ndarray | None, bucket: int, forced: list[Any]
    ) -> tuple[tuple[Array, Array | None], Any]:
        """The same, then each layer's choices and streams. `forced` is from `pack_forced`."""
        self._result, choices = None, [Choices(*layer) for layer in forced]
        arrays = self.params, self.state, self._plans(packed, ngrams), choices
        self.state, result, seen = self._run(self.programs.traced_step, *arrays, bucket=bucket)
        self._result = result
        return (result.tokens, result.drafts), seen

    def score(
        self, picks: np.ndarray, processed: bool, whole_rows: bool
    ) -> tuple[Ranking, Array | None]:
        """A tile of the last step's rows from each replica."""
        programs = self.programs
        tile = programs.take_tile(self._result, picks)
        if processed:
            assert self._result
            drawn = self.state, *tile, self._result.tokens, picks
            scoring = programs.score_processed, self._mesh_params, *drawn
        else:
            scoring = programs.score, self._mesh_params, *tile
        ranking, logprobs = self._run(*scoring)
        return ranking, self._run(programs.from_replicas, logprobs) if whole_rows else None

    def set_rules(self, replica: int, slot: int, *own: np.ndarray) -> None:
        given: Any = own
        rules = self.programs.set_rules(self.state.rules, replica, slot, TokenRules(*given))
        self.state = self.state.replace(rules=rules)

    def set_masks(self, places: np.ndarray, new: np.ndarray) -> None:
        rules = self.state.rules
        masks = self.programs.set_masks(rules.mask, places, new)
        self.state = self.state.replace(rules=rules._replace(mask=masks))

    def resume(self, replica: int, slot: int, own: np.ndarray, length: int) -> None:
        state = self.state
        pools, tables = self.programs.resume(state.pools, state.tables, replica, slot, own, length)
        self.state = state.replace(pools=pools, tables=tables)

    def read_pages(self, replica: int, lifetime: str, pages: np.ndarray) -> Array:
        of = Lifetime[lifetime]
        return self._run(self.programs.read_pages[of], self._pools(of), replica, pages)

    def write_pages(
        self, replica: int, lifetime: str, pages: np.ndarray, words: np.ndarray
    ) -> None:
        of = Lifetime[lifetime]
        written = self.programs.write_pages[of](self._pools(of), replica, pages, words)
        self.state = self.state.replace(pools=self.state.pools | written)

    def stage_update(self, weights: str | Mapping[str, Any]) -> None:
        source: Any = weights
        if isinstance(weights, str):
            source = open_checkpoint(
                weights,
                hf_overrides=self.settings.hf_overrides,
                speculation=self.settings.speculation,
            )
        config = self.model.config
        swap = stage_update(source, config, self.params, self.model.dtype)
        self._staged = swap, stage_tables(source, config, self.engram_tables)

    def end_update(self, apply: bool) -> None:
        staged, self._staged = self._staged, None
        if staged and apply:
            swap, self.engram_tables = staged
            params = swap(self.params)
            self.params = repack(params) if self.model.tpu_formats else params

    @property
    def _mesh_params(self) -> Params:
        return mesh_part(self.params, self.model.layout)

    def _lower_scoring(self) -> Iterator[jax.stages.Lowered]:
        """For the arrays that `score` passes."""
        config, rows = self.model.config, self._capacity.replicas * SCORE_ROWS
        by_replica, whole = (NamedSharding(self.mesh, spec) for spec in (BY_REPLICA, WHOLE))
        like, streams = jax.ShapeDtypeStruct, (rows, config.streams, config.hidden_size)
        tile = (
            like(streams, self.model.dtype, sharding=by_replica),
            like((rows,), np.int32, sharding=by_replica),
        )
        new_tokens = like(self.state.last_tokens.shape, np.int32, sharding=whole)
        drawn = self.state, *tile, new_tokens, np.zeros((rows, 3), np.int32)
        yield self.programs.score.lower(self._mesh_params, *tile)
        yield self.programs.score_processed.lower(self._mesh_params, *drawn)

    def _plans(self, packed: np.ndarray, ngrams: np.ndarray | None) -> Plans:
        tables = self.engram_tables
        return Plans(packed, tables.rows(ngrams) if tables and ngrams is not None else None)

    def _run(self, program: Any, *arrays: Any, **static: Any) -> Any:
        """For a program with collectives."""
        if not self.compile_together:
            return program(*arrays, **static)
        # The first collective fails if a host is 30 s late.
        if (key := (program, *static.values())) not in self._compiled:
            self.compile_together(lambda: program.lower(*arrays, **static).compile())
            self._compiled.add(key)
        result = program(*arrays, **static)
        # A CPU runs independent programs side by side, and between hosts their messages would mix.
        on_cpu = self.mesh.devices.flat[0].platform == "cpu"
        return runtime.poll_until_ready(result) if on_cpu else result

    def _pools(self, lifetime: Lifetime) -> Pools:
        specs = self.model.pools
        return {name: x for name, x in self.state.pools.items() if specs[name].lifetime is lifetime}
