"""Times a long prompt's first token with its pages in the host tier, and with them recomputed."""

import statistics
import time
from contextlib import closing
from typing import Any

import numpy as np

from dsv4_jax.bench.results import Result, require_hopper
from dsv4_jax.bench.workload import dummy_settings
from dsv4_jax.cache.pages import PAGE_TOKENS
from dsv4_jax.llm import LLM
from dsv4_jax.sampling.params import SamplingParams

PROMPT, REPEATS, TARGET = 32 * 1024, 3, 5.0


def measure(cut: str) -> list[Result]:
    require_hopper()
    sizes: Any = {"max_model_len": PROMPT + 1024, "max_num_seqs": 16}
    llm = LLM(**dummy_settings(cut), num_gpu_blocks_override=1024, kv_tiers=["host:8GiB"], **sizes)
    return compare(llm, f"{cut}, first token, 32K", PROMPT)


def compare(llm: LLM, name: str, length: int) -> list[Result]:
    """Reports the median time to first token for prompts of `length`, cold and from the tier."""

    def first_token(prompt: list[int], cached: int) -> float:
        llm.reset_prefix_cache()
        start = time.perf_counter()
        with closing(llm.stream(prompt, SamplingParams(max_tokens=2, ignore_eos=True))) as stream:
            output = next(output for output in stream if output.outputs[0].token_ids)
            seconds = time.perf_counter() - start
            list(stream)
        if output.num_cached_tokens != cached:
            raise RuntimeError(f"{output.num_cached_tokens} tokens were cached, not {cached}.")
        return seconds

    rng, vocab_size = np.random.default_rng(0), llm.engine.config.vocab_size
    prompts = rng.integers(vocab_size, size=(1 + REPEATS, length)).tolist()
    reusable = (length - 1) // PAGE_TOKENS * PAGE_TOKENS
    _, *pairs = [(first_token(prompt, 0), first_token(prompt, reusable)) for prompt in prompts]
    cold, warm = map(statistics.median, zip(*pairs, strict=True))
    return [
        Result(f"{name}: recomputed", cold * 1e3, "ms"),
        Result(f"{name}: from the host tier", warm * 1e3, "ms"),
        Result(name, cold / warm, "x sooner", at_least=TARGET),
    ]
