"""Defines the worker, which holds the weights and the state on one process's devices.

Every process of a mesh calls the same methods in the same order, so they take only plain values.
"""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from dsv4_jax.cache.pages import Lifetime
from dsv4_jax.cache.pools import Pools
from dsv4_jax.checkpoint.engram import EngramTables
from dsv4_jax.checkpoint.expert_store import ExpertStore
from dsv4_jax.checkpoint.hub import check_same_tokenizer
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.checkpoint.update import Swap, stage_tables, stage_update, tensor_names
from dsv4_jax.config.settings import Settings
from dsv4_jax.model.layer import Choices
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Params
from dsv4_jax.parallel.sharding import mesh_part
from dsv4_jax.runtime import jax_setup
from dsv4_jax.runtime.adapters import AdapterSlots, adapters_beside
from dsv4_jax.runtime.compile.precompile import Signatures, compiling
from dsv4_jax.runtime.compile.programs import Programs
from dsv4_jax.runtime.fit.room import available_host_bytes
from dsv4_jax.runtime.numerics import HostNumerics, host_numerics, installation_digest
from dsv4_jax.runtime.sleep import (
    KV_CACHE,
    StowedWeights,
    Weights,
    backbone_tensors,
    check_host_room,
)
from dsv4_jax.sampling.controls import TokenRules
from dsv4_jax.sampling.logprobs import Ranking
from dsv4_jax.scheduler.capacity import Capacity
from dsv4_jax.step.plan import DraftPlan, HeldInputs, StepInputs
from dsv4_jax.step.state import State
from dsv4_jax.step.step import StepResult
from pallas_kernels.engram import gpu_late

R = TypeVar("R")


class StepOutput(NamedTuple):
    """Holds the fields of a `StepResult` that the host reads."""

    tokens: Array
    expert_counts: Array | None
    choices: Array | None


@dataclass(eq=False, repr=False)
class Worker:
    """Runs the programs on this process's devices, and keeps the state between them."""

    settings: Settings
    model: Model
    mesh: Mesh
    programs: Programs
    params: Params
    engram_tables: EngramTables | None = None
    experts: ExpertStore | None = None  # the routed experts, if they are offloaded
    loading_seconds: float = 0.0  # how long the weights took to load
    state: State = field(init=False)  # set by `allocate`

    def __post_init__(self) -> None:
        self.params = self.model.backend.repack(self.params)
        self._launcher = ThreadPoolExecutor(1, "dsv4-launcher")
        # On several hosts: calls a function that compiles, then waits until all have done so.
        self.compile_together: Callable[[Callable[[], object]], None] | None = None
        self._compiled: set[tuple[Any, ...]] = set()
        self._result: StepResult | None = None
        self._lookups: np.ndarray | None = None  # from `look_up`, until the step takes them
        shapes = adapters_beside(self.model, self.params)
        self._adapters = AdapterSlots(shapes) if shapes else None
        self._staged: tuple[Swap, EngramTables | None, set[str]] | None = None
        self._stowed: StowedWeights | None = None  # while the weights sleep
        self._lost: set[str] = set()  # tensors that a sleep dropped, and no update has brought back

    def installation(self) -> bytes:
        """Returns a digest of all that decides this host's results, apart from the weights."""
        return installation_digest(self.model, jax.local_devices()[0], self.settings.kernels)

    def numerics(self) -> HostNumerics:
        """Returns this host's part of all that pages depend on, apart from their tokens."""
        kernels = self.settings.kernels
        return host_numerics(self.model, self.params, kernels, self.experts, self.engram_tables)

    def allocate(self, sizes: dict[str, Any]) -> None:
        """Allocates a blank state. `sizes` are the fields of a `Capacity`."""
        sizes = {name: tuple(x) if isinstance(x, list) else x for name, x in sizes.items()}
        self._capacity = Capacity(**sizes)
        self._make_state()

    def check_room_to_sleep(self) -> None:
        check_host_room(self._weights, available_host_bytes())

    def sleep(self, keeps_weights: bool) -> None:
        """Frees the devices' memory, apart from the programs. The state is lost."""
        self._result, self._allocator_gaps = None, list[Array | None]()
        for array in jax.tree.leaves(self.state):
            array.delete()
        if self._adapters:
            self._adapters.free()
        if not self._stowed:
            self._stowed = StowedWeights(self.model.config, self._weights, kept=keeps_weights)
            self._weights = self._stowed.types
        if not keeps_weights:
            self._stowed.drop_trained()
            self._lost = backbone_tensors(self.model.config)

    @jax_setup.explain_out_of_memory()
    def wake_up(self, tag: str) -> None:
        """Puts back the weights, or makes a blank state."""
        if tag == KV_CACHE:
            self._make_state()
            jax.block_until_ready(self.state)
        elif self._stowed:
            self._weights, self._stowed = self._stowed.restored(), None

    @property
    def has_weights(self) -> bool:
        """Says whether the devices hold every weight, and no zeros in place of a dropped one."""
        return not (self._stowed or self._lost)

    def lost_tensors(self) -> tuple[int, list[str]]:
        """Counts the tensors that an update has yet to bring back, and names the first few."""
        return len(self._lost), sorted(self._lost)[:3]

    def compile_steps(self, buckets: list[int]) -> None:
        """Compiles steps in parallel, where each would otherwise compile at its first use."""
        with compiling(self._signatures().steps(buckets)):
            pass

    def compile_everything(self) -> None:
        """Compiles every step and the scoring programs in parallel."""
        with compiling(self._signatures().everything()):
            pass

    def recover(self) -> None:
        """Makes the state usable after a failure between donating it and getting it back."""
        self._shielded(lambda: None)  # waits for any launch that Ctrl-C has left running
        if self.experts and any(x.is_deleted() for x in jax.tree.leaves(self.experts.bank)):
            raise RuntimeError("A failed step took the offloaded experts with it. Load them again.")
        if self._adapters:
            self._adapters.recover()
        try:
            jax.block_until_ready(self.state)
        except RuntimeError:
            for array in jax.tree.leaves(self.state):
                array.delete()  # there is no room for two states
            self.state = self.programs.blank_state(capacity=self._capacity)

    def propose(self, slots: np.ndarray, least_chance: np.ndarray) -> Array:
        """Launches the draft head on the fields of a `DraftPlan`, and returns all slots' drafts."""
        self._result = None  # the last step has been scored, and its streams may be large
        arrays = self._mesh_params, self.state, DraftPlan(slots, least_chance)
        self.state, drafts = self._run(self.programs.propose, *arrays)
        return drafts

    def look_up(self, ngrams: np.ndarray) -> None:
        """Finds Engram's rows for the next step, while the device is busy with the last one."""
        assert self.engram_tables
        self._lookups = self.engram_tables.rows(ngrams)

    def step(
        self,
        packed: np.ndarray,
        late_ngrams: Any,  # from `pack_late_ngrams`; or that call, if the backend takes late rows
        forced: list[Any] | None,  # from `pack_forced`, for a traced step
        bucket: int,
        upper_rows: int | None,
        adapters: np.ndarray | None = None,  # each row's slot
    ) -> tuple[StepOutput, Any]:
        """Launches a step. Returns its output and `StepResult.layers`, without waiting for them."""
        lookups, self._lookups = self._lookups, None
        choices = forced and [Choices(*layer) for layer in forced]
        self._result = None  # so that two steps' streams are never held at once
        inputs = StepInputs(packed, lookups, choices or None, adapters)

        def launch() -> StepResult:
            with self._adding_late_rows(lookups, late_ngrams):
                return self._step(inputs, bucket, upper_rows)

        result = self._shielded(launch)
        self._result = result._replace(expert_counts=None, layers=None, choices=None)
        output = StepOutput(result.tokens, result.expert_counts, result.choices)
        return output, result.layers

    def sample_held(
        self, packed: np.ndarray, masks: np.ndarray, rows: np.ndarray, bucket: int
    ) -> Array:
        """Samples a `HeldTile` of the last step, and returns all that step's tokens so far."""
        assert self._result
        streams, _, taps = self.programs.take_tile(self._result, rows)
        inputs = HeldInputs(packed, masks, streams, taps, self._result.tokens)
        arrays = self._mesh_params, self.state, inputs
        self.state, tokens = self._run(self.programs.sample_held, *arrays, bucket=bucket)
        self._result = self._result._replace(tokens=tokens)
        return tokens

    def score(
        self, rows_to_score: np.ndarray, processed: bool, whole_rows: bool
    ) -> tuple[Ranking, Array | None]:
        """Scores a tile of the last step's rows from each replica.

        `rows_to_score` is from `pack_rows_to_score`. With `processed`, the sampling options are
        applied to the logits first. With `whole_rows`, the log-probabilities of the whole
        vocabulary are returned too.
        """
        programs = self.programs
        *tile, _ = programs.take_tile(self._result, rows_to_score)
        if processed:
            assert self._result
            arrays = self.state, *tile, self._result.tokens, rows_to_score
            scoring = programs.score_processed, self._mesh_params, *arrays
        else:
            scoring = programs.score, self._mesh_params, *tile
        ranking, logprobs = self._run(*scoring)
        return ranking, self._run(programs.from_replicas, logprobs) if whole_rows else None

    def set_rules(self, replica: int, slot: int, *slot_rules: Any) -> None:
        rules = self.programs.set_rules(self.state.rules, replica, slot, TokenRules(*slot_rules))
        self.state = self.state.replace(rules=rules)

    def write_adapter(self, slot: int, leaves: dict[str, list[np.ndarray]]) -> None:
        assert self._adapters
        self._adapters.write(slot, leaves)

    def resume(self, replica: int, slot: int, slot_tables: np.ndarray, length: int) -> None:
        """Starts a slot from the cached pages in `slot_tables`, which hold `length` tokens."""
        cache = self.state.pools, self.state.tables
        pools, tables = self.programs.resume(*cache, replica, slot, slot_tables, length)
        self.state = self.state.replace(pools=pools, tables=tables)

    def read_pages(self, replica: int, lifetime: str, pages: np.ndarray) -> Array:
        kind = Lifetime[lifetime]
        return self._run(self.programs.read_pages[kind], self._pools(kind), replica, pages)

    def write_pages(
        self, replica: int, lifetime: str, pages: np.ndarray, words: np.ndarray
    ) -> None:
        kind = Lifetime[lifetime]
        written = self.programs.write_pages[kind](self._pools(kind), replica, pages, words)
        self.state = self.state.replace(pools=self.state.pools | written)

    def stage_update(self, weights: str | Params | Mapping[str, Any]) -> None:
        """Reads and checks a checkpoint, a trainer's parameters or tensors, for `end_update`."""
        source: Any = weights
        settings, config = self.settings, self.model.config
        if isinstance(weights, str):
            source = open_checkpoint(
                weights,
                hf_overrides=settings.hf_overrides,
                speculation=settings.speculation,
                revision=settings.revision if weights == settings.model else None,
                generation_config="vllm",  # the defaults for sampling stay those of the start
            )
            check_same_tokenizer(source.folder, config.tokenizer_digest, settings.tokenizer)
        room = available_host_bytes()
        swap = stage_update(source, config, self.params, self.model.dtype, self.experts, room)
        by_name = self._lost and isinstance(source, Mapping)
        still_lost = self._lost - tensor_names(source, config) if by_name else set()
        self._staged = swap, stage_tables(source, config, self.engram_tables), still_lost

    def end_update(self, apply: bool) -> None:
        """Swaps in the staged weights if `apply` is true, and otherwise discards them."""
        staged, self._staged = self._staged, None
        if staged and apply:
            swap, self.engram_tables, self._lost = staged
            self.params = self.model.backend.repack(swap(self.params))

    @property
    def _weights(self) -> Weights:
        return self.params, self.experts.bank if self.experts else None

    @_weights.setter
    def _weights(self, weights: Any) -> None:
        self.params, bank = weights
        if self.experts:
            self.experts.bank = bank

    @property
    def _mesh_params(self) -> Params:
        return mesh_part(self.params, self.model.layout)

    @property
    def _step_params(self) -> Params:
        return (
            self.params.replace(adapters=self._adapters.stacks) if self._adapters else self.params
        )

    @property
    def _state_with_bank(self) -> State:
        return self.state.replace(bank=self.experts and self.experts.bank)

    def _make_state(self) -> None:
        self.state = self._run(self.programs.blank_state, capacity=self._capacity)
        if self._adapters:
            self._adapters.allocate()
        self._allocator_gaps = [jax_setup.leave_a_gap(device) for device in self.mesh.local_devices]

    def _signatures(self) -> Signatures:
        arrays = self._step_params, self._state_with_bank
        return Signatures(self.programs, self.model, self.mesh, self._capacity, *arrays)

    def _adding_late_rows(self, lookups: Any, late_ngrams: Any) -> AbstractContextManager[None]:
        """Completes a step's Engram rows: at once, or during a launch within the returned block."""
        if not (tables := self.engram_tables):
            return nullcontext()

        def look_up(rows: np.ndarray, ngrams: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return rows, tables.rows(ngrams)

        if callable(late_ngrams):
            (device,) = self.mesh.local_devices
            return gpu_late.providing(device.local_hardware_id, lambda: look_up(*late_ngrams()))
        rows, words = look_up(*late_ngrams)
        lookups[rows] = words
        return nullcontext()

    def _step(self, inputs: StepInputs, bucket: int, upper_rows: int | None) -> StepResult:
        arrays = self._step_params, self._state_with_bank, inputs
        state, result = self._run(self.programs.step, *arrays, bucket=bucket, upper_rows=upper_rows)
        if self.experts:
            self.experts.bank = state.bank
        self.state = state.replace(bank=None)
        return result

    def _shielded(self, launch: Callable[[], R]) -> R:
        """Calls `launch` so that Ctrl-C cannot fall between donating the bank and its return.

        Python interrupts only its main thread, so `launch` runs on another. Only the expert bank
        needs this: the rest of the state can be made afresh.
        """
        if self.experts and threading.current_thread() is threading.main_thread():
            return self._launcher.submit(launch).result()
        return launch()

    def _run(self, program: Any, *arrays: Any, **static: Any) -> Any:
        """Runs a program that has collectives. On several hosts, all compile it first."""
        if not self.compile_together:
            return program(*arrays, **static)
        # The first collective fails if a host is 30 s late.
        varying = [array for array in arrays if not isinstance(array, Params | State)]
        shapes = tuple(getattr(array, "shape", ()) for array in jax.tree.leaves(varying))
        if (key := (program, shapes, *static.values())) not in self._compiled:
            self.compile_together(lambda: program.lower(*arrays, **static).compile())
            self._compiled.add(key)
        result = program(*arrays, **static)
        # A CPU runs independent programs in parallel, and between hosts their messages would mix.
        on_cpu = self.mesh.devices.flat[0].platform == "cpu"
        return jax_setup.poll_until_ready(result) if on_cpu else result

    def _pools(self, lifetime: Lifetime) -> Pools:
        specs = self.model.pools
        return {name: x for name, x in self.state.pools.items() if specs[name].lifetime is lifetime}
