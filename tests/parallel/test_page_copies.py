"""A page's words are one device's, however a mesh shares out the pools that hold it."""

from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from dsv4_jax.cache.pages import Lifetime
from dsv4_jax.parallel.layout import CONTEXT, DATA, ONE_DEVICE, TENSOR, Layout
from dsv4_jax.step.page_copies import read_pages, write_pages
from tests.parallel.meshes import label, mesh_of, needs_eight

PAGES, LAYERS, ROWS, WORDS = 4, 2, 3, 4
SHARDINGS = {
    "by head": P(None, (DATA, CONTEXT), None, TENSOR),
    "copied": P(None, DATA),
    "striped": P(None, (DATA, CONTEXT)),
}


@dataclass(frozen=True)
class Spec:
    sharding: P


@needs_eight
@pytest.mark.parametrize("layout", [ONE_DEVICE, Layout(2, 2, 2), Layout(context=4)], ids=label)
def test_a_page_is_written_wherever_its_pools_say_and_is_read_back_whole(layout):
    model = SimpleNamespace(layout=layout, pools={n: Spec(x) for n, x in SHARDINGS.items()})
    mesh, replica, pages = mesh_of(layout), layout.data - 1, np.array([3, 0, 2])
    blank = np.zeros((LAYERS, layout.data * PAGES, ROWS, WORDS), np.uint32)
    pools = {name: jax.device_put(blank, NamedSharding(mesh, x)) for name, x in SHARDINGS.items()}
    shape = len(pages), len(pools), LAYERS, ROWS, WORDS
    parts = 1 + np.arange(np.prod(shape), dtype=np.uint32).reshape(shape)
    words = parts.reshape(len(pages), -1)

    def run(copy, outputs, *arguments):
        specs = {"in_specs": (SHARDINGS, *[P()] * (len(arguments) - 1)), "out_specs": outputs}
        on_mesh = jax.shard_map(partial(copy, model), mesh=mesh, check_vma=False, **specs)
        return jax.jit(on_mesh)(*arguments)

    pools = run(write_pages, SHARDINGS, pools, replica, pages, words)
    for number, (name, pool) in enumerate(pools.items()):
        shards, expected = 1 if name == "copied" else layout.context, blank.copy()
        units = replica * PAGES + pages % shards * (PAGES // shards) + pages // shards
        expected[:, units] = parts[:, number].swapaxes(0, 1)
        for shard in pool.addressable_shards:
            np.testing.assert_array_equal(shard.data, expected[shard.index])
    read = run(partial(read_pages, of=Lifetime.ENTRIES), P(), pools, replica, pages)
    np.testing.assert_array_equal(read, words)
