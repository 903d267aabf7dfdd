"""What is loaded equals what an independent decoder reads from the same tensors."""

import io
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn, float8_e8m0fnu
from rich.console import Console

from dsv4_jax.checkpoint import files
from dsv4_jax.checkpoint.converted import conversion
from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.files import MANIFEST_FILE, read_json
from dsv4_jax.checkpoint.loading import loader, pieces
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.checkpoint.writer import write_checkpoint
from dsv4_jax.families.tensors.dtypes import DTYPES
from dsv4_jax.model.model import Model
from pallas_kernels.formats.weights import Fp8, Plain, Tiled
from pallas_kernels.ops import Ops
from tests.checkpoint.quantizers import quantized, to_fp8, to_nvfp4
from tests.checkpoint.synthetic import SMALL, random_tensors
from tests.model.driver import Driver

RELEASED = dict(random_tensors(SMALL))
SAVED_BY_TRANSFORMERS = Path(__file__).with_name("saved_by_transformers")


def decode(tensors, *linears):
    """Linears in float32, joined by rows."""
    matrices = []
    for linear in linears:
        values, scales = (
            tensors[linear + ".weight"],
            tensors.get(linear + ".scale", np.ones((1, 1))),
        )
        if values.dtype == np.int8:
            nibbles = np.stack([values & 15, values >> 4 & 15], axis=-1)
            values = nibbles.view(float4_e2m1fn).reshape(len(values), -1)
        block = np.ones(np.floor_divide(values.shape, scales.shape), np.float32)
        matrices.append(values.astype(np.float32) * np.kron(scales.astype(np.float32), block))
    return np.concatenate(matrices)


def with_float32_scales(tensors):
    return {
        name: x.astype(np.float32) if x.dtype == float8_e8m0fnu else x
        for name, x in tensors.items()
    }


def with_fp8_experts(tensors):
    rng, changed = np.random.default_rng(1), {}
    for name in (name for name, x in tensors.items() if x.dtype == np.int8):
        rows, columns = np.multiply(tensors[name].shape, (1, 2))
        changed[name] = rng.normal(0, 50, (rows, columns)).astype(float8_e4m3fn)
        scales = rng.uniform(1e-4, 1e-3, (rows // 128, columns // 128))
        changed[name.removesuffix("weight") + "scale"] = scales.astype(np.float32)
    return tensors | changed


def expanded_to(dtype, factor=1.0):
    def expand(tensors):
        linears = [name.removesuffix(".scale") for name in tensors if name.endswith(".scale")]
        kept = {name: x for name, x in tensors.items() if not name.endswith(".scale")}
        return kept | {f"{n}.weight": (decode(tensors, n) * factor).astype(dtype) for n in linears}

    return expand


def load(folder, tensors, dtype=jnp.float32, config=SMALL):
    write_checkpoint(folder, config, tensors)
    return open_checkpoint(folder).load(dtype)


@jax.jit
def expand_all(params, layer=3, expert=4, among_sparse=1):
    attention, moe = params.attention, params.moe
    return {
        ("attn.wq_a", "attn.wkv"): attention.query_kv.expand(layer),
        ("attn.wq_b",): attention.query_up.expand(layer),
        ("attn.wo_a",): jnp.concatenate(attention.output_down.expand(layer)),
        ("attn.indexer.wq_b",): params.indexers["ratio4"].query_up.expand(among_sparse),
        ("ffn.experts.4.w1", "ffn.experts.4.w3"): moe.gate_up.expand(layer, expert),
        ("ffn.experts.4.w2",): moe.down.expand(layer, expert),
        ("ffn.shared_experts.w1", "ffn.shared_experts.w3"): moe.shared_gate_up.expand(layer),
    }


@pytest.mark.parametrize(
    ("convert", "dense", "expert_bits"),
    [
        pytest.param(dict, Fp8, 4, id="released"),
        pytest.param(with_float32_scales, Fp8, 4, id="float32 scales"),
        pytest.param(with_fp8_experts, Fp8, 8, id="fp8 experts"),
        pytest.param(expanded_to(bfloat16), Plain, 16, id="bfloat16"),
        pytest.param(expanded_to(np.float16, 1.001), Plain, None, id="float16"),
        pytest.param(expanded_to(np.float32, 1.001), Plain, None, id="float32"),
    ],
)
def test_every_storage_decodes_bit_for_bit(tmp_path, convert, dense, expert_bits):
    tensors = convert(RELEASED)
    params = load(tmp_path, tensors)
    assert isinstance(params.attention.query_kv, dense)
    assert getattr(params.moe.gate_up, "bits", None) == expert_bits
    for linears, matrix in expand_all(params).items():
        expected = decode(tensors, *(f"layers.3.{linear}" for linear in linears))
        np.testing.assert_array_equal(matrix, expected, str(linears))


def test_nvfp4_experts_decode_bit_for_bit_and_convert(tmp_path):
    wide = expanded_to(np.float32)({n: x for n, x in RELEASED.items() if ".experts." in n})
    packed, values = quantized(wide, to_nvfp4, bool)
    rest = {name: x for name, x in RELEASED.items() if ".experts." not in name}
    said = SMALL["quantization_config"] | {"moe_quant_algo": "NVFP4"}
    params = load(tmp_path, rest | packed, config=SMALL | {"quantization_config": said})
    for linears, matrix in expand_all(params).items():
        expected = decode(rest | values, *(f"layers.3.{linear}" for linear in linears))
        np.testing.assert_array_equal(matrix, expected, str(linears))
    conversion.convert(open_checkpoint(tmp_path), tmp_path / "converted")
    assert read_json(tmp_path / "converted" / MANIFEST_FILE)["format_version"] == 3


def test_fp8_is_joined_and_cut_inside_its_blocks(tmp_path):
    config = SMALL | {"q_lora_rank": 96, "o_lora_rank": 80}
    quantize = partial(to_fp8, block=(128, 128), suffix="scale")
    tensors = dict(random_tensors(config))
    owners = ".wq_a.weight", ".wkv.weight", ".wo_a.weight"
    fp8 = {
        name for name, x in tensors.items() if x.dtype == float8_e4m3fn and name.endswith(owners)
    }
    noise = np.random.default_rng(0).standard_normal
    packed, values = quantized({n: noise(tensors[n].shape) for n in sorted(fp8)}, quantize, bool)
    found = expand_all(load(tmp_path, tensors | packed, config=config))
    for linears in (("attn.wq_a", "attn.wkv"), ("attn.wo_a",)):
        expected = decode(values, *(f"layers.3.{linear}" for linear in linears))
        np.testing.assert_array_equal(found[linears], expected)


def test_wide_weights_are_rounded_for_bfloat16_activations(tmp_path):
    tensors = expanded_to(np.float32, 1.003)(RELEASED)
    params = load(tmp_path, tensors, jnp.bfloat16)
    assert isinstance(params.moe.down, Tiled)
    for linears, matrix in expand_all(params).items():
        expected = decode(tensors, *(f"layers.3.{linear}" for linear in linears))
        np.testing.assert_array_equal(matrix, expected.astype(bfloat16).astype(np.float32))


@pytest.mark.parametrize("convert", [dict, with_fp8_experts, expanded_to(np.float32)])
def test_streaming_in_pieces_changes_nothing(tmp_path, monkeypatch, convert):
    whole = load(tmp_path, convert(RELEASED))
    # Under one layer of most stacks; five FP4 experts become three and an overlapping three.
    monkeypatch.setattr(pieces, "PIECE_BYTES", 90_000)
    jax.tree.map(np.testing.assert_array_equal, load(tmp_path, convert(RELEASED)), whole)


def test_headers_are_read_once_for_a_checkpoint(tmp_path, monkeypatch):
    write_checkpoint(tmp_path, SMALL, RELEASED)
    checkpoint = open_checkpoint(tmp_path)
    storages = checkpoint.storages(jnp.bfloat16)
    monkeypatch.delattr(files, "read_header")
    assert checkpoint.expected_storages(jnp.bfloat16) == storages
    checkpoint.load(jnp.float32)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [(Path.unlink, "is missing"), (lambda file: os.truncate(file, 20_000), "was cut short")],
)
def test_a_file_that_is_damaged_after_its_check_is_named(tmp_path, damage, cause):
    write_checkpoint(tmp_path, SMALL, RELEASED)
    checkpoint, shard = open_checkpoint(tmp_path), tmp_path / "model-00003-of-00005.safetensors"
    checkpoint.storages(jnp.float32)
    damage(shard)
    with pytest.raises(CheckpointError, match=f"{shard}.* {cause}"):
        checkpoint.load(jnp.float32)


def test_a_piece_is_placed_without_a_copy_of_its_stack():
    stack = jax.ShapeDtypeStruct((43, 256, 64, 32, 1088), jnp.uint32)  # Flash's, of 98 GB
    piece = jax.ShapeDtypeStruct((1, 4, *stack.shape[2:]), jnp.uint32)
    memory = pieces.place.lower(stack, piece, (0, 0)).compile().memory_analysis()
    assert memory.alias_size_in_bytes == 4 * stack.size
    assert memory.temp_size_in_bytes < 4 * piece.size


PEAK_BEYOND_PARAMS = """
import re, sys, jax
from dsv4_jax.checkpoint.opening import open_checkpoint

def resident(kind):
    return 1024 * int(re.search(kind + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

jax.numpy.zeros(1).block_until_ready()
before = resident("VmRSS")
params = open_checkpoint(sys.argv[1]).load(jax.numpy.bfloat16)
print(resident("VmHWM") - before - sum(x.nbytes for x in jax.tree.leaves(params)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_host_memory_stays_under_two_layers(tmp_path):
    config = SMALL | {"hidden_size": 1024, "moe_intermediate_size": 1024, "n_routed_experts": 96}
    write_checkpoint(tmp_path, config, random_tensors(config))
    shards = sorted(tmp_path.glob("*.safetensors"), key=lambda shard: shard.stat().st_size)
    peak = subprocess.check_output(
        [sys.executable, "-c", PEAK_BEYOND_PARAMS, tmp_path],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1", "LD_PRELOAD": ""},
    )
    assert int(peak) < 2 * shards[1].stat().st_size
    for shard in shards:
        shard.unlink()


@pytest.mark.slow
def test_a_model_saved_by_transformers_gives_its_logits():
    checkpoint = open_checkpoint(SAVED_BY_TRANSFORMERS)
    expected = np.load(SAVED_BY_TRANSFORMERS / "expected.npz")
    driver = Driver(Model(checkpoint.config, jnp.float32, Ops()), checkpoint.load(jnp.float32))
    assert np.abs(driver.prefill(expected["tokens"], 37).logits - expected["logits"]).max() < 1e-4


def test_routing_holds_tables_and_biases_by_layer(tmp_path):
    routing = load(tmp_path, RELEASED).moe.routing
    assert routing.table_of_layer.tolist() == [0, 1, -1, -1]
    np.testing.assert_array_equal(routing.tables[1], RELEASED["layers.1.ffn.gate.tid2eid"])
    np.testing.assert_array_equal(routing.bias[2], RELEASED["layers.2.ffn.gate.bias"])


@pytest.mark.parametrize("progress", [True, False])
def test_a_terminal_shows_progress_unless_it_is_turned_off(tmp_path, monkeypatch, progress):
    screen = io.StringIO()
    terminal = Console(file=screen, force_terminal=True, force_interactive=True)
    monkeypatch.setattr(loader, "Console", lambda stderr: terminal)
    write_checkpoint(tmp_path, SMALL, RELEASED)
    open_checkpoint(tmp_path).load(jnp.float32, progress=progress)
    assert ("Loading weights" in screen.getvalue()) == progress


def test_the_safetensors_library_reads_what_is_written(tmp_path):
    write_checkpoint(tmp_path, SMALL, {"stale": np.zeros(1)})
    write_checkpoint(tmp_path, SMALL, RELEASED)
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert [shard.name for shard in shards] == [
        f"model-0000{number}-of-00005.safetensors" for number in range(1, 6)
    ]
    read = {
        name: (DTYPES[tensor["dtype"]], tuple(tensor["shape"]), bytes(tensor["data"]))
        for shard in shards
        for name, tensor in safetensors.deserialize(shard.read_bytes())
    }
    assert read == {name: (x.dtype, x.shape, x.tobytes()) for name, x in RELEASED.items()}
