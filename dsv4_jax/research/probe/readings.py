"""The bits that one request gave, and how many of them differ from another's."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dsv4_jax.outputs import RequestOutput, Score


@dataclass(frozen=True)
class Reading:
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
        whole: Any = choice.logprobs
        scored = zip(tokens, [*(output.prompt_logprobs or ()), *whole], strict=True)
        ids, logprobs, ranks = zip(
            *((token, row[token].logprob, row[token].rank) for token, row in scored if row),
            strict=True,
        )
        own = np.array([ids, np.array(logprobs, np.float32).view(np.uint32), ranks], np.uint32).T
        rows = np.stack([row.array for row in whole]).view(np.uint32)
        return cls(tokens, len(output.prompt_token_ids), output.num_cached_tokens, own, rows)

    def rescored(self, score: Score) -> "Reading":
        """With all its tokens but the first as `score` has them."""
        columns = score.token_ids, score.logprobs, score.ranks
        own = np.stack([column.view(np.uint32) for column in columns], axis=1)
        return replace(self, own=own, rows=self.rows[:0])


@dataclass(frozen=True)
class Finding:
    case: str
    lengths: list[int]  # of its prompts
    values: int
    differing_bits: int
    reached: bool  # what the case is about did happen

    @classmethod
    def of(cls, case: str, pairs: Iterable[tuple[Reading, Reading]], *, reached: bool) -> "Finding":
        """The readings of a pair end at one position, and are compared as far back as both go."""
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
