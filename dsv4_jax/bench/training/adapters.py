"""Times LoRA adapters: what they add to a decode step, and a round of RL on the whole V4-Flash."""

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dsv4_jax import functional
from dsv4_jax.bench.cuts import WHOLE_FLASH
from dsv4_jax.bench.parts import Parts, in_subprocess, require_hopper_for_others, run_all
from dsv4_jax.bench.results import Result, require_hopper
from dsv4_jax.bench.timing import by_kernel
from dsv4_jax.bench.workload import (
    PROFILED_STEPS,
    Workload,
    compile_for,
    load_cut,
    load_dummy,
    room_for,
)
from dsv4_jax.checkpoint.adapters.adapter import Adapter, new_adapter, with_random_effect
from dsv4_jax.llm import LLM
from dsv4_jax.sampling.params import SamplingParams
from dsv4_jax.training.frozen import Frozen

CUT, BATCHES, ADAPTERS, RANK = "flash-64", (1, 64), 8, 16
COST_TARGET = 12  # %, over a step without `enable_lora`
TOKENS, SAMPLED = 4096, 64  # of the sequence that is trained on, and how many of them are sampled
OFFLOADED_GB = 60  # which leaves an H200 room for the gradient's scratch
STEP_SIZE = 1e-3


def measure(parts: Collection[str], *, profile: bool) -> Iterator[Result]:
    """Runs the `parts`, which are named as in `dsv4 bench lora --only`."""
    require_hopper_for_others()
    runs: Parts = {"decode": in_subprocess(decode, profile), "train": in_subprocess(whole_flash)}
    return run_all({name: run for name, run in runs.items() if name in parts})


def decode(profile: bool) -> Iterator[Result]:
    """Times decode steps in which requests take the adapters in turn, and steps without LoRA."""
    require_hopper()
    with load_cut(CUT, max(BATCHES)) as llm:
        compile_for(llm, BATCHES)
        plain = [Workload(llm).step_seconds(batch) for batch in BATCHES]
    room = {"enable_lora": True, "max_loras": ADAPTERS, "max_lora_rank": RANK}
    compile_for(llm := load_cut(CUT, max(BATCHES), **room), BATCHES)
    workload = Workload(llm, adapters=random_adapters(llm, ADAPTERS))
    for batch, baseline in zip(BATCHES, plain, strict=True):
        name = f"{CUT}, decode, batch {batch}"
        with workload.decoding(batch) as decoding:
            step = decoding.step_seconds()
            yield Result(f"{name}: without LoRA", baseline * 1e3, "ms")
            yield Result(f"{name}: with adapters", step * 1e3, "ms")
            yield Result(name, 100 * (step / baseline - 1), "% longer", at_most=COST_TARGET)
            if profile:
                yield from by_kernel(name, decoding.profile(), PROFILED_STEPS)


def random_adapters(llm: LLM, count: int) -> Sequence[Adapter]:
    """Returns different adapters of every module that can be adapted."""
    blank = new_adapter(llm.engine.config, RANK, RANK, None, use_rslora=False, seed=0)
    return [with_random_effect(blank, seed) for seed in range(count)]


def whole_flash() -> Iterator[Result]:
    """Trains an adapter on the whole of V4-Flash, with some of its experts in host memory."""
    require_hopper(memory_share=0.95)
    sizes = room_for(1, TOKENS) | {"max_num_batched_tokens": TOKENS, "max_lora_rank": RANK}
    llm = load_dummy(WHOLE_FLASH, enable_lora=True, cpu_offload_gb=OFFLOADED_GB, **sizes)
    compile_for(llm, [1])
    yield from train(llm, TOKENS - SAMPLED, SAMPLED)
    yield Result("peak memory", jax.devices()[0].memory_stats()["peak_bytes_in_use"] / 2**30, "GiB")


def train(llm: LLM, prompt_length: int, sampled: int) -> Iterator[Result]:
    """Samples, takes a gradient and updates the adapter, twice. The first round also compiles."""
    model, base = functional.frozen(llm)
    adapter = functional.init_adapter(model, r=RANK, lora_alpha=RANK)
    adapter = jax.device_put(
        adapter, jax.NamedSharding(model.mesh, jax.P())
    )  # as a step returns it
    prompt = np.random.default_rng(0).integers(model.config.vocab_size, size=prompt_length).tolist()
    sampling = SamplingParams(max_tokens=sampled, ignore_eos=True, logprobs=0, seed=0)
    for name in ("first round", "second round"):
        seconds: dict[str, float] = {}
        with _timed(seconds, "sampling"):
            (output,) = llm.generate([prompt], sampling, use_tqdm=False, lora_request=adapter)
        reply = output.outputs[0]
        with _timed(seconds, "gradient"):
            tokens = np.array(prompt + reply.token_ids, np.int32)
            slopes, trainer = jax.block_until_ready(_gradient(adapter, model, base, tokens))
        with _timed(seconds, "update"):
            adapter = jax.block_until_ready(_descend(adapter, slopes))
        yield from (Result(f"{name}: {stage}", spent, "s") for stage, spent in seconds.items())

        rows: Any = zip(reply.logprobs or (), reply.token_ids, strict=True)
        sampler = np.array([row[token].logprob for row, token in rows], np.float32)
        differing = sampler.view(np.uint32) != np.asarray(trainer)[-sampled:].view(np.uint32)
        yield Result(f"{name}: samples that differ", int(differing.sum()), "tokens", at_most=0)
        yield Result(f"{name}: loss", float(-trainer.mean()), "nats")


@jax.jit
def _gradient(
    adapter: Adapter, model: functional.Model, base: Frozen, tokens: Array
) -> tuple[Adapter, Array]:
    """Returns the gradient of the mean surprise, and each token's log-probability."""

    def loss(adapter: Adapter) -> tuple[Array, Array]:
        logprobs = functional.token_logprobs(model, base, tokens, adapter=adapter)
        return -logprobs.mean(), logprobs

    return jax.grad(loss, has_aux=True)(adapter)


@jax.jit
def _descend(adapter: Adapter, slopes: Adapter) -> Adapter:
    return jax.tree.map(lambda x, slope: x - STEP_SIZE * jnp.sign(slope), adapter, slopes)


@contextmanager
def _timed(seconds: dict[str, float], stage: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[stage] = time.perf_counter() - start
