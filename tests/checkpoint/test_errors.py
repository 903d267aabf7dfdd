"""A damaged checkpoint gets an error that names the file and the cause."""

import json
import re

import jax.numpy as jnp
import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e8m0fnu

from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.files import CONFIG_FILE, INDEX_FILE, SINGLE_FILE
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.checkpoint.writer import write_checkpoint, write_safetensors
from tests.checkpoint.synthetic import SMALL, random_tensors

RELEASED = dict(random_tensors(SMALL))
SHARD = "model-00003-of-00005.safetensors"  # layer 1
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.fixture
def folder(tmp_path):
    write_checkpoint(tmp_path, SMALL, RELEASED)
    return tmp_path


def load(folder, **options):
    return open_checkpoint(folder, **options).load(jnp.float32)


def refusal(folder, **options) -> str:
    with pytest.raises(CheckpointError) as error:
        load(folder, **options)
    return str(error.value)


def rewrite_shard(folder, changes):
    """Changes layer 1's tensors behind the index's back. None removes one."""
    tensors = {name: x for name, x in RELEASED.items() if name.startswith("layers.1.")}
    tensors |= {f"layers.1.{name}": x for name, x in changes.items()}
    write_safetensors(folder / SHARD, {name: x for name, x in tensors.items() if x is not None})


def e8m0(shape, byte):
    return np.full(shape, byte, np.uint8).view(float8_e8m0fnu)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("attn.wkv.scale", None, "is missing"),
        ("attn.indexer.weights_proj.weight", None, "is missing"),
        ("ffn.experts.4.w2.weight", None, "is missing"),
        ("attn.surprise", np.zeros(3, np.float32), "is extra"),
        ("ffn.gate.scale", e8m0((1, 2), 127), "is extra"),
        ("attn.attn_sink", np.zeros(3, np.float32), "has shape [3], but config.json calls for [2]"),
        ("ffn.experts.0.w1.scale", e8m0((1, 2), 127), "has shape [1, 2]"),
        ("attn.attn_sink", np.zeros(2, np.int32), "has dtype I32"),
        ("attn.wkv.weight", np.zeros((128, 128), np.int8), "has dtype I8"),
        ("attn.wkv.scale", np.zeros((1, 2), np.int32), "has dtype I32"),
        ("attn.wkv.weight", np.zeros((128, 256), bfloat16), "must share a stack with layers.0"),
        ("attn.wkv.scale", e8m0((1, 2), 255), "holds the scale nan"),
        ("attn.wkv.scale", np.float32([[1, np.inf]]), "holds the scale inf"),
        ("ffn.experts.3.w1.scale", e8m0((128, 8), 255), "holds the scale nan"),
        ("ffn.experts.3.w1.scale", e8m0((128, 8), 127 + 34), "the largest supported is"),
        ("attn.wo_a.scale", np.float32([[1], [1e12]]), "the largest supported is"),
        ("ffn.experts.3.w1.scale", np.full((128, 8), 0.3, np.float32), "only powers of two"),
        ("ffn.gate.tid2eid", np.full((200, 2), 5), "sends token 0 to expert 5"),
        ("ffn.gate.tid2eid", np.full((200, 2), -1), "sends token 0 to expert -1"),
        ("ffn.gate.tid2eid", np.full((200, 2), 2**32), f"to expert {2**32}"),
        ("self_attn.sinks", np.ones(2, np.float32), "save_original_format=True"),
    ],
)
def test_a_bad_tensor_is_named(folder, name, value, cause):
    rewrite_shard(folder, {name: value})
    message = refusal(folder)
    assert message.startswith(f"{folder / SHARD}: tensor layers.1.{name} ")
    assert cause in message


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        (SHARD, lambda content: content[:-1], "is truncated: it has"),
        (SHARD, lambda content: content[:100], "is truncated"),
        (SHARD, lambda content: b"", "is truncated"),
        (SHARD, lambda content: LFS_POINTER, "is a Git LFS pointer"),
        (SHARD, lambda content: b"<!DOCTYPE html><title>429</title>", "not a safetensors file"),
        (SHARD, lambda content: content.replace(b'"dtype"', b"'dtype'", 1), "not valid JSON"),
        (SHARD, lambda content: content.replace(b'"shape"', b'"shapo"', 1), "damaged header"),
        (SHARD, lambda content: content.replace(b'"F32"', b'"C64"', 1), "unsupported dtype C64"),
        (SHARD, lambda content: content.replace(b'"F32"', b'"F16"', 1), "but takes"),
        (INDEX_FILE, lambda content: LFS_POINTER, "is a Git LFS pointer"),
        (INDEX_FILE, lambda content: b"{}", '"weight_map"'),
        (INDEX_FILE, lambda content: content.replace(b'"model-', b'"../model-'), "no file name"),
        (CONFIG_FILE, lambda content: content[:-9], "not valid JSON"),
        (CONFIG_FILE, lambda content: b"[]", "not a JSON object"),
    ],
)
def test_a_bad_file_is_named(folder, file, damage, cause):
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    message = refusal(folder)
    assert str(folder / file) in message
    assert cause in message


@pytest.mark.parametrize("file", [SHARD, CONFIG_FILE, INDEX_FILE])
def test_a_missing_file_is_named(folder, file):
    (folder / file).unlink()
    assert file in refusal(folder)


def test_an_unknown_architecture_is_named(folder):
    (folder / CONFIG_FILE).write_text(json.dumps(SMALL | {"architectures": ["GemmaForCausalLM"]}))
    with pytest.raises(ValueError, match=r"config\.json.*GemmaForCausalLM.*DeepseekV4ForCausalLM"):
        open_checkpoint(folder)


def test_a_tensor_that_no_file_has_is_named(tmp_path):
    tensors = {name: x for name, x in RELEASED.items() if name != "norm.weight"}
    write_checkpoint(tmp_path, SMALL, tensors)
    assert f"{INDEX_FILE}: tensor norm.weight is missing" in refusal(tmp_path)
    (tmp_path / INDEX_FILE).unlink()
    write_safetensors(tmp_path / SINGLE_FILE, tensors)
    assert f"{SINGLE_FILE}: tensor norm.weight is missing" in refusal(tmp_path)


def test_a_tensor_stored_twice_is_named(tmp_path):
    write_checkpoint(tmp_path, SMALL, RELEASED | {"model.norm.weight": RELEASED["norm.weight"]})
    assert "tensor model.norm.weight is also in model-00001-of-00006" in refusal(tmp_path)


def test_one_fp8_expert_among_fp4_ones_is_refused(folder):
    weight, scale = np.zeros((256, 128), float8_e4m3fn), e8m0((2, 1), 127)
    rewrite_shard(folder, {"ffn.experts.2.w2.weight": weight, "ffn.experts.2.w2.scale": scale})
    assert "layers.1.ffn.experts.2.w2.weight is F8_E4M3, but must share" in refusal(folder)


def test_the_files_of_draft_heads_and_cut_layers_are_not_opened(tmp_path):
    write_checkpoint(tmp_path, SMALL, RELEASED | {"mtp.0.norm.weight": RELEASED["norm.weight"]})
    (tmp_path / "model-00006-of-00006.safetensors").unlink()
    assert len(load(tmp_path).attention.sinks) == 4
    (tmp_path / "model-00005-of-00006.safetensors").unlink()
    assert len(load(tmp_path, hf_overrides={"num_hidden_layers": 3}).attention.sinks) == 3


def test_layers_that_the_config_itself_omits_are_extra(folder):
    (folder / CONFIG_FILE).write_text(json.dumps(SMALL | {"num_hidden_layers": 3}))
    assert re.search(r"tensor layers\.3\.\S+ is extra", refusal(folder))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows_is_read(folder, encoding):
    for file in (folder / CONFIG_FILE, folder / INDEX_FILE):
        file.write_text(file.read_text(), encoding, newline="\r\n")
    np.testing.assert_array_equal(
        load(folder).attention.sinks[3], RELEASED["layers.3.attn.attn_sink"]
    )


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ("deepseek-v4-flash", {}, 'load_format="dummy"'),
        ("deepseek-v4-flesh", {}, "one of: nano, deepseek-v4-flash"),
        ("", {}, "is not a folder"),
        ("./no/such/folder", {}, "is not a folder"),
        (__file__, {}, "is a file"),
        ("nano", {"load_format": "gguf"}, "load_format is 'gguf'"),
        ("nano", {"hf_overrides": "{}"}, "expected a dict"),
    ],
)
def test_a_bad_argument_is_named(model, options, cause):
    assert cause in refusal(model, **options)
