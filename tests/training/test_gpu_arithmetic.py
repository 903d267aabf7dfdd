"""What the backward pass does differently beside the GPU's kernels, checked on any device."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.training.experts import experts
from dsv4_jax.training.products import bfloat16_product, float32_product
from pallas_kernels.formats.weights import Plain
from pallas_kernels.ops import Ops
from tests.compiling import quick_jit
from tests.training.support import assert_close


def normal(*shape):
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape, np.float32))


def rounded(x):
    return np.float32(x.astype(jnp.bfloat16))


@pytest.mark.parametrize("subscripts", ["ti,oi->to", "tgi,oi->tgo", "tgo,oi->tgi"])
def test_a_bfloat16_product_rounds_its_operands_and_nothing_else(subscripts):
    sizes = {"t": 3, "g": 2, "i": 16, "o": 5}
    arrays = [normal(*map(sizes.get, x)) for x in subscripts.replace("->", ",").split(",")]

    def with_gradients(product, x, y, slope):
        result, pull_back = jax.vjp(partial(product, subscripts), x, y)
        return result, pull_back(slope)

    got = quick_jit(partial(with_gradients, bfloat16_product))(*arrays)
    expected = quick_jit(partial(with_gradients, float32_product))(*map(rounded, arrays))
    assert_close(got, expected, 1e-6)


def test_the_engine_s_op_gives_the_experts_values_and_leaves_their_gradients():
    matrices = Plain(normal(2, 3, 16, 8)), Plain(normal(2, 3, 8, 8))
    x, chosen, weights = normal(5, 8), np.int32([[0, 2]] * 3 + [[1, 0], [-1, -1]]), normal(5, 2)

    def with_gradients(kernel):
        def run(masters, x, weights):
            operands = x, chosen, weights, None, *matrices, 1
            return experts(float32_product, kernel, (), masters, 1, *operands, limit=10.0)[0]

        y, pull_back = jax.vjp(run, matrices, x, weights)
        return y, pull_back(normal(*y.shape))

    (y, slopes), (_, expected) = (
        quick_jit(partial(with_gradients, x))() for x in (Ops.experts, None)
    )
    engine = Ops.experts(x.astype(jnp.bfloat16), chosen, weights, None, *matrices, 1, limit=10.0)
    assert_close(y, np.float32(engine), 1e-6)
    assert_close(slopes, expected, 1e-6)
    assert [np.any(layer) for layer in slopes[0][1].values] == [False, True]
