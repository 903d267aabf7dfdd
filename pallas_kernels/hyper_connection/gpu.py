"""Computes hyper-connections, which are bound by reading and writing the streams.

After `gpu_project`, a second pass collapses the streams, with a block for each token. Only the next
write waits for `gpu_weigh`, which therefore runs beside that pass.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.formats.activations import Operand
from pallas_kernels.formats.numbers import ACTIVATION_GROUP
from pallas_kernels.formats.weights import Index, Split
from pallas_kernels.hopper import rowwise, thread
from pallas_kernels.hopper.codes import RUN, load_floats, round_bf16, to_bf16
from pallas_kernels.hopper.collectives import fold, from_lane
from pallas_kernels.hopper.launch import launch, like, scalar
from pallas_kernels.hopper.operands import operand_like, store_operand
from pallas_kernels.hopper.rowwise import Place, normalize_row
from pallas_kernels.hopper.thread import GROUP, WARP, Ref
from pallas_kernels.hyper_connection import gpu_project, gpu_weigh
from pallas_kernels.hyper_connection.gpu_project import STREAMS, Loaded, Pending
from pallas_kernels.hyper_connection.gpu_weigh import READ, Projected, sigmoid, weigh
from pallas_kernels.hyper_connection.reference import Connection
from pallas_kernels.ops import Ops, supports

# Up to this many tokens are weighed by further blocks of the collapsing kernel, so that the next
# write waits for one kernel fewer. With more, those blocks' registers would crowd out the others.
FEW_TOKENS = 128

with_limits = supports(stream_width=rowwise.ROW_WIDTHS, stream_count=[STREAMS])
with_constants = jax.jit(static_argnames=("rounds", "eps", "norm_eps"))


class Collapsed(NamedTuple):
    """Holds the results of `_collapse`: arrays outside the kernel, refs inside."""

    x: Any  # the weighted sum [T, D], as an `Operand`
    streams: Any  # after the pending write, if there is one
    mixing: Any  # if Sinkhorn's `rounds` are given


def _collapse(
    streams: Array,
    weights: Array | Projected,
    gains: Array | None,
    layer: Index,
    *,
    norm_eps: float,
    eps: float = 0,
    rounds: int | None = None,
    group: int | None = None,  # the input group of the linears that read the sum
    pending: Pending | None = None,
) -> Collapsed:
    """Sums the streams by their read weights, and normalises the sum if there are `gains`."""
    tokens, n, width = streams.shape
    weighing = 0 if rounds is None else gpu_weigh.weighing_blocks(tokens)

    def kernel(block: Array, *refs: Any) -> None:
        streams, pending, weights, gains, layer_ref, out, scratch = refs

        def collapse() -> None:
            token = weighing + tokens - 1 - block  # the tokens written last may still be in L2
            layer, stream = thread.read(layer_ref, 0), thread.index() & 3
            place = Place(token, column := thread.index() * RUN, column < width)
            loaded = Loaded.at(streams, pending, *place)
            gain = None if gains is None else load_floats(gains, layer, column, when=place.real)
            if isinstance(weights, Projected):
                logit = weights.logit(layer, token, READ, stream, WARP // n, norm_eps)
                weight = sigmoid(logit) + eps
            else:
                weight = thread.read(weights, token, stream)
            runs = [run.astype(jnp.float32) for run in loaded.write(out.streams, *place)]
            x = round_bf16(fold([from_lane(weight, i) * run for i, run in enumerate(runs)]))
            x = to_bf16(x) if gain is None else normalize_row(x, gain, width, norm_eps, scratch)
            store_operand(out.x, place, x)

        pl.when(block >= weighing)(collapse)
        if rounds is not None:

            @pl.when((block < weighing) & (thread.index() < GROUP))
            def _() -> None:
                operands = block, weights, layer_ref, None, out.mixing
                gpu_weigh.weigh_tokens(*operands, rounds=rounds, eps=eps, norm_eps=norm_eps)

    written = pending and like(streams.shape, streams.dtype)
    mixing = None if rounds is None else gpu_weigh.mixing_like(tokens)
    return launch(
        "sum_streams",
        kernel,
        *(streams, pending, weights, gains, scalar(layer)),
        grid=(weighing + tokens,),
        groups=rowwise.row_groups(width),
        out=[Collapsed(operand_like(tokens, width, group), written, mixing)],
        scratch=[plgpu.SMEM((WARP,), jnp.float32)],
    )[0]


def _project(
    streams: Array, pending: Pending | None, connection: Connection, layer: Index
) -> tuple[Array, Projected]:
    assert isinstance(connection.projection, Split)
    written, sums = gpu_project.project(streams, pending, connection.projection, layer)
    projected = Projected(sums, connection.scale, connection.base)
    return streams if written is None else written, projected


def _write_and_read(
    streams: Array,
    pending: Pending | None,
    connection: Connection,
    layer: Index,
    group: int | None,
    *,
    rounds: int,
    **eps: Any,
) -> tuple[Array, Any, Any]:
    """Returns the streams after any write, their normalised sum, and any `mixing`."""
    streams, projected = _project(streams, pending, connection, layer)
    collapse = partial(_collapse, streams, projected, connection.gain, layer, group=group, **eps)
    if connection.base.shape[1] == STREAMS:  # it only reads
        return streams, collapse().x, None
    if len(streams) > FEW_TOKENS:
        return streams, collapse().x, weigh(projected, layer, rounds=rounds, **eps)[1]
    x, _, mixing = collapse(rounds=rounds)
    return streams, x, mixing


@with_limits
@with_constants
def read_streams(
    streams: Array, connection: Connection, layer: Index, **constants: Any
) -> tuple[Array, Array | None]:
    """Returns a sublayer's normalised input [T, D], and `mixing` if the connection writes."""
    return _write_and_read(streams, None, connection, layer, None, **constants)[1:]


@with_limits
@with_constants
def pass_streams(
    streams: Array, y: Array, mixing: Array, connection: Connection, layer: Index, **constants: Any
) -> tuple[Array, Operand, Array]:
    """Fuses `write_streams` and `read_streams`. Returns the streams, then the read's results."""
    pending = Pending(y, mixing)
    return _write_and_read(streams, pending, connection, layer, ACTIVATION_GROUP, **constants)


@with_limits
@with_constants
def weigh_streams(
    streams: Array, connection: Connection, layer: Index, **constants: Any
) -> tuple[Array, Array]:
    """Returns the read weights [T, n] for a later `sum_streams`, and `mixing`."""
    return weigh(_project(streams, None, connection, layer)[1], layer, **constants)


@with_limits
@jax.jit(static_argnames="eps")
def sum_streams(
    streams: Array, read: Array, gains: Array | None, layer: Index, *, eps: float
) -> Array:
    """Sums the streams by the weights `read`, and normalises the sum if there are `gains`."""
    return _collapse(streams, read, gains, layer, norm_eps=eps).x


@with_limits
@jax.jit(static_argnames=("ops", "eps", "group"))
def write_and_sum_streams(
    ops: Ops,
    streams: Array,
    y: Array,
    mixing: Array,
    read: Array,
    gains: Array,
    layer: Index,
    *,
    eps: float,
    group: int | None = None,
) -> tuple[Array, Operand]:
    """Returns the bits of `write_streams`, and those that `sum_streams` makes of them."""
    pending = Pending(y, mixing)
    collapsed = _collapse(streams, read, gains, layer, norm_eps=eps, group=group, pending=pending)
    return collapsed.streams, collapsed.x


@with_limits
@jax.jit
def write_streams(streams: Array, y: Array, mixing: Array) -> Array:
    """Returns the streams after mixing them with each other and with a sublayer's output `y`."""

    def kernel(block: Array, streams: Ref, pending: Pending, out: Ref) -> None:
        location = rowwise.run_index(block, *y.shape)
        Loaded.at(streams, pending, *location).write(out, *location)

    grid, out = rowwise.run_blocks(*y.shape), [like(streams.shape, streams.dtype)]
    return launch("write_streams", kernel, streams, Pending(y, mixing), grid=grid, out=out)[0]
