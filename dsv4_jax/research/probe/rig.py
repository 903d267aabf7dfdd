"""Sends the probe's prompts through engines, and counts the bits in which their outputs differ.

The engines may differ in all but their weights and programs.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from dsv4_jax.cache.pages import PAGE_TOKENS
from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.engine.core import Engine
from dsv4_jax.engine.limits import random_prompts
from dsv4_jax.llm import LLM
from dsv4_jax.outputs import RequestOutput, Score
from dsv4_jax.runtime.adapters import PackedAdapter
from dsv4_jax.runtime.runner import installation_of
from dsv4_jax.sampling.params import WHOLE_VOCABULARY, SamplingParams
from dsv4_jax.scheduler.capacity import Capacity
from dsv4_jax.text.prompts import Prompt
from dsv4_jax.tiers import Tier, Tiers

OUTPUTS = 5  # enough for a decode to complete an entry of four tokens
LONGEST, LONGEST_ON_CPU = 32 * 1024 + 1, 1024 + 1


@dataclass(frozen=True)
class Reading:
    """Holds a request's tokens and the bits of their log-probabilities."""

    tokens: list[int]  # the prompt, then the output
    prompt_length: int
    cached_tokens: int
    chosen: np.ndarray  # uint32 [the last tokens, 3]: id, log-probability and rank
    rows: np.ndarray  # uint32 [the output's tokens, V]: every log-probability

    @classmethod
    def of(cls, output: RequestOutput) -> "Reading":
        (choice,) = output.outputs
        if choice.finish_reason == "error":
            raise FloatingPointError("The model gave NaN or infinity, so it cannot be probed.")
        tokens = output.prompt_token_ids + choice.token_ids
        distributions: Any = choice.logprobs
        scored = zip(tokens, [*(output.prompt_logprobs or ()), *distributions], strict=True)
        known = ((token, row[token].logprob, row[token].rank) for token, row in scored if row)
        ids, logprobs, ranks = zip(*known, strict=True)
        bits = np.array([ids, np.array(logprobs, np.float32).view(np.uint32), ranks], np.uint32).T
        rows = np.stack([row.array for row in distributions]).view(np.uint32)
        return cls(tokens, len(output.prompt_token_ids), output.num_cached_tokens, bits, rows)

    def rescored(self, score: Score) -> "Reading":
        """Returns a copy with `score`'s values, for all tokens but the first, and no `rows`."""
        columns = score.token_ids, score.logprobs, score.ranks
        bits = np.stack([column.view(np.uint32) for column in columns], axis=1)
        return replace(self, chosen=bits, rows=self.rows[:0])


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
            for left, right in ((ours.chosen, plain.chosen), (ours.rows, plain.rows)):
                common = min(len(left), len(right))
                difference = left[len(left) - common :] ^ right[len(right) - common :]
                values += difference.size
                bits += int(np.bitwise_count(difference).sum())
        return cls(case, lengths, values, bits, reached and values > 0)

    @property
    def verdict(self) -> str:
        return "FAIL" if self.differing_bits else "pass" if self.reached else "NOT REACHED"


def edge_lengths(config: ModelConfig, capacity: Capacity, longest: int | None) -> list[int]:
    """Returns prompt lengths on both sides of each limit: window, page, entry, step and top-k."""
    room = capacity.max_model_len - OUTPUTS
    if (longest or 1) > room:
        wanted = f"A prompt of {longest or 1} tokens and {OUTPUTS} outputs"
        raise ValueError(f"{wanted} exceed max_model_len, {capacity.max_model_len}.")
    sizes = {config.window, PAGE_TOKENS, *(each.ratio for each in config.compressions)}
    lengths = {1, 2, 2 * PAGE_TOKENS + 1, capacity.step_tokens + 1}
    lengths |= {size + offset for size in sizes for offset in (-1, 0, 1)}
    for compression in config.compressions:
        if compression.selection:  # from here on, top-k drops entries
            lengths.add(compression.ratio * (compression.selection.top_k + 1) + 1)
            if blocks := compression.selection.candidates:  # from here on, blocks are dropped
                lengths.add(compression.ratio * (blocks.blocks + 1) * blocks.size + 1)
    usual = LONGEST_ON_CPU if jax.default_backend() == "cpu" else LONGEST
    lengths.add(longest or min(usual, (room - 1) // PAGE_TOKENS * PAGE_TOKENS + 1))
    return sorted(length for length in lengths if 1 <= length <= (longest or room))


def reusable_tokens(length: int) -> int:
    """Returns how many of a prompt's tokens the prefix cache can supply."""
    return (length - 1) // PAGE_TOKENS * PAGE_TOKENS


class Rig:
    """Builds the probe's prompts and engines. Engines share device state: use only the newest."""

    def __init__(self, llm: LLM, longest: int | None, salt: str) -> None:
        self.settings, self.capacity = llm.settings, llm.engine.capacity
        self._runner, self._salt = llm.engine.runner, salt
        self.config = config = llm.engine.config
        self.prompts: list[list[int]] = [
            random_prompts(np.random.default_rng(length), config, length)
            for length in edge_lengths(config, self.capacity, longest)
        ]

    def engine(
        self, tiers: Sequence[Tier] = (), *, caching: bool = False, **changes: Any
    ) -> Engine:
        """Returns an engine with empty pools, and with `changes` made to its `Capacity`.

        It verifies no drafts unless `changes` asks for them, and then all of them.
        """
        changes = {"drafts": 0, "adaptive_drafts": False} | changes
        caching &= self.capacity.caches_prefixes
        capacity = replace(self.capacity, caches_prefixes=caching, **changes)
        keyed = Tiers(tiers, self._runner, self._numerics if tiers else b"")
        return Engine(self._runner, capacity, keyed, tokenizer=None, seed=0)

    def read(
        self,
        engine: Engine,
        prompts: Iterable[list[int]],
        *,
        outputs: int = OUTPUTS,
        allow_hits: bool = False,
        adapters: Sequence[PackedAdapter | None] = (None,),  # the prompts take them in turn
        after_step: Callable[[], object] = lambda: None,
    ) -> list[Reading]:
        """Sends `prompts` together. `allow_hits` lets pages be hit, by not scoring them."""
        logprobs: Any = {"logprobs": WHOLE_VOCABULARY, "prompt_logprobs": 0}
        params = SamplingParams(seed=0, max_tokens=outputs, ignore_eos=True, **logprobs)
        requests = []
        for tokens, adapter in zip(prompts, itertools.cycle(adapters)):
            first = 1 + allow_hits * reusable_tokens(len(tokens))
            compiled = engine.compile(params).with_adapter(adapter)
            requests.append(engine.prepare(Prompt(tokens, None, self._salt, first), compiled))
        for _ in engine.run(requests):
            after_step()
        return [Reading.of(request.output()) for request in requests]

    def read_alone(
        self, engine: Engine, prompts: Iterable[list[int]], **options: Any
    ) -> list[Reading]:
        return [self.read(engine, [tokens], **options)[0] for tokens in prompts]

    @cached_property
    def plain(self) -> dict[int, Reading]:
        """Returns the baseline by prompt length: each prompt alone, cold, in the largest chunks."""
        return {each.prompt_length: each for each in self.read_alone(self.engine(), self.prompts)}

    def compare(self, case: str, readings: Iterable[Reading], *, reached: bool) -> Finding:
        """Compares each reading with the plain run of the prompt of the same length."""
        known = (each for each in readings if each.prompt_length in self.plain)
        return Finding.of(case, ((r, self.plain[r.prompt_length]) for r in known), reached=reached)

    @property
    def made_with(self) -> dict[str, str]:
        """Returns all that the bits depend on, by name. The last item covers the others too."""
        return installation_of(self._runner) | {"weights": self._numerics.hex()}

    @cached_property
    def _numerics(self) -> bytes:
        return self._runner.numerics()
