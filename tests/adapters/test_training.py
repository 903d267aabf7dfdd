"""Training an adapter on an engine's own frozen weights."""

import jax
import numpy as np
import pytest

from dsv4_jax import functional
from dsv4_jax.parallel.layout import Layout
from tests.adapters.support import random_adapter, tokens_for, with_adapters
from tests.engine.engines import gib_for, keywords_for
from tests.training.support import assert_close

pytestmark = pytest.mark.slow
TOKENS = tokens_for(24)


def engine_logprobs(llm, adapter):
    return llm.score([TOKENS[:1]], [TOKENS[1:]], lora_request=adapter, use_tqdm=False)[0].logprobs


@jax.jit
def with_gradient(model, base, adapter):
    def total(adapter):
        logprobs = functional.token_logprobs(model, base, TOKENS, adapter=adapter)
        return logprobs.sum(), logprobs

    return jax.grad(total, has_aux=True)(adapter)


def offloading(experts, **keywords):
    llm = with_adapters("window", cpu_offload_gb=gib_for("window", experts), **keywords)
    assert llm.engine.capacity.offloaded
    return llm


def moved(adapter, direction, by):
    return jax.tree.map(lambda x, step: x + np.float32(by) * step, adapter, direction)


@pytest.mark.parametrize("offloaded", [0, 5])
def test_the_trainer_has_the_engine_s_bits_and_its_step_helps(offloaded):
    llm = offloading(offloaded) if offloaded else with_adapters("window")
    (model, base), adapter = functional.frozen(llm), random_adapter(llm.engine.config, 0)
    expected = engine_logprobs(llm, adapter)  # which moves experts, after the base was taken
    slopes, logprobs = jax.device_get(with_gradient(model, base, adapter))
    np.testing.assert_array_equal(logprobs, expected)
    assert all(np.abs(leaf).max() > 0 for leaf in jax.tree.leaves(slopes))
    predicted = 1e-3 * sum(np.square(leaf).sum() for leaf in jax.tree.leaves(slopes))
    gain = (engine_logprobs(llm, moved(adapter, slopes, 1e-3)) - logprobs).sum()
    assert gain == pytest.approx(predicted, rel=0.25)  # rounding adds noise


@pytest.mark.exhaustive(reason="each case compiles two trainers. CI has offloading on one device")
@pytest.mark.parametrize("layout", [Layout(), Layout(data=2, tensor=2, expert_parallel=True)])
def test_offloading_changes_no_value_and_no_gradient(layout):
    engines = with_adapters("window"), offloading(1, **keywords_for(layout))
    adapter = random_adapter(engines[0].engine.config, 0)
    engine_logprobs(engines[1], adapter)
    plain, offloaded = (with_gradient(*functional.frozen(llm), adapter) for llm in engines)
    np.testing.assert_array_equal(offloaded[1], plain[1])
    assert_close(offloaded[0], plain[0], 1e-5)


@pytest.mark.exhaustive(reason="it compiles an engine and a trainer of its own")
def test_on_a_mesh_the_gradient_is_the_slope_of_the_engine_s_logprobs():
    llm = with_adapters("deepseek_v2", dtype="float32", tensor_parallel_size=2)
    adapter = random_adapter(llm.engine.config, 0)
    slopes, logprobs = jax.device_get(with_gradient(*functional.frozen(llm), adapter))
    np.testing.assert_array_equal(logprobs, engine_logprobs(llm, adapter))
    for module, own in slopes.factors.items():
        norm = np.sqrt(sum(np.square(x).sum() for x in own))
        blank = jax.tree.map(np.zeros_like, slopes)
        direction = blank.replace(factors=blank.factors | {module: own})
        ends = [engine_logprobs(llm, moved(adapter, direction, x / norm)) for x in (1e-3, -1e-3)]
        assert np.subtract(*ends).sum() / 2e-3 == pytest.approx(norm, rel=0.02), module


def test_what_the_trainer_cannot_use_is_refused():
    model, base = functional.frozen(with_adapters("window"))
    with pytest.raises(ValueError, match="an engine that rounds"):
        functional.token_logprobs(model, base, TOKENS, dtype="float32")
    with pytest.raises(ValueError, match="An Adapter is needed"):
        functional.token_logprobs(model, base, TOKENS, adapter={})
    with pytest.raises(ValueError, match="an engine with ffn_parallel_size"):
        functional.frozen(with_adapters.__wrapped__("window", ffn_parallel_size=1))


def test_a_program_may_not_close_over_offloaded_experts():
    model, base = functional.frozen(offloading(5))
    with pytest.raises(ValueError, match="must be an argument of the jitted function"):
        jax.jit(lambda: functional.token_logprobs(model, base, TOKENS)).trace()
    base.check_not_captured()  # outside `jit`, it is no constant


def test_a_base_follows_its_engine_until_that_is_closed():
    with with_adapters.__wrapped__("window") as llm:
        _, base = functional.frozen(llm)
        llm.update_weights({"layers.0.attn.attn_sink": np.arange(4.0)})
        assert base.weights().params.attention.sinks[0].tolist() == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="has been closed"):
        jax.tree.leaves(base)
