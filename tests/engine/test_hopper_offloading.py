"""Whole engines with experts in pinned memory, at the released widths, against resident ones."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from dsv4_jax import LLM
from dsv4_jax.bench.workload import resize
from tests.engine.support import assert_same, generate, metric, prompt, steps, traced, worker
from tests.engine.test_hopper_families import V41

pytestmark = pytest.mark.gpu

BUCKETS = 8, 32, 512  # with few misses, with more than there are victims, and streamed
FLASH = {"num_hidden_layers": 4, "n_routed_experts": 32, "vocab_size": 2048}
MODELS = {
    "flash": ("deepseek-v4-flash", 1.0, {"load_format": "dummy", "hf_overrides": FLASH}),
    "v41": ("deepseek-v4.1-flash", 0.8, {"load_format": "dummy", "hf_overrides": V41}),
    "reference-ops": ("nano", 0.001, {"kernels": "xla"}),
}


@pytest.mark.parametrize(("model", "gib", "keywords"), MODELS.values(), ids=MODELS)
def test_offloaded_experts_give_the_resident_bits_and_tier_keys(model, gib, keywords):
    limits = {"max_model_len": 1024, "max_num_seqs": 4, "max_num_batched_tokens": BUCKETS[-1]}
    keywords = keywords | limits | {"num_gpu_blocks_override": 32, "precompile": False}
    llm, resident = both = [LLM(model, cpu_offload_gb=size, **keywords) for size in (gib, 0)]
    for each in both:
        resize(each, buckets=BUCKETS, upper_buckets=(), snapshot_tokens=0)
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda each: each.engine.runner.compile_steps(BUCKETS), both))

    for length in (700, 20, 3, 400):
        outputs = (generate(each, [prompt(length)], traced(max_tokens=12)) for each in both)
        assert_same(*(output for (output,) in outputs))
    assert all(steps(llm, bucket) for bucket in BUCKETS)
    assert 0 < worker(llm).experts.bank.resident < worker(llm).experts.bank.experts
    assert min(metric(llm, f"dsv4:expert_cache_{kind}") for kind in ("hits", "misses")) > 0
    assert llm.engine.runner.numerics() == resident.engine.runner.numerics()
