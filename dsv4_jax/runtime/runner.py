"""Turns chunks into arrays for the workers, launches their step, and reads the results later."""

import dataclasses
import functools
import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dsv4_jax.cache.pages import PAGED, TILE_PAGES, Lifetime
from dsv4_jax.cache.pools import unit_bytes
from dsv4_jax.checkpoint.arrays import to_numpy
from dsv4_jax.runtime import jax_setup
from dsv4_jax.runtime.device import ChunkResult, Device
from dsv4_jax.runtime.hosts import Hosts
from dsv4_jax.runtime.ngrams import InFlight, pack_ngrams
from dsv4_jax.runtime.packing import pack_plan, pack_tables
from dsv4_jax.runtime.recording import TracedOutputs, pack_forced, record, recordings_of
from dsv4_jax.runtime.scoring import RowsToScore, Tile, pack_rows_to_score, rows_by_tile
from dsv4_jax.runtime.worker import StepOutput, Worker
from dsv4_jax.sampling.controls import token_rules
from dsv4_jax.scheduler.capacity import Capacity
from dsv4_jax.scheduler.sequence import NO_TOKEN, Chunk

MASK_TILE = 16  # masks in one transfer


class Launched(NamedTuple):
    """Stands for a step that may still be running, and implements `LaunchedStep`."""

    chunks: list[list[Chunk]]  # by replica
    bucket: int
    tokens: InFlight
    read_counts: Callable[[], list[int]]
    tiles: list[Tile]
    seen: Callable[[], TracedOutputs] | None = None  # waits for a traced step's outputs

    def expert_counts(self) -> list[int]:
        return self.read_counts()

    def results(self) -> Iterator[ChunkResult]:
        """Waits for the device, records any traces, and yields each chunk's result."""
        tokens, _ = self.tokens()
        scores = {key: score for tile in self.tiles for key, score in tile.scores()}
        if self.seen:
            record(self.chunks, self.bucket, self.seen())
        for replica, chunks in enumerate(self.chunks):
            row = 0
            for chunk in chunks:
                prompt_scores = [
                    scores[replica, row + position - chunk.start] for position in chunk.scored
                ]
                sampled_scores = [
                    scores.get((replica, row + offset)) for offset in chunk.sampled_rows
                ]
                new_tokens = [token for token in tokens[replica][chunk.slot] if token != NO_TOKEN]
                yield ChunkResult(chunk, new_tokens, prompt_scores, sampled_scores)
                row += len(chunk.tokens)


class Runner:
    """Implements `Device` on the workers of one or more hosts."""

    @jax_setup.explain_out_of_memory()
    def __init__(self, hosts: Hosts, capacity: Capacity) -> None:
        self.hosts, self.model, self._capacity = hosts, hosts.worker.model, capacity
        specs = self.model.pools
        self.config, self.window = self.model.config, self.model.config.window
        self.page_bytes = {lifetime: unit_bytes(specs, lifetime) for lifetime in PAGED}
        self._in_flight: InFlight = lambda: ([], [])
        hosts.run(Worker.allocate, dataclasses.asdict(capacity))

    def compile_steps(self, buckets: Sequence[int]) -> None:
        self.hosts.ask(Worker.compile_steps, list(buckets))

    def compile_everything(self) -> None:
        self.hosts.ask(Worker.compile_everything)

    @jax_setup.explain_out_of_memory()
    def launch(self, chunks: list[list[Chunk]], bucket: int) -> Launched:
        vocab_size = self.model.config.vocab_size
        plans = [
            pack_plan(replica_chunks, bucket, self._capacity, vocab_size)
            for replica_chunks in chunks
        ]
        every_chunk = [chunk for replica_chunks in chunks for chunk in replica_chunks]
        for chunk in every_chunk:
            self._admit(chunk)
        self._send_masks(every_chunk)
        output, read_traced = self._step(chunks, np.concatenate(plans), bucket)
        self._in_flight, counts = self._read(output)
        tiles = [self._score(to_score) for to_score in rows_by_tile(chunks)]
        return Launched(chunks, bucket, self._in_flight, counts, tiles, read_traced)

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
        return hashlib.sha256(b"".join(self.hosts.ask(Worker.numerics))).digest()

    def stage_update(self, weights: str | os.PathLike[str] | Mapping[str, Any]) -> None:
        source = os.fspath(weights) if isinstance(weights, str | os.PathLike) else to_numpy(weights)
        try:
            self.hosts.ask(Worker.stage_update, source)
        except ValueError:
            self.hosts.run(Worker.end_update, False)
            raise

    def apply_update(self) -> None:
        self.hosts.ask(Worker.end_update, True)

    def check_health(self) -> None:
        self.hosts.check()

    def recover(self) -> None:
        self.hosts.run(Worker.recover)

    def close(self) -> None:
        self.hosts.close()

    def _step(
        self, chunks: list[list[Chunk]], plans: np.ndarray, bucket: int
    ) -> tuple[StepOutput, Callable[[], TracedOutputs] | None]:
        """Launches a step. If it is traced, also returns what waits for its traced outputs."""
        hosts, engram = self.hosts, self.model.config.engram
        ngrams = pack_ngrams(chunks, bucket, engram.longest, self._in_flight) if engram else None
        if not (recordings := recordings_of(chunks)):
            upper_rows = self._upper_rows(chunks, bucket)
            return hosts.run(Worker.step, plans, ngrams, bucket, upper_rows), None
        forced = pack_forced(self.model.config, chunks, bucket)
        output, (choices, streams) = hosts.run(Worker.traced_step, plans, ngrams, bucket, forced)
        wants_streams = any(
            recording.kept and recording.kept.hidden_states for recording in recordings
        )
        return output, hosts.to_host((choices, streams if wants_streams else []))

    def _upper_rows(self, chunks: list[list[Chunk]], bucket: int) -> int | None:
        """Returns the smallest upper-layer bucket that holds the rows, or None for all rows."""

        def holds_all(rows: int) -> bool:
            return all(
                sum(len(c.tokens) - c.skipped for c in replica_chunks) <= rows
                for replica_chunks in chunks
            )

        return next(
            rows for rows in self._capacity.upper_row_counts(bucket) if not rows or holds_all(rows)
        )

    def _read(self, output: StepOutput) -> tuple[InFlight, Callable[[], list[int]]]:
        """Starts to copy a step's output. Returns waiters for its tokens and expert counts."""
        wait = functools.cache(jax_setup.explain_out_of_memory()(self.hosts.to_host(output)))
        shape = self._capacity.replicas, self._capacity.slots, -1

        @functools.cache
        def by_slot() -> tuple[Any, Any]:
            tokens, drafts, _ = wait()
            drafted = [] if drafts is None else drafts.reshape(shape).tolist()
            return tokens.reshape(shape).tolist(), drafted

        def counts() -> list[int]:
            return [0, 0] if output.expert_counts is None else wait().expert_counts[0].tolist()

        return by_slot, counts

    def _admit(self, chunk: Chunk) -> None:
        """Sends a newly admitted sequence's cached pages and token rules to its slot."""
        if not chunk.admitted:
            return
        sequence, vocab_size = chunk.sequence, self.model.config.vocab_size
        if chunk.start:
            tables = pack_tables(chunk.admitted, self._capacity)
            self.hosts.run(Worker.resume, sequence.replica, chunk.slot, tables, chunk.start)
        if sequence.lists:
            prompt = sequence.tokens.head
            rules: Any = token_rules(sequence.lists, prompt, sequence.output, vocab_size)
            self.hosts.run(Worker.set_rules, sequence.replica, chunk.slot, *rules)

    def _send_masks(self, chunks: list[Chunk]) -> None:
        guided = [
            ((chunk.sequence.replica, chunk.slot), chunk.sequence.mask)
            for chunk in chunks
            if chunk.samples and chunk.sequence.masked
        ]
        for start in range(0, len(guided), MASK_TILE):
            targets, masks = zip(*guided[start : start + MASK_TILE], strict=True)
            tile = _tile(MASK_TILE, targets, np.int32), _tile(MASK_TILE, masks, np.uint32)
            self.hosts.run(Worker.set_masks, *tile)

    def _score(self, to_score: RowsToScore) -> Tile:
        processed = any(entry.processed for entry in to_score.values())
        whole_rows = any(entry.needs_whole_row for entry in to_score.values())
        packed = pack_rows_to_score(to_score, self._capacity.replicas)
        ranking, logprobs = self.hosts.run(Worker.score, packed, processed, whole_rows)
        # Whole rows are waited for here: left on the device, a long prompt's would not fit.
        rows = self.hosts.to_host(logprobs)() if whole_rows else None
        return Tile(to_score, self.hosts.to_host(ranking), rows)


def worker_of(device: Device) -> Worker:
    """Returns this process's worker, for benchmarks that read its arrays."""
    assert isinstance(device, Runner)
    return device.hosts.worker


def _tile(size: int, items: Sequence[Any], dtype: type) -> np.ndarray:
    """Pads `items` to `size` with the last one: copying a page or a mask twice does no harm."""
    return np.array([*items, *[items[-1]] * (size - len(items))], dtype)
