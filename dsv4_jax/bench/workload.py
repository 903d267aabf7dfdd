"""Runs random prompts through an engine at temperature 1, and times them by wall clock."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import jax
import numpy as np

from dsv4_jax.bench.cuts import CUTS
from dsv4_jax.bench.timing import Activity, record
from dsv4_jax.cache.pages import pages_for
from dsv4_jax.checkpoint.adapters.adapter import Adapter
from dsv4_jax.engine.core import Engine
from dsv4_jax.engine.limits import random_prompts
from dsv4_jax.engine.request import Request
from dsv4_jax.llm import LLM
from dsv4_jax.runtime.runner import worker_of
from dsv4_jax.sampling.params import SamplingParams
from dsv4_jax.text.prompts import Prompt

CONTEXT = 8192
SETTLING_STEPS, TIMED_STEPS, PROFILED_STEPS = 8, 128, 16


def dummy_settings(cut: str) -> dict[str, Any]:
    """Returns the keywords of `LLM` for one of `CUTS` with random weights."""
    preset, overrides = CUTS[cut]
    return {"model": preset, "load_format": "dummy", "hf_overrides": overrides}


def room_for(batch: int, length: int) -> dict[str, Any]:
    """Returns the keywords of `LLM` that hold exactly `batch` requests of `length` tokens."""
    pages = batch * pages_for(length)
    return {"max_model_len": length, "max_num_seqs": batch, "num_gpu_blocks_override": pages}


def load_dummy(cut: str, **keywords: Any) -> LLM:
    """Loads one of `CUTS` with nothing compiled. `compile_for` then compiles what is timed."""
    return LLM(**dummy_settings(cut), precompile=False, **keywords)


def load_cut(cut: str, batch: int, context: int = CONTEXT, **keywords: Any) -> LLM:
    """Loads one of `CUTS` with room for `batch` requests of `context` tokens and 8K more."""
    sizes = room_for(batch, context + CONTEXT)
    return load_dummy(cut, max_num_batched_tokens=CONTEXT, **sizes | keywords)


def compile_for(llm: LLM, batches: Iterable[int]) -> None:
    """Leaves the engine only its largest bucket and one for each batch, compiled in parallel.

    A batch gets the bucket that it would in an engine with one slot for each of its requests.
    """
    capacity = llm.engine.capacity
    smallest, largest = capacity.buckets[0], capacity.buckets[-1]
    powers = (1 << (batch * (1 + capacity.drafts) - 1).bit_length() for batch in batches)
    buckets = sorted({largest, *(min(max(rows, smallest), largest) for rows in powers)})
    resize(llm, buckets=tuple(buckets))
    llm.engine.runner.compile_steps(buckets)


def resize(llm: LLM, **changes: Any) -> None:
    """Rebuilds the engine with `changes` to its `Capacity`, on the same weights and pools."""
    engine = llm.engine
    capacity = dataclasses.replace(engine.capacity, **changes)
    llm.engine = Engine(engine.runner, capacity, engine.tiers, engine.tokenizer, seed=0)


class Decoding:
    """Times a batch whose requests are all decoding. Each measurement advances it further."""

    def __init__(self, engine: Engine, steps: Iterator[list[Request]], batch: int) -> None:
        self._worker, self._steps, self._batch = worker_of(engine.runner), steps, batch

    def step_seconds(self) -> float:
        self._take(SETTLING_STEPS)
        return self._take(TIMED_STEPS) / TIMED_STEPS

    def seconds_for(self, steps: int) -> float:
        """Times exactly that many steps, from an idle device to an idle one."""
        self._wait()
        start = time.perf_counter()
        self._take(steps)
        self._wait()
        return time.perf_counter() - start

    def host_seconds(self) -> float:
        """Returns the host's time for a step, taken with the device idle so that nothing waits."""
        seconds = 0.0
        for _ in range(TIMED_STEPS):
            self._wait()
            seconds += self._take(1)
        return seconds / TIMED_STEPS

    def profile(self) -> list[Activity]:
        """Returns the GPU's activities over `PROFILED_STEPS` whole steps."""
        self._wait()
        return record(lambda: self.seconds_for(PROFILED_STEPS))

    def _take(self, steps: int) -> float:
        """Runs that many steps, and returns their seconds. The device may not have finished."""
        start = time.perf_counter()
        for _ in range(steps):
            if len(next(self._steps, ())) != self._batch:
                raise RuntimeError("A request ended early or had to wait, so the timing is void.")
        return time.perf_counter() - start

    def _wait(self) -> None:
        jax.block_until_ready(self._worker.state)


class Workload:
    """Sends random prompts of `context` tokens. No two are alike, so none hits the prefix cache."""

    def __init__(
        self,
        llm: LLM,
        context: int = CONTEXT,
        adapters: Sequence[Adapter] = (),  # the requests that `decoding` makes take them in turn
    ) -> None:
        self.llm, self._context, self._random = llm, context, np.random.default_rng(context)
        self._adapters = [llm.adapters.get(adapter) for adapter in adapters]

    def prefill(self) -> float:
        """Prefills one new prompt, and returns the seconds that it took."""
        (prompt,), start = self._prompts(1), time.perf_counter()
        (output,) = self.llm.generate([prompt], SamplingParams(max_tokens=1), use_tqdm=False)
        seconds = time.perf_counter() - start
        if not output.outputs[0].token_ids:
            raise RuntimeError("A request ended early, so the timing is void.")
        return seconds

    def prefill_seconds(self) -> float:
        """Returns the median of three prefills, after one that warms up."""
        _, *timed = (self.prefill() for _ in range(4))
        return statistics.median(timed)

    @contextmanager
    def decoding(self, batch: int) -> Iterator[Decoding]:
        """Prefills `batch` prompts in `LLM.generate`'s loop, and yields them as they decode."""
        engine, params = self.llm.engine, SamplingParams(max_tokens=None, ignore_eos=True)
        each = map(engine.compile(params).with_adapter, itertools.cycle(self._adapters or [None]))
        requests = [*map(engine.prepare, map(Prompt, self._prompts(batch)), each)]
        (last,) = requests[-1].choices
        with closing(engine.run(requests)) as steps:
            while not (last.generated or last.finish_reason):
                next(steps)
            yield Decoding(engine, steps, batch)

    def step_seconds(self, batch: int) -> float:
        with self.decoding(batch) as decoding:
            return decoding.step_seconds()

    def _prompts(self, batch: int) -> list[list[int]]:
        return random_prompts(self._random, self.llm.engine.config, batch, self._context)
