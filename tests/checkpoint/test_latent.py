"""GLM-5.2 and V3.2: their formats, and their MTP head, which is stored as one more layer."""

import json
import re
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ml_dtypes import bfloat16

from dsv4_jax.checkpoint.converted.conversion import convert
from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.files import MANIFEST_FILE, QUANTIZATION_FILE, read_json
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.checkpoint.update import stage_update
from dsv4_jax.checkpoint.writer import write_checkpoint
from dsv4_jax.config.speculation import Speculation
from dsv4_jax.families.registry import describe_params, released_tensors
from dsv4_jax.families.tensors.spec import by_name
from dsv4_jax.parallel.layout import Layout
from tests.checkpoint.compare import bits, differing, tensors_in
from tests.checkpoint.quantizers import quantized, to_fp8, to_nvfp4
from tests.parallel.meshes import mesh_of, needs_eight

GLM = Path(__file__).parents[1] / "goldens" / "glm"
CONFIG, TENSORS, MTP = read_json(GLM / "config.json"), tensors_in(GLM), Speculation("mtp", None)
# One dense layer and one of experts, whose stacks then have the shapes of the MTP head's.
CUT = {"num_hidden_layers": 2}
EXPERT = "model.layers.1.mlp.experts.5."


def in_fp8(block):
    """With 24 rows, the joins, the heads and their shards all fall inside blocks."""
    chosen = re.compile(r"(?<!eh)(?<!weights)_proj|\.wq_b|\.wk").search
    said = {"quant_method": "fp8", "weight_block_size": block}
    return said, *quantized(TENSORS, partial(to_fp8, block=block), chosen)


def in_nvfp4(chosen):
    said = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    return said, *quantized(TENSORS, to_nvfp4, re.compile(chosen).search)


FORMATS = {
    "fp8": in_fp8([128, 128]),
    "fp8 in small blocks": in_fp8([24, 16]),
    "nvfp4": in_nvfp4(r"[0-4]\.mlp\.experts"),
    "nvfp4 beyond experts": in_nvfp4(r"[0-4]\.mlp\.(shared_)?experts|o_proj"),
}


def written(folder, kind, changes=(), **options):
    said, tensors, _ = FORMATS[kind]
    kept = {name: x for name, x in (tensors | dict(changes)).items() if x is not None}
    write_checkpoint(folder, CONFIG | {"quantization_config": said}, kept)
    return open_checkpoint(folder, **{"hf_overrides": CUT, "speculation": MTP} | options)


@partial(jax.jit, static_argnames="config")
def matrices(config, params):
    def expand(x):
        return x.expand(len(jax.tree.leaves(x)[0]) - 1) if hasattr(x, "expand") else x[-1]

    return {name: expand(x) for name, x in by_name(describe_params(config), params).items()}


def expected_matrices(tensors, owner, layer):
    """Of one layer, straight from the tensors."""

    def joined(*names):
        stored = [tensors[f"model.layers.{layer}.{name}.weight"] for name in names]
        return np.concatenate(stored).astype(np.float32)

    by_head = joined("self_attn.kv_b_proj").reshape(8, 48 + 12, 28)
    experts = [f"mlp.experts.{expert}." for expert in range(8)]
    expected = {
        "attn.wq_a_wkv": joined("self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa"),
        "attn.wq_b": joined("self_attn.q_b_proj"),
        "attn.wk_b": by_head[:, :48].swapaxes(1, 2),
        "attn.wv_b": by_head[:, 48:],
        "attn.wo_b": joined("self_attn.o_proj"),
        "ratio1.indexer.wk": joined("self_attn.indexer.wk"),
        "ffn.experts.w1_w3": [joined(x + "gate_proj", x + "up_proj") for x in experts],
        "ffn.experts.w2": [joined(x + "down_proj") for x in experts],
        "ffn.shared_experts.w2": joined("mlp.shared_experts.down_proj"),
    }
    return {owner + name: matrix for name, matrix in expected.items()}


@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_expands_to_its_values(tmp_path, kind):
    checkpoint, values = written(tmp_path, kind), FORMATS[kind][2]
    found = matrices(checkpoint.config, checkpoint.load(jnp.float32))
    expected = expected_matrices(values, "", 1) | expected_matrices(values, "mtp.", 5)
    for name, matrix in expected.items():
        np.testing.assert_array_equal(found[name], matrix, name)


@pytest.mark.parametrize("kind", ["fp8", "nvfp4"])
def test_dummy_weights_and_the_table_follow_the_config(tmp_path, kind):
    real, dummy = written(tmp_path, kind), written(tmp_path, kind, load_format="dummy")
    table = released_tensors(open_checkpoint(tmp_path, speculation=MTP).config)
    stored = {n: x.shape for n, x in FORMATS[kind][1].items() if not n.endswith("input_scale")}
    assert {name: x.shape for name, x in table.items()} == stored
    params = dummy.load(jnp.bfloat16)
    assert jax.tree.map(jax.typeof, params) == jax.tree.map(jax.typeof, real.load(jnp.bfloat16))
    for name in ("attn.wv_b", "ffn.experts.w1_w3", "mtp.ffn.experts.w2"):
        matrix = np.array(matrices(dummy.config, params)[name])
        assert 0.7 < matrix.std() * matrix.shape[-1] ** 0.5 < 1.42


@pytest.mark.parametrize("kind", ["fp8", "nvfp4"])
def test_a_cut_model_converts_with_its_head(tmp_path, kind):
    source = written(tmp_path / "source", kind)
    (source.folder / "chat_template.jinja").write_text("{{ messages }}")
    convert(written(source.folder, kind, speculation=None), folder := tmp_path / "converted")
    assert read_json(folder / MANIFEST_FILE)["format_version"] == 3
    assert (folder / "chat_template.jinja").read_text() == "{{ messages }}"
    for dtype in (jnp.bfloat16, jnp.float32):
        restored = open_checkpoint(folder, speculation=MTP).load(dtype)
        assert not differing(bits(restored), bits(source.load(dtype)))
    if kind == "fp8":
        other = {"quantization_config": FORMATS["fp8 in small blocks"][0]}
        with pytest.raises(CheckpointError, match=r"wq_a_wkv has block \[4, 128\]"):
            open_checkpoint(folder, hf_overrides=other)


@needs_eight
def test_shards_fall_between_heads_and_inside_blocks(tmp_path):
    checkpoint, layout = (
        written(tmp_path, "fp8 in small blocks", speculation=None),
        Layout(tensor=2),
    )
    sharded = checkpoint.load(jnp.bfloat16, layout, mesh_of(layout))
    assert not differing(bits(sharded), bits(checkpoint.load(jnp.bfloat16)))
    for array in jax.tree.leaves((sharded.attention.heads, sharded.attention.query_up)):
        assert {shard.data.size for shard in array.addressable_shards} == {array.size // 2}


@needs_eight
def test_an_output_matrix_in_fp8_is_shared_out_only_between_its_blocks(tmp_path):
    head, _ = to_fp8(TENSORS["lm_head.weight"].astype(np.float32), (24, 16))
    changes = {f"lm_head.{end}": x for end, x in head.items()}
    checkpoint, layout = (
        written(tmp_path, "fp8 in small blocks", changes, speculation=None),
        Layout(tensor=2),
    )
    with pytest.raises(
        CheckpointError, match=r"lm_head\.weight cannot be shared out in parts of 256"
    ):
        checkpoint.load(jnp.bfloat16, layout, mesh_of(layout))


@pytest.mark.parametrize(
    ("kind", "owners"),
    [
        ("fp8", ("model.layers.1.self_attn.kv_", "model.layers.5.mlp.experts.2.gate_proj")),
        ("nvfp4", (EXPERT + "up_proj", "model.layers.5.self_attn.kv_b_proj")),
    ],
)
def test_named_tensors_update_what_they_fill(tmp_path, kind, owners):
    tensors, checkpoint = FORMATS[kind][1], written(tmp_path, kind)
    changes = {
        name: np.array(x * 3 if x.dtype == np.float32 else np.roll(x, 1))
        for name, x in tensors.items()
        if name.startswith(owners)
    }
    params = checkpoint.load(jnp.bfloat16)
    before = bits(params)
    params = stage_update(changes, checkpoint.config, params, jnp.bfloat16)(params)
    assert differing(bits(params), before)
    assert not differing(bits(params), bits(written(tmp_path, kind, changes).load(jnp.bfloat16)))


def test_a_layer_of_another_kind_is_another_model(tmp_path):
    loaded = written(tmp_path, "fp8")
    dense = open_checkpoint(tmp_path, hf_overrides=CUT | {"first_k_dense_replace": 2})
    with pytest.raises(CheckpointError, match=r"config.layers\[1\].ffn is Mlp"):
        stage_update(dense, loaded.config, loaded.load(jnp.bfloat16), jnp.bfloat16)


@pytest.mark.parametrize(
    ("kind", "name", "value", "cause"),
    [
        ("fp8", EXPERT + "up_proj.weight_scale_inv", None, "is missing"),
        ("fp8", "model.layers.5.eh_proj.weight", None, "is missing.* with that draft head"),
        (
            "fp8",
            "model.layers.0.self_attn.kv_b_proj.weight_scale_inv",
            np.ones((8, 1), "f4"),
            "has shape",
        ),
        (
            "fp8",
            "model.layers.1.mlp.experts.gate_up_proj",
            np.ones(1),
            "has transformers' internal",
        ),
        ("nvfp4", EXPERT + "up_proj.weight_scale", None, "is missing"),
        ("nvfp4", EXPERT + "up_proj.weight_scale_2", None, "is missing"),
        ("nvfp4", EXPERT + "up_proj.weight_scale", np.ones((16, 2), bfloat16), "has dtype BF16"),
        ("nvfp4", EXPERT + "up_proj.weight_scale_2", np.ones(2, "f4"), "has shape"),
        ("nvfp4", EXPERT + "up_proj.weight_scale_2", np.float32([np.inf]), "holds the scale inf"),
        (
            "nvfp4",
            EXPERT + "up_proj.weight_scale",
            np.full((16, 2), -np.nan, "float8_e4m3fn"),
            "holds the scale nan",
        ),
    ],
)
def test_a_bad_tensor_is_named_as_the_files_name_it(tmp_path, kind, name, value, cause):
    with pytest.raises(CheckpointError, match=f"tensor {name} {cause}"):
        written(tmp_path, kind, {name: value}).load(jnp.bfloat16)


def test_copies_in_the_head_and_calibrations_are_passed_over(tmp_path):
    unread = "5.embed_tokens.weight", "5.shared_head.head.weight", "0.self_attn.k_proj.k_scale"
    extra = {f"model.layers.{name}": np.ones(1) for name in unread}
    assert (
        written(tmp_path, "nvfp4", extra).storages(jnp.bfloat16)["ffn.experts.w2"].name == "NVFP4"
    )


def test_the_format_may_be_named_only_beside_the_config(tmp_path):
    def release(algorithm):
        said = json.dumps({"quantization": {"quant_algo": algorithm}})
        (tmp_path / QUANTIZATION_FILE).write_text(said)
        return open_checkpoint(tmp_path).config.release

    write_checkpoint(tmp_path, CONFIG, {})
    assert release("NVFP4").experts == "nvfp4"
    with pytest.raises(CheckpointError, match=f"{QUANTIZATION_FILE}.*quant_algo"):
        release("W4A8_AWQ")
