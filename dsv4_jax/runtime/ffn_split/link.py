"""Moves rows between the two sides, from inside the step.

The attention devices form lanes, each as large as the FFN side. A crossing is one `ppermute` for
each lane, which pairs the lane's devices with the FFN devices. Both sides must make the same
crossings in the same order, with messages of the same shapes.
"""

import enum
import itertools
from functools import reduce
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dsv4_jax.model.model import Model
from dsv4_jax.parallel.layout import CONTEXT, TENSOR, Layout
from dsv4_jax.runtime.ffn_split.joint import JOINT
from pallas_kernels.tiling import TILE_ROWS

# A word that the last crossing received. XLA orders collectives only by the data that they need,
# so each crossing takes the last one's receipt.
Receipt = Array | np.uint32
FIRST_RECEIPT = np.uint32(0)

# Small steps are not split: their time goes on reading weights, which each microbatch does again.
LARGEST_UNSPLIT = 32


class Message(NamedTuple):
    """Holds rows on their way to an FFN or back. A reply has the shapes of its question."""

    values: Array  # [rows, D]: the FFN's input, or its output
    tokens: Array  # [rows], for hash routing; negative for padding
    experts: Array  # [rows, k]: those to force, or those that were chosen; padded with -1
    adapter: Array | None = None  # [rows]: each one's LoRA slot, if steps take adapters


class Way(enum.Flag):
    """Says in which directions a crossing sends. Whoever is sent nothing receives zeros."""

    TO_FFN = enum.auto()
    TO_ATTENTION = enum.auto()
    BOTH = TO_FFN | TO_ATTENTION


def microbatch_rows(bucket: int, *, traced: bool = False) -> tuple[int, ...]:
    """Returns the sizes of a step's microbatches: the whole, or two halves of whole tiles."""
    half = -(-bucket // (2 * TILE_ROWS)) * TILE_ROWS
    return (bucket,) if traced or bucket <= LARGEST_UNSPLIT else (half, half)


def message(
    model: Model, values: Array, tokens: Array, experts: Array | None, adapter: Array | None
) -> Message:
    """Returns a message with room for any layer's experts, so that all have one shape."""
    width = max((ffn.experts_per_token for ffn in model.config.mixtures.values()), default=1)
    if experts is None:
        return Message(values, tokens, jnp.full((len(tokens), width), -1, jnp.int32), adapter)
    padding = (0, 0), (0, width - experts.shape[1])
    return Message(values, tokens, jnp.pad(experts, padding, constant_values=-1), adapter)


def blank_message(model: Model, rows: int, lanes: int = 1) -> Message:
    """Returns zeros for a device's share of a microbatch of `rows`, from each of `lanes`.

    The attention devices of a replica each send a share.
    """
    count = lanes * -(-rows // model.layout.size(CONTEXT, TENSOR))
    values = jnp.zeros((count, model.config.hidden_size), model.dtype)
    zeros = jnp.zeros(count, jnp.int32)
    return message(model, values, zeros, None, zeros if model.adapter_room else None)


def lanes(layout: Layout) -> int:
    return layout.devices // layout.ffn


def cross_from_attention(
    layout: Layout, way: Way, sent: Message, receipt: Receipt
) -> tuple[Message, Receipt]:
    """Trades a message with this attention device's FFN device."""
    received, receipt = _cross(layout, way, [_pack(sent)] * lanes(layout), receipt)
    return _unpack(reduce(jnp.bitwise_or, received), sent), receipt


def cross_from_ffn(
    layout: Layout, way: Way, sent: Message, receipt: Receipt
) -> tuple[Message, Receipt]:
    """Trades an equal part of a message with one attention device of each lane."""
    by_lane = jax.tree.map(lambda x: x.reshape(lanes(layout), -1, *x.shape[1:]), sent)
    parts = [jax.tree.map(itemgetter(lane), by_lane) for lane in range(lanes(layout))]
    received, receipt = _cross(layout, way, [*map(_pack, parts)], receipt)
    return jax.tree.map(lambda *x: jnp.concatenate(x), *map(_unpack, received, parts)), receipt


def _cross(
    layout: Layout, way: Way, by_lane: list[Array], receipt: Receipt
) -> tuple[list[Array], Receipt]:
    # No device has this rank, but the compiler cannot tell, and so waits for the receipt.
    received, never = [], lax.axis_index(JOINT) == lax.axis_size(JOINT)
    for lane, words in enumerate(by_lane):
        pairs = [(lane * layout.ffn + i, layout.devices + i) for i in range(layout.ffn)]
        sends = [pair for pair in pairs if Way.TO_FFN in way]
        sends += [pair[::-1] for pair in pairs if Way.TO_ATTENTION in way]
        received.append(lax.ppermute(jnp.where(never, receipt, words), JOINT, sends))
        receipt = received[-1][0]
    return received, receipt


def _pack(sent: Message) -> Array:
    """Joins a message's arrays as uint32 words, so that they cross in a single transfer."""
    return jnp.concatenate([x.ravel().view(jnp.uint32) for x in jax.tree.leaves(sent)])


def _unpack(words: Array, like: Message) -> Message:
    arrays, tree = jax.tree.flatten(like)
    *cuts, _ = itertools.accumulate(x.nbytes // words.itemsize for x in arrays)
    parts = zip(jnp.split(words, cuts), arrays, strict=True)
    return jax.tree.unflatten(tree, [part.view(x.dtype).reshape(x.shape) for part, x in parts])
