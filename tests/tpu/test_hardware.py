import jax
import pytest

from dsv4_jax.backends.selection import has_tpu_kernels
from pallas_kernels.synthetic import Synthetic
from tests.tpu.support import CASES, assert_matches


@pytest.mark.tpu
def test_every_kernel_matches_its_reference_at_the_released_sizes(subtests):
    if not has_tpu_kernels(jax.devices()[0]):
        pytest.skip("needs a TPU v6e or v7x, and JAX sees none")
    for name, case in CASES.items():
        with subtests.test(name):
            assert_matches(case, jax.jit(lambda seed, make=case.make: make(Synthetic(seed)))(1))
