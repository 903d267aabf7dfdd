"""The whole step on the Mosaic GPU kernels, at the released widths."""

import copy
import dataclasses

import numpy as np
import pytest

from dsv4_jax import LLM, SamplingParams, StructuredOutputsParams
from dsv4_jax.backends.hopper import HOPPER
from dsv4_jax.bench.cuts import SMALL_MIXTURES
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.config.layers import cut_into_runs
from dsv4_jax.config.settings import Settings
from dsv4_jax.config.speculation import ADAPTIVE
from dsv4_jax.engine.core import Engine
from dsv4_jax.families.registry import PRESETS
from dsv4_jax.runtime.compile.abstract import abstract_step
from dsv4_jax.runtime.fit.capacity import plan_capacity
from pallas_kernels.ops import Ops
from tests.engine.support import (
    assert_same,
    assert_same_outputs,
    generate,
    metric,
    prompt,
    steps,
    traced,
)
from tests.pallas_kernels.cases import needs_mosaic

BUCKETS = (8, 64, 256, 4096)  # each picks other tiles


def preset(name, **overrides):
    return open_checkpoint(name, load_format="dummy", hf_overrides=overrides).config


def on_reference(config):
    ops = HOPPER.ops(config)
    return {op.name for op in dataclasses.fields(Ops) if getattr(ops, op.name) is op.default}


@pytest.mark.lowering
@needs_mosaic
def test_only_the_ops_that_a_size_concerns_leave_their_kernels():
    assert not any(on_reference(preset(name)) for name in ("nano", *PRESETS))
    assert on_reference(preset("deepseek-v4-flash", index_n_heads=72)) == {"index_scores"}
    assert not on_reference(preset("qwen3-30b-a3b", hidden_size=576))  # it has no streams


@pytest.mark.lowering
@needs_mosaic
@pytest.mark.parametrize("name", SMALL_MIXTURES)
def test_a_step_with_dense_attention_leaves_no_product_to_xla(name):
    model = HOPPER.model(preset(name, num_hidden_layers=2))
    capacity = plan_capacity(Settings(), model, free_bytes=64 << 30)
    step = abstract_step(model, capacity, capacity.buckets[0], model.layout.abstract_mesh())
    text = step.lower(lowering_platforms=("cuda",)).as_text()
    assert "@mosaic_gpu" in text
    assert "dot_general" not in text


@pytest.mark.gpu
def test_no_bit_depends_on_the_bucket_at_full_width():
    cut = {"num_hidden_layers": 4, "n_routed_experts": 32, "vocab_size": 2048}
    limits = {"max_model_len": 4096, "max_num_seqs": 4, "max_num_batched_tokens": BUCKETS[-1]}
    loaded = LLM(
        "deepseek-v4-flash", load_format="dummy", hf_overrides=cut, precompile=False, **limits
    )
    engine = loaded.engine
    assert engine.runner.model == HOPPER.model(engine.config)
    engine.runner.compile_steps(BUCKETS)

    def run(bucket, prompts, **options):
        llm = copy.copy(loaded)
        capacity = dataclasses.replace(engine.capacity, step_tokens=bucket - 1, buckets=BUCKETS)
        llm.engine = Engine(engine.runner, capacity, engine.tiers, None, seed=0)
        outputs = generate(llm, prompts, traced(**options))
        assert steps(llm, bucket)
        return outputs[-1]

    tokens = prompt(2300)  # past 2,051, where top-k starts to drop entries
    plain = run(BUCKETS[-1], [tokens], max_tokens=8)
    for bucket in BUCKETS:
        assert_same(run(bucket, [prompt(37, seed=1), tokens], max_tokens=8), plain)


@pytest.mark.gpu
def test_decode_s_unrolled_loop_gives_the_bits_of_prefill_s_rolled_one():
    cut = {"num_hidden_layers": 21, "n_routed_experts": 8, "vocab_size": 2048}
    limits = {"max_model_len": 512, "max_num_seqs": 1, "max_num_batched_tokens": 512}
    pool = {"num_gpu_blocks_override": 8, "enable_prefix_caching": False, "precompile": False}
    llm = LLM("deepseek-v4-flash", load_format="dummy", hf_overrides=cut, **limits, **pool)
    run = cut_into_runs(llm.engine.config.layers)[-1]
    assert (run.repeats, HOPPER.unrolling(run, 8), HOPPER.unrolling(run, 512)) == (9, 2, 1)
    tokens, params = prompt(400), SamplingParams(max_tokens=16, ignore_eos=True, logprobs=0)
    reply = llm.generate([tokens], params, use_tqdm=False)[0].outputs[0]
    sampled = zip(reply.logprobs, reply.token_ids, strict=True)
    decoded = [row[token].logprob for row, token in sampled]
    (scored,) = llm.score([tokens], [reply.token_ids], use_tqdm=False)
    np.testing.assert_array_equal(np.float32(decoded), scored.logprobs)


@pytest.mark.gpu
def test_kernels_that_share_a_multiprocessor_give_the_same_bits_every_time():
    """At this size the compressor's kernels fit beside the query's linear, and delay its loads."""
    cut = {"num_hidden_layers": 16, "n_routed_experts": 8, "vocab_size": 2048}
    limits = {"max_model_len": 8200, "max_num_seqs": 1, "max_num_batched_tokens": 1024}
    pool = {"num_gpu_blocks_override": 128, "enable_prefix_caching": False, "precompile": False}
    llm = LLM("deepseek-v4-flash", load_format="dummy", hf_overrides=cut, **limits, **pool)
    tokens = prompt(8192)
    first, *rest = (llm.score([tokens[:1]], [tokens[1:]])[0].logprobs for _ in range(24))
    assert [int(np.argmax(each != first)) for each in rest if (each != first).any()] == []


@pytest.mark.gpu
def test_a_grammar_s_drafts_change_no_bit():
    digits = StructuredOutputsParams(regex=r"Ones: [0-9] \+ [0-9] = [0-9]{1,2}[a-z ,.0-9]{12}")
    params = SamplingParams(structured_outputs=digits, seed=1, n=2, max_tokens=24, logprobs=-1)
    drafts = {"method": "mtp", "num_speculative_tokens": 2, ADAPTIVE: False}
    sizes = {"max_num_batched_tokens": 16, "num_gpu_blocks_override": 128}
    engines = [LLM("nano", speculative_config=each, **sizes) for each in (drafts, None)]
    question = [{"role": "user", "content": "What is 47 + 38?"}]
    assert_same_outputs(*(llm.chat(question, params, use_tqdm=False)[0] for llm in engines))
    assert metric(engines[0], "vllm:spec_decode_num_accepted_tokens") > 0
