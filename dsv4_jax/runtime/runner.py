"""Turns chunks into arrays for the workers, launches their step, and reads the results later."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dsv4_jax.cache.pages import PAGED, TILE_PAGES, Lifetime
from dsv4_jax.cache.pools import unit_bytes
from dsv4_jax.checkpoint.update import to_numpy
from dsv4_jax.model.params import Params
from dsv4_jax.runtime import jax_setup
from dsv4_jax.runtime.adapters import PackedAdapter, SlotTable
from dsv4_jax.runtime.device import Batch, ChunkResult, Device, LaunchedStep
from dsv4_jax.runtime.hosts import Hosts
from dsv4_jax.runtime.numerics import describe_installation, numerics_digest
from dsv4_jax.runtime.packing import (
    DraftsOf,
    HostOutput,
    pack_draft_plan,
    pack_held,
    pack_known_ngrams,
    pack_late_ngrams,
    pack_plan,
    pack_tables,
)
from dsv4_jax.runtime.recording import TracedOutputs, pack_forced, record
from dsv4_jax.runtime.scoring import RowsToScore, Tile, pack_rows_to_score, rows_by_tile
from dsv4_jax.runtime.worker import StepOutput, Worker
from dsv4_jax.sampling.controls import token_rules
from dsv4_jax.scheduler.capacity import Capacity
from dsv4_jax.scheduler.sequence import NO_TOKEN, Chunk


class Launched(NamedTuple):
    """Stands for a step that may still be running, and implements `LaunchedStep`."""

    batch: Batch
    drafts_of: DraftsOf
    output: StepOutput
    read_output: Callable[[], HostOutput]
    read_traced: Callable[[], TracedOutputs] | None
    tiles: list[Tile]

    def is_done(self) -> bool:
        return self.output.tokens.is_ready()  # type: ignore[attr-defined]

    def drafts(self, chunk: Chunk) -> list[int]:
        return self.drafts_of(chunk)

    def expert_counts(self) -> list[int]:
        return self.read_output().expert_counts

    def results(self) -> Iterator[ChunkResult]:
        """Waits for the device, records any traces, and yields each chunk's result."""
        tokens, choices = self.read_output().tokens, self.read_output().choices
        scores = {key: score for tile in self.tiles for key, score in tile.scores()}
        if self.read_traced:
            record(self.batch, self.read_traced())
        for replica, row, chunk, _ in self.batch.spans():
            new_tokens = [token for token in tokens[replica][chunk.slot] if token != NO_TOKEN]
            prompt_scores = [scores[replica, row + at - chunk.start] for at in chunk.scored]
            sampled_scores = [scores.get((replica, row + at)) for at in chunk.sampled_rows]
            first = replica * self.batch.bucket + row
            chosen = None if choices is None else choices[first : first + len(chunk.tokens)]
            yield ChunkResult(chunk, new_tokens, prompt_scores, sampled_scores, chosen)


class Runner:
    """Implements `Device` on the workers of one or more hosts."""

    @jax_setup.explain_out_of_memory()
    def __init__(self, hosts: Hosts, capacity: Capacity) -> None:
        self.hosts, self.model, self._capacity = hosts, hosts.worker.model, capacity
        self.config, self.window = self.model.config, self.model.config.window
        self.page_bytes = {kind: unit_bytes(self.model.whole_pools, kind) for kind in PAGED}
        self._read_latest: Callable[[], HostOutput] = lambda: HostOutput([], [])
        self._adapter_slots = SlotTable(capacity.adapters)
        hosts.run(Worker.allocate, dataclasses.asdict(capacity))

    def compile_steps(self, buckets: Iterable[int]) -> None:
        self.hosts.ask(Worker.compile_steps, list(buckets))

    def compile_everything(self) -> None:
        self.hosts.ask(Worker.compile_everything)

    @jax_setup.explain_out_of_memory()
    def launch(self, batch: Batch) -> Launched:
        replicas, vocab_size = range(len(batch.chunks)), self.config.vocab_size
        plans = [pack_plan(batch, replica, self._capacity, vocab_size) for replica in replicas]
        self._admit(batch)
        drafts_of = self._propose(batch)
        output, read_traced = self._step(batch, np.concatenate(plans), drafts_of)
        self._read_latest = self._read(output)
        holds_rows = any(chunk.held for chunks in batch.chunks for chunk in chunks)
        tiles = [] if holds_rows else [*map(self._score, rows_by_tile(batch))]
        return Launched(batch, drafts_of, output, self._read_latest, read_traced, tiles)

    @jax_setup.explain_out_of_memory()
    def sample_held(self, launched: LaunchedStep) -> Launched:
        assert isinstance(launched, Launched)
        batch, output = launched.batch, launched.output
        for tile in pack_held(batch, self._capacity, self.config.vocab_size):
            output = output._replace(tokens=self.hosts.run(Worker.sample_held, *tile))
        self._read_latest = self._read(output)
        tiles = [*map(self._score, rows_by_tile(batch))]
        return launched._replace(output=output, read_output=self._read_latest, tiles=tiles)

    def read_pages(
        self, replica: int, lifetime: Lifetime, pages: list[int]
    ) -> Callable[[], np.ndarray]:
        """Starts to copy `pages` to the host, and returns a function that waits for them.

        That gives uint32 [a tile of pages, words], of which the first rows are `pages`.
        """
        if not self.page_bytes[lifetime]:  # a model may keep no entries
            return lambda: np.zeros((len(pages), 0), np.uint32)
        tile = _tile(TILE_PAGES[lifetime], pages, np.int32)
        return self.hosts.to_host(self.hosts.run(Worker.read_pages, replica, lifetime.name, tile))

    def write_pages(
        self, replica: int, lifetime: Lifetime, pages: list[int], words: list[np.ndarray]
    ) -> None:
        size = TILE_PAGES[lifetime]
        tile = _tile(size, pages, np.int32), _tile(size, words, np.uint32)
        self.hosts.run(Worker.write_pages, replica, lifetime.name, *tile)

    def numerics(self) -> bytes:
        return numerics_digest(self.hosts.ask(Worker.numerics))

    def stage_update(self, weights: str | os.PathLike[str] | Params | Mapping[str, Any]) -> None:
        source: Any = weights
        if isinstance(weights, str | os.PathLike):
            source = os.fspath(weights)
        elif not isinstance(weights, Params) or self.hosts.worker.settings.nnodes > 1:
            source = to_numpy(weights)  # other processes are sent plain values
        try:
            self.hosts.ask(Worker.stage_update, source)
        except ValueError:
            self.drop_update()
            raise

    def apply_update(self) -> None:
        self.hosts.ask(Worker.end_update, True)

    def drop_update(self) -> None:
        self.hosts.run(Worker.end_update, False)

    def sleep(self, keeps_weights: bool) -> None:
        if keeps_weights:  # apart, so that no host sleeps if another cannot
            self.hosts.ask(Worker.check_room_to_sleep)
        self._adapter_slots.clear()
        self.hosts.ask(Worker.sleep, keeps_weights)

    def wake_up(self, tag: str) -> None:
        self.hosts.ask(Worker.wake_up, tag)

    def lost_tensors(self) -> tuple[int, list[str]]:
        return self.hosts.worker.lost_tensors()

    def check_health(self) -> None:
        self.hosts.check()

    def recover(self) -> None:
        self._adapter_slots.clear()
        self.hosts.run(Worker.recover)

    def close(self) -> None:
        self.hosts.close()

    def _propose(self, batch: Batch) -> DraftsOf:
        """Launches the draft head, if the step verifies any drafts."""
        if not (self._capacity.drafts and (plan := pack_draft_plan(batch, self._capacity))):
            return lambda chunk: []
        read = functools.cache(self.hosts.to_host(self.hosts.run(Worker.propose, *plan)))

        def drafts_of(chunk: Chunk) -> list[int]:
            row = chunk.sequence.replica * self._capacity.slots + chunk.slot
            return read()[row, : chunk.drafts].tolist()

        return drafts_of

    def _step(
        self, batch: Batch, plans: np.ndarray, drafts_of: DraftsOf
    ) -> tuple[StepOutput, Callable[[], TracedOutputs] | None]:
        """Launches a step. If it is traced, also returns what waits for its traced outputs."""
        hosts, bucket, ngrams = self.hosts, batch.bucket, None
        adapters = self._place_adapters(batch) if self._capacity.adapters else None
        if engram := self.config.engram:
            hosts.run(Worker.look_up, pack_known_ngrams(batch, engram.longest))
            late = functools.partial(
                pack_late_ngrams, batch, engram.longest, self._read_latest, drafts_of
            )
            ngrams = late if self.model.backend.takes_late_rows(self.model.layout) else late()
        if not any(sequence.traced for sequence in batch.inputs):
            upper_rows = self._upper_rows(batch)
            return hosts.run(Worker.step, plans, ngrams, None, bucket, upper_rows, adapters)
        forced = pack_forced(self.config, batch)
        output, traced = hosts.run(Worker.step, plans, ngrams, forced, bucket, None, adapters)
        choices, streams = traced
        traces = (inputs.trace for inputs in batch.inputs.values())
        wants_streams = any(trace and trace.hidden_states for trace in traces)
        return output, hosts.to_host((choices, streams if wants_streams else []))

    def _place_adapters(self, batch: Batch) -> np.ndarray:
        """Puts a step's adapters into slots, and returns each row's slot, or -1."""

        def write(slot: int, adapter: PackedAdapter) -> None:
            self.hosts.run(Worker.write_adapter, slot, adapter.leaves)

        used = (inputs.adapter for inputs in batch.inputs.values() if inputs.adapter)
        slots = self._adapter_slots.place(used, write)
        by_row = np.full((len(batch.chunks), batch.bucket), -1, np.int32)
        for replica, row, chunk, inputs in batch.spans():
            if inputs.adapter:
                by_row[replica, row : row + len(chunk.tokens)] = slots[inputs.adapter.digest]
        return by_row.ravel()

    def _upper_rows(self, batch: Batch) -> int | None:
        """Returns the smallest upper-layer bucket that holds the rows, or None for all rows."""
        if not (sizes := list(filter(None, self._capacity.upper_row_counts(batch.bucket)))):
            return None
        needed = max(sum(len(c.tokens) - c.skipped for c in chunks) for chunks in batch.chunks)
        return next((rows for rows in sizes if rows >= needed), None)

    def _read(self, output: StepOutput) -> Callable[[], HostOutput]:
        """Starts to copy a step's output, and returns a function that waits for it."""
        wait = self.hosts.to_host(output)
        by_slot = self._capacity.replicas, self._capacity.slots, -1

        @functools.cache
        @jax_setup.explain_out_of_memory()
        def read() -> HostOutput:
            tokens, counts, choices = wait()
            return HostOutput(
                tokens.reshape(by_slot).tolist(),
                [0, 0] if counts is None else counts[0].tolist(),
                choices,
            )

        return read

    def _admit(self, batch: Batch) -> None:
        """Sends each newly admitted sequence's cached pages and token rules to its slot."""
        for replica, _, chunk, inputs in batch.spans():
            if chunk.admitted and chunk.start:
                tables = pack_tables(chunk.admitted, self._capacity)
                self.hosts.run(Worker.resume, replica, chunk.slot, tables, chunk.start)
            if chunk.admitted and inputs.lists:
                sequence, vocab_size = chunk.sequence, self.config.vocab_size
                prompt = sequence.tokens[: sequence.prompt_length]
                rules: Any = token_rules(inputs.lists, prompt, sequence.output, vocab_size)
                self.hosts.run(Worker.set_rules, replica, chunk.slot, *rules)

    def _score(self, to_score: RowsToScore) -> Tile:
        processed = any(entry.processed for entry in to_score.values())
        whole_rows = any(entry.needs_whole_row for entry in to_score.values())
        packed = pack_rows_to_score(to_score, self._capacity.replicas)
        ranking, logprobs = self.hosts.run(Worker.score, packed, processed, whole_rows)
        # Whole rows are waited for here: left on the device, a long prompt's would not fit.
        rows = self.hosts.to_host(logprobs)() if whole_rows else None
        return Tile(to_score, self.hosts.to_host(ranking), rows)


def worker_of(device: Device) -> Worker:
    """Returns this process's worker, for the benchmarks and trainers that read its arrays."""
    assert isinstance(device, Runner)
    return device.hosts.worker


def installation_of(device: Device) -> dict[str, str]:
    """Returns all that decides the device's results apart from its weights, by name."""
    worker = worker_of(device)
    return describe_installation(worker.model, worker.mesh.devices.flat[0], worker.settings.kernels)


def _tile(size: int, items: Sequence[Any], dtype: type) -> np.ndarray:
    """Pads `items` to `size` with the last one: copying a page twice does no harm."""
    return np.array([*items, *[items[-1]] * (size - len(items))], dtype)
