"""The trainer's values are the engine's to the bit, and its gradients are the plain model's."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dsv4_jax import LLM, SamplingParams, functional
from dsv4_jax.training import backward, forward
from tests.compiling import primitives, quick_jit
from tests.engine.engines import WHOLE
from tests.engine.support import fresh_llm, generate, prompt
from tests.engine.test_dense_families import SIZES
from tests.goldens import DENSE, golden_folder
from tests.parallel.meshes import needs_eight
from tests.training.support import (
    assert_close,
    assert_same_bits,
    distances,
    engine_scores,
    loaded,
    nudged,
    packed,
)

pytestmark = pytest.mark.slow
OTHER_FAMILY = pytest.mark.exhaustive(
    reason="CI has a family with dense attention, and V4 in float32 and in a notebook"
)
# They start and end inside pages, groups and tiles. The longest drops entries.
SEQUENCES = [prompt(length, seed) for seed, length in enumerate([5, 277, 1, 2, 131, 30])]


def families(*in_ci, others):
    marked = (pytest.param(name, marks=OTHER_FAMILY) for name in others)
    return pytest.mark.parametrize("name", [*in_ci, *marked])


def own_llm(name):
    if name in DENSE:
        return LLM(golden_folder(name), **SIZES)
    copy = partial(jax.tree.map, jnp.copy)
    return fresh_llm(name, "auto", step_tokens=WHOLE, edit_params=copy)


def graded(model, **options):
    """The gradient of a weighted sum of log-probabilities, and those."""

    def loss(params, tokens, segment_ids=None):
        logprobs = functional.token_logprobs(model, params, tokens, segment_ids, **options)
        return (weights_of(logprobs.shape) * logprobs).sum(), logprobs

    return jax.jit(jax.grad(loss, has_aux=True))


def weights_of(shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def plain_gradient(model, params, sequences):
    """What `graded` should give, from `functional.forward` on each sequence apart."""
    weights = np.append(0, weights_of(sum(map(len, sequences)) - 1)).astype(np.float32)
    longest = max(map(len, sequences))

    def loss(params, tokens, weights):
        logprobs = jax.nn.log_softmax(functional.forward(model, params, tokens[:-1]).logits)
        return (weights[1:] * logprobs[np.arange(longest - 1), tokens[1:]]).sum()

    gradient, parts = quick_jit(jax.grad(loss)), []
    for tokens in sequences:
        own, weights = np.split(weights, [len(tokens)])
        arrays = (np.pad(x, (0, longest - len(tokens))) for x in (tokens, own))
        parts.append(jax.device_get(gradient(params, *arrays)))
    return jax.tree.map(lambda *x: sum(x), *parts)


@pytest.fixture
def small_steps(monkeypatch):
    """Sequences then span steps and chunks, and slots and pages are used again."""
    monkeypatch.setattr(forward, "STEP_ROWS", 96)
    monkeypatch.setattr(forward, "STEP_SLOTS", 2)
    monkeypatch.setattr(backward, "CHUNK_ROWS", 150)
    monkeypatch.setattr(backward, "HEAD_ROWS", 150)


@pytest.mark.usefixtures("small_steps")
@families("llama", others=["mtp", "v41-short", "glm", "v32", *DENSE[1:]])
def test_under_grad_it_has_the_engine_s_bits_before_and_after_an_update(name):
    (model, params), llm = loaded(name), own_llm(name)
    gradient = graded(model)
    slopes, logprobs = gradient(params, *packed(SEQUENCES))
    assert_same_bits(logprobs, before := engine_scores(llm, SEQUENCES))

    # A small step against the gradient survives the rounding, and lowers the loss.
    def descend(x, slope):
        values = np.asarray(x)
        return jax.device_put(values - 0.02 * values.std() * np.sign(np.asarray(slope)), x.sharding)

    llm.update_weights(params := jax.tree.map(descend, params, slopes))
    after = engine_scores(llm, SEQUENCES)
    assert_same_bits(gradient(params, *packed(SEQUENCES))[1], after)
    assert weights_of(len(after)) @ (after - before) < -100


@families("qwen3", others=["mtp", "v41-short", "glm", "v32", *sorted({*DENSE} - {"qwen3"})])
def test_no_bit_differs_over_many_sequences(name):
    """A sum that the two programs compile differently may show in only a few of a hundred."""
    (model, params), llm = loaded(name), own_llm(name)
    trainer = partial(jax.jit(functional.token_logprobs), model, params)
    for tokens in (prompt(256, seed) for seed in range(150)):
        assert_same_bits(trainer(np.array(tokens)), engine_scores(llm, [tokens]))


@pytest.mark.usefixtures("small_steps")
@families("sparse", others=["mtp", "v41-short", "glm", *DENSE])
def test_in_float32_its_gradients_are_the_plain_model_s(name):
    model, params = loaded(name)
    slopes, _ = graded(model, dtype="float32")(params, *packed(SEQUENCES))
    assert_close(slopes, plain_gradient(model, params, SEQUENCES), 1e-4)


@pytest.mark.parametrize("name", ["v41-short", "glm", "qwen3", "deepseek_v2"])
def test_the_gradient_of_each_other_family_can_be_traced(name):
    model, params = loaded(name)
    slopes, _ = graded(model).eval_shape(params, np.zeros(16, np.int32))
    assert jax.tree.map(np.shape, slopes) == jax.tree.map(np.shape, params)


@pytest.mark.exhaustive(reason="it compiles a third gradient of the same model")
def test_rounding_moves_the_gradient_only_a_little():
    model, params = loaded("window")
    exact, rounded = (graded(model, dtype=x)(params, prompt(200))[0] for x in ("float32", "auto"))
    assert 0.01 < np.median(list(distances(rounded, exact).values())) < 0.3


def test_with_a_temperature_it_has_the_sampler_s_bits_in_a_batch_and_under_vmap():
    (model, params), llm = loaded("llama"), own_llm("llama")
    llm.update_weights(params := nudged(params))
    options = {"max_tokens": 9, "ignore_eos": True, "logprobs": 0, "seed": 0, "n": 3}
    sampling = SamplingParams(temperature=0.7, logprobs_mode="processed_logprobs", **options)
    choices = generate(llm, [prompt(4)], sampling)[0].outputs
    tokens = np.array([prompt(4) + x.token_ids for x in choices])
    pairs = [zip(x.logprobs, x.token_ids, strict=True) for x in choices]
    sampled = np.float32([[row[token].logprob for row, token in each] for each in pairs])
    logprobs = partial(functional.token_logprobs, model, temperature=0.7)
    batched = jax.jit(jax.vmap(logprobs, (None, 0)))
    assert_same_bits(batched(params, tokens[:, None].repeat(2, 1))[:, 1, 3:], sampled)

    tokens[1, 6] = model.config.vocab_size
    spoilt = np.isnan(batched(params, np.stack([tokens, tokens[[0, 0, 0]]], 1)))
    assert np.argwhere(spoilt).tolist() == [[1, 0, column] for column in range(5, 12)]


@needs_eight
@families("qwen3_moe", others=["window", "glm"])
def test_a_mesh_has_one_device_s_bits_and_gradients(name):
    sizes = {"data_parallel_size": 2, "tensor_parallel_size": 2, "enable_expert_parallel": True}
    (model, params), (sharded_model, sharded) = loaded(name), loaded(name, **sizes)
    if params.moe:
        experts = sharded.moe.down.values
        assert {x.data.size for x in experts.addressable_shards} == {experts.size // 4}
    tokens = np.reshape(prompt(3 * 23), (3, 23))  # which no axis divides
    slopes, logprobs = graded(model)(params, tokens)
    on_mesh = graded(sharded_model)
    sharded_slopes, sharded_logprobs = on_mesh(sharded, tokens)
    assert_same_bits(sharded_logprobs, np.asarray(logprobs))
    assert_close(sharded_slopes, slopes, 1e-4)

    (llm := own_llm(name)).update_weights(sharded := nudged(sharded))
    found = on_mesh(sharded, tokens)[1][0]
    assert_same_bits(found, engine_scores(llm, tokens[:1].tolist()))


def on_the_user_s_mesh(params):
    mesh = Mesh(jax.devices()[:2], ("fsdp",))

    def spread(x):
        last = [None] * (x.ndim - 1) + ["fsdp" if x.shape[-1] % 2 == 0 else None]
        return jax.device_put(x, NamedSharding(mesh, PartitionSpec(*last)))

    return jax.tree.map(spread, params)


@needs_eight
def test_a_gradient_can_be_traced_on_a_mesh_of_the_user_s_own():
    model, params = loaded("llama")
    traced = graded(model).trace(on_the_user_s_mesh(params), np.zeros((2, 16), np.int32))
    assert "shard_map" in primitives(traced.jaxpr.jaxpr)


@needs_eight
@pytest.mark.exhaustive(reason="CI traces it, and runs the mesh that `load` makes")
def test_parameters_on_a_mesh_of_the_user_s_own_keep_the_engine_s_bits():
    (model, params), tokens = loaded("llama"), np.reshape(prompt(3 * 23), (3, 23))
    slopes, logprobs = graded(model)(params, tokens)
    spread_slopes, spread_logprobs = graded(model)(on_the_user_s_mesh(params), tokens)
    assert_same_bits(spread_logprobs, np.asarray(logprobs))
    assert_close(spread_slopes, slopes, 1e-4)


@pytest.mark.exhaustive(reason="it compiles the gradient of nano for two lengths")
def test_a_gradient_over_8k_tokens_of_nano_takes_under_a_gibibyte_and_grows_linearly():
    model, params = functional.load("nano")

    def needed(length):
        memory = graded(model).lower(params, np.zeros(length, np.int32)).compile().memory_analysis()
        return sum(getattr(memory, f"{x}_size_in_bytes") for x in ("argument", "temp", "output"))

    at_8k = needed(8192)
    assert at_8k < 2**30
    assert needed(32768) < 4 * at_8k


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([[[[1, 2]]]], r"\[T\] or \[B, T\]"),
        ([[0.5]], "integer ids"),
        ([[1, 2], [0]], r"segment_ids must be integers \[2\]"),
        ([[1, 2], None, -1.0], "temperature"),
        ([[1, 2], None, 1.0, "bfloat16"], "dtype must be"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        functional.token_logprobs(*loaded("llama"), *arguments)


def test_a_traced_temperature_and_another_model_s_parameters_are_refused():
    model, params = loaded("llama")
    with pytest.raises(ValueError, match="static_argnames"):
        jax.jit(functional.token_logprobs)(model, params, np.arange(2), temperature=0.7)
    with pytest.raises(ValueError, match="another model"):
        functional.token_logprobs(model, loaded("sparse")[1], [1, 2])
