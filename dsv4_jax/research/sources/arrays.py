"""Builds scores for the sources that compute whole distributions on this host."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from dsv4_jax.outputs import ReplayArg, Score, Trace, TraceLevel, replays_for

Forward = tuple[np.ndarray, Trace]  # logits [T, V], and what was recorded on the way

ROWS_AT_ONCE = 256  # bounds the working copies, each as wide as the vocabulary


class LogitsSource(ABC):
    """Scores with a model that gives a whole sequence's logits."""

    def score(
        self,
        contexts: Sequence[Sequence[int]],
        continuations: Sequence[Sequence[int]],
        *,
        top_logprobs: int = 0,
        trace: TraceLevel = False,
        replay: ReplayArg = None,
    ) -> list[Score]:
        """Scores token ids as `LLM.score` does, one sequence at a time."""
        scores, forced = [], replays_for(replay, len(continuations))
        for context, continuation, choices in zip(contexts, continuations, forced, strict=True):
            logits, recorded = self._run([*context, *continuation], len(context), trace, choices)
            scores.append(score_of(logits, continuation, top_logprobs))
            scores[-1].trace = recorded if trace else None
        return scores

    @abstractmethod
    def _run(self, ids: list[int], start: int, level: TraceLevel, replay: Trace | None) -> Forward:
        """Returns the logits that predict `ids[start:]`, with the choices of `replay` forced."""


def check_ids(tokens: Sequence[int], vocab_size: int) -> None:
    if bad := [token for token in tokens if not 0 <= token < vocab_size]:
        raise ValueError(f"It holds the token id {bad[0]}; ids run from 0 to {vocab_size - 1}.")


def score_of(logits: np.ndarray, tokens: Sequence[int], top_logprobs: int) -> Score:
    """Scores `tokens` [T] by the `logits` [T, V] that predict them."""
    if not (logits < np.inf).all():
        raise FloatingPointError("The model gave NaN or infinity.")
    ids, parts = np.array(tokens, np.int32), []
    for start in range(0, len(ids), ROWS_AT_ONCE):
        rows = slice(start, start + ROWS_AT_ONCE)
        parts.append(_ranked(logits[rows], ids[rows], top_logprobs))
    logprobs, ranks, *best = map(np.concatenate, zip(*parts, strict=True))
    return Score(ids, logprobs, ranks, 0, *(best if top_logprobs else ()))


def _ranked(logits: np.ndarray, tokens: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
    """Returns the tokens' log-probabilities and ranks, then the top `count` ids and values."""
    shifted = logits.astype(np.float64) - logits.max(1, keepdims=True)
    logprobs = (shifted - np.log(np.exp(shifted).sum(1, keepdims=True))).astype(np.float32)
    order = np.argsort(-logprobs, axis=1, kind="stable").astype(np.int32)
    ranks = (order == tokens[:, None]).argmax(1).astype(np.int32) + 1
    best = order[:, : None if count < 0 else count].copy()
    token_logprobs = logprobs[np.arange(len(tokens)), tokens]
    return token_logprobs, ranks, best, np.take_along_axis(logprobs, best, 1)
