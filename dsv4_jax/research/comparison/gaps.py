"""Measures how far apart two scorings of the same tokens are."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from dsv4_jax.outputs import Score

LEAST_REST = 1e-6  # the least unlisted probability that float32 log-probabilities can resolve


@dataclass(frozen=True, eq=False)
class Gap:
    """Holds the differences between two scorings, for every scored token, prompt after prompt."""

    differences: np.ndarray  # B's log-probability less A's
    kls: np.ndarray  # KL(A || B), as far as both list their tokens
    same_top1: np.ndarray  # 1 or 0; NaN where a side does not say which token is best

    @classmethod
    def between(cls, pairs: Iterable[tuple[Score, Score]]) -> Self:
        by_prompt = [
            (b.logprobs.astype(float) - a.logprobs, _kl(a, b), _top1(a, b)) for a, b in pairs
        ]
        return cls(*map(np.concatenate, zip(*by_prompt, strict=True)))

    @property
    def sizes(self) -> np.ndarray:
        return np.abs(self.differences)

    @property
    def mean(self) -> float:
        return float(self.sizes.mean())

    @property
    def max(self) -> float:
        return float(self.sizes.max())

    @property
    def kl(self) -> float:
        return float(self.kls.mean())

    @property
    def top1(self) -> float | None:
        """Returns the share of tokens where the sides agree on the best token, if that is known."""
        known = self.same_top1[~np.isnan(self.same_top1)]
        return float(known.mean()) if len(known) else None


def _kl(a: Score, b: Score) -> np.ndarray:
    """Returns each token's KL(A

    B) over the tokens that both list, with the rest as one.

    Merging outcomes never raises a KL, so this is a lower bound, and exact for whole vocabularies.
    """
    rows, (keys_a, values_a), (keys_b, values_b) = len(a.logprobs), _listed(a), _listed(b)
    common, in_a, in_b = np.intersect1d(keys_a, keys_b, return_indices=True)
    row, log_p, log_q = common >> 32, values_a[in_a], values_b[in_b]
    rests = (np.maximum(1 - np.bincount(row, np.exp(x), rows), LEAST_REST) for x in (log_p, log_q))
    return np.bincount(row, _terms(log_p, log_q), rows) + _terms(*map(np.log, rests))


def _terms(log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
    """Returns p log(p / q) + q - p, whose sum over the outcomes is the KL.

    Adding q - p changes no total, but keeps rounding from making a term negative.
    """
    return np.maximum(np.exp(log_p) * (log_p - log_q - 1) + np.exp(log_q), 0)


def _listed(score: Score) -> tuple[np.ndarray, np.ndarray]:
    """Returns the keys `row << 32 | token` of the known log-probabilities, and their values."""
    ids, values = np.asarray(score.token_ids)[:, None], score.logprobs[:, None]
    if score.top_token_ids is not None and score.top_logprobs is not None:
        ids, values = np.hstack([ids, score.top_token_ids]), np.hstack([values, score.top_logprobs])
    keys = np.arange(len(ids), dtype=np.int64)[:, None] << 32 | ids
    return keys[ids >= 0], values[ids >= 0].astype(float)


def _top1(a: Score, b: Score) -> np.ndarray:
    if a.top_token_ids is None or b.top_token_ids is None:
        return np.full(len(a.logprobs), np.nan)
    best_a, best_b = a.top_token_ids[:, 0], b.top_token_ids[:, 0]
    return np.where((best_a < 0) | (best_b < 0), np.nan, best_a == best_b)
