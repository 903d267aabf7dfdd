"""Adds the Engram lookup to the streams.

A block takes one stream of a token, and a thread eight values of it.
"""

from functools import partial

import jax
from jax import Array

from pallas_kernels.engram.reference import gate
from pallas_kernels.formats.weights import Index
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.codes import RUN, load_floats, to_bf16
from pallas_kernels.hopper.collectives import inverse_rms
from pallas_kernels.hopper.launch import like, scalar
from pallas_kernels.hopper.rowwise import ROW_WIDTHS, launch_by_row, row_sum
from pallas_kernels.hopper.thread import Ref
from pallas_kernels.ops import supports


@supports(stream_width=ROW_WIDTHS, stream_count=[4])
@jax.jit(static_argnames="eps")
def add_engram(
    streams: Array, keys_value: Array, gains: Array, layer: Index, *, eps: float
) -> Array:
    """Adds the value to each stream, gated by how well the stream matches its key."""
    _, n, width = streams.shape

    def kernel(token: Array, stream: Array, *refs: Ref) -> None:
        streams, keys_value, gains, layer, out, *scratch = refs
        column, layer = thread.index() * RUN, thread.read(layer, 0)
        load = partial(load_floats, when=column < width)
        old = load(streams, token, stream, column)
        key, value = (load(keys_value, token, part * width + column) for part in (stream, n))
        gain = load(gains, layer, stream, column) * load(gains, layer, n + stream, column)
        terms = old * old, key * key, old * key * gain
        *squares, match = (row_sum(x, width, sums) for x, sums in zip(terms, scratch, strict=True))
        for square_sum in squares:
            match *= inverse_rms(square_sum, width, eps)
        new = to_bf16(old + gate(match * width**-0.5) * value)
        thread.store(out, token, stream, column, value=new, when=column < width)

    operands, out = (streams, keys_value, gains, scalar(layer)), like(streams.shape, streams.dtype)
    return launch_by_row("add_engram", kernel, *operands, out=[out], sums=3)[0]
