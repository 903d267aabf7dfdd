"""Turns the differences between two runs into a verdict."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from dsv4_jax.research.comparison.faults import find_fault, judged_precision
from dsv4_jax.research.comparison.gaps import Choice, Gap, layer_gaps
from dsv4_jax.research.runs import Run

NOISE_MARGIN = 2  # a few repeats seldom show the worst that noise can do


class Token(NamedTuple):
    """Describes a scored token, with the log-probabilities that A and B gave it."""

    prompt: int
    position: int  # counted from the start of the context
    token_id: int
    text: str
    a: float
    b: float


class Result:
    """Holds the differences between two runs, and the verdict on them."""

    def __init__(
        self, a: Run, b: Run, replayed: Run | None, tolerance: float, precision: str | None
    ) -> None:
        self.a, self.b, self.tolerance = a, b, tolerance
        self.gap = Gap.between(zip(a.scores, b.scores, strict=True))
        self.noise_a, self.noise_b = _noise(a), _noise(b)
        self.replayed = replayed and Gap.between(zip(a.scores, replayed.scores, strict=True))
        self.layers = layer_gaps(a, b)
        self.replayed_layers = layer_gaps(a, replayed) if replayed else []
        self._floors = [floor for floor in (self.noise_a, self.noise_b) if floor]
        # Sides whose first layers agree round alike, so rounding explains no later difference.
        differs_at_once = bool(self.layers) and self.layers[0].differs
        self.precision = judged_precision(a, b, precision) if differs_at_once else None
        self.fault = find_fault(a, b, replayed, self.precision) if self.precision else None

    @property
    def limit(self) -> float:
        """Returns the difference beyond which a token counts as diverging."""
        return max([self.tolerance, *(NOISE_MARGIN * floor.max for floor in self._floors)])

    @property
    def verdict(self) -> str:
        """Returns "identical", "different", or "within" and "tolerance", "noise" or "rounding"."""
        if not self.gap.max and not self.gap.kl:
            return "identical"
        if self.gap.max <= self.tolerance:
            return "within tolerance"
        # A small, steady error can hide under the largest of the noise, but not under its mean.
        by_send = (floor.sizes.reshape(-1, len(self.gap.sizes)).mean(1) for floor in self._floors)
        usual = max([self.tolerance, *(NOISE_MARGIN * means.max() for means in by_send)])
        quiet = self.gap.max <= self.limit and self.gap.mean <= usual
        if quiet:
            return "within noise"
        return "within rounding" if self.precision and not self.fault else "different"

    @property
    def first_divergence(self) -> Token | None:
        beyond = np.flatnonzero(self.gap.sizes > self.limit)
        return self.token(int(beyond[0])) if len(beyond) else None

    @property
    def first_layer(self) -> int | None:
        """Returns the lowest layer whose choices or output differ by more than rounding."""
        if self.precision:
            return self.fault.layer if self.fault else None
        return next((each.layer for each in self.layers if each.differs), None)

    @property
    def first_choice(self) -> Choice | None:
        return next((each.first_choice for each in self.layers if each.first_choice), None)

    @cached_property
    def places(self) -> np.ndarray:
        """Returns [tokens, 2]: the prompt and the position of each value of a `Gap`."""
        scored = (range(len(sample.context), len(sample)) for sample in self.a.samples)
        return np.array([(i, position) for i, span in enumerate(scored) for position in span])

    def token(self, index: int) -> Token:
        """Returns the token at `index` in the arrays of a `Gap`."""
        prompt, position = self.places[index].tolist()
        sample = self.a.samples[prompt]
        row = position - len(sample.context)
        a, b = (float(run.scores[prompt].logprobs[row]) for run in (self.a, self.b))
        return Token(prompt, position, sample.token(position), sample.piece(position), a, b)


def _noise(run: Run) -> Gap | None:
    """Returns the gap between a run's first send and its later ones, or None if it has only one."""
    pairs = [pair for send in run.sends[1:] for pair in zip(run.scores, send, strict=True)]
    return Gap.between(pairs) if pairs else None
