"""Copies the listed rows into a buffer, and sends only those, with XLA's ragged all-to-all.

Both steps take time for the rows in use, however much room there is.
"""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.hopper import thread
from pallas_kernels.hopper.launch import launch, like, scalar
from pallas_kernels.hopper.thread import GROUP, MULTIPROCESSORS, Ref
from pallas_kernels.send_rows.reference import Stored

RESIDENT_BLOCKS = 16 * MULTIPROCESSORS


def send_rows(
    source: Array | Stored, leaving: Array, arriving: Array, *, axes: tuple[str, ...], usual: float
) -> Array:
    (devices, room), counts = leaving.shape, (leaving >= 0).sum(1)
    blocks = take_rows(source, leaving, counts, usual)
    rows, here = lax.collapse(blocks, 0, 2), jnp.full(devices, lax.axis_index(axes) * room)
    places = jnp.arange(devices) * room, counts, here, arriving
    arrived = lax.ragged_all_to_all(
        rows, lax.empty(rows.shape, rows.dtype), *places, axis_name=axes
    )
    return arrived.reshape(blocks.shape)


def take_rows(source: Array | Stored, lists: Array, counts: Array, usual: float) -> Array:
    """Returns `source[lists]` for the first `counts` [N] of each list. The rest are unset."""
    if isinstance(source, Stored):
        pool, layer = source.rows.pool, source.rows.layer
        shape = pool.shape[2:] if source.by_page else pool.shape[3:]
    else:
        pool, layer, shape = source[None, None], 0, source.shape[1:]
    width, height = math.prod(shape), math.prod(shape[:-1])
    n = math.gcd(width, 16 // pool.dtype.itemsize)  # values in a thread's load
    blocks = min(math.ceil(usual * width / (n * GROUP)), RESIDENT_BLOCKS // len(lists))

    def kernel(device: Array, block: Array, *refs: Ref) -> None:
        pool, layers, lists, counts, out = refs
        layer, end = thread.read(layers, 0), thread.read(counts, device) * (width // n)

        @pl.loop(block * GROUP + thread.index(), end, step=blocks * GROUP)
        def _(position: Array) -> None:
            place, run = thread.divide(position, width // n)
            row = thread.read(lists, device, place) * height
            value = thread.load(pool, layer, 0, row, run * n, n=n)
            thread.store(out, device, place, run * n, value=value)

    operands, out = (pool, scalar(layer), lists, counts), [like((*lists.shape, width), pool.dtype)]
    (taken,) = launch("take_rows", kernel, *operands, grid=(len(lists), blocks), out=out)
    return taken.reshape(*lists.shape, *shape)
