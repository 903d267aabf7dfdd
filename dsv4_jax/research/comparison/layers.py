"""Compares two runs' traces, a layer at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dsv4_jax.outputs import Trace
from dsv4_jax.research.runs import Run

CHOICES = "picks", "experts"  # in the order in which a layer makes them
HIDDEN_TOLERANCE = 1e-4  # relative; sums in another order stay far below it in float32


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
    pairs = [
        (x.trace or Trace(), y.trace or Trace()) for x, y in zip(a.scores, b.scores, strict=True)
    ]
    shared = {
        kind: set.intersection(*(set(getattr(trace, kind)) for pair in pairs for trace in pair))
        for kind in (*CHOICES, "hidden_states")
    }
    gaps = []
    for layer in sorted(set.union(*shared.values())):
        shares: dict[str, float] = {}
        first = rms = largest = None
        for kind in (kind for kind in CHOICES if layer in shared[kind]):
            shares[kind], choice = _choices(layer, kind, list(_arrays(pairs, kind, layer)))
            first = first or choice
        if layer in shared["hidden_states"]:
            errors = np.concatenate([_errors(*x) for x in _arrays(pairs, "hidden_states", layer)])
            rms, largest = float(np.sqrt(np.mean(errors**2))), float(errors.max())
        gaps.append(
            LayerGap(layer, shares.get("picks"), shares.get("experts"), rms, largest, first)
        )
    return gaps


def _arrays(
    pairs: list[tuple[Trace, Trace]], kind: str, layer: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for pair in pairs:
        a, b = (np.asarray(getattr(each, kind)[layer]) for each in pair)
        if kind == "hidden_states" and a.shape != b.shape:
            raise ValueError(f"Layer {layer}'s hidden states are {a.shape} in A, {b.shape} in B.")
        yield a, b


def _choices(
    layer: int, kind: str, pairs: list[tuple[np.ndarray, np.ndarray]]
) -> tuple[float, Choice | None]:
    """Returns the share of rows whose choices differ, and the first such row.

    Choices are compared as sets, since their order changes only how a sum is rounded.
    """
    first, differing = None, []
    for prompt, pair in enumerate(pairs):
        width = max(side.shape[1] for side in pair)
        a, b = (
            np.sort(np.pad(x, ((0, 0), (0, width - x.shape[1])), constant_values=-1)) for x in pair
        )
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
