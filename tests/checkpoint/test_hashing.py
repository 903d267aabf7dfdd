import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from dsv4_jax.checkpoint.dummy import make_params
from dsv4_jax.checkpoint.hashing import BLOCK_ELEMENTS, describe, hash_arrays
from dsv4_jax.checkpoint.opening import open_checkpoint
from pallas_kernels.formats.weights import Tiled
from tests.checkpoint.compare import fingerprint
from tests.parallel.meshes import needs_eight


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int32, np.float32])
def test_every_bit_and_every_swap_counts(dtype):
    x = np.arange(8).astype(dtype).reshape(2, 2, 2)
    variants = [x]
    for bit in range(8 * x.nbytes):  # with -0.0 among them
        variants.append(x.copy())
        variants[-1].view(np.uint8).flat[bit // 8] ^= 1 << bit % 8
    for i, j in zip(*np.triu_indices(x.size, 1), strict=True):
        variants.append(x.copy())
        variants[-1].flat[[i, j]] = x.flat[[j, i]]
    assert len({fingerprint([each]) for each in variants}) == len(variants)


@pytest.mark.parametrize("shape", [(5, 1), (1, 5)], ids=["layers", "rows"])
def test_every_block_counts_and_so_does_its_place(shape):
    digests = set()
    for row in range(5):  # blocks of two, the last overlapping
        x = np.zeros((*shape, BLOCK_ELEMENTS // 2), np.uint8)
        x.reshape(5, -1)[row, -1] = 1
        digests.add(fingerprint([x]))
    assert len(digests) == 5


@needs_eight
@pytest.mark.parametrize("shape", [(6, 12), (6, 12, 2, 5), (3, 6, BLOCK_ELEMENTS // 2 - 1)])
def test_an_array_has_one_hash_however_it_is_cut_or_copied(shape):
    x = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    mesh = Mesh(np.array(jax.devices()[:6]).reshape(3, 2), ("a", "b"))
    cuts = P(), P(None, "b"), P(None, ("a", "b")), P("a", "b")
    digests = {fingerprint([jax.device_put(x, NamedSharding(mesh, cut))]) for cut in cuts}
    assert digests == {fingerprint([x])}


def test_the_tree_its_shapes_and_its_dtypes_count():
    x = np.zeros((2, 3), np.uint32)
    trees = [{"a": x}, {"b": x}, {"a": x.reshape(3, 2)}, {"a": x.view(np.float32)}]
    trees += [Tiled(x, 4, (1, 1)), Tiled(x, 8, (1, 1))]
    assert len({describe(tree) for tree in trees}) == len(trees)


def test_flash_is_hashed_with_next_to_no_scratch():
    config = open_checkpoint("deepseek-v4-flash", load_format="dummy").config
    arrays = jax.tree.leaves(jax.eval_shape(lambda: make_params(config, np.uint32(0))))
    assert max(x.size for x in arrays) > 2**32
    starts = jnp.zeros((len(arrays), 2), jnp.uint32)
    memory = hash_arrays.lower(arrays, starts).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 128 << 20
