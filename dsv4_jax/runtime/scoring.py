"""Asks the device for a step's log-probabilities, a tile of rows at a time."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from dsv4_jax.runtime.device import Batch, RowScore
from dsv4_jax.sampling.logprobs import TOP_TOKENS, Ranking
from dsv4_jax.sampling.params import PROCESSED, WHOLE_VOCABULARY
from dsv4_jax.scheduler.sequence import LAST_SAMPLED
from dsv4_jax.step.plan import SCORE_ROWS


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
        wanted = (index for index, row in to_score.items() if row.needs_whole_row)
        self._whole_rows = {} if logprobs is None else {i: logprobs[i].copy() for i in wanted}

    def scores(self) -> Iterator[tuple[tuple[int, int], RowScore]]:
        """Waits for the device, and yields each score keyed by its replica and row."""
        rankings = list(zip(*(array.tolist() for array in self._ranking()), strict=True))
        for index, row in self._rows_to_score.items():
            score = RowScore._make([*rankings[index], self._whole_rows.get(index)])
            yield (row.replica, row.row), score


def rows_by_tile(batch: Batch) -> Iterable[RowsToScore]:
    """Groups a step's rows to score into tiles, each either all raw or all processed."""
    tiles: dict[tuple[bool, int], RowsToScore] = {}
    placed = Counter[tuple[bool, int]]()
    for row in _rows_to_score(batch):
        number, index = divmod(placed[row.processed, row.replica], SCORE_ROWS)
        placed[row.processed, row.replica] += 1
        tiles.setdefault((row.processed, number), {})[row.replica * SCORE_ROWS + index] = row
    return tiles.values()


def pack_rows_to_score(to_score: RowsToScore, replicas: int) -> np.ndarray:
    """Packs a tile into int32 [replicas * SCORE_ROWS, 3]: row, slot, token."""
    packed = np.zeros((replicas * SCORE_ROWS, 3), np.int32)
    packed[list(to_score)] = [(entry.row, entry.slot, entry.token) for entry in to_score.values()]
    return packed


def _rows_to_score(batch: Batch) -> Iterator[RowToScore]:
    for replica, first, chunk, inputs in batch.spans():
        params = inputs.params
        for position in chunk.scored:
            row, token = first + position - chunk.start, chunk.sequence.tokens[position + 1]
            yield RowToScore(replica, row, chunk.slot, token, params.prompt_logprobs or 0)
        if params.logprobs is not None:
            options = params.logprobs, params.logprobs_mode == PROCESSED
            for depth, row in enumerate(chunk.sampled_rows):
                yield RowToScore(replica, first + row, chunk.slot, LAST_SAMPLED - depth, *options)
