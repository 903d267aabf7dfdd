"""Times transformers on V4-Flash in bfloat16, with as many experts as an 80 GB card holds."""

import copy
import statistics
import time
from collections.abc import Iterator
from typing import Any

from absl import logging

from dsv4_jax.bench.results import Result
from dsv4_jax.families.registry import PRESETS

EXPERTS, TIMED_STEPS = 16, 4  # one in four steps makes a compressed entry
CONTEXTS = range(8192, 0, -1024)  # its attention holds a score for every pair of tokens
CONFIG = PRESETS["deepseek-v4-flash"] | {"n_routed_experts": EXPERTS}


def measure() -> Iterator[Result]:
    """Times prefill and decode at the longest of `CONTEXTS` that fits in memory."""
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
