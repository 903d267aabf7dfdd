"""Sparse attention over packed pages, 64 heads and 64 rows at a time.

Many queries take a block each (`gpu_fused`), and a few are spread over the GPU (`gpu_split`). Both
do the arithmetic of `gpu_softmax` in the same order, so they give the same bits.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention import gpu_fused, gpu_split
from pallas_kernels.attention.gpu_gather import Listed
from pallas_kernels.attention.gpu_softmax import HEADS, Sinks
from pallas_kernels.attention.reference import KEY_TILE, RowList
from pallas_kernels.formats.weights import Index
from pallas_kernels.hopper.launch import like, scalar
from pallas_kernels.hopper.paging import Pages


@jax.jit
def attention(
    queries: Array, slot: Array, lists: Sequence[RowList], sinks: Array, layer: Index
) -> Array:
    return _attend(queries, slot, lists, (sinks, scalar(layer)))[0]


@jax.jit
def attention_part(queries: Array, slot: Array, lists: Sequence[RowList]) -> tuple[Array, Array]:
    part, logs = _attend(queries, slot, lists, None)
    return part, logs


def _attend(queries: Array, slot: Array, lists: Sequence[RowList], sinks: Sinks) -> list[Array]:
    """Without sinks, the denominators' logs come back too."""
    heads = queries.shape[1]
    queries = jnp.pad(queries, ((0, 0), (0, -heads % HEADS), (0, 0)))
    listed = [
        Listed(each.rows.pool, Pages.of(each.rows), each.indices, each.count) for each in lists
    ]
    out = [like(queries.shape, queries.dtype)] + [like(queries.shape[:2], jnp.float32)] * (
        not sinks
    )
    tiles = sum(-(-each.longest // KEY_TILE) for each in lists)
    if gpu_split.suits(queries, tiles):
        results = gpu_split.attend(queries, slot, listed, sinks, out, tiles)
    else:
        results = gpu_fused.attend(queries, slot, listed, sinks, out)
    return [result[:, :heads] for result in results]
