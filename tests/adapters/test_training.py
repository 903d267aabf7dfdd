"""Training an adapter on an engine's own frozen weights."""

import jax
import numpy as np
import pytest

from dsv4_jax import functional
from tests.adapters.support import random_adapter, tokens_for, with_adapters
from tests.training.support import users_jit

pytestmark = pytest.mark.slow
TOKENS = tokens_for(24)


def engine_logprobs(llm, adapter):
    return llm.score([TOKENS[:1]], [TOKENS[1:]], lora_request=adapter, use_tqdm=False)[0].logprobs


def with_gradient(llm, adapter):
    model, base = functional.frozen(llm)

    def total(adapter, base):
        logprobs = functional.token_logprobs(model, base, TOKENS, adapter=adapter)
        return logprobs.sum(), logprobs

    return users_jit(jax.grad(total, has_aux=True))(adapter, base)


def moved(adapter, direction, by):
    return jax.tree.map(lambda x, step: x + np.float32(by) * step, adapter, direction)


def test_the_trainer_has_the_engine_s_bits_and_its_step_helps():
    llm = with_adapters("window")
    adapter = random_adapter(llm.engine.config, 0)
    slopes, logprobs = jax.device_get(with_gradient(llm, adapter))
    np.testing.assert_array_equal(logprobs, engine_logprobs(llm, adapter))
    assert all(np.abs(leaf).max() > 0 for leaf in jax.tree.leaves(slopes))
    predicted = 1e-3 * sum(np.square(leaf).sum() for leaf in jax.tree.leaves(slopes))
    gain = (engine_logprobs(llm, moved(adapter, slopes, 1e-3)) - logprobs).sum()
    assert gain == pytest.approx(predicted, rel=0.25)  # rounding adds noise


@pytest.mark.exhaustive(reason="it compiles an engine and a trainer of its own")
def test_on_a_mesh_the_gradient_is_the_slope_of_the_engine_s_logprobs():
    llm = with_adapters("deepseek_v2", dtype="float32", tensor_parallel_size=2)
    adapter = random_adapter(llm.engine.config, 0)
    slopes, logprobs = jax.device_get(with_gradient(llm, adapter))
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
    with pytest.raises(ValueError, match="an engine with offloaded experts"):
        functional.frozen(with_adapters.__wrapped__("window", cpu_offload_gb=1e-6))
