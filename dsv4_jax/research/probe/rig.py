"""Sends the probe's prompts through engines that differ in all but their weights and programs."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from dsv4_jax.cache.pages import PAGE_TOKENS
from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.engine.core import Engine
from dsv4_jax.engine.limits import random_prompts
from dsv4_jax.llm import LLM
from dsv4_jax.research.probe.readings import Finding, Reading
from dsv4_jax.sampling.params import WHOLE_VOCABULARY, SamplingParams
from dsv4_jax.scheduler.capacity import Capacity
from dsv4_jax.text.prompts import Prompt
from dsv4_jax.tiers import Tier, Tiers

OUTPUTS = 5  # enough for a decode to complete an entry of four tokens
LONGEST, LONGEST_ON_CPU = 32 * 1024 + 1, 1024 + 1


def edge_lengths(config: ModelConfig, capacity: Capacity, longest: int | None) -> list[int]:
    """Returns prompt lengths on both sides of each limit: window, page, entry, step and top-k."""
    room = capacity.max_model_len - OUTPUTS
    if (longest or 1) > room:
        raise ValueError(
            f"A prompt of {longest or 1} tokens and {OUTPUTS} outputs exceed max_model_len, "
            f"{capacity.max_model_len}."
        )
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
        config = llm.engine.config
        self.prompts: list[list[int]] = [
            random_prompts(np.random.default_rng(length), config, length)
            for length in edge_lengths(config, self.capacity, longest)
        ]

    def engine(
        self, tiers: Sequence[Tier] = (), *, caching: bool = False, **changes: Any
    ) -> Engine:
        """Returns an engine with empty pools, and with `changes` made to its `Capacity`.

        It verifies no drafts unless `changes` asks for them.
        """
        changes.setdefault("drafts", 0)
        caching &= self.capacity.caches_prefixes
        capacity = dataclasses.replace(self.capacity, caches_prefixes=caching, **changes)
        keyed = Tiers(tiers, self._runner, self._numerics if tiers else b"")
        return Engine(self._runner, capacity, keyed, tokenizer=None, seed=0)

    def read(
        self,
        engine: Engine,
        prompts: Iterable[list[int]],
        *,
        outputs: int = OUTPUTS,
        allow_hits: bool = False,
        after_step: Callable[[], object] = lambda: None,
    ) -> list[Reading]:
        """Sends `prompts` together. `allow_hits` lets pages be hit, by not scoring them."""
        params = SamplingParams(
            seed=0,
            max_tokens=outputs,
            ignore_eos=True,
            logprobs=WHOLE_VOCABULARY,
            prompt_logprobs=0,
        )
        requests = []
        for tokens in prompts:
            first = 1 + allow_hits * reusable_tokens(len(tokens))
            requests.append(engine.prepare(Prompt(tokens, None, self._salt, first), params))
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

    @cached_property
    def _numerics(self) -> bytes:
        return self._runner.numerics()
