"""Checkpoints of the families with dense attention: formats, shards, conversion and updates."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ml_dtypes import bfloat16

from dsv4_jax.checkpoint.converted.conversion import convert
from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.files import INDEX_FILE, read_json
from dsv4_jax.checkpoint.inventory import check_index
from dsv4_jax.checkpoint.masters.params import expand
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.checkpoint.update import stage_update
from dsv4_jax.checkpoint.writer import write_checkpoint, write_json
from dsv4_jax.families.registry import describe_params
from dsv4_jax.families.tensors.spec import specs_of
from dsv4_jax.parallel.layout import Layout
from tests.checkpoint.quantizers import quantized, to_fp8
from tests.goldens import golden_folder, tensors_of
from tests.parallel.meshes import needs_eight

BLOCK = 32, 16  # it spans two KV heads' keys, so their scales must be dealt out
KEYS = "model.layers.1.self_attn.k_proj.weight"


def written(folder, name, tensors, **keys):
    write_checkpoint(folder, read_json(golden_folder(name) / "config.json") | keys, tensors)
    return open_checkpoint(folder)


@functools.cache
def golden(name):
    return open_checkpoint(golden_folder(name)).load(jnp.float32)


def assert_same_values(ours, expected):
    ours, expected = (jax.tree.leaves(jax.jit(expand)(x)) for x in (ours, expected))
    for pair in zip(ours, expected, strict=True):
        np.testing.assert_array_equal(*pair)


def in_fp8(folder, name):
    """Returns a block-FP8 checkpoint with bfloat16 scales, as Qwen's, and one of equal values."""

    def quantize(matrix):
        own, _ = to_fp8(matrix, BLOCK)
        scales = own["weight_scale_inv"] = own["weight_scale_inv"].astype(bfloat16)
        rows, columns = np.indices(matrix.shape)
        spread = scales.astype(np.float32)[rows // BLOCK[0], columns // BLOCK[1]]
        return own, own["weight"].astype(np.float32) * spread

    packed, plain = quantized(tensors_of(golden_folder(name)), quantize, lambda x: "proj" in x)
    declared = {"quant_method": "fp8", "weight_block_size": BLOCK}
    fp8 = written(folder / "fp8", name, packed, quantization_config=declared)
    return fp8, written(folder / "plain", name, plain)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v2"])
def test_block_fp8_loads_as_the_values_that_it_stands_for(tmp_path, name):
    fp8, plain = in_fp8(tmp_path, name)
    assert fp8.storages(jnp.bfloat16)["ffn.experts.w2"].name == "FP8"
    assert_same_values(fp8.load(jnp.float32), plain.load(jnp.float32))


@pytest.mark.slow
@needs_eight
def test_tensor_shards_and_a_converted_folder_hold_the_same_kv_heads(tmp_path):
    (fp8, _), layout = in_fp8(tmp_path, "qwen3"), Layout(tensor=2)
    convert(fp8, tmp_path / "converted")
    whole = fp8.load(jnp.float32).attention.query_key_value
    for checkpoint in fp8, open_checkpoint(tmp_path / "converted"):
        params = checkpoint.load(jnp.float32, layout, layout.mesh(jax.devices()[:2]))
        sharded = params.attention.query_key_value
        assert 2 * sharded.codes.addressable_shards[0].data.shape[1] == whole.shape[1]
        jax.tree.map(np.testing.assert_array_equal, sharded, whole)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_wider_floats_load_exactly(tmp_path, dtype):
    stored = {name: x.astype(dtype) for name, x in tensors_of(golden_folder("llama")).items()}
    stored[KEYS] += dtype(2**-10)  # which bfloat16 would not hold
    joined = written(tmp_path, "llama", stored).load(jnp.float32).attention.query_key_value
    keys = joined.values[1].reshape(2, 4, 8, 32)[:, 2]  # a KV head has two queries
    np.testing.assert_array_equal(keys.reshape(16, 32), stored[KEYS])


def test_copies_and_buffers_that_some_checkpoints_hold_are_skipped(tmp_path):
    tensors = tensors_of(golden_folder("llama"))
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(4, np.float32)
    params = written(tmp_path, "llama", tensors).load(jnp.float32)
    assert params.head is None
    jax.tree.map(np.testing.assert_array_equal, params, golden("llama"))


def assert_loads_and_updates_as(name, tensors, folder):
    """Checks `tensors` as a checkpoint, as the index of one on the hub, and as an update."""
    checkpoint = written(folder, name, tensors)
    params, config = checkpoint.load(jnp.float32), checkpoint.config
    jax.tree.map(np.testing.assert_array_equal, params, golden(name))
    write_json(folder / INDEX_FILE, {"weight_map": dict.fromkeys(tensors, "a shard")})
    check_index(folder, checkpoint.naming, lambda _: False, specs_of(describe_params(config)), ())
    negated = (
        {key: -x for key, x in it.items()} for it in (tensors, tensors_of(golden_folder(name)))
    )
    ours, expected = (
        stage_update(update, config, params, jnp.float32)(jax.tree.map(jnp.copy, params))
        for update in negated
    )
    jax.tree.map(np.testing.assert_array_equal, ours, expected)


def test_a_tied_matrix_may_have_only_the_head_s_name(tmp_path):
    tensors = tensors_of(golden_folder("llama"))
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    assert_loads_and_updates_as("llama", tensors, tmp_path)


def test_a_tied_head_with_values_of_its_own_is_refused_until_it_is_untied(tmp_path):
    tensors = tensors_of(golden_folder("llama"))
    tensors["lm_head.weight"] = head = tensors["model.embed_tokens.weight"].copy()
    head[-1] *= 2
    with pytest.raises(CheckpointError, match=r"lm_head\.weight differs .* hf_overrides"):
        written(tmp_path, "llama", tensors).load(jnp.float32)
    untied = open_checkpoint(tmp_path, hf_overrides={"tie_word_embeddings": False})
    np.testing.assert_array_equal(untied.load(jnp.float32).head.values[0], head.view(np.uint16))


def test_experts_may_be_fused_as_transformers_holds_them(tmp_path):
    tensors = tensors_of(golden_folder("qwen3_moe"))
    for prefix in (f"model.layers.{layer}.mlp.experts" for layer in range(3)):
        gate, up, down = (
            np.stack([tensors.pop(f"{prefix}.{i}.{part}_proj.weight") for i in range(8)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}.gate_up_proj": np.hstack([gate, up]), f"{prefix}.down_proj": down}
    assert_loads_and_updates_as("qwen3_moe", tensors, tmp_path)


def test_an_update_of_the_keys_alone_leaves_the_queries_and_values(tmp_path):
    tensors, checkpoint = (
        tensors_of(golden_folder("llama")),
        open_checkpoint(golden_folder("llama")),
    )
    update, params = {KEYS: -tensors[KEYS]}, checkpoint.load(jnp.float32)
    updated = stage_update(update, checkpoint.config, params, jnp.float32)(params)
    expected = written(tmp_path, "llama", tensors | update).load(jnp.float32)
    jax.tree.map(np.testing.assert_array_equal, updated, expected)
