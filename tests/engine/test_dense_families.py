"""Llama, Qwen3, its mixtures and DeepSeek-V2, against transformers and against themselves."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax import LLM, functional
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.model.model import Model
from dsv4_jax.parallel.layout import Layout
from pallas_kernels.ops import Ops
from serving.cli import main
from tests.compiling import quick_jit
from tests.engine.engines import PAGES, SLOTS, gib_for, keywords_for
from tests.engine.support import all_logprobs, assert_same, generate, traced
from tests.goldens import DENSE, golden_arrays, golden_folder
from tests.model.driver import Driver
from tests.parallel.meshes import needs_eight

every_family = pytest.mark.parametrize("name", DENSE)
SIZES = {"max_num_seqs": SLOTS, "max_num_batched_tokens": 16, "num_gpu_blocks_override": PAGES}
SPLITS = {"one": Layout(), "2:1": Layout(data=2, ffn=1), "2:2": Layout(tensor=2, ffn=2)}
ONE_OF_EACH = pytest.mark.exhaustive(reason="CI probes each kind of attention, and one FFN split")
ONE_MESH = pytest.mark.exhaustive(reason="CI runs each kind of attention on a mesh of every axis")


def assert_golden(name, logits, experts):
    expected = golden_arrays(name)
    assert np.abs(logits[expected["positions"]] - expected["logits"]).max() < 1e-4
    assert {f"experts_{x}" for x in experts} == {x for x in expected if x.startswith("experts")}
    for layer, chosen in experts.items():
        np.testing.assert_array_equal(np.sort(chosen), expected[f"experts_{layer}"])


@every_family
def test_the_step_matches_transformers_in_float32(name):
    checkpoint = open_checkpoint(golden_folder(name))
    driver = Driver(Model(checkpoint.config, jnp.float32, Ops()), checkpoint.load(jnp.float32))
    logits, _, choices = driver.prefill(golden_arrays(name)["tokens"], rows=43)
    assert_golden(name, logits, {i: choices[i].experts for i in checkpoint.config.mixtures})


@pytest.mark.slow
@every_family
def test_the_functional_model_matches_transformers(name):
    model, params = functional.load(golden_folder(name))
    output = quick_jit(functional.forward)(model, params, golden_arrays(name)["tokens"])
    assert_golden(name, output.logits, output.experts)


@pytest.mark.slow
def test_a_tied_embedding_gets_the_head_s_gradient_too():
    (model, params), tokens = functional.load(golden_folder("llama")), np.array([3, 4])

    def last_logit(params):
        return functional.forward(model, params, tokens).logits[-1, 9]

    rows = quick_jit(jax.grad(last_logit))(params).embedding.values
    assert np.flatnonzero(np.abs(rows).sum(1)).tolist() == [3, 4, 9]


@pytest.mark.slow
@needs_eight
@pytest.mark.parametrize(
    ("name", "split"),
    [
        (name, split)
        if (name, split) in {("llama", "one"), ("deepseek_v2", "one"), ("qwen3_moe", "2:2")}
        else pytest.param(name, split, marks=ONE_OF_EACH)
        for name in DENSE
        for split in SPLITS
    ],
)
def test_the_probe_finds_no_differing_bit(capsys, name, split):
    keywords = SIZES | keywords_for(SPLITS[split]) | {"max_num_batched_tokens": 64}
    keywords |= {"model": golden_folder(name), "max_prompt_len": 133}
    flags = [f"--{key.replace('_', '-')}={x}" for key, x in keywords.items() if x]
    assert main(["probe", "--no-second-process", *flags]) == 0
    _, _, *table, summary = capsys.readouterr().out.splitlines()
    assert summary == f"{len(table)} of {len(table)} cases pass."


@functools.cache
def rounded_logprobs(name, **keywords):
    llm = LLM(golden_folder(name), **SIZES, **keywords)
    tokens = golden_arrays(name)["tokens"].tolist()
    return all_logprobs(*generate(llm, [tokens], traced(max_tokens=3)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v2"])
def test_bfloat16_stays_near_float32(name):
    expected = golden_arrays(name)
    gaps = rounded_logprobs(name)[expected["positions"]] - expected["logits"]
    assert np.median(gaps.std(1) / expected["logits"].std(1)) < 0.03


@pytest.mark.slow
def test_a_greedy_reply_is_the_same_alone_and_beside_one_that_samples():
    """A CPU's step leaves out most of the sampler when every row is greedy."""
    llm, prompts = LLM(golden_folder("qwen3_moe"), **SIZES), [[5, 6, 7]] * 2
    params = traced(temperature=0, max_tokens=12), traced(top_k=50, max_tokens=12)
    together = generate(llm, prompts, list(params))
    for output, own in zip(together, params, strict=True):
        assert_same(output, *generate(llm, prompts[:1], own))
    greedy, sampled = (output.outputs[0] for output in together)
    assert greedy.token_ids == [row.array.argmax() for row in greedy.logprobs] != sampled.token_ids


@pytest.mark.slow
def test_offloaded_experts_change_no_bit():
    offloaded = rounded_logprobs("qwen3_moe", cpu_offload_gb=gib_for("qwen3_moe", 5))
    np.testing.assert_array_equal(offloaded, rounded_logprobs("qwen3_moe"))


@pytest.mark.slow
@needs_eight
@pytest.mark.parametrize(
    "name", [*(pytest.param(x, marks=ONE_MESH) for x in DENSE[:2]), *DENSE[2:]]
)
def test_a_mesh_gives_one_device_s_bits(name):
    layout = Layout(data=2, context=2, tensor=2, expert_parallel=True)
    on_mesh = rounded_logprobs(name, **keywords_for(layout))
    np.testing.assert_array_equal(on_mesh, rounded_logprobs(name))
