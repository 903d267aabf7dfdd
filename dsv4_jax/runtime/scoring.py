"""Asks the device for a step's log-probabilities, a tile of rows at a time."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from dsv4_jax.runtime.fit.capacity import SCORE_ROWS
from dsv4_jax.sampling.logprobs import TOP_TOKENS, Ranking
from dsv4_jax.sampling.params import PROCESSED, WHOLE_VOCABULARY
from dsv4_jax.scheduler.sequence import LAST_SAMPLED, Chunk


class RowScore(NamedTuple):
    """One row of a `Ranking`, on the host."""

    logprob: float
    rank: int
    top_tokens: list[int]
    top_logprobs: list[float]
    whole_row: np.ndarray | None  # [V], if the top tokens are too few


class Pick(NamedTuple):
    """A row to score."""

    replica: int
    row: int
    slot: int
    token: int
    wanted: int  # as `SamplingParams.logprobs`
    processed: bool = False

    @property
    def needs_whole_row(self) -> bool:
        return self.wanted == WHOLE_VOCABULARY or self.wanted > TOP_TOKENS


Picks = dict[int, Pick]  # by their place in a tile, of which each replica has SCORE_ROWS


class Tile:
    """Picks that the device may still be scoring."""

    def __init__(
        self, picks: Picks, ranking: Callable[[], Ranking], logprobs: np.ndarray | None
    ) -> None:
        self._picks, self._ranking = picks, ranking
        self._whole_rows = {
            place: logprobs[place].copy()
            for place, pick in picks.items()
            if logprobs is not None and pick.needs_whole_row
        }

    def scores(self) -> Iterator[tuple[tuple[int, int], RowScore]]:
        """By replica and row."""
        rows = list(zip(*(array.tolist() for array in self._ranking()), strict=True))
        for place, pick in self._picks.items():
            score = RowScore._make([*rows[place], self._whole_rows.get(place)])
            yield (pick.replica, pick.row), score


def picks_by_tile(chunks: list[list[Chunk]]) -> Iterator[Picks]:
    """A tile is all raw or all processed."""
    by_replica = [list(_picks(replica, own)) for replica, own in enumerate(chunks)]
    for processed in (False, True):
        alike = [[pick for pick in picks if pick.processed == processed] for picks in by_replica]
        for start in range(0, max(map(len, alike)), SCORE_ROWS):
            yield {
                pick.replica * SCORE_ROWS + index: pick
                for picks in alike
                for index, pick in enumerate(picks[start : start + SCORE_ROWS])
            }


def pack_picks(picks: Picks, replicas: int) -> np.ndarray:
    """int32 [replicas * SCORE_ROWS, 3]: row, slot, token."""
    packed = np.zeros((replicas * SCORE_ROWS, 3), np.int32)
    packed[list(picks)] = [(pick.row, pick.slot, pick.token) for pick in picks.values()]
    return packed


def _picks(replica: int, chunks: list[Chunk]) -> Iterator[Pick]:
    first_row = 0
    for chunk in chunks:
        tokens, params = chunk.sequence.tokens, chunk.sequence.params
        for position in chunk.scored:
            row = first_row + position - chunk.start
            yield Pick(replica, row, chunk.slot, tokens[position + 1], params.prompt_logprobs or 0)
        if params.logprobs is not None:
            how = params.logprobs, params.logprobs_mode == PROCESSED
            for depth, row in enumerate(chunk.sampled_rows):
                yield Pick(replica, first_row + row, chunk.slot, LAST_SAMPLED - depth, *how)
        first_row += len(chunk.tokens)
