import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.bench.synthetic import write_random_checkpoint
from dsv4_jax.checkpoint.opening import open_checkpoint
from tests.checkpoint.compare import tensors_in

NARROW = {"hidden_size": 256, "num_attention_heads": 2, "q_lora_rank": 128, "vocab_size": 200}
NARROW |= {"num_hidden_layers": 4, "n_routed_experts": 8, "moe_intermediate_size": 128}
FLASH = NARROW | {"head_dim": 128, "o_groups": 2, "o_lora_rank": 128, "index_n_heads": 16}


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("deepseek-v4-flash", FLASH),
        ("glm-5.2-nvfp4", NARROW | {"intermediate_size": 128, "eos_token_id": 1}),
    ],
)
def test_a_random_checkpoint_loads_and_keeps_the_size_of_its_inputs(tmp_path, preset, overrides):
    write_random_checkpoint(tmp_path, preset, overrides)
    params = open_checkpoint(tmp_path).load(jnp.bfloat16)
    for matrix in (params.moe.gate_up.expand(0, 5), params.attention.query_up.expand(3)):
        assert 0.5 < np.std(matrix) * matrix.shape[-1] ** 0.5 < 1.5
    large = [x.tobytes() for x in tensors_in(tmp_path).values() if x.size >= 64]
    assert len(set(large)) == len(large)


def test_a_sparse_checkpoint_is_the_dense_one_with_only_the_chosen_experts(tmp_path):
    write_random_checkpoint(tmp_path / "dense", "deepseek-v4-flash", FLASH)
    write_random_checkpoint(tmp_path / "sparse", "deepseek-v4-flash", FLASH, experts={(2, 7)})
    dense, sparse = tensors_in(tmp_path / "dense"), tensors_in(tmp_path / "sparse")
    for name, tensor in dense.items():
        kept = ".experts." not in name or name.startswith("layers.2.ffn.experts.7.")
        assert sparse[name].tobytes() == (tensor.tobytes() if kept else bytes(tensor.nbytes))
    assert np.diff(np.sort(dense["layers.0.ffn.gate.tid2eid"])).all()
