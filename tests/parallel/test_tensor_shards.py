"""A tensor shard on a GPU multiplies as one device does, even where no kernel takes its matrix."""

import jax
import jax.numpy as jnp
import pytest

from dsv4_jax.backends.hopper import HOPPER
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.model.tensor_shards import own_linear
from dsv4_jax.parallel.layout import TENSOR, Layout
from pallas_kernels.formats.weights import Fp8, Plain
from tests.compiling import equations
from tests.pallas_kernels.cases import needs_mosaic

pytestmark = [pytest.mark.lowering, needs_mosaic]
INPUTS = 256


def bf16(outputs):
    return Plain(jnp.zeros((1, outputs, INPUTS), jnp.uint16))


def fp8_in_odd_blocks(outputs):
    return Fp8(
        jnp.zeros((1, outputs, INPUTS), jnp.uint8), jnp.ones((1, outputs // 16, 4)), (16, 64)
    )


def products(weight, shards):
    """The kernels and XLA's products that one shard runs, with their results' shapes."""
    model = HOPPER.model(open_checkpoint("nano").config, Layout(tensor=shards))
    trace = jax.make_jaxpr(lambda *x: own_linear(model, *x, 0), axis_env=[(TENSOR, shards)])
    jaxpr = trace(jnp.zeros((8, INPUTS), jnp.bfloat16), weight).jaxpr
    names = "dot_general", "pallas_call", "mpmd_map", "core_map"
    found = (each for each in equations(jaxpr) if each.primitive.name in names)
    return [(each.primitive.name, [x.aval.shape for x in each.outvars]) for each in found]


@pytest.mark.parametrize(
    ("make", "outputs"),
    [(fp8_in_odd_blocks, 128), (bf16, 100), (bf16, 136)],
    ids=["no kernel takes its blocks", "nor its size", "only the whole size"],
)
def test_a_matrix_that_no_kernel_takes_is_shown_whole(make, outputs):
    assert products(make(outputs // 2), 2) == products(make(outputs), 1) != []


def test_a_kernel_computes_only_the_shard_s_outputs():
    assert products(bf16(128), 2) == products(bf16(128), 1) != products(bf16(256), 1)
