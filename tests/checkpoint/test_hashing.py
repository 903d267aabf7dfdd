import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.checkpoint.dummy import make_params
from dsv4_jax.checkpoint.hashing import BLOCK_ELEMENTS, fingerprint, hash_arrays
from dsv4_jax.checkpoint.opening import open_checkpoint
from pallas_kernels.formats.weights import Tiled


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int32, np.float32])
def test_every_bit_and_every_swap_counts(dtype):
    x = np.arange(6).astype(dtype).reshape(1, 2, 3)
    variants = [x]
    for bit in range(8 * x.nbytes):  # with -0.0 among them
        variants.append(x.copy())
        variants[-1].view(np.uint8).flat[bit // 8] ^= 1 << bit % 8
    for i, j in zip(*np.triu_indices(x.size, 1), strict=True):
        variants.append(x.copy())
        variants[-1].flat[[i, j]] = x.flat[[j, i]]
    assert len({fingerprint([each]) for each in variants}) == len(variants)
    assert fingerprint([jnp.asarray(x)]) == fingerprint([x])


def test_every_block_counts_and_so_does_its_place():
    digests = set()
    for row in range(5):  # blocks of two rows, the last overlapping
        x = np.zeros((5, BLOCK_ELEMENTS // 2), np.uint8)
        x[row, -1] = 1
        digests.add(fingerprint([x]))
    assert len(digests) == 5


def test_the_tree_its_shapes_and_its_dtypes_count():
    x = np.zeros((2, 3), np.uint32)
    trees = [{"a": x}, {"b": x}, {"a": x.reshape(3, 2)}, {"a": x.view(np.float32)}]
    trees += [Tiled(x, 4, (1, 1)), Tiled(x, 8, (1, 1))]
    assert len({fingerprint(tree) for tree in trees}) == len(trees)


def test_flash_is_hashed_with_next_to_no_scratch():
    config = open_checkpoint("deepseek-v4-flash", load_format="dummy").config
    arrays = jax.tree.leaves(jax.eval_shape(lambda: make_params(config, np.uint32(0))))
    assert max(x.size for x in arrays) > 2**32
    memory = hash_arrays.lower(arrays).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 128 << 20
