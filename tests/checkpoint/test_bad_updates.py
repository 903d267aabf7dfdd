"""An update with NaN, infinity or another tokenizer is refused while it is staged."""

import json
import re

import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.checkpoint import finite
from dsv4_jax.checkpoint.converted.conversion import convert
from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.files import read_json
from dsv4_jax.checkpoint.hub import check_same_tokenizer, folder_digest
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.checkpoint.update import stage_tables, stage_update
from dsv4_jax.config.speculation import Speculation
from dsv4_jax.families.tensors.dtypes import DTYPES
from dsv4_jax.families.tensors.spec import scales_name
from pallas_kernels.formats.weights import Tiled
from tests.checkpoint.compare import tensors_in
from tests.checkpoint.test_update import GOLDENS, TENSORS, TINY, Loaded

V41, GLM = GOLDENS.parent / "v41", GOLDENS.parent / "glm"


def spoilt(values, bad=np.nan):
    values = values.copy()
    values.flat[-1] = bad
    return values


def test_nan_in_each_kind_of_tensor_is_named_in_a_draft_head_too():
    checkpoint = open_checkpoint(GOLDENS / "mtp", speculation=Speculation("mtp", None))
    params, tensors = checkpoint.load(jnp.bfloat16), tensors_in(GOLDENS / "mtp")
    kinds = {re.sub(r"\d+\.", "", name): name for name, x in tensors.items() if x.dtype.kind != "i"}
    assert {"mtp.attn.wo_a.weight", "layers.ffn.experts.wscale", "hc_head_fn"} < kinds.keys()
    for name in kinds.values():
        weight = re.sub(r"\.scale$", ".weight", name)
        given = {each: tensors[each] for each in (weight, scales_name(weight)) if each in tensors}
        with pytest.raises(CheckpointError, match=f"tensor {name} holds .*(NaN|nan)"):
            stage_update(
                given | {name: spoilt(tensors[name])}, checkpoint.config, params, jnp.bfloat16
            )


@pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")
@pytest.mark.parametrize("name", ["head.weight", "norm.weight", "hc_head_fn"])
@pytest.mark.parametrize(
    "bad",
    [np.float16(np.inf), np.float32(-np.inf), np.int32(-1).view(np.float32), np.float64(1e39)],
    ids=["float16", "float32", "NaN with every bit set", "too large for float32"],
)
def test_infinity_in_any_width_is_refused(tmp_path, name, bad):
    values = spoilt(TENSORS[name].astype(bad.dtype), bad)
    assert f"{name} holds NaN or infinity" in Loaded(TINY, tmp_path).refusal({name: values})


@pytest.mark.parametrize(
    ("name", "parameter"),
    [("layers.2.attn.wkv.weight", "attn.wq_a_wkv"), ("layers.1.attn.attn_sink", "attn.attn_sink")],
)
def test_a_whole_checkpoint_is_checked_and_so_is_a_converted_one(tmp_path, name, parameter):
    loaded = Loaded(TINY, tmp_path / "released")
    released = loaded.written({name: spoilt(TENSORS[name])})
    convert(released, tmp_path / "converted")
    for source in released, open_checkpoint(tmp_path / "converted"):
        assert f"parameter {parameter} holds NaN" in loaded.refusal(source)


def test_each_part_of_a_tile_is_checked_in_its_own_format():
    def full(columns, value, dtype=np.uint8):
        return np.full((64, columns), value, dtype)

    rows = np.ones(64, np.float32)
    # The largest finite values, and FP4 codes whose bytes would be NaN in any other format.
    formats = [
        (Tiled.pack_fp4, [full(64, 0xFF), full(4, 0xFE)], {1: 0xFF}),
        (Tiled.pack_nvfp4, [full(64, 0xFF), full(8, 0x7E), rows], {1: 0x7F, 2: np.inf}),
        (Tiled.pack_fp8, [full(128, 0xFE), np.float32([[1.99999]])], {0: 0xFF, 1: np.nan}),
        (Tiled.pack_bf16, [full(128, 0xFF7F, np.uint16)], {0: 0xFF80}),
    ]
    for pack, arrays, faults in formats:
        assert finite.is_packed_finite(pack(*arrays))
        for index, bad in faults.items():
            changed = [spoilt(x, bad) if i == index else x for i, x in enumerate(arrays)]
            assert not finite.is_packed_finite(pack(*changed))


def test_a_large_array_is_checked_to_its_end(monkeypatch):
    monkeypatch.setattr(finite, "_SCRATCH_BYTES", 16)
    values = np.ones((1, 3, 37), DTYPES["BF16"])
    assert finite.is_finite(values)
    assert not finite.is_finite(spoilt(values))


@pytest.mark.parametrize("part", ["weight", "scale"])
def test_nan_in_an_engram_table_is_refused(part):
    checkpoint, name = open_checkpoint(V41), f"layers.3.engram.embed.{part}"
    given = {key: x.copy() for key, x in tensors_in(V41).items() if "3.engram.embed" in key}
    given[name][5, 0] = np.nan
    with pytest.raises(CheckpointError, match=f"{name} holds NaN"):
        stage_tables(given, checkpoint.config, checkpoint.engram_tables())


def test_a_tokenizer_is_the_same_if_its_ids_and_merges_are(tmp_path):
    loaded, content = folder_digest(GLM), read_json(GLM / "tokenizer.json")

    def check(content, named=None):
        (tmp_path / "tokenizer.json").write_text(json.dumps(content, sort_keys=True))
        check_same_tokenizer(tmp_path, loaded, named)

    check_same_tokenizer(tmp_path, loaded, None)  # which has none
    merges = content["model"]["merges"]
    respelt = [x.split(" ") if isinstance(x, str) else " ".join(x) for x in merges]
    check(content | {"model": content["model"] | {"merges": respelt}, "padding": {}})
    other_merges = content | {"model": content["model"] | {"merges": merges[::-1]}}
    for other in other_merges, content | {"added_tokens": [{"id": 3, "content": "<new>"}]}, []:
        with pytest.raises(CheckpointError, match="has another tokenizer"):
            check(other)
    check(read_json(V41 / "tokenizer.json"), named=str(V41))
