"""Says which tokens a grammar and `bad_words` allow after an output, and after its drafts."""

import time
from collections import abc
from dataclasses import dataclass

import numpy as np

from dsv4_jax.engine.compiled_params import CompiledParams
from dsv4_jax.sampling.masks import allows, without
from dsv4_jax.text.bad_words import BadWords
from dsv4_jax.text.grammar import Guide
from dsv4_jax.text.prompts import Joined

# Both are processor time, which other load does not lengthen.
BUDGET_SECONDS = 0.25  # a choice fails if two of its masks in a row each take longer
SLOW_SECONDS = 0.01  # a grammar whose mask takes longer is slow. Drafts' masks stop there too


@dataclass
class Constraint:
    """Follows one choice's output, and says which tokens may come next."""

    allowed: np.ndarray | None  # as in `CompiledParams`
    guides: list[Guide | None]  # after `followed` tokens of the output, then after each draft
    bad_words: BadWords | None
    followed: int = 0
    seconds: float = 0.0  # the processor time that the last mask took, leaving out drafts'

    @property
    def first_mask(self) -> np.ndarray:
        """Returns the tokens that may open the output. Call it before `next_masks`."""
        return self._mask_after(self.guides[0], ())

    def next_masks(self, output: list[int], drafts: list[int]) -> list[np.ndarray]:
        """Returns the mask that follows `output`, then one to follow each draft that may stand.

        Since the last call, `output` must have gained a token, after any of that call's drafts.
        Raises ValueError if the grammar cannot go on, or is too slow.
        """
        start, guide = time.thread_time(), self.guides[len(output) - self.followed - 1]
        self.guides, self.followed = [guide], len(output)
        masks = [self._advance(guide, output)]
        before, self.seconds = self.seconds, time.thread_time() - start
        if min(before, self.seconds) > BUDGET_SECONDS:  # one alone may be a garbage collection
            raise ValueError(f"Its masks take more than {BUDGET_SECONDS:g} s each.")
        for depth, draft in enumerate(drafts, 1):
            if not allows(masks[-1], draft) or time.thread_time() - start > SLOW_SECONDS:
                break
            guide = guide and guide.copy()
            try:
                masks.append(self._advance(guide, Joined(output, drafts[:depth])))
            except ValueError:  # it is a fault only if that token is really drawn
                break
            self.guides.append(guide)
        return masks

    def _advance(self, guide: Guide | None, output: abc.Sequence[int]) -> np.ndarray:
        """Feeds the last token of `output` to `guide`, and returns the mask that follows it."""
        if guide and (fault := guide.advance(output[-1])):
            raise ValueError(fault)
        mask = self._mask_after(guide, output)
        if self.bad_words and not np.any(mask & self.allowed):
            raise ValueError("bad_words ban every token that may come next.")
        return mask

    def _mask_after(self, guide: Guide | None, output: abc.Sequence[int]) -> np.ndarray:
        mask = guide.mask if guide else self.allowed
        assert mask is not None
        return without(mask, self.bad_words.banned_after(output)) if self.bad_words else mask


def constraints(compiled: CompiledParams, prompt: abc.Sequence[int]) -> list[Constraint | None]:
    """Returns a constraint for each choice of a prompt, or None for each if they need no masks."""
    grammar, words, count = compiled.grammar, compiled.bad_words, compiled.params.n
    if not (grammar or words):
        return [None] * count
    guide = grammar.start(prompt) if grammar else None
    return [Constraint(compiled.allowed, [guide and guide.copy()], words) for _ in range(count)]
