"""Records the bits that a request gave, and counts those that differ from another's."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dsv4_jax.outputs import RequestOutput, Score


@dataclass(frozen=True)
class Reading:
    """Holds a request's tokens and the bits of their log-probabilities."""

    tokens: list[int]  # the prompt, then the output
    prompt_length: int
    cached_tokens: int
    own: np.ndarray  # uint32 [the last tokens, 3]: id, log-probability and rank
    rows: np.ndarray  # uint32 [the output's tokens, V]: every log-probability

    @classmethod
    def of(cls, output: RequestOutput) -> "Reading":
        (choice,) = output.outputs
        if choice.finish_reason == "error":
            raise FloatingPointError("The model gave NaN or infinity, so it cannot be probed.")
        tokens = output.prompt_token_ids + choice.token_ids
        distributions: Any = choice.logprobs
        scored = zip(tokens, [*(output.prompt_logprobs or ()), *distributions], strict=True)
        ids, logprobs, ranks = zip(
            *((token, row[token].logprob, row[token].rank) for token, row in scored if row),
            strict=True,
        )
        bits = np.array([ids, np.array(logprobs, np.float32).view(np.uint32), ranks], np.uint32).T
        rows = np.stack([row.array for row in distributions]).view(np.uint32)
        return cls(tokens, len(output.prompt_token_ids), output.num_cached_tokens, bits, rows)

    def rescored(self, score: Score) -> "Reading":
        """Returns a copy with `score`'s values, for all tokens but the first, and no `rows`."""
        columns = score.token_ids, score.logprobs, score.ranks
        bits = np.stack([column.view(np.uint32) for column in columns], axis=1)
        return replace(self, own=bits, rows=self.rows[:0])


@dataclass(frozen=True)
class Finding:
    """Holds the outcome of one case."""

    case: str
    lengths: list[int]  # of its prompts
    values: int
    differing_bits: int
    reached: bool  # whether what the case tests really took place

    @classmethod
    def of(cls, case: str, pairs: Iterable[tuple[Reading, Reading]], *, reached: bool) -> "Finding":
        """Counts the differing bits. A pair's readings are aligned at their last position.

        They are compared as far back as both go.
        """
        lengths, values, bits = [], 0, 0
        for ours, plain in pairs:
            assert len(ours.tokens) == len(plain.tokens)
            lengths.append(ours.prompt_length)
            for left, right in ((ours.own, plain.own), (ours.rows, plain.rows)):
                common = min(len(left), len(right))
                difference = left[len(left) - common :] ^ right[len(right) - common :]
                values, bits = (
                    values + difference.size,
                    bits + int(np.bitwise_count(difference).sum()),
                )
        return cls(case, lengths, values, bits, reached and values > 0)

    @property
    def verdict(self) -> str:
        return "FAIL" if self.differing_bits else "pass" if self.reached else "NOT REACHED"
