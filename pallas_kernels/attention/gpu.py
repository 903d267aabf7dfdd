"""Computes sparse attention over packed pages, in tiles of 64 heads by 64 KV rows.

Many queries take a block each (`gpu_fused`), and a few are spread over the GPU (`gpu_split`). Both
do the arithmetic of `gpu_softmax` in the same order, so they give the same bits.
"""

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention import gpu_fused, gpu_split
from pallas_kernels.attention.gpu_gather import Call, Listed
from pallas_kernels.attention.gpu_softmax import HEADS, KEY_ONLY
from pallas_kernels.attention.reference import KEY_TILE, Lists
from pallas_kernels.formats.weights import Index
from pallas_kernels.hopper.launch import like, scalar
from pallas_kernels.hopper.rowwise import HEAD_SIZES
from pallas_kernels.ops import supports
from pallas_kernels.rotary_attention.reference import Rope


@supports(**HEAD_SIZES)
@jax.jit(static_argnames=("scale", "values"))
def attention(
    queries: Array,
    slot: Array,
    lists: Lists,
    sinks: Array | None,
    layer: Index,
    *,
    scale: float | None = None,
    values: int | None = None,
    rope: Rope | None = None,
) -> Array:
    """Attends to the rows of all the lists and any sink in one softmax. Returns [T, H, values]."""
    layer_sinks = None if sinks is None else (sinks, scalar(layer))
    _, heads, width = queries.shape
    scale, values = width**-0.5 if scale is None else scale, values or width
    if values not in (128, 256, 512) or width - values not in (0, KEY_ONLY):
        raise ValueError(f"The kernels do not take rows of {width} channels with {values} values.")
    queries = jnp.pad(queries, ((0, 0), (0, -heads % HEADS), (0, 0)))
    listed = [Listed.of(row_list) for row_list in lists]
    out = [like((*queries.shape[:2], values), queries.dtype)]
    tiles = sum(-(-row_list.longest // KEY_TILE) for row_list in lists)
    call = Call(queries, slot, listed, layer_sinks, rope, scale, out)
    is_few = gpu_split.suits(queries, tiles)
    (result,) = gpu_split.attend(call, tiles) if is_few else gpu_fused.attend(call)
    return result[:, :heads]
