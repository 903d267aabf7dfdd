"""Makes the token masks of grammars and `bad_words` on other threads, so that steps can go on."""

import time
from collections import abc
from collections.abc import Hashable
from concurrent import futures
from dataclasses import dataclass
from functools import partial

import numpy as np

from dsv4_jax.engine.compiled_params import CompiledParams
from dsv4_jax.sampling.masks import without
from dsv4_jax.scheduler.sequence import Sequence
from dsv4_jax.text.bad_words import BadWords
from dsv4_jax.text.grammar import Guide
from dsv4_jax.text.workers import Task, Workers

# The first two are processor time, which other load does not lengthen.
BUDGET_SECONDS = 0.25  # a choice fails if two of its masks in a row each take longer
SLOW_SECONDS = 0.01  # after a mask that took longer, a choice's next one goes to the slow threads
GRACE_SECONDS = 0.001  # how long planning waits for new masks, while the device runs the last step


@dataclass
class Constraint:
    """Follows one choice's output, and says which tokens may come next."""

    allowed: np.ndarray | None  # as in `CompiledParams`
    guide: Guide | None
    bad_words: BadWords | None
    seconds: float = 0.0  # the processor time that the last mask took

    @property
    def base_mask(self) -> np.ndarray:
        """Returns the tokens that may come next, before those that would complete a bad word go."""
        mask = self.guide.mask if self.guide else self.allowed
        assert mask is not None
        return mask

    def next_mask(self, output: list[int]) -> np.ndarray:
        """Returns the mask that follows `output`, after feeding its last token to the grammar.

        Raises ValueError if the grammar cannot go on, or is too slow.
        """
        start = time.thread_time()
        if self.guide and (fault := self.guide.advance(output[-1])):
            raise ValueError(fault)
        mask = self.base_mask
        if self.bad_words:
            mask = without(mask, self.bad_words.banned_after(output))
            if not np.any(mask & self.allowed):
                raise ValueError("bad_words ban every token that may come next.")
        before, self.seconds = self.seconds, time.thread_time() - start
        if min(before, self.seconds) > BUDGET_SECONDS:  # one alone may be a garbage collection
            raise ValueError(f"Its masks take more than {BUDGET_SECONDS:g} s each.")
        return mask


def constraints(compiled: CompiledParams, prompt: abc.Sequence[int]) -> list[Constraint | None]:
    """Returns a constraint for each choice of a prompt, or None for each if they need no masks."""
    grammar, words, count = compiled.grammar, compiled.bad_words, compiled.params.n
    if not (grammar or words):
        return [None] * count
    guide = grammar.start(prompt) if grammar else None
    return [Constraint(compiled.allowed, guide and guide.copy(), words) for _ in range(count)]


class MaskMaker:
    """Makes masks in the background. Slow grammars run apart, so they never delay a quick one."""

    def __init__(self) -> None:
        self.pending: dict[Sequence, Task[np.ndarray]] = {}
        self._new: list[Task[np.ndarray]] = []  # quick tasks started since the last `collect`
        self._quick = Workers("dsv4-masks", size=4, spare=4)
        self._slow = Workers("dsv4-slow-masks", size=1, spare=1)

    def start(self, sequence: Sequence, constraint: Constraint, request: Hashable) -> None:
        """Starts making a sequence's next mask. The sequence sits out steps until it is ready."""
        workers = self._slow if constraint.seconds > SLOW_SECONDS else self._quick
        sequence.mask_ready = False
        task = workers.submit(partial(constraint.next_mask, sequence.output), request)
        self.pending[sequence] = task
        if workers is self._quick:
            self._new.append(task)

    def collect(self) -> dict[Sequence, Task[np.ndarray]]:
        """Hands over the tasks that have ended, each with a mask or with its grammar's error."""
        futures.wait([task for task in self._new if not task.done()], GRACE_SECONDS)
        self._new.clear()
        done = [sequence for sequence, task in self.pending.items() if task.done()]
        return {sequence: self.pending.pop(sequence) for sequence in done}

    def cancel(self, sequence: Sequence) -> None:
        if task := self.pending.pop(sequence, None):
            task.cancel()
