"""One rule quantises master weights for the trainer, for an engine and for a saved checkpoint."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from ml_dtypes import float4_e2m1fn, float8_e4m3fn

from dsv4_jax import functional
from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.masters.params import expand, pack
from dsv4_jax.checkpoint.masters.quantizing import quantize
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.families.tensors.spec import Form, ParamSpec, Storage
from pallas_kernels.formats import numbers
from tests.checkpoint.compare import bits, differing, tensors_in
from tests.checkpoint.test_dense import in_fp8
from tests.checkpoint.test_latent import CUT, written
from tests.engine.engines import BANKS, SMALL, STREAMED, Setup, load
from tests.engine.support import compilations, fresh_llm, prompt, worker
from tests.goldens import golden_folder
from tests.parallel.meshes import needs_eight
from tests.training.support import assert_same_bits, engine_scores, loaded, named, nudged

MORE = pytest.mark.exhaustive(reason="CI has each number format in another model")
FORMATS = ["sparse", "v41-short", "fp8 in small blocks", "nvfp4", "interleaved fp8"]
FORMATS += [pytest.param(x, marks=MORE) for x in ("glm", "llama", "nvfp4 beyond experts")]
PROMPTS = [prompt(12)]
_pack = jax.jit(pack, static_argnames="dtype")


@pytest.mark.slow
def test_a_second_step_does_not_compile_if_the_counter_starts_on_the_model_s_mesh():
    (model, params), adam = loaded("llama"), optax.adam(1e-3)
    count = jax.device_put(np.int32(0), jax.NamedSharding(model.mesh, jax.P()))
    state = optax.tree.set(adam.init(params), count=count)

    @jax.jit
    def step(params, state):
        updates, state = adam.update(params, state)
        return optax.apply_updates(params, updates), state

    step(*step(params, state))
    assert step._cache_size() == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", FORMATS)
def test_a_checkpoint_keeps_its_values_and_a_saved_one_loads_as_it_is_packed(kind, tmp_path):
    if kind.startswith(("fp8", "nvfp4")):
        source = written(tmp_path / "source", kind).folder
        model, params = functional.load(source, hf_overrides=CUT)
    elif kind == "interleaved fp8":
        source = in_fp8(tmp_path, "qwen3_moe")[0].folder
        model, params = functional.load(source)
    else:
        source, (model, params) = golden_folder(kind), loaded(kind)
    values = named(params.weights)

    def moved(params):
        found = named(jax.jit(expand)(_pack(params, jnp.float32)))
        rounded = (name for name, x in values.items() if x.size > 2000 and "connection" not in name)
        return max(np.mean(abs(found[x] - values[x]) > 1e-4 * abs(values[x])) for x in rounded)

    found = named(jax.jit(expand)(_pack(params, jnp.float32)))
    assert [name for name, x in values.items() if (found[name] != x).any()] == []
    assert moved(nudged(params, 1e-6)) == 0
    trained = nudged(params)
    assert moved(trained) > 0.1

    functional.save(model, trained, folder := tmp_path / "saved")
    reloaded = open_checkpoint(folder).load(jnp.float32)
    assert not differing(bits(reloaded), bits(_pack(trained, jnp.float32)))
    old, new = tensors_in(source), tensors_in(folder)
    if kind in ("sparse", "v41-short", "glm", "llama"):
        assert {x: (y.dtype, y.shape) for x, y in new.items()} == {
            x: (y.dtype, y.shape) for x, y in old.items()
        }
        untrained = (x for x in old if x.startswith(("mtp.", "vision.", "aligner.")))
        assert all(new[x].tobytes() == old[x].tobytes() for x in untrained)
    with pytest.raises(CheckpointError, match="not an empty folder"):
        functional.save(model, params, folder)


@pytest.mark.parametrize(
    ("storage", "dtype", "largest", "limit"),
    [(Storage.FP4, float4_e2m1fn, 6, 7), (Storage.FP8, float8_e4m3fn, 448, 464)],
)
def test_a_block_rounds_to_nearest_and_saturates_before_it_doubles_its_scale(
    storage, dtype, largest, limit
):
    spec = ParamSpec(Form.DENSE, storage, "w", [""], {"weight": (1, 32)})
    peaks = np.array([largest, 0.999 * limit, 1.001 * limit], np.float32)[:, None, None]
    values = np.linspace(-1, 0.9, 32, dtype=np.float32) * peaks / 1024
    codes, scales = jax.jit(lambda x: quantize(spec, storage, x))(values)
    if storage is Storage.FP4:
        codes, scales = numbers.split_nibbles(codes), numbers.power_of_two(scales)
    assert (scales.ravel() * 1024).tolist() == [1, 1, 2]
    nearest = np.clip(values / np.asarray(scales), -largest, largest).astype(dtype)
    np.testing.assert_array_equal(np.asarray(codes).view(dtype), nearest)


def own_llm():
    return fresh_llm("window", "auto", edit_params=lambda x: jax.tree.map(jnp.copy, x))


@pytest.mark.slow
@pytest.mark.parametrize(
    "setup",
    [
        Setup("window", "auto", rows=STREAMED, offloaded=5),
        pytest.param(
            Setup("window", "auto", BANKS["ffn"], rows=SMALL, offloaded=3), marks=needs_eight
        ),
        pytest.param(Setup("window", "auto", BANKS["replicas"], rows=SMALL), marks=needs_eight),
    ],
    ids=["offloaded", "FFN split", "mesh"],
)
def test_an_update_reaches_every_placement_and_compiles_no_step(setup):
    (_, params), llm, plain = loaded("window"), load(setup), own_llm()
    old = engine_scores(llm, PROMPTS)
    plain.update_weights(trained := nudged(params))
    expected = engine_scores(plain, PROMPTS)
    assert (expected != old).all()
    llm.update_weights(trained)
    jax.tree.map(lambda x: x.delete(), trained)  # as a trainer's donation would
    with compilations() as compiled:
        assert_same_bits(engine_scores(llm, PROMPTS), expected)
    assert compiled == []
    llm.update_weights(params)
    assert_same_bits(engine_scores(llm, PROMPTS), old)


def spoilt(params, change):
    return params.replace(moe=params.moe.replace(down=jax.tree.map(change, params.moe.down)))


def deleted(array):
    (copy := jnp.copy(array)).delete()
    return copy


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: spoilt(x, lambda x: x.at[1, 2, 3, 4].set(jnp.nan)), "experts.w2 holds NaN"),
        (lambda x: spoilt(x, lambda x: x[:1]), r"experts.w2 is float32 \[1, "),
        (lambda x: spoilt(x, lambda x: x.astype(jnp.bfloat16)), "experts.w2 is bfloat16"),
        (lambda x: spoilt(x, deleted), "cannot be staged"),
        (lambda x: loaded("sparse")[1], "another model"),
        (lambda x: x.weights, "what `functional.load` returns"),
    ],
    ids=["NaN", "shape", "dtype", "donated", "another model", "no formats"],
)
def test_a_refused_update_leaves_the_old_weights_serving(make, message):
    llm = own_llm()
    old = bits(worker(llm).params)
    with pytest.raises(ValueError, match=message):
        llm.update_weights(make(nudged(loaded("window")[1])))
    assert not differing(bits(worker(llm).params), old)
