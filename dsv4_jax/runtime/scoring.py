"""Asks the device for a step's log-probabilities, a tile of rows at a time."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from dsv4_jax.sampling.logprobs import TOP_TOKENS, Ranking
from dsv4_jax.sampling.params import PROCESSED, WHOLE_VOCABULARY
from dsv4_jax.scheduler.sequence import LAST_SAMPLED, Chunk
from dsv4_jax.step.plan import SCORE_ROWS


class RowScore(NamedTuple):
    """Holds one row of a `Ranking`, on the host."""

    logprob: float
    rank: int
    top_tokens: list[int]
    top_logprobs: list[float]
    whole_row: np.ndarray | None  # [V], if the top tokens are too few


class RowToScore(NamedTuple):
    """Names a row of a step, and the next token whose log-probability is wanted there."""

    replica: int
    row: int
    slot: int
    token: int
    wanted: int  # as `SamplingParams.logprobs`
    processed: bool = False

    @property
    def needs_whole_row(self) -> bool:
        return self.wanted == WHOLE_VOCABULARY or self.wanted > TOP_TOKENS


# Keyed by index in a tile, in which each replica has SCORE_ROWS rows.
RowsToScore = dict[int, RowToScore]


class Tile:
    """Stands for a tile of rows that the device may still be scoring."""

    def __init__(
        self, to_score: RowsToScore, ranking: Callable[[], Ranking], logprobs: np.ndarray | None
    ) -> None:
        self._rows_to_score, self._ranking = to_score, ranking
        self._whole_rows = {
            index: logprobs[index].copy()
            for index, row in to_score.items()
            if logprobs is not None and row.needs_whole_row
        }

    def scores(self) -> Iterator[tuple[tuple[int, int], RowScore]]:
        """Waits for the device, and yields each score keyed by its replica and row."""
        rankings = list(zip(*(array.tolist() for array in self._ranking()), strict=True))
        for index, row in self._rows_to_score.items():
            score = RowScore._make([*rankings[index], self._whole_rows.get(index)])
            yield (row.replica, row.row), score


def rows_by_tile(chunks: list[list[Chunk]]) -> Iterator[RowsToScore]:
    """Groups a step's rows to score into tiles, each either all raw or all processed."""
    by_replica = [
        list(_rows_to_score(replica, replica_chunks))
        for replica, replica_chunks in enumerate(chunks)
    ]
    for processed in (False, True):
        alike = [[row for row in to_score if row.processed == processed] for to_score in by_replica]
        for start in range(0, max(map(len, alike)), SCORE_ROWS):
            yield {
                row.replica * SCORE_ROWS + index: row
                for to_score in alike
                for index, row in enumerate(to_score[start : start + SCORE_ROWS])
            }


def pack_rows_to_score(to_score: RowsToScore, replicas: int) -> np.ndarray:
    """Packs a tile into int32 [replicas * SCORE_ROWS, 3]: row, slot, token."""
    packed = np.zeros((replicas * SCORE_ROWS, 3), np.int32)
    packed[list(to_score)] = [(entry.row, entry.slot, entry.token) for entry in to_score.values()]
    return packed


def _rows_to_score(replica: int, chunks: list[Chunk]) -> Iterator[RowToScore]:
    first_row = 0
    for chunk in chunks:
        tokens, params = chunk.sequence.tokens, chunk.sequence.params
        for position in chunk.scored:
            row = first_row + position - chunk.start
            yield RowToScore(
                replica, row, chunk.slot, tokens[position + 1], params.prompt_logprobs or 0
            )
        if params.logprobs is not None:
            options = params.logprobs, params.logprobs_mode == PROCESSED
            for depth, row in enumerate(chunk.sampled_rows):
                yield RowToScore(
                    replica, first_row + row, chunk.slot, LAST_SAMPLED - depth, *options
                )
        first_row += len(chunk.tokens)
