"""Times transformers: on a GPU with a cut of V4-Flash, and on the CPU beside our own engine."""

import copy
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from absl import logging

from dsv4_jax.bench.results import Result
from dsv4_jax.families.registry import PRESETS
from dsv4_jax.llm import LLM
from dsv4_jax.sampling.params import SamplingParams

EXPERTS, TIMED_STEPS = 16, 4  # one in four steps makes a compressed entry
CONTEXTS = range(8192, 0, -1024)  # its attention holds a score for every pair of tokens
CONFIG = PRESETS["deepseek-v4-flash"] | {"n_routed_experts": EXPERTS}
CPU_PROMPT_TOKENS, CPU_OUTPUT_TOKENS, CPU_REPEATS = 32, 64, 3


def measure() -> Iterator[Result]:
    """Times prefill and decode in bfloat16, at the longest of `CONTEXTS` that fits the GPU."""
    try:
        import torch

        model = _random_model()
    except ImportError as error:
        logging.warning("transformers is not timed: %s", error)
        return
    for context in CONTEXTS:
        try:
            with torch.inference_mode():
                prefill, step = _prefill_and_step_seconds(model, context)
        except torch.OutOfMemoryError:
            continue
        name = f"transformers, {CONFIG['num_hidden_layers']} layers, {EXPERTS} experts, bf16"
        length = f"{context // 1024}K"
        yield Result(f"{name}, prefill, {length}", context / prefill, "tokens/s")
        yield Result(f"{name}, decode, batch 1, {length}: step", step * 1e3, "ms")
        return
    raise RuntimeError("transformers ran out of memory at every context.")


def measure_on_cpu(model: str, batch: int, dtype: str) -> Iterator[Result]:
    """Times greedy replies to a batch of random prompts, from the call to the last token.

    On a busy machine, keep the process to one core and compare CPU time: PyTorch's threads spin
    while they wait for each other.
    """
    if jax.default_backend() != "cpu":
        raise ValueError("This benchmark is for the CPU. Set JAX_PLATFORMS=cpu.")
    try:
        import torch
        from transformers import AutoModelForCausalLM
    except ImportError:
        raise ValueError('It needs an extra: pip install ".[transformers]"') from None

    def timed(generate: Callable[[], object]) -> tuple[float, float]:
        wall, cpu = time.perf_counter(), time.process_time()
        generate()
        return time.perf_counter() - wall, time.process_time() - cpu

    with LLM(model, dtype=dtype, enable_prefix_caching=False) as llm:
        shape, length = (batch, CPU_PROMPT_TOKENS), CPU_OUTPUT_TOKENS
        prompts = np.random.default_rng(0).integers(llm.engine.config.vocab_size, size=shape)
        params = SamplingParams(temperature=0, max_tokens=length, ignore_eos=True)
        ours = partial(llm.generate, prompts.tolist(), params, use_tqdm=False)
        their_dtype = torch.float32 if dtype == "float32" else torch.bfloat16
        peer: Any = AutoModelForCausalLM.from_pretrained(model, dtype=their_dtype)
        ids, greedy = torch.tensor(prompts), {"do_sample": False, "eos_token_id": None}
        mask = torch.ones_like(ids)
        theirs = partial(peer.generate, ids, attention_mask=mask, max_new_tokens=length, **greedy)
        # They take turns, so that both meet the same load. The first turn compiles.
        turns = [[timed(ours), timed(theirs)] for _ in range(1 + CPU_REPEATS)]
    speeds = batch * length / np.median(turns[1:], axis=0)
    for unit, (our_speed, their_speed) in zip(("s", "CPU second"), speeds.T, strict=True):
        case = f"batch {batch}, {str(their_dtype).removeprefix('torch.')}"
        yield Result(f"{case}: dsv4-jax", our_speed, f"tokens/{unit}")
        yield Result(f"{case}: transformers", their_speed, f"tokens/{unit}")
        target = 1 if batch == 8 else None
        yield Result(f"{case}: ratio of tokens/{unit}", our_speed / their_speed, "x", target)


def _random_model() -> Any:
    """Builds a model whose random weights are drawn on the GPU, and never exist on the host."""
    import torch
    from transformers import AutoModelForCausalLM, DeepseekV4Config

    torch.manual_seed(0)
    hf_config = DeepseekV4Config.from_dict(copy.deepcopy(CONFIG))
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(hf_config, dtype=torch.bfloat16)
        for name, table in model.named_buffers():
            if name.endswith("tid2eid"):  # left at zero, every token would go to one expert
                draws = torch.rand(len(table), hf_config.n_routed_experts)
                table.copy_(draws.topk(table.shape[1]).indices)
    return model.eval()


def _prefill_and_step_seconds(model: Any, context: int) -> tuple[float, float]:
    import torch

    def advance(tokens: Any, cache: Any) -> tuple[float, Any, Any]:
        start = time.perf_counter()
        output = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
        token = output.logits[:, -1].float().softmax(-1).multinomial(1)
        token.item()  # waits for the device
        return time.perf_counter() - start, token, output.past_key_values

    prompt = torch.randint(model.config.vocab_size, (1, context), device=model.device)
    advance(prompt, None)  # the first of each kind loads kernels, and is not counted
    prefill, token, cache = advance(prompt, None)
    steps = []
    for _ in range(1 + TIMED_STEPS):
        seconds, token, cache = advance(token, cache)
        steps.append(seconds)
    return prefill, statistics.mean(steps[1:])
