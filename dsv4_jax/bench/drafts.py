"""Measures what a step that drafts and verifies costs over a plain one, at batch 1.

Random weights say nothing about acceptance, so the speed-up is given for several rates of it.
"""

from collections.abc import Iterator
from typing import Any

from dsv4_jax.bench.results import Result, require_hopper
from dsv4_jax.bench.timing import copy_bandwidth
from dsv4_jax.bench.workload import CONTEXT, Workload, compile_for, load_cut
from dsv4_jax.config.speculation import ADAPTIVE
from dsv4_jax.planning.floor import decode_bytes, drafting_bytes

HEADS = {"mtp": (3, 9), "dspark": (5, 10)}  # draft tokens, and a step's target in milliseconds
RATES = 0.5, 0.7, 0.9


def measure(cut: str) -> Iterator[Result]:
    """Times a plain step, and one with each draft head."""
    require_hopper()
    bandwidth = copy_bandwidth()

    def step_and_floor(**keywords: Any) -> tuple[float, float]:
        llm = load_cut(cut, 1, **keywords)
        compile_for(llm, [1])
        config = llm.engine.config
        size = drafting_bytes(config, CONTEXT) if config.draft else decode_bytes(config, 1, CONTEXT)
        return Workload(llm).step_seconds(1), size / bandwidth

    plain, plain_floor = step_and_floor()
    yield Result(f"{cut}, plain: step", plain * 1e3, "ms")
    for method, (drafts, target) in HEADS.items():
        # Random weights accept no draft, so an engine that adapts would soon stop drafting.
        speculative = {"method": method, "num_speculative_tokens": drafts, ADAPTIVE: False}
        case = f"{cut}, {method} {drafts}"
        step, floor = step_and_floor(speculative_config=speculative)
        yield Result(f"{case}: step", step * 1e3, "ms", at_most=target)
        yield Result(f"{case}: floor", floor / plain_floor, "x a plain step's")
        yield Result(case, step / plain, "x a plain step")
        for rate in RATES:
            speed_up = sum(rate**depth for depth in range(drafts + 1)) * plain / step
            yield Result(f"{case}: if {rate:.0%} are accepted", speed_up, "x the speed")
