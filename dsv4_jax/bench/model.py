"""The whole model by wall clock, through `LLM.generate`, on cuts that fit one GPU."""

import dataclasses
import gc
import re
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from dsv4_jax.bench.floor import decode_bytes
from dsv4_jax.bench.results import Result, require_hopper
from dsv4_jax.bench.timing import Activity, busy_seconds, copy_bandwidth, record
from dsv4_jax.config.families import parse_config
from dsv4_jax.config.presets import CUTS, FLASH_CUTS, PRESETS
from dsv4_jax.engine.core import Engine
from dsv4_jax.engine.pages import pages_for
from dsv4_jax.llm import LLM
from dsv4_jax.sampling.params import SamplingParams

CONTEXT, LONG_CONTEXT, TIMED_STEPS, PROFILED_STEPS = 8192, 1_000_000, 256, 16
PREFILL_TARGET, FLOOR_TARGETS, LONG_TARGET_MS, MEMORY_TARGET_GB = 20_000, {1: 2.0, 64: 1.45}, 1.5, 6
OTHER_FLOOR_TARGETS = {1: 2.5}  # of the families beside V4
TAIL_CONTEXT, TAIL_TARGET = 32_768, 1.6


class Workload:
    """Random prompts, sampled at temperature 1."""

    def __init__(self, llm: LLM, context: int = CONTEXT) -> None:
        self.llm, self._context, self._random = llm, context, np.random.default_rng(context)

    def prompts(self, batch: int) -> list[list[int]]:
        vocab_size = self.llm.engine.config.vocab_size
        return self._random.integers(vocab_size, size=(batch, self._context)).tolist()

    def seconds(self, prompts: list[list[int]], new_tokens: int) -> float:
        params = SamplingParams(max_tokens=new_tokens, ignore_eos=True)
        start = time.perf_counter()
        outputs = self.llm.generate(prompts, params, use_tqdm=False)
        seconds = time.perf_counter() - start
        if any(len(output.outputs[0].token_ids) != new_tokens for output in outputs):
            raise RuntimeError("A request ended early, so the timing is void.")
        return seconds

    def step_seconds(self, batch: int) -> float:
        """What further steps add, once there are enough for the whole batch to be decoding."""
        # With one more token, a hit leaves just that to compute, and needs no bucket of its own.
        prompts, fewest = [[*prompt, 0] for prompt in self.prompts(batch)], batch + 2
        # The first call prefills and the second resumes, so that the timed ones compile nothing.
        _, _, long, short = (
            self._seconds_and_steps(prompts, fewest + more) for more in (8, 8, TIMED_STEPS, 0)
        )
        return (long[0] - short[0]) / (long[1] - short[1])

    def prefill_seconds(self) -> float:
        _, *timed = (self.seconds([prompt], 1) for prompt in self.prompts(4))
        return statistics.median(timed)

    def _seconds_and_steps(self, prompts: list[list[int]], new_tokens: int) -> tuple[float, int]:
        """Steps are counted, since accepted drafts make them fewer than the tokens."""
        counters = self.llm.engine.metrics.steps.values()
        before = sum(counter.value for counter in counters)
        seconds = self.seconds(prompts, new_tokens)
        return seconds, sum(counter.value for counter in counters) - before


def _by_kernel(phase: str, activities: list[Activity], steps: int) -> Iterator[Result]:
    seconds: Counter[str] = Counter()
    for name, spent in busy_seconds(activities).items():
        ours = re.match(r"(\w+?)_mosaic_gpu_kernel", name)
        seconds.update({ours[1] if ours else "XLA's own kernels": spent})
    for name, spent in seconds.most_common():
        yield Result(f"{phase}: {name}", spent / steps * 1e3, "ms")


def _profile(workload: Workload) -> Iterator[Result]:
    first, prompt = workload.prompts(2)
    yield from _by_kernel("prefill", record(lambda: workload.seconds([first], 1)), 1)
    params = SamplingParams(max_tokens=PROFILED_STEPS + 4, ignore_eos=True)
    stream = workload.llm.stream(prompt, params)
    for _ in range(3):  # the engine runs a step ahead of what it yields
        next(stream)
    time.sleep(0.1)
    yield from _by_kernel("decode", record(lambda: list(stream)), PROFILED_STEPS)


def load_cut(cut: str, batch: int, context: int = CONTEXT, **keywords: Any) -> LLM:
    gc.collect()  # the last model must leave the device first
    length, (preset, overrides) = context + CONTEXT, CUTS[cut]
    return LLM(
        preset,
        load_format="dummy",
        hf_overrides=overrides,
        max_model_len=length,
        max_num_seqs=batch,
        max_num_batched_tokens=CONTEXT,
        num_gpu_blocks_override=batch * pages_for(length),
        **keywords,
    )


def measure(cut: str, batches: Sequence[int], *, profile: bool, long: bool) -> list[Result]:
    require_hopper(memory_share=0.9)
    bandwidth = copy_bandwidth()
    results = [Result("copy bandwidth", bandwidth * 1e-12, "TB/s")]
    results += _at_8k(cut, batches, bandwidth, profile)
    return results + list(_at_a_million(cut) if long else ())


def _at_8k(cut: str, batches: Sequence[int], bandwidth: float, profile: bool) -> Iterator[Result]:
    of_v4, has_tail = cut in FLASH_CUTS, parse_config(PRESETS[CUTS[cut][0]]).decoder is not None
    workload = Workload(load_cut(cut, max(batches), TAIL_CONTEXT if has_tail else CONTEXT))
    targets = FLOOR_TARGETS if of_v4 else OTHER_FLOOR_TARGETS
    speed = CONTEXT / workload.prefill_seconds()
    yield Result(
        f"{cut}, prefill, 8K", speed, "tokens/s", at_least=PREFILL_TARGET if of_v4 else None
    )
    for batch in batches:
        name = f"{cut}, decode, batch {batch}, 8K"
        step = workload.step_seconds(batch)
        floor = decode_bytes(workload.llm.engine.config, batch, CONTEXT) / bandwidth
        yield Result(f"{name}: step", step * 1e3, "ms")
        yield Result(f"{name}: floor", floor * 1e3, "ms")
        yield Result(name, step / floor, "x the floor", at_most=targets.get(batch))
    yield _memory(f"{cut}, 8K", workload.llm)
    yield from _profile(workload) if profile else ()
    yield from _on_the_tail(cut, workload.llm) if has_tail else ()


def _on_the_tail(cut: str, llm: LLM) -> Iterator[Result]:
    """Against an engine that sends every token through the decoder."""
    workload, engine, name = Workload(llm, TAIL_CONTEXT), llm.engine, f"{cut}, prefill, 32K"
    short = workload.prefill_seconds()
    capacity = dataclasses.replace(engine.capacity, tail=0)
    llm.engine = Engine(engine.runner, capacity, engine.tiers, None, seed=0)
    whole = workload.prefill_seconds()
    yield Result(f"{name}: whole", TAIL_CONTEXT / whole, "tokens/s")
    yield Result(f"{name}: with the tail", TAIL_CONTEXT / short, "tokens/s")
    yield Result(name, whole / short, "x as fast with the tail", at_least=TAIL_TARGET)


def _at_a_million(cut: str) -> Iterator[Result]:
    """Against the step at 8K in an engine that is sized for 8K."""
    short = Workload(load_cut(cut, 1)).step_seconds(1)
    llm, name = load_cut(cut, 1, LONG_CONTEXT), f"{cut}, decode, batch 1, 1M"
    step = Workload(llm, LONG_CONTEXT).step_seconds(1)
    yield Result(f"{name}: step", step * 1e3, "ms")
    yield Result(name, (step - short) * 1e3, "ms above 8K", at_most=LONG_TARGET_MS)
    yield _memory(f"{cut}, 1M", llm)


def _memory(name: str, llm: LLM) -> Result:
    worker = llm.engine.runner.hosts.worker
    held = sum(array.nbytes for array in jax.tree.leaves((worker.params, worker.state.pools)))
    beyond = (worker.mesh.local_devices[0].memory_stats()["peak_bytes_in_use"] - held) * 1e-9
    return Result(f"{name}: beyond weights and pools", beyond, "GB", at_most=MEMORY_TARGET_GB)
