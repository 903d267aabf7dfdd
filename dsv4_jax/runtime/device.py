"""Defines what the engine needs of the devices that run its steps."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.model.params import Params
from dsv4_jax.outputs import Trace
from dsv4_jax.runtime.adapters import PackedAdapter
from dsv4_jax.sampling.controls import TokenLists
from dsv4_jax.sampling.params import SamplingParams
from dsv4_jax.scheduler.sequence import Chunk, Sequence
from dsv4_jax.tiers.transfers import PageCopier


@dataclass
class SequenceInputs:
    """Holds what the device needs of a sequence, and the scheduler does not."""

    params: SamplingParams
    seed: int
    choice: int  # its index in the request
    lists: TokenLists | None  # None if the sampler needs no rules
    masks: list[np.ndarray]  # for its next token, then to follow each draft; empty until made
    replay: Trace | None  # the experts and picks to force
    trace: Trace | None  # the trace to return, filled in as steps come back
    adapter: PackedAdapter | None = None


class Batch(NamedTuple):
    """Describes one step: the scheduler's chunks, and the inputs of their sequences."""

    chunks: list[list[Chunk]]  # by replica
    bucket: int  # the rows to which each replica's chunks are padded
    inputs: Mapping[Sequence, SequenceInputs]
    least_chance: float = 0.0  # a head with confidences drops the drafts that are less likely

    def spans(self) -> Iterator[tuple[int, int, Chunk, SequenceInputs]]:
        """Yields each chunk's replica, its first row there, the chunk, and its inputs."""
        for replica, chunks in enumerate(self.chunks):
            row = 0
            for chunk in chunks:
                yield replica, row, chunk, self.inputs[chunk.sequence]
                row += len(chunk.tokens)


class RowScore(NamedTuple):
    """Holds one row of a `Ranking`, on the host."""

    logprob: float
    rank: int
    top_tokens: list[int]
    top_logprobs: list[float]
    whole_row: np.ndarray | None  # [V], if the top tokens are too few


class ChunkResult(NamedTuple):
    """Holds what a step produced for one chunk."""

    chunk: Chunk
    tokens: list[int]  # the new tokens. The last is FAILED if the model gave NaN
    prompt_scores: list[RowScore]  # one for each of `chunk.scored`
    scores: list[RowScore | None]  # one for each of `chunk.sampled_rows`
    choices: np.ndarray | None = None  # int32 [the chunk's rows, columns], if steps return any


class LaunchedStep(Protocol):
    """Stands for a step that may still be running."""

    def is_done(self) -> bool:
        """Returns whether the device has got through the step, without waiting."""

    def drafts(self, chunk: Chunk) -> list[int]:
        """Waits for the draft head, which runs before the step, and returns a chunk's drafts."""

    def results(self) -> Iterable[ChunkResult]:
        """Waits for the step, and returns a result for each chunk, replica after replica."""

    def expert_counts(self) -> list[int]:
        """Waits for the step, and returns its hits and misses in the cache of offloaded experts."""


class Device(PageCopier, Protocol):
    """Runs steps and page copies in the order in which they are asked for.

    `Runner` does so on a JAX mesh. Tests do so in NumPy, and so compile nothing.
    """

    @property
    def config(self) -> ModelConfig:
        """Returns the model's architecture."""

    def launch(self, batch: Batch) -> LaunchedStep:
        """Starts a step, and does not wait for it.

        If it has any held chunk, `sample_held` must follow, before its results or another step.
        """

    def sample_held(self, launched: LaunchedStep) -> LaunchedStep:
        """Starts to sample the held chunks whose inputs now have masks. Others yield no token."""

    def compile_steps(self, buckets: Iterable[int]) -> None:
        """Compiles these buckets' steps in parallel, ahead of their first use."""

    def compile_everything(self) -> None:
        """Compiles every step and the scoring programs in parallel."""

    def numerics(self) -> bytes:
        """Returns a digest of all that a cached page depends on, apart from its tokens."""

    def stage_update(self, weights: str | os.PathLike[str] | Params | Mapping[str, Any]) -> None:
        """Reads and checks new weights. After a ValueError, the old ones still serve."""

    def apply_update(self) -> None:
        """Swaps in the weights that were staged."""

    def drop_update(self) -> None:
        """Lets go of the weights that were staged."""

    def sleep(self, keeps_weights: bool) -> None:
        """Frees the device's memory. The pools are lost, and so are the weights unless kept."""

    def wake_up(self, tag: str) -> None:
        """Takes back the memory of the "weights" or of the "kv_cache", which must be asleep."""

    def lost_tensors(self) -> tuple[int, list[str]]:
        """Counts the tensors that a sleep dropped and no update has brought, and names a few."""

    def check_health(self) -> None:
        """Raises ConnectionError if a host has been lost. Any thread may call it."""

    def recover(self) -> None:
        """Makes the device usable again after a step has failed or was interrupted."""

    def close(self) -> None:
        """Lets go of the weights, the pools and the programs."""
