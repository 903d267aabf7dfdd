"""What each side holds, and what is refused. No step is compiled."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax import LLM
from dsv4_jax.checkpoint.converted.conversion import convert
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.config.settings import Settings
from dsv4_jax.runtime.startup import open_model
from serving.cli import main
from tests.engine.support import worker
from tests.goldens import golden_folder
from tests.parallel.meshes import needs_eight

GLM = golden_folder("glm")
TWO_TO_TWO = {"data_parallel_size": 2, "ffn_parallel_size": 2}


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"ffn_parallel_size": -1}, "ffn_parallel_size must"),
        ({"ffn_parallel_size": 2}, "does not divide the attention devices"),
        ({"ffn_parallel_size": 3, "data_parallel_size": 3}, "deals the experts out to 3"),
        ({"ffn_parallel_size": 1, "data_parallel_size": 2, "nnodes": 2}, "whose size is 3"),
        ({"ffn_parallel_size": 2, "data_parallel_size": 4, "nnodes": 2}, "only attention or only"),
    ],
)
def test_a_topology_that_cannot_work_is_refused(keywords, cause):
    with pytest.raises(ValueError, match=cause):
        open_model(Settings(model=str(GLM), **keywords))


def bytes_by_device(arrays):
    shards = [shard for x in jax.tree.leaves(arrays) for shard in x.addressable_shards]
    buffers = {(x.device.id, x.data.unsafe_buffer_pointer()): x.data.nbytes for x in shards}
    return [sum(size for (id, _), size in buffers.items() if id == each) for each in range(4)]


@needs_eight
@pytest.mark.slow
@pytest.mark.parametrize("source", ["safetensors", "converted", "dummy"])
def test_no_device_holds_the_other_side_s_weights_even_after_an_update(source, tmp_path):
    if source == "converted":
        convert(open_checkpoint(GLM), tmp_path / source)
    model = tmp_path / source if source == "converted" else GLM
    load_format = "dummy" if source == "dummy" else "auto"
    whole = jax.device_get(open_checkpoint(model, load_format=load_format).load(jnp.bfloat16))
    before = {id(x): x for x in jax.live_arrays()}
    llm = LLM(model, load_format=load_format, num_gpu_blocks_override=2, **TWO_TO_TWO)
    own = worker(llm)

    def size(*arrays):
        return sum(x.nbytes for x in jax.tree.leaves(arrays))

    def check():
        np.testing.assert_equal(jax.tree.leaves(jax.device_get(own.params)), jax.tree.leaves(whole))
        ffn, experts = size(whole.moe, whole.mlp), size(whole.moe.gate_up, whole.moe.down)
        weights = [size(whole) - ffn] * 2 + [ffn - experts // 2] * 2
        assert bytes_by_device(own.params) == weights
        assert bytes_by_device(own.state)[2:] == [0, 0]
        held = bytes_by_device([x for x in jax.live_arrays() if id(x) not in before])
        assert max(np.subtract(held, weights) - bytes_by_device(own.state)) == 0

    check()
    if source == "safetensors":
        llm.update_weights(
            {"model.layers.4.mlp.experts.7.up_proj.weight": np.zeros((16, 32), jnp.bfloat16)}
        )
        assert not all(jax.tree.leaves(jax.tree.map(np.array_equal, own.params.moe, whole.moe)))
        llm.update_weights(GLM)
        check()


def test_the_plan_gives_each_side_its_memory_and_its_link_bytes(capsys):
    def planned(*flags):
        status = main(["plan", "--json", f"--model={GLM}", "--batch=256", "--context=99", *flags])
        return status, json.loads(capsys.readouterr().out)

    (_, alone), (status, near) = (
        planned(),
        planned("--data-parallel-size=2", "--ffn-parallel-size=1", "--max-num-batched-tokens=128"),
    )
    far, layers, rows, row_bytes = near["ffn"], 5, 128, 2 * 32
    assert (status, near["devices"], far["devices"], alone["ffn"]) == (0, 2, 1, None)
    weights = [side["memory_bytes"]["weights"] for side in (alone, near, far)]
    assert weights[0] == weights[1] + weights[2]
    # A row goes with its token and its three experts. The first reply of a pipeline is blank.
    message = rows // 2 * (row_bytes + 4 + 3 * 4)
    assert near["decode_link_bytes"] == 2 * layers * message
    assert far["decode_link_bytes"] == 2 * (2 * layers + 1) * message
    assert far["decode_collective_bytes"] == 0


@pytest.mark.slow
def test_the_plan_says_when_the_ffn_devices_are_too_few(capsys):
    wide = json.dumps({"moe_intermediate_size": 2**25})
    with pytest.raises(SystemExit, match="1"):
        main(
            [
                "plan",
                f"--model={GLM}",
                "--load-format=dummy",
                "--ffn-parallel-size=1",
                f"--hf-overrides={wide}",
            ]
        )
    assert "It does not fit. Each FFN device needs" in capsys.readouterr().out
