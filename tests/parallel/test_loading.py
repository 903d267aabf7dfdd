"""Weights go straight to their shards, and a process reads only its own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax import LLM
from dsv4_jax.bench.synthetic import write_random_checkpoint
from dsv4_jax.checkpoint import files
from dsv4_jax.checkpoint.converted.conversion import convert
from dsv4_jax.checkpoint.dummy import make_params
from dsv4_jax.checkpoint.opening import NANO_FOLDER, open_checkpoint
from dsv4_jax.checkpoint.update import stage_update
from dsv4_jax.model.model import Model
from dsv4_jax.parallel.layout import Layout
from dsv4_jax.runtime.compile.abstract import abstract_params
from pallas_kernels.ops import Ops
from tests.checkpoint.compare import bits, differing
from tests.parallel.meshes import MIXED, mesh_of, needs_eight

CUT = {"num_hidden_layers": 2}


def assert_sharded_copy(sharded, whole):
    assert not differing(bits(sharded), bits(whole))
    attention, moe = sharded.attention, sharded.moe
    halves = attention.query_up, attention.output_down, attention.output_up, sharded.head
    for parts, count in ((halves, 2), ((moe.gate_up, moe.down), 8), (moe.router, 1)):
        for array in jax.tree.leaves(parts):
            assert {shard.data.size for shard in array.addressable_shards} == {array.size // count}


@needs_eight
@pytest.mark.parametrize("source", ["safetensors", "orbax", "dummy"])
def test_every_source_gives_the_shards_of_what_one_device_gets(source, tmp_path):
    checkpoint = open_checkpoint("nano", hf_overrides=CUT)
    if source == "orbax":
        convert(checkpoint, tmp_path)
        checkpoint = open_checkpoint(tmp_path)
    elif source == "dummy":
        checkpoint = open_checkpoint("nano", load_format="dummy", hf_overrides=CUT)
    sharded = checkpoint.load(jnp.bfloat16, MIXED, mesh_of(MIXED))
    assert_sharded_copy(sharded, checkpoint.load(jnp.bfloat16))


@needs_eight
def test_named_tensors_reach_the_shards_that_hold_them():
    checkpoint = open_checkpoint("nano", hf_overrides=CUT)
    stored = {
        x.name: x for file in NANO_FOLDER.glob("*.safetensors") for x in files.read_header(file)
    }
    owners = "attn.wq_b", "attn.wo_a", "attn.wo_b", "ffn.experts.5.w3"
    names = [f"{owner}.{part}" for owner in owners for part in ("weight", "scale")]
    update = {f"layers.0.{name}": stored[f"layers.1.{name}"].read() for name in names}
    update["head.weight"] = stored["embed.weight"].read()
    loaded = checkpoint.load(jnp.bfloat16, MIXED, mesh_of(MIXED)), checkpoint.load(jnp.bfloat16)
    sharded, whole = (stage_update(update, checkpoint.config, x, jnp.bfloat16)(x) for x in loaded)
    assert_sharded_copy(sharded, whole)
    assert differing(bits(whole), bits(checkpoint.load(jnp.bfloat16)))


@needs_eight
@pytest.mark.parametrize("source", ["safetensors", "orbax"])
@pytest.mark.parametrize("tensor", [2, 3])
def test_a_dense_mlp_is_cut_by_outputs_even_across_its_gate_and_up(source, tensor, tmp_path):
    sizes = {"hidden_size": 384, "intermediate_size": 384, "vocab_size": 384, "eos_token_id": 1}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 6, "q_lora_rank": 128}
    sizes |= {"index_n_heads": 2, "bos_token_id": 0}
    write_random_checkpoint(tmp_path / "safetensors", "deepseek-v3.2", sizes)
    if source == "orbax":
        convert(open_checkpoint(tmp_path / "safetensors"), tmp_path / source)
    checkpoint, layout = open_checkpoint(tmp_path / source), Layout(tensor=tensor)
    sharded = checkpoint.load(jnp.bfloat16, layout, mesh_of(layout))
    assert not differing(bits(sharded), bits(checkpoint.load(jnp.bfloat16)))
    assert {x.data.shape[1] for x in sharded.mlp.gate_up.codes.addressable_shards} == {
        768 // tensor
    }


@needs_eight
def test_no_device_makes_more_dummy_weights_than_it_keeps():
    config = open_checkpoint("deepseek-v4-flash", load_format="dummy").config
    layout = Layout(data=4, tensor=2, expert_parallel=True)
    abstract = abstract_params(Model(config, jnp.bfloat16, Ops(), layout), mesh_of(layout))
    shardings = jax.tree.map(lambda x: x.sharding, abstract)
    make = jax.jit(make_params, static_argnames="config", out_shardings=shardings)
    memory = make.lower(config, np.uint32(0)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2**30 < 20 * 2**30 < memory.output_size_in_bytes < 26 * 2**30


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        (
            {"tensor_parallel_size": 8},
            "tensor_parallel_size=8 does not divide .* 4 groups of heads",
        ),
        ({"tensor_parallel_size": 4, "hf_overrides": {"vocab_size": 1022}}, "1022 token ids"),
        ({"tensor_parallel_size": 4, "hf_overrides": {"head_dim": 96}}, "192 query channels"),
        ({"tensor_parallel_size": 4, "hf_overrides": {"n_routed_experts": 6}}, "experts out to 4"),
        ({"data_parallel_size": 3, "enable_expert_parallel": True}, "experts out to 3 devices"),
        ({"decode_context_parallel_size": 64}, "needs 64 devices, and JAX sees"),
        ({"data_parallel_size": 0}, "data_parallel_size must be at least 1"),
        ({"tensor_parallel_size": 2.0}, "tensor_parallel_size must be an integer"),
        ({"enable_expert_parallel": "yes"}, "True or False"),
        ({"nnodes": 2, "data_parallel_size": 3}, "nnodes=2 does not divide the mesh"),
        ({"nnodes": 2, "data_parallel_size": 2}, "first use of JAX"),
        ({"master_port": 70000}, "master_port must be"),
        ({"master_addr": ""}, "master_addr must be"),
    ],
)
def test_a_mesh_that_cannot_work_is_refused_with_the_reason(keywords, reason):
    with pytest.raises(ValueError, match=reason):
        LLM("nano", **keywords)
