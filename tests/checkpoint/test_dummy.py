import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.checkpoint.dummy import make_params
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.families.registry import released_tensors
from dsv4_jax.model.model import Model
from pallas_kernels.formats.weights import Tiled
from pallas_kernels.ops import Ops
from tests.goldens import golden_folder
from tests.model.driver import GOLDENS, Driver


def dummy(model, **options):
    return open_checkpoint(model, load_format="dummy", **options)


def test_dummy_weights_have_the_released_formats_and_follow_the_seed():
    real = open_checkpoint(GOLDENS / "mtp").load(jnp.bfloat16)
    first, again, other = (dummy(GOLDENS / "mtp", seed=s).load(jnp.bfloat16) for s in (5, 5, 6))
    assert jax.tree.map(jax.typeof, first) == jax.tree.map(jax.typeof, real)
    jax.tree.map(np.testing.assert_array_equal, first, again)
    assert (first.moe.down.words != other.moe.down.words).mean() > 0.9


@pytest.mark.parametrize("name", ["v41", "glm"])
def test_tiles_are_padded_with_zeros_as_kernels_need(name):
    params = dummy(golden_folder(name)).load(jnp.bfloat16)
    weights = jax.tree.leaves(params, lambda node: isinstance(node, Tiled))
    padded = [each for each in weights if isinstance(each, Tiled) and each.shape[-1] % 128]
    assert padded
    for weight in padded:
        inside, beyond = np.split(weight.unpack(0)[0], [weight.shape[-1]], axis=-1)
        assert inside.any(axis=(0, 1)).all()
        assert not beyond.any()


@pytest.mark.parametrize("cut", [{"n_routed_experts": 64}, {"num_hidden_layers": 16}])
def test_the_benchmark_models_take_little_more_than_their_released_bytes(cut):
    config = dummy("deepseek-v4-flash", hf_overrides=cut).config
    memory = make_params.lower(config, np.uint32(0)).compile().memory_analysis()
    released = sum(tensor.nbytes for tensor in released_tensors(config).values())
    assert memory.output_size_in_bytes == pytest.approx(released, rel=0.01)
    assert memory.temp_size_in_bytes < 0.1 * released


@pytest.mark.slow
def test_routing_spreads_over_the_experts_through_all_of_flashs_layers():
    narrow = {"hidden_size": 256, "num_attention_heads": 2, "head_dim": 128, "o_groups": 1}
    narrow |= {"q_lora_rank": 128, "o_lora_rank": 128, "index_n_heads": 2, "vocab_size": 4096}
    narrow |= {"n_routed_experts": 32, "moe_intermediate_size": 128}
    checkpoint = dummy("deepseek-v4-flash", hf_overrides=narrow)
    driver = Driver(Model(checkpoint.config, jnp.bfloat16, Ops()), checkpoint.load(jnp.bfloat16))
    outputs = driver.prefill(np.random.default_rng(0).integers(4096, size=1024), 512)
    assert 0.8 < outputs.logits.std() < 1.25
    assert len(outputs.choices) == 43
    for experts, _ in outputs.choices:
        assert (np.diff(np.sort(experts)) > 0).all()
        load = np.bincount(experts.ravel(), minlength=32) / (experts.size / 32)
        assert 0.5 < load.min() < load.max() < 1.6
