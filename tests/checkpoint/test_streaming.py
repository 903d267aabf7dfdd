"""Converted folders are written and read by pieces, in the format that Orbax writes and reads."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from dsv4_jax.bench.synthetic import write_random_checkpoint
from dsv4_jax.checkpoint.converted import packed_params
from dsv4_jax.checkpoint.converted.conversion import convert
from dsv4_jax.checkpoint.converted.manifest import PARAMS_FOLDER, write_manifest
from dsv4_jax.checkpoint.files import INDEX_FILE, read_index, read_json
from dsv4_jax.checkpoint.loading import pieces
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.checkpoint.writer import safetensors_header, write_checkpoint, write_index
from dsv4_jax.families.tensors.dtypes import TensorType
from tests.checkpoint.compare import bits, differing
from tests.checkpoint.synthetic import SMALL, random_tensors

V41 = Path(__file__).parents[1] / "goldens" / "v41"
CONFIG = SMALL | {"num_hidden_layers": 3, "n_routed_experts": 10}
LARGE = 300 << 20

PEAK_OF_CONVERTING = """
import re, sys, jax, orbax.checkpoint
from dsv4_jax.checkpoint.converted import packed_params
from dsv4_jax.checkpoint.converted.conversion import convert
from dsv4_jax.checkpoint.loading import pieces, pipeline
from dsv4_jax.checkpoint.opening import open_checkpoint

def resident(kind):
    return 1024 * int(re.search(kind + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

pieces.PIECE_BYTES = packed_params._COMMIT_BYTES = pipeline._MOST_BYTES = 4 << 20
jax.numpy.zeros(1).block_until_ready()
before = resident("VmRSS")
convert(open_checkpoint(sys.argv[1]), sys.argv[2])
print(resident("VmHWM") - before)
"""


@pytest.fixture
def source(tmp_path):
    write_checkpoint(tmp_path / "source", CONFIG, random_tensors(CONFIG))
    return open_checkpoint(tmp_path / "source")


def restore_with_orbax(folder):
    with ocp.PyTreeCheckpointer() as checkpointer:
        return checkpointer.restore(folder / PARAMS_FOLDER)


def test_orbax_restores_what_was_written_in_pieces(source, tmp_path, monkeypatch):
    whole = source.load(jnp.float32)
    monkeypatch.setattr(pieces, "PIECE_BYTES", 90_000)  # at which the last experts overlap
    monkeypatch.setattr(packed_params, "_CHUNK_BYTES", 30_000)
    monkeypatch.setattr(packed_params, "_COMMIT_BYTES", 500_000)
    convert(source, folder := tmp_path / "converted")
    tree = restore_with_orbax(folder)
    np.testing.assert_array_equal(tree["ffn.experts.w1_w3"]["words"], whole.moe.gate_up.words)
    np.testing.assert_array_equal(tree["embed"]["values"], whole.embedding.values)
    assert not differing(bits(open_checkpoint(folder).load(jnp.float32)), bits(whole))


def test_chunks_that_span_many_pieces_are_not_read_for_each(source, tmp_path, monkeypatch):
    convert(source, folder := tmp_path / "converted")
    tree, whole = restore_with_orbax(folder), source.load(jnp.float32)
    shutil.rmtree(folder / PARAMS_FOLDER)
    chunks = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=30_000), tree)
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(folder / PARAMS_FOLDER, args=ocp.args.PyTreeSave(tree, chunks))
    write_manifest(folder, source.config, source.storages(jnp.float32))

    monkeypatch.setattr(pieces, "PIECE_BYTES", 70_000)
    monkeypatch.setattr(packed_params, "_SHARED_SLAB_BYTES", 0)
    boxes, read = [], packed_params._read
    monkeypatch.setattr(packed_params, "_read", lambda *x: boxes.append(x) or read(*x))
    with monkeypatch.context() as patch:
        # Threads may swap two pieces at a slab's edge, which would read that slab once more.
        patch.setattr("dsv4_jax.checkpoint.loading.pipeline._MOST_THREADS", 1)
        assert not differing(bits(open_checkpoint(folder).load(jnp.float32)), bits(whole))
    # For 15 pieces. The first piece of each parameter is read ahead of the rest.
    assert 0 < sum(x.kvstore.path == "ffn.experts.w1_w3.words/" for x, _ in boxes) <= 3
    monkeypatch.setattr(
        packed_params, "_LARGEST_SLAB_BYTES", 700_000
    )  # two layers of those experts
    assert not differing(bits(open_checkpoint(folder).load(jnp.float32)), bits(whole))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_converting_holds_no_experts_table_or_draft_tensor_whole(tmp_path):
    """Each of the three is larger than the peak. They are holes in the source's files."""
    golden, source = read_json(V41 / "config.json")["text_config"], tmp_path / "source"
    sizes = "vocab_size", "head_dim", "qk_rope_head_dim", "num_attention_heads", "q_lora_rank"
    overrides = {key: x for key, x in golden.items() if key in sizes or key.startswith("engram_")}
    overrides |= {"num_hidden_layers": 2, "hidden_size": 1024, "moe_intermediate_size": 1024}
    overrides |= {"n_routed_experts": 150, "engram_num_embeddings": [LARGE // 32, 1552]}
    write_random_checkpoint(source, "deepseek-v4.1-flash", overrides, experts=())
    shutil.copy(V41 / "tokenizer.json", source)
    header, _ = safetensors_header({"mtp.0.large": TensorType("U8", (LARGE >> 10, 1 << 10))})
    (source / "draft").write_bytes(header)
    os.truncate(source / "draft", len(header) + LARGE)
    write_index(source, read_index(source / INDEX_FILE) | {"mtp.0.large": "draft"}, 0)
    peak = subprocess.check_output(
        [sys.executable, "-c", PEAK_OF_CONVERTING, source, tmp_path / "converted"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1", "LD_PRELOAD": ""},
    )
    shutil.rmtree(tmp_path / "converted")
    assert int(peak) < LARGE
