"""Tells rounding from a fault, by what each layer adds to the difference between two traced runs.

Where the sides round differently, every layer differs, and passes its difference on. So a layer is
judged only by its own contribution, on the tokens for which both sides chose alike, against the
most that rounding and the difference in its input could explain.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dsv4_jax.outputs import Trace
from dsv4_jax.research.arithmetic import BFLOAT16, FLOAT32, FP8, PRECISIONS
from dsv4_jax.research.runs import Run

Pair = tuple[np.ndarray, np.ndarray]  # A's and B's hidden states [rows, streams, D]


class Allowance(NamedTuple):
    """Holds the most that rounding to one precision does in a layer whose inputs are equal."""

    first_layer: float  # relative to its output, since its input is not traced
    layer: float  # relative to the layer's contribution
    experts: float  # the share of the choices that it tips
    picks: float


# These and the gains lie above what sound implementations of each family were measured to reach.
ALLOWANCES = {BFLOAT16: Allowance(0.012, 0.03, 0.03, 0.05), FP8: Allowance(0.06, 0.12, 0.08, 0.2)}
GAIN = 3  # by which a sound layer may multiply the relative difference in its input
HEAD_GAIN = 20  # the same for the head, in nats of the best tokens' log-probabilities
STATE_ROUNDING = 2.0**-8  # relative to the hidden state, which is itself rounded to bfloat16
TIPPED_PICKS = 0.02  # a token with no more of its picks changed still attends to much the same
FEWEST_ROWS = 16  # for a median that chance does not move


class Fault(NamedTuple):
    """Holds one difference beside the most that rounding explains. It is a fault if it is more."""

    layer: int | None  # None for the head
    kind: str  # "picks", "experts", "output", "temperature" or "logits"
    size: float  # in nats for "logits", and otherwise a share
    limit: float


def judged_precision(a: Run, b: Run, given: str | None) -> str | None:
    """Returns the precision whose rounding may explain a difference, or None if none can be judged.

    That takes the hidden states of every layer, and sides that do not round in the same way.
    """
    rows = sum(len(sample) - 1 for sample in a.samples)
    if not (layers := _traced_layers(a)) or layers != _traced_layers(b) or rows < FEWEST_ROWS:
        return None
    if not given and a.arithmetic.engine and a.arithmetic.engine == b.arithmetic.engine:
        return None
    precision = given or max(map(_precision, (a, b)), key=PRECISIONS.index)
    return None if precision == FLOAT32 else precision


def find_fault(a: Run, b: Run, replayed: Run | None, precision: str) -> Fault | None:
    """Returns the first fault, or None if rounding explains all.

    `replayed` is B with A's choices. If it has hidden states, every token can be judged.
    """
    alike = replayed if replayed and _traced_layers(replayed) else b
    measured = _measure(a, b, alike, ALLOWANCES[precision])
    return next((each for each in measured if not each.size <= each.limit), None)


def _measure(a: Run, b: Run, alike: Run, allowance: Allowance) -> Iterator[Fault]:
    """Yields each difference beside its limit, in the order in which the model computes."""
    positions = np.concatenate([np.arange(len(sample) - 1) for sample in a.samples])
    inputs: Pair | None = None
    free_errors = np.zeros(len(positions))  # in the layer's input, with B choosing for itself
    picks = np.full(len(positions), np.nan)
    for layer in range(_traced_layers(a)):
        if not np.isnan(own := _tipped(a, b, "picks", layer)).all():  # else it may borrow the last
            picks = _tipped(a, alike, "picks", layer)
            yield from _choices(Fault(layer, "picks", 0, allowance.picks), own, free_errors)
        outputs = _states(a, layer), _states(alike, layer)
        sizes, limits = _contribution(inputs, outputs, allowance)
        chose_otherwise = (_tipped(a, alike, "experts", layer) > 0) | (picks > TIPPED_PICKS)
        for rows in _bands(positions, ~chose_otherwise):
            yield Fault(layer, "output", *(float(np.median(x[rows])) for x in (sizes, limits)))
        # The experts come last, since a fault in the layer's attention would tip its router too.
        experts = _tipped(a, b, "experts", layer)
        yield from _choices(Fault(layer, "experts", 0, allowance.experts), experts, free_errors)
        inputs, free_errors = outputs, _relative(outputs[0], _states(b, layer))
    assert inputs
    yield from _head(a, alike, _relative(*inputs))


def _choices(allowed: Fault, tipped: np.ndarray, errors: np.ndarray) -> Iterator[Fault]:
    """Yields the share of choices that differ, on the half of the rows with the least `errors`."""
    if (rows := ~np.isnan(tipped)).sum() >= 2 * FEWEST_ROWS:
        rows &= errors <= np.median(errors[rows])
        limit = allowed.limit + GAIN * float(errors[rows].mean())
        yield allowed._replace(size=float(tipped[rows].mean()), limit=limit)


def _contribution(inputs: Pair | None, outputs: Pair, allowance: Allowance) -> Pair:
    """Returns how far each row's contribution from a layer differs, relatively, and its limit."""
    if inputs is None:
        return _relative(*outputs), np.full(len(outputs[0]), allowance.first_layer)
    added = _norms(_beyond(outputs[0], inputs[0]))
    error = _norms(_beyond(outputs[1] - outputs[0], inputs[1] - inputs[0]))
    # Attention reads other rows too, among them some whose choices were tipped.
    inherited = np.maximum(own := _relative(*inputs), own.mean())
    own_rounding = np.hypot(allowance.layer, STATE_ROUNDING * _norms(outputs[0]) / added)
    return error / added, np.hypot(own_rounding, GAIN * inherited)


def _beyond(outputs: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """Returns the part of `outputs` [rows, streams, D] that is no mix of the `inputs`' streams."""
    grams, products = (inputs @ x.swapaxes(1, 2) for x in (inputs, outputs))
    mixes = np.linalg.pinv(grams.astype(float), rcond=1e-6, hermitian=True) @ products
    return outputs - mixes.swapaxes(1, 2).astype(np.float32) @ inputs


def _head(a: Run, b: Run, errors: np.ndarray) -> Iterator[Fault]:
    """Yields how far the head's results differ, given the `errors` in the last layer's output."""
    ends = np.cumsum([len(sample) - 1 for sample in a.samples])
    scored = [errors[end - len(x.logprobs) : end] for end, x in zip(ends, a.scores, strict=True)]
    if len(errors := np.concatenate(scored)) < FEWEST_ROWS:
        return
    ours, theirs = (np.concatenate([x.logprobs for x in run.scores]) for run in (a, b))
    limit = math.hypot(float(np.median(errors)), STATE_ROUNDING)
    # Rounding moves unlikely tokens either way, but a wrong scale moves them all in proportion.
    if (unlikely := ours < -1).sum() >= FEWEST_ROWS:
        stretch = abs(float(np.median(theirs[unlikely] / ours[unlikely])) - 1)
        yield Fault(None, "temperature", stretch, limit / 2)
    yield Fault(None, "logits", float(np.median(abs(theirs - ours))), HEAD_GAIN * limit)


def _bands(positions: np.ndarray, judged: np.ndarray) -> Iterator[np.ndarray]:
    """Yields masks of the judged rows: all, then by position, since some faults begin late."""
    octaves = np.log2(np.maximum(positions, 2 * FEWEST_ROWS - 1)).astype(int)
    for band in (judged, *(judged & (octaves == octave) for octave in np.unique(octaves))):
        if band.sum() >= FEWEST_ROWS:
            yield band


def _tipped(a: Run, b: Run, kind: str, layer: int) -> np.ndarray:
    """Returns the share of each row's choices that differ, or NaN where it had no choice."""
    shares = []
    for sample, *scores in zip(a.samples, a.scores, b.scores, strict=True):
        ours, theirs = (getattr(score.trace, kind).get(layer) for score in scores)
        if ours is None or theirs is None:
            shares.append(np.full(len(sample) - 1, np.nan))
            continue
        both = np.sort(np.hstack([ours, theirs]))
        made, common = (both >= 0).sum(1), ((np.diff(both) == 0) & (both[:, 1:] >= 0)).sum(1)
        share = (made - 2 * common) / np.maximum(made, 1)
        # A row that picks every entry up to its last has dropped none.
        drops = np.max(ours, axis=1, initial=-1) >= (np.asarray(ours) >= 0).sum(1)
        shares.append(np.where((share > 0) | drops | (kind == "experts"), share, np.nan))
    return np.concatenate(shares)


def _traced_layers(run: Run) -> int:
    """Returns how many layers have hidden states, or 0 if some layer or prompt lacks them."""
    first, *others = (sorted((score.trace or Trace()).hidden_states) for score in run.scores)
    return len(first) if all(x == [*range(len(first))] for x in (first, *others)) else 0


def _precision(run: Run) -> str:
    """Returns a run's precision. If it is not known, hidden states of 16 bits give it away."""
    if run.arithmetic.precision:
        return run.arithmetic.precision
    states = _states(run, 0)
    is_narrow = not (states.view(np.uint32) & 0x1FFF).any()  # neither 16-bit format has these bits
    return BFLOAT16 if is_narrow else FLOAT32


def _states(run: Run, layer: int) -> np.ndarray:
    traces = (score.trace or Trace() for score in run.scores)
    return np.concatenate([trace.hidden_states[layer] for trace in traces], dtype=np.float32)


def _relative(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return _norms(b - a) / _norms(a)


def _norms(x: np.ndarray) -> np.ndarray:
    """Returns each row's norm, which is never 0."""
    return np.linalg.norm(x.reshape(len(x), -1), axis=1).astype(float) + np.finfo(np.float32).tiny
