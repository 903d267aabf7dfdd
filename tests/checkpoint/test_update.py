"""An update equals a fresh load of the same weights, or changes nothing."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e8m0fnu

from dsv4_jax.checkpoint.converted.conversion import convert
from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.loading import pieces
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.checkpoint.update import stage_update
from dsv4_jax.checkpoint.writer import write_checkpoint
from dsv4_jax.families.tensors.spec import scales_name
from tests.checkpoint.compare import bits, differing, tensors_in

GOLDENS = Path(__file__).parents[1] / "goldens" / "deepseek-v4"
TINY = Path(__file__).with_name("version1") / "source"
SAVED_BY_TRANSFORMERS = Path(__file__).with_name("saved_by_transformers")
TENSORS = tensors_in(TINY)


def altered(x):
    """Other values that are still valid."""
    if x.dtype == float8_e8m0fnu:
        return (x.view(np.uint8) + 1).view(x.dtype)
    if x.dtype in (float8_e4m3fn, np.int8, np.int32, np.int64):
        return np.roll(x, 1)
    return (x.astype(np.float32) * 1.37 + 0.01).astype(x.dtype)


def placement(params):
    return jax.tree.map(lambda x: (jax.typeof(x), x.sharding, x.committed), params)


class Loaded:
    """Parameters beside the tensors that they should equal."""

    def __init__(self, folder, scratch, dtype=jnp.bfloat16):
        self.checkpoint, self.tensors = open_checkpoint(folder), tensors_in(folder)
        self.params = self.checkpoint.load(dtype)
        self.scratch, self.dtype = scratch, dtype

    def stage(self, source):
        return stage_update(source, self.checkpoint.config, self.params, self.dtype)

    def written(self, changes):
        write_checkpoint(self.scratch, self.checkpoint.config_json, self.tensors | changes)
        return open_checkpoint(self.scratch)

    def changes(self, *names):
        both = [each for name in names for each in (name, scales_name(name))]
        return {name: altered(self.tensors[name]) for name in both if name in self.tensors}

    def check(self, source, fresh):
        before, places = bits(self.params), placement(self.params)
        swap = self.stage(source)
        assert not differing(bits(self.params), before)
        self.params = swap(self.params)
        assert placement(self.params) == places
        assert differing(bits(self.params), before)
        assert not differing(bits(self.params), bits(fresh.load(self.dtype)))

    def check_tensors(self, changes):
        self.check(changes, self.written(changes))
        self.tensors |= changes

    def refusal(self, source):
        before = bits(self.params)
        with pytest.raises(CheckpointError) as error:
            self.stage(source)
        assert not differing(bits(self.params), before)
        return str(error.value)


@pytest.fixture
def tiny(tmp_path):
    return Loaded(TINY, tmp_path / "fresh")


@pytest.mark.parametrize("golden", ["mtp", "dspark"])
def test_each_kind_of_tensor_alone(tmp_path, golden):
    loaded = Loaded(GOLDENS / golden, tmp_path)
    loaded.tensors = {name: x for name, x in loaded.tensors.items() if "mtp." not in name}
    kinds = {re.sub(r"\.\d+\.", ".", name): name for name in loaded.tensors}
    assert {"layers.attn.attn_sink", "layers.ffn.gate.tid2eid", "hc_head_scale"} < set(kinds)
    for name in (name for name in kinds.values() if not name.endswith(".scale")):
        loaded.check_tensors(loaded.changes(name))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_parts_that_share_a_tile_in_transformers_spelling(tmp_path, dtype):
    loaded = Loaded(SAVED_BY_TRANSFORMERS, tmp_path, dtype)  # w1 and w3 have 23 rows each
    ends = "experts.1.w1.weight", "experts.2.w3.weight", "wq_a.weight", "attn.norm.weight"
    names = [name for name in loaded.tensors if name.endswith(ends)]
    assert len(names) == 3 * len(ends)
    loaded.check_tensors(loaded.changes(*names))


def test_one_part_of_an_fp8_expert(tmp_path, tiny):
    rng, fp8 = np.random.default_rng(0), {}
    for name in (name for name, x in TENSORS.items() if x.dtype == np.int8):
        fp8[name] = rng.normal(0, 50, (128, 32)).astype(float8_e4m3fn)
        fp8[scales_name(name)] = rng.random((1, 1), np.float32)
    loaded = Loaded(tiny.written(fp8).folder, tmp_path / "next")
    loaded.check_tensors(loaded.changes("layers.1.ffn.experts.1.w3.weight"))


def test_every_tensor_at_once_with_draft_heads(tiny):
    tiny.check_tensors(tiny.changes(*TENSORS))


def test_large_matrices_go_in_pieces(tiny, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 400)  # 16 rows become 6, 6 and an overlapping 6
    tiny.check_tensors(tiny.changes("embed.weight", "head.weight"))


@pytest.mark.parametrize(("dtype", "given"), [(jnp.bfloat16, np.float32), (jnp.float32, bfloat16)])
def test_unquantised_dtypes_may_differ_where_the_form_stays(tmp_path, dtype, given):
    loaded = Loaded(TINY, tmp_path, dtype)
    head = altered(TENSORS["head.weight"]).astype(given)
    loaded.check({"head.weight": head}, loaded.written({"head.weight": head.astype(np.float32)}))


def test_jax_arrays_and_strided_views(tiny):
    changes = tiny.changes("layers.0.attn.wkv.weight", "layers.0.ffn.gate.tid2eid")
    strided = tiny.changes("layers.2.ffn.experts.0.w1.weight")
    source = jax.tree.map(jnp.asarray, changes) | jax.tree.map(np.asfortranarray, strided)
    tiny.check(source, tiny.written(changes | strided))


@pytest.mark.notebooks  # that extra brings torch
def test_torch_tensors(tiny):
    torch = pytest.importorskip("torch")
    changes = tiny.changes("layers.0.attn.wkv.weight", "norm.weight")
    source = {
        name: torch.from_numpy(x.view(np.uint8)).view(getattr(torch, x.dtype.name))
        for name, x in changes.items()
    }
    tiny.check(source, tiny.written(changes))


def test_what_is_staged_is_a_copy(tiny):
    sinks = np.float32([1, 2])
    swap = tiny.stage({"layers.1.attn.attn_sink": sinks})
    sinks[:] = 0
    assert swap(tiny.params).attention.sinks[1].tolist() == [1, 2]


def test_tensors_are_written_in_place(tiny):
    old = tiny.params
    new = tiny.stage(tiny.changes("layers.1.ffn.experts.1.w1.weight"))(old)
    assert old.moe.gate_up.words.is_deleted()
    assert new.moe.down.words is old.moe.down.words
    stack = jax.ShapeDtypeStruct((43, 256, 64, 32, 1088), jnp.uint32)  # Flash's, of 98 GB
    piece = jax.ShapeDtypeStruct((1, 1, *stack.shape[2:]), jnp.uint32)
    memory = pieces.place.lower(stack, piece, (0, 0), piece).compile().memory_analysis()
    assert memory.alias_size_in_bytes == 4 * stack.size
    assert memory.temp_size_in_bytes < 2 * 4 * piece.size


def test_whole_checkpoints_replace_the_old_without_recompiling(tmp_path, tiny):
    step = jax.jit(lambda params: params.attention.sinks.sum())
    step(tiny.params)
    for source in (
        tiny.written(tiny.changes(*TENSORS)),
        open_checkpoint(TINY.parent / "converted"),
    ):
        old = tiny.params
        tiny.check(source, source)
        assert all(x.is_deleted() for x in jax.tree.leaves(old))
        step(tiny.params)
    tiny.check_tensors(tiny.changes("layers.0.attn.attn_sink"))
    step(tiny.params)
    assert step._cache_size() == 1


def test_dummy_weights_replace_released_ones_and_convert(tmp_path):
    loaded = Loaded(GOLDENS / "dspark", tmp_path)
    dummy, other = (
        open_checkpoint(GOLDENS / "dspark", load_format="dummy", seed=s) for s in (1, 2)
    )
    loaded.check(dummy, dummy)
    convert(other, tmp_path)
    loaded.check(open_checkpoint(tmp_path), other)


def e8m0(shape, byte):
    return np.full(shape, byte, np.uint8).view(float8_e8m0fnu)


def pair(linear, scale):
    return {f"{linear}.weight": TENSORS[f"{linear}.weight"], f"{linear}.scale": scale}


SINK, WKV, W1 = "layers.1.attn.attn_sink", "layers.1.attn.wkv", "layers.2.ffn.experts.1.w1"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ({"layers.3.attn.attn_sink": TENSORS[SINK]}, "layers.3.attn.attn_sink is extra"),
        ({"layers.0.ffn.gate.bias": np.zeros(2, np.float32)}, "layers.0.ffn.gate.bias is extra"),
        ({"norm.scale": e8m0((1, 1), 127)}, "norm.scale is extra"),
        ({SINK: np.zeros(3, np.float32)}, f"{SINK} has shape [3]"),
        ({SINK: np.zeros(2, np.int32)}, f"{SINK} has dtype I32"),
        ({SINK: np.zeros(2, bool)}, f"{SINK} has the unsupported dtype bool"),
        ({SINK: [0.0, 1.0]}, f"{SINK} cannot be read: it is a list"),
        ({7: TENSORS[SINK]}, "7 is not the name of a tensor"),
        ({SINK: TENSORS[SINK], f"model.{SINK}": TENSORS[SINK]}, f"as {SINK}"),
        ({f"{WKV}.weight": TENSORS[f"{WKV}.weight"]}, f"{WKV}.scale is missing"),
        ({f"{W1}.scale": TENSORS[f"{W1}.scale"]}, f"{W1}.weight is missing"),
        ({f"{WKV}.weight": np.zeros((16, 32), bfloat16)}, "is BF16, but the loaded one is FP8"),
        (pair(WKV, np.float32([[np.inf]])), f"{WKV}.scale holds the scale inf"),
        (pair(W1, e8m0((128, 1), 255)), f"{W1}.scale holds the scale nan"),
        ({"layers.0.ffn.gate.tid2eid": np.full((16, 2), 2)}, "sends token 0 to expert 2"),
    ],
)
def test_a_bad_tensor_is_named_and_nothing_changes(tiny, source, cause):
    assert cause in tiny.refusal(tiny.changes("embed.weight") | source)


def test_an_update_of_nothing_is_refused(tiny):
    assert "is empty" in tiny.refusal({})
    assert "only draft heads" in tiny.refusal(tiny.changes("mtp.0.norm.weight"))
    assert "not a list" in tiny.refusal([(SINK, TENSORS[SINK])])


def test_wider_values_than_those_loaded_are_refused(tmp_path):
    loaded = Loaded(TINY, tmp_path, jnp.float32)
    source = {"embed.weight": TENSORS["embed.weight"].astype(np.float32)}
    assert "embed.weight is F32, but the loaded one is BF16" in loaded.refusal(source)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"rms_norm_eps": 0.5}, "config.norm_eps is 0.5, not 1e-06"),
        ({"index_topk": 7}, "config.layers[1].compression.selection.top_k is 7, not 512"),
        ({"num_hidden_layers": 2}, "config.layers has 2 entries, not 3"),
        ({"eos_token_id": [2, 3]}, "config.eos_token_ids is (2, 3), not (1,)"),
    ],
)
def test_another_model_is_refused(tiny, overrides, cause):
    assert cause in tiny.refusal(open_checkpoint(TINY, hf_overrides=overrides))


def test_a_bad_checkpoint_is_refused(tiny):
    dummy = open_checkpoint(TINY, load_format="dummy")
    assert "ffn.experts.w2 is FP4, but the loaded one is BF16" in tiny.refusal(dummy)
    assert "holds the scale nan" in tiny.refusal(tiny.written(pair(W1, e8m0((128, 1), 255))))
