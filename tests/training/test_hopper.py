"""The trainer on the Mosaic GPU kernels, at the released widths."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.backends.hopper import HOPPER
from dsv4_jax.bench.training import CUT, PRESET, TOKENS
from dsv4_jax.bench.training.rig import Rig
from dsv4_jax.checkpoint.loading.pieces import packed_type
from dsv4_jax.checkpoint.masters.params import expand
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.families.registry import describe_params
from dsv4_jax.families.tensors.spec import map_specs
from dsv4_jax.training import forward
from dsv4_jax.training.logprobs import batch_logprobs
from dsv4_jax.training.packing import Pack, Weights
from tests.pallas_kernels.cases import needs_mosaic
from tests.training.support import assert_same_bits

CUTS = {  # these fit an H100
    PRESET: CUT | {"n_routed_experts": 16, "vocab_size": 2048},
    "qwen3-30b-a3b": {"num_hidden_layers": 2, "num_experts": 16},
}


@pytest.mark.gpu
@pytest.mark.parametrize("preset", CUTS)
def test_it_has_the_engine_s_bits_before_and_after_an_update(preset, monkeypatch):
    monkeypatch.setattr(forward, "GPU_STEP_ROWS", 2048)
    rig = Rig(preset, CUTS[preset], tokens=2304)  # past one step, and where top-k drops entries
    (before, trainer_before), (after, trainer_after) = rig.train(), rig.train()
    assert_same_bits(trainer_before, before)
    assert_same_bits(trainer_after, after)
    assert after.mean() > before.mean()


@pytest.mark.lowering
@pytest.mark.exhaustive(reason="CI lowers each of its kernels")
@needs_mosaic
@pytest.mark.parametrize("preset", CUTS)
def test_its_gradient_lowers_for_cuda(preset):
    overrides, length = (CUT, TOKENS) if preset == PRESET else (CUTS[preset], 2304)
    checkpoint = open_checkpoint(preset, load_format="dummy", hf_overrides=overrides)
    config, held = checkpoint.config, checkpoint.storages(jnp.bfloat16)
    packed = map_specs(lambda spec: packed_type(spec, held[spec.name]), describe_params(config))
    masters = jax.tree.map(
        lambda x: x if x.dtype == jnp.float32 else None, jax.eval_shape(expand, packed)
    )

    def loss(masters, packed, tokens):
        batch = Pack(tokens, jnp.arange(length)[None], None, longest=length, sequences=1)
        return batch_logprobs(
            HOPPER.model(config), None, 1.0, masters, Weights(packed), batch
        ).mean()

    traced = jax.jit(jax.grad(loss)).trace(masters, packed, np.zeros((1, length), np.int32))
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
