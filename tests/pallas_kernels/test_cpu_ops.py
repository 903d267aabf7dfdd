"""The forms of ops for a CPU, against their references."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.cutoff.reference import NO_GOAL
from pallas_kernels.formats.numbers import bf16_bits
from pallas_kernels.formats.weights import Plain
from pallas_kernels.ops import Ops, all_kernels

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="these are for a CPU")

CPU = all_kernels("cpu")


@pytest.mark.parametrize("outputs", [99, 3645], ids=["whole", "in three blocks"])
def test_the_linear_matches_its_reference_and_gives_a_row_the_same_bits_in_any_batch(outputs):
    normal = np.random.default_rng(0).normal
    x = jnp.asarray(normal(size=(50, 577)), jnp.bfloat16)
    weight = Plain(bf16_bits(jnp.asarray(normal(size=(2, outputs, 577)), jnp.float32)))
    whole = CPU.linear(x, weight, 1, dtype=jnp.float32)
    np.testing.assert_allclose(whole, Ops.linear(x, weight, 1, dtype=jnp.float32), atol=1e-4)
    for rows in slice(49, 50), slice(3, 19), slice(20, 37):
        np.testing.assert_array_equal(
            CPU.linear(x[rows], weight, 1, dtype=jnp.float32), whole[rows]
        )


@pytest.mark.parametrize("goals", [[NO_GOAL, NO_GOAL], [NO_GOAL, 7]])
def test_the_cutoff_is_its_reference_s(goals):
    keys = np.random.default_rng(0).integers(2**32, size=(2, 40), dtype=np.uint32)
    arguments = keys, None, np.int32(goals)
    np.testing.assert_array_equal(CPU.cutoff(*arguments), Ops.cutoff(*arguments))
