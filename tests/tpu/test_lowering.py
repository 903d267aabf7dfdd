"""Pallas's own lowering for a TPU. It needs no libtpu, and knows nothing of memory or layouts."""

import re

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from dsv4_jax.backends.tpu import TPU
from dsv4_jax.config.cards import TPUS, Slice
from dsv4_jax.config.settings import Settings
from dsv4_jax.parallel.layout import ONE_DEVICE, Layout
from dsv4_jax.planning.tpu_slices import filling
from dsv4_jax.runtime.compile.abstract import abstract_state, abstract_step
from dsv4_jax.runtime.fit.capacity import plan_capacity
from dsv4_jax.runtime.startup import open_model
from pallas_kernels.formats.tpu import arranged
from pallas_kernels.synthetic import Synthetic
from tests.tpu.released import IN_CI, RELEASED, SERVED
from tests.tpu.support import CASES, OTHER_SIZES, WITHOUT_A_TPU, kernel, quick

pytestmark = WITHOUT_A_TPU

DEVICE_KINDS = {"v6e": "TPU v6 lite", "v7x": "TPU7x"}


def tpu_mesh(layout, kind):
    plain, device = layout.abstract_mesh(), AbstractDevice(DEVICE_KINDS[kind], 1, "tpu")
    return AbstractMesh(
        plain.axis_sizes, plain.axis_names, plain.axis_types, abstract_device=device
    )


def lowered(traced):
    return traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize("name", quick(RELEASED, *IN_CI))
def test_kernel_lowers(name):
    case = CASES[name]
    args = jax.eval_shape(lambda: arranged(case.make(Synthetic(0))))
    with jax.sharding.use_abstract_mesh(tpu_mesh(ONE_DEVICE, "v7x")):
        assert "tpu_custom_call" in lowered(jax.jit(kernel(case)).trace(*args))


@pytest.mark.parametrize(
    "bucket",
    [pytest.param(0, id="decode"), pytest.param(-1, id="prefill", marks=OTHER_SIZES)],
)
@pytest.mark.parametrize("name", quick(SERVED, "flash-v6e"))
def test_a_released_model_s_step_holds_the_kernels_and_donates_its_state(name, bucket):
    preset, topology, keywords = SERVED[name]
    settings, tpus = Settings(model=preset, load_format="dummy", **keywords), Slice.parse(topology)
    config = open_model(settings).config
    settings = filling(settings, config, tpus)
    model = TPU.model(config, Layout.of(settings))
    capacity = plan_capacity(settings, model, TPUS[tpus.kind].memory // 2)
    mesh = tpu_mesh(model.layout, tpus.kind)
    text = lowered(abstract_step(model, capacity, capacity.buckets[bucket], mesh))
    kernels = set(re.findall(r'kernel_name = "(\w+)"', text))
    assert kernels >= {"attention", "index_scores", "matmul", "top_k"}
    donated = len(re.findall(r"tf\.aliasing_output|jax\.buffer_donor", text))
    assert donated == len(jax.tree.leaves(abstract_state(model, capacity)))
