"""Measures how far apart two scorings of the same tokens are, by token and by layer."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from dsv4_jax.outputs import Score, Trace
from dsv4_jax.research.runs import Run

Arrays = tuple[np.ndarray, np.ndarray]

LEAST_REST = 1e-6  # the least unlisted probability that float32 log-probabilities can resolve
CHOICES = "picks", "experts"  # in the order in which a layer makes them
HIDDEN_TOLERANCE = 1e-4  # relative; sums in another order stay far below it in float32


@dataclass(frozen=True, eq=False)
class Gap:
    """Holds the differences between two scorings, for every scored token, prompt after prompt."""

    differences: np.ndarray  # B's log-probability less A's
    kls: np.ndarray  # KL(A || B), as far as both list their tokens
    same_top1: np.ndarray  # 1 or 0; NaN where a side does not say which token is best

    @classmethod
    def between(cls, pairs: Iterable[tuple[Score, Score]]) -> Self:
        parts = [(b.logprobs.astype(float) - a.logprobs, _kl(a, b), _top1(a, b)) for a, b in pairs]
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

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
    """Returns each token's KL(A || B) over the tokens that both list, with the rest as one.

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


class Choice(NamedTuple):
    """Describes a token for which the sides chose different picks or experts."""

    layer: int
    kind: str  # "picks" or "experts"
    prompt: int
    position: int
    only_a: list[int]
    only_b: list[int]


class LayerGap(NamedTuple):
    """Holds how far the sides differ in one layer. A field is None if a side did not trace it."""

    layer: int
    picks: float | None  # the share of rows whose sets differ
    experts: float | None
    hidden_rms: float | None  # of |B - A| / |A|, over the rows of the layer's output
    hidden_max: float | None
    first_choice: Choice | None

    @property
    def differs(self) -> bool:
        return bool(self.first_choice) or not (self.hidden_max or 0) <= HIDDEN_TOLERANCE


def layer_gaps(a: Run, b: Run) -> list[LayerGap]:
    """Returns a gap for each layer that both runs traced, lowest first."""
    traces = ([score.trace or Trace() for score in run.scores] for run in (a, b))
    pairs = list(zip(*traces, strict=True))
    shared = {
        kind: set.intersection(*(set(getattr(trace, kind)) for pair in pairs for trace in pair))
        for kind in (*CHOICES, "hidden_states")
    }
    gaps = []
    for layer in sorted(set.union(*shared.values())):
        shares: dict[str, float] = {}
        first = rms = largest = None
        for kind in (kind for kind in CHOICES if layer in shared[kind]):
            shares[kind], choice = _choices(layer, kind, _arrays(pairs, kind, layer))
            first = first or choice
        if layer in shared["hidden_states"]:
            errors = np.concatenate([_errors(*x) for x in _arrays(pairs, "hidden_states", layer)])
            rms, largest = float(np.sqrt(np.mean(errors**2))), float(errors.max())
        picks, experts = map(shares.get, CHOICES)
        gaps.append(LayerGap(layer, picks, experts, rms, largest, first))
    return gaps


def _arrays(pairs: list[tuple[Trace, Trace]], kind: str, layer: int) -> Iterator[Arrays]:
    for pair in pairs:
        a, b = (np.asarray(getattr(each, kind)[layer]) for each in pair)
        if kind == "hidden_states" and a.shape != b.shape:
            raise ValueError(f"Layer {layer}'s hidden states are {a.shape} in A, {b.shape} in B.")
        yield a, b


def _choices(layer: int, kind: str, pairs: Iterable[Arrays]) -> tuple[float, Choice | None]:
    """Returns the share of rows whose choices differ, and the first such row.

    Choices are compared as sets, since their order changes only how a sum is rounded.
    """
    first, differing = None, []
    for prompt, pair in enumerate(pairs):
        width = max(side.shape[1] for side in pair)
        padded = (np.pad(x, ((0, 0), (0, width - x.shape[1])), constant_values=-1) for x in pair)
        a, b = map(np.sort, padded)
        differing.append((a != b).any(1))
        if not first and differing[-1].any():
            row = int(differing[-1].argmax())
            set_a, set_b = (set(x[row].tolist()) - {-1} for x in (a, b))
            first = Choice(layer, kind, prompt, row, sorted(set_a - set_b), sorted(set_b - set_a))
    return float(np.concatenate(differing).mean()), first


def _errors(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Returns |b - a| / |a| for each row."""
    distance, size = (np.linalg.norm(x.reshape(len(x), -1), axis=1) for x in (b - a, a))
    return distance.astype(float) / np.maximum(size, np.finfo(np.float32).tiny)
