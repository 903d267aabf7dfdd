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
from pallas_kernels.hopper.launch import launch, like, scalar
from pallas_kernels.hopper.rowwise import row_groups
from pallas_kernels.hopper.thread import Ref
from pallas_kernels.norm.gpu import SUM_SCRATCH, row_sum


@partial(jax.jit, static_argnames="eps")
def add_engram(
    streams: Array, keys_value: Array, gains: Array, layer: Index, *, eps: float
) -> Array:
    """Adds the value to each stream, gated by how well the stream matches its key."""
    tokens, n, width = streams.shape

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

    return launch(
        "add_engram",
        kernel,
        *(streams, keys_value, gains, scalar(layer)),
        grid=(tokens, n),
        groups=row_groups(width),
        out=[like(streams.shape, streams.dtype)],
        scratch=[SUM_SCRATCH] * 3,
    )[0]
