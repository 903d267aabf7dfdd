"""Engines on the golden checkpoints. All have one shape, so that they share compiled programs."""

import contextlib
import copy
import dataclasses
import functools
from pathlib import Path

import jax
import numpy as np

from dsv4_jax import LLM, RequestOutput, SamplingParams
from dsv4_jax.engine.core import Engine
from dsv4_jax.engine.hosts import Hosts
from dsv4_jax.engine.runner import Runner
from dsv4_jax.engine.tiers import Tier
from dsv4_jax.engine.worker import Worker
from dsv4_jax.parallel.layout import ONE_DEVICE, Layout

GOLDENS = Path(__file__).parents[1] / "goldens" / "deepseek-v4"
SMALL, WHOLE = 16, 656  # the buckets; the larger takes either golden in one step
SLOTS, PAGES = 4, 6


def keywords_for(layout: Layout) -> dict:
    return {
        "data_parallel_size": layout.data,
        "decode_context_parallel_size": layout.context,
        "tensor_parallel_size": layout.tensor,
        "enable_expert_parallel": layout.expert_parallel,
    }


@functools.cache
def _loaded(name: str, dtype: str, layout: Layout, drafts: int) -> LLM:
    return LLM(
        GOLDENS / name,
        dtype=dtype,
        max_num_seqs=SLOTS,
        max_num_batched_tokens=WHOLE,
        num_gpu_blocks_override=PAGES,
        speculative_config={"method": name, "num_speculative_tokens": drafts} if drafts else None,
        **keywords_for(layout),
    )


def worker(llm: LLM) -> Worker:
    return llm.engine.runner.hosts.worker


def fresh_llm(
    name="mtp",
    dtype="float32",
    *,
    layout=ONE_DEVICE,
    speculative=0,
    step_tokens=SMALL,
    edit_params=None,
    stores=(),
    **changes,
) -> LLM:
    """A new engine, on weights that are already loaded. `changes` can only shrink its capacity."""
    llm = copy.copy(_loaded(name, dtype, layout, speculative))
    engine, sizes = llm.engine, {"step_tokens": step_tokens, "buckets": (SMALL, WHOLE)}
    old = worker(llm)
    params = edit_params(old.params) if edit_params else old.params
    params = jax.device_put(params, jax.tree.map(lambda x: x.sharding, old.params))
    runner = Runner(
        Hosts(Worker(old.settings, old.model, old.mesh, params, old.engram_tables)), engine.capacity
    )
    capacity = dataclasses.replace(engine.capacity, **sizes | changes)
    tiers = llm._keyed([Tier(store) for store in stores], runner)
    llm.engine = Engine(runner, capacity, tiers, tokenizer=None, seed=0)
    return llm


@functools.cache
def expected(name: str, array: str) -> np.ndarray:
    return np.load(GOLDENS / name / "expected.npz")[array]


def prompt(length: int, seed: int = 0) -> list[int]:
    return np.random.default_rng(seed).integers(2, 250, length).tolist()


def random_prompts(rng, count: int, longest: int) -> list[list[int]]:
    """Cuts of a few stems, at and around page boundaries, some with a tail of their own."""
    stems, prompts = [prompt(longest, seed) for seed in range(3)], []
    for index in range(count):
        cut = rng.choice([1, 2, 127, 128, 129, 256, 257, 385, rng.randint(1, longest)])
        tail = prompt(rng.choice([0, 0, 3, 130]), seed=10 + index)
        prompts.append((rng.choice(stems)[:cut] + tail)[:longest])
    return prompts


def traced(**options) -> SamplingParams:
    """Asks for every log-probability there is, and runs to `max_tokens`."""
    every = {"logprobs": -1, "prompt_logprobs": -1, "ignore_eos": True, "max_tokens": 4, "seed": 0}
    return SamplingParams(**every | options)


def hitting(**options) -> SamplingParams:
    return traced(prompt_logprobs=None, **options)


def generate(llm: LLM, prompts, params) -> list[RequestOutput]:
    return llm.generate(prompts, params, use_tqdm=False)


def all_logprobs(output: RequestOutput) -> np.ndarray:
    """[tokens - 1, V]: row t is the distribution after tokens 0 to t."""
    return np.stack([row.array for row in output.prompt_logprobs[1:] + output.outputs[0].logprobs])


def assert_same(actual: RequestOutput, plain: RequestOutput) -> None:
    assert [each.token_ids for each in actual.outputs] == [each.token_ids for each in plain.outputs]
    np.testing.assert_array_equal(*(all_logprobs(each).view(np.uint32) for each in (actual, plain)))


def assert_same_outputs(actual: RequestOutput, plain: RequestOutput) -> None:
    """For requests that leave their prompts unscored, so as to be able to hit."""
    for ours, theirs in zip(actual.outputs, plain.outputs, strict=True):
        assert ours.token_ids == theirs.token_ids
        bits = ([row.array.view(np.uint32) for row in each.logprobs] for each in (ours, theirs))
        np.testing.assert_array_equal(*bits)


def metric(llm: LLM, name: str, **labels: str) -> float:
    wanted = (each for each in llm.get_metrics() if each.name == name)
    return sum(each.value for each in wanted if labels.items() <= each.labels.items())


def steps(llm: LLM, bucket: int) -> int:
    return metric(llm, "dsv4:steps", bucket=str(bucket))


@contextlib.contextmanager
def compilations():
    """Collects an event for each program that is compiled, or read from the persistent cache."""
    events = []

    def listener(event, seconds, **_):
        events.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        jax.jit(lambda: 0)()
        assert events.pop()  # the listener does hear
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


def primitives(jaxpr):
    """The names of the operations outside kernels."""
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        if equation.primitive.name not in ("pallas_call", "mpmd_map", "core_map"):
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from primitives(inner)


def assert_idle(llm: LLM) -> None:
    scheduler = llm.engine.scheduler
    assert scheduler.counts == (0, 0)
    for replica in scheduler.replicas:
        assert not replica.finishing
        for allocator in (replica.slots, replica.entry_pages, replica.window_pages):
            assert allocator.free == allocator.size
