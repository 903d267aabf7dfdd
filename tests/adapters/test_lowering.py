"""A step with adapters, among the GPU's kernels."""

from dataclasses import replace

import pytest

from dsv4_jax.backends.hopper import HOPPER
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.config.lora import AdapterRoom
from dsv4_jax.config.settings import Settings
from dsv4_jax.model.model import REFERENCE
from dsv4_jax.runtime.compile.abstract import abstract_step
from dsv4_jax.runtime.fit.capacity import plan_capacity
from dsv4_jax.runtime.fit.weights import Weights
from tests.pallas_kernels.cases import needs_mosaic


def flash(**overrides):
    return open_checkpoint("deepseek-v4-flash", load_format="dummy", hf_overrides=overrides).config


@pytest.mark.lowering
@pytest.mark.exhaustive(reason="other tests lower each of its kernels")
@needs_mosaic
def test_a_step_with_adapters_lowers_for_cuda_without_a_branch():
    config = flash(num_hidden_layers=2, num_hash_layers=0, compress_ratios=[0] * 3)
    model = replace(HOPPER.model(config), adapter_room=AdapterRoom(8, 16))
    capacity = plan_capacity(Settings(), model, free_bytes=64 << 30)
    step = abstract_step(model, capacity, capacity.buckets[0])
    text = step.lower(lowering_platforms=("cuda",)).as_text()
    assert "shrink" in text
    assert "expand" in text
    assert "stablehlo.case" not in text


def test_the_slots_count_against_the_device_s_memory():
    model = replace(REFERENCE.model(flash()), adapter_room=AdapterRoom(8, 16))
    more = Weights.of(model).mesh - Weights.of(replace(model, adapter_room=None)).mesh
    assert more / 8 == pytest.approx(0.24e9, rel=0.02)  # as docs/lora.md says
