"""Measures what a step that drafts and verifies costs over a plain one, at batch 1.

Random weights say nothing about acceptance, so the speed-up is given for several rates of it.
"""

from collections.abc import Callable, Iterator
from typing import Any

from dsv4_jax.bench.results import Result, require_hopper
from dsv4_jax.bench.timing import copy_bandwidth
from dsv4_jax.bench.workload import CONTEXT, Workload, compile_for, load_cut
from dsv4_jax.llm import LLM
from dsv4_jax.planning.floor import decode_bytes, drafting_bytes

HEADS = {"mtp": (3, 1.5), "dspark": (5, 1.8)}  # draft tokens, and the target cost in plain steps
RATES = 0.5, 0.7, 0.9


def measure(cut: str) -> list[Result]:
    require_hopper(memory_share=0.9)
    bandwidth = copy_bandwidth()
    return list(compare(cut, lambda **keywords: load_cut(cut, 1, **keywords), bandwidth))


def compare(name: str, load: Callable[..., LLM], bandwidth: float) -> Iterator[Result]:
    """Times a plain step and one with each draft head. `bandwidth` is in bytes a second."""

    def step_and_floor(**keywords: Any) -> tuple[float, float]:
        llm = load(**keywords)
        compile_for(llm, [1])
        config = llm.engine.config
        size = drafting_bytes(config, CONTEXT) if config.draft else decode_bytes(config, 1, CONTEXT)
        return Workload(llm).step_seconds(1), size / bandwidth

    plain, plain_floor = step_and_floor()
    yield Result(f"{name}, plain: step", plain * 1e3, "ms")
    for method, (drafts, target) in HEADS.items():
        speculative = {"method": method, "num_speculative_tokens": drafts}
        case, (step, floor) = (
            f"{name}, {method} {drafts}",
            step_and_floor(speculative_config=speculative),
        )
        yield Result(f"{case}: step", step * 1e3, "ms")
        yield Result(f"{case}: floor", floor / plain_floor, "x a plain step's")
        yield Result(case, step / plain, "x a plain step", at_most=target)
        for rate in RATES:
            tokens = sum(rate**depth for depth in range(drafts + 1))
            yield Result(
                f"{case}: if {rate:.0%} are accepted", tokens * plain / step, "x the speed"
            )
