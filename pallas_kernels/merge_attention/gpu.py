"""Merges partial attention results by their log-sum-exp.

A thread takes eight channels of one head from every part. The kernel is memory-bound.
"""

import jax
from jax import Array

from pallas_kernels.formats.weights import Index
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.codes import load_floats, to_bf16
from pallas_kernels.hopper.launch import launch, like, scalar
from pallas_kernels.hopper.rowwise import HEAD_SIZES, run_blocks, run_index
from pallas_kernels.hopper.thread import Ref
from pallas_kernels.merge_attention.reference import weigh
from pallas_kernels.ops import supports


@supports(**HEAD_SIZES)
@jax.jit
def merge_attention(parts: Array, logs: Array, sinks: Array | None, layer: Index) -> Array:
    """Returns the attention [T, H, d] over the rows of all `parts` [S, T, H, d] and any sink."""
    shards, tokens, heads, width = parts.shape

    def kernel(block: Array, parts: Ref, logs: Ref, sinks: Ref, layer: Ref, out: Ref) -> None:
        row, column, real = run_index(block, tokens * heads, width)
        token, head = thread.divide(row, heads)
        merged = weigh(
            [load_floats(parts, shard, token, head, column) for shard in range(shards)],
            [thread.read(logs, shard, token, head) for shard in range(shards)],
            None if sinks is None else thread.read(sinks, thread.read(layer, 0), head),
        )
        thread.store(out, token, head, column, value=to_bf16(merged), when=real)

    grid, out = run_blocks(tokens * heads, width), [like(parts.shape[1:], parts.dtype)]
    operands = parts, logs, sinks, scalar(layer)
    return launch("merge_attention", kernel, *operands, grid=grid, out=out)[0]
