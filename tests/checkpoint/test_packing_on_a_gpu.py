"""A GPU packs weights to the same bits as a CPU. Kernels and references share what it packs."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.checkpoint.opening import open_checkpoint
from pallas_kernels.formats.weights import Tiled
from tests.goldens import FAMILIES, golden_folder

pytestmark = pytest.mark.gpu

EXPERT_MATRICES = {
    "flash": (4096, 2048),
    "pro": (6144, 7168),
    "v41": (5120, 2304),
    "glm": (4096, 6144),
}


def assert_alike(make):
    on_gpu = jax.tree.leaves(make())
    with jax.default_device(jax.devices("cpu")[0]):
        on_cpu = jax.tree.leaves(make())
    for ours, plain in zip(on_gpu, on_cpu, strict=True):
        assert [device.platform for x in (ours, plain) for device in x.devices()] == ["gpu", "cpu"]
        assert np.asarray(ours).tobytes() == np.asarray(plain).tobytes()


@pytest.mark.parametrize("name", ["nano", *FAMILIES])
def test_a_checkpoint_loads_alike(name):
    checkpoint = open_checkpoint(golden_folder(name) if name in FAMILIES else name)
    assert_alike(lambda: checkpoint.load(jnp.bfloat16))


@pytest.mark.parametrize("storage", ["fp4", "nvfp4", "fp8-128", "fp8-32", "bf16"])
@pytest.mark.parametrize(("rows", "columns"), EXPERT_MATRICES.values(), ids=EXPERT_MATRICES)
def test_tiles_of_the_released_sizes_are_alike(rows, columns, storage):
    rng = np.random.default_rng(0)

    def bits(per_value, dtype=np.uint8):
        shape = 1, 2, rows, columns // per_value
        return rng.integers(np.iinfo(dtype).max + 1, size=shape, dtype=dtype)

    def fp8(block):
        scales = rng.random((1, 2, rows // block, columns // block), np.float32)
        return partial(Tiled.pack_fp8, block=(block, block)), bits(1), scales

    pack, *arrays = {
        "fp4": lambda: (Tiled.pack_fp4, bits(2), bits(32)),
        "nvfp4": lambda: (Tiled.pack_nvfp4, bits(2), bits(16), rng.random((1, 2, rows), "float32")),
        "fp8-128": lambda: fp8(128),
        "fp8-32": lambda: fp8(32),
        "bf16": lambda: (Tiled.pack_bf16, bits(1, np.uint16)),
    }[storage]()
    assert_alike(lambda: jax.jit(pack)(*arrays))
