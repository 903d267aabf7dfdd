"""Compiles every program that a request can need, by running requests that need them."""

import dataclasses
from typing import Any

import jax

from dsv4_jax.cache.pages import PAGE_TOKENS
from dsv4_jax.engine.core import Engine
from dsv4_jax.sampling import params
from dsv4_jax.sampling.params import SamplingParams, StructuredOutputsParams
from dsv4_jax.text.prompts import Prompt
from dsv4_jax.tiers import Tier, Tiers

SCRATCH_TIER = "host:1GiB"  # only an upper bound: two pages are stored


def warm_up(engine: Engine) -> None:
    """Compiles every program that `engine` can need.

    Stand-in engines drive its runner, so nothing is left in its cache, tiers, metrics or seeds.
    """
    capacity = engine.capacity
    engine.forget()
    engine.runner.compile_everything()
    for bucket in capacity.buckets:
        padded = _stand_in(engine, buckets=(bucket,))
        # Run two steps, since the second starts from what the first returned.
        _run(padded, 1, max_tokens=min(2, capacity.max_model_len - 1), logprobs=0)
    for mode in params.LOGPROBS_MODES:
        scored = {"logprobs": params.WHOLE_VOCABULARY, "logprobs_mode": mode}
        _run(_stand_in(engine), 1, max_tokens=1, presence_penalty=1, **scored)
    if engine.tokenizer and engine.config.eos_token_ids:
        guided = StructuredOutputsParams(json_object=True)
        _run(_stand_in(engine), 1, max_tokens=1, structured_outputs=guided)
    if capacity.drafts and capacity.max_model_len > 3:
        _run(_stand_in(engine), 1, max_tokens=3, ignore_eos=True)
    if capacity.traces:
        traced = _stand_in(engine)
        list(traced.run([traced.prepare_scoring(Prompt([0, 0]), trace=True)]))

    if capacity.caches_prefixes and capacity.max_model_len > PAGE_TOKENS:
        caching = _stand_in(engine, tiered=bool(engine.tiers))
        for _ in range(2):  # fills a page, then resumes from it
            length = min(PAGE_TOKENS + 1, capacity.max_model_len - 1)
            _run(caching, length, max_tokens=1)
            if caching.tiers:
                caching.forget()


class Compilations:
    """Counts the programs that the process compiles, or loads from JAX's cache, from now on."""

    def __init__(self) -> None:
        self.count = 0
        jax.monitoring.register_event_duration_secs_listener(self._on_event)

    def _on_event(self, event: str, duration_secs: float, **_: str | int) -> None:
        self.count += event.endswith("backend_compile_duration")


def _stand_in(engine: Engine, *, tiered: bool = False, **changes: tuple[int, ...]) -> Engine:
    """Returns a throwaway engine on the same runner, with `changes` made to its capacity."""
    tiers = Tiers([Tier.open(SCRATCH_TIER)] if tiered else [], engine.runner)
    capacity = dataclasses.replace(engine.capacity, **changes)  # type: ignore[arg-type]
    return Engine(engine.runner, capacity, tiers, engine.tokenizer, seed=0)


def _run(engine: Engine, length: int, **options: Any) -> None:
    list(engine.run([engine.prepare(Prompt([0] * length), SamplingParams(**options))]))
