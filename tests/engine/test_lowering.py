"""Steps that another process lowers. A GPU's are all such; here they are the CPU's."""

import dataclasses
import subprocess

import jax
import pytest

from dsv4_jax import LLM
from dsv4_jax.backends.hopper import HOPPER
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.config.settings import Settings
from dsv4_jax.parallel.layout import Layout
from dsv4_jax.runtime.compile import lowering
from dsv4_jax.runtime.compile.abstract import abstract_arrays
from dsv4_jax.runtime.compile.programs import compiler_options
from dsv4_jax.runtime.fit.capacity import plan_capacity
from dsv4_jax.step.plan import blank_inputs
from tests.engine.engines import DRAFTS, SMALL
from tests.engine.support import (
    GOLDENS,
    assert_masks_hold_with_drafts,
    assert_same,
    fresh_llm,
    generate,
    prompt,
    traced,
    worker,
)
from tests.pallas_kernels.cases import needs_mosaic


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(lowering, "_folder", lambda: tmp_path)
    return tmp_path


def kept(llm, program="step"):
    step = lowering.cached_step(worker(llm).model, "cpu", program)
    options = compiler_options(worker(llm).mesh)
    static = "bucket", "upper_rows"
    return jax.jit(step, static_argnames=static, donate_argnums=1, compiler_options=options)


def lower(llm):
    own, capacity = worker(llm), llm.engine.capacity
    plans = blank_inputs(SMALL, capacity, own.model.config)
    kept(llm).lower(own.params, own.state, plans, bucket=SMALL)


@pytest.mark.slow
def test_a_kept_step_is_lowered_once_and_gives_the_same_bits(cache, monkeypatch):
    llm = LLM(
        GOLDENS / "dspark",
        hf_overrides={"num_hidden_layers": 1},  # which is compiled twice
        decode_context_parallel_size=2,
        max_num_batched_tokens=SMALL,
        enable_traces=True,
    )
    (plain,) = generate(llm, [prompt(140)], traced(max_tokens=4))
    pair, own = ([[5]], [prompt(20)]), worker(llm)
    (untraced,) = llm.score(*pair, use_tqdm=False)
    lower(llm)
    (file,) = cache.iterdir()

    own.programs = own.programs._replace(step=kept(llm))
    (score,) = llm.score(*pair, trace=True, use_tqdm=False)
    assert score.logprobs.tobytes() == untraced.logprobs.tobytes()
    assert score.trace.experts[0].min() >= 0
    assert score.trace.hidden_states[0].any()

    def interrupted(*_, **__):
        return subprocess.CompletedProcess((), -9, b"", b"Killed")

    monkeypatch.setattr(subprocess, "run", interrupted)
    assert_same(generate(llm, [prompt(140)], traced(max_tokens=4))[0], plain)

    with pytest.raises(RuntimeError, match="16} ended with status -9:\nKilled"):
        lower(fresh_llm())
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(RuntimeError, match="Killed"):
        lower(llm)


@pytest.mark.slow
def test_the_parts_of_a_step_can_be_lowered_by_another_process_too(cache):
    llm = fresh_llm("dspark", speculative=DRAFTS["dspark"])
    own, parts = worker(llm), ("propose", "sample_held")
    own.programs = own.programs._replace(**{name: kept(llm, name) for name in parts})
    assert_masks_hold_with_drafts(llm, fresh_llm("dspark", speculative=DRAFTS["dspark"], drafts=0))
    assert len([*cache.iterdir()]) == len(parts)


@pytest.mark.slow
def test_source_that_changes_under_a_model_is_refused(cache, monkeypatch):
    monkeypatch.setattr(lowering, "source_digest", lambda: "an earlier one")
    with pytest.raises(RuntimeError, match="changed on disk since the model was loaded"):
        lower(fresh_llm())
    assert not any(cache.iterdir())


@pytest.mark.lowering
@needs_mosaic
def test_a_kept_step_holds_the_kernels_streams_experts_and_says_which_ops_fell_back(cache, caplog):
    one_layer = {"num_hidden_layers": 1, "compress_ratios": [0], "moe_intermediate_size": 64}
    config, layout = open_checkpoint("nano", hf_overrides=one_layer).config, Layout(tensor=2)
    model = HOPPER.model(config, layout)
    capacity = dataclasses.replace(plan_capacity(Settings(), model, free_bytes=None), offloaded=2)
    arrays, rows = abstract_arrays(model, capacity, pinned=True), capacity.buckets[-1]
    plans = blank_inputs(rows, capacity, model.config)
    for _ in ("lowered", "read from the cache"):
        lowering._warn_once.cache_clear()
        caplog.clear()
        step = jax.jit(lowering.cached_step(model, "cuda"), static_argnames="bucket")
        text = step.trace(*arrays, plans, bucket=rows).lower(lowering_platforms=("cuda",)).as_text()
        assert "@mosaic_gpu" in text
        assert "@dsv4_await_layer" in text
        assert caplog.text.count("experts runs its XLA reference") == 1
