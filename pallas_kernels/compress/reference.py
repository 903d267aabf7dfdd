import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.formats.numbers import narrow
from pallas_kernels.formats.weights import Index
from pallas_kernels.tiling import TILE_ROWS, from_tiles, to_tiles


def ring_rows(ratio: int, overlap: bool) -> int:
    """Returns a compressor tail's length: the tokens that an entry pools, and a tile ahead."""
    return ratio * (1 + overlap) + TILE_ROWS


def pool(raw: Array, bias: Array, exists: Array) -> Array:
    """Pools a span of tokens into one entry [..., e], weighted by the softmax of their gates.

    `raw` [..., span, 2w] holds their values, then their gates; `bias` is [ratio, w]. Groups that
    overlap have span = 2 * ratio and w = 2e: the earlier group gives its first halves, the later
    its second halves. `exists` [..., span] is false before the sequence starts.
    """
    ratio, span = len(bias), raw.shape[-2]
    values, gates = jnp.split(raw, 2, axis=-1)
    gates += jnp.tile(bias, (span // ratio, 1))
    if span > ratio:
        e = bias.shape[1] // 2
        values, gates = (
            jnp.concatenate([x[..., :ratio, :e], x[..., ratio:, e:]], axis=-2)
            for x in (values, gates)
        )
    probs = jax.nn.softmax(jnp.where(exists[..., None], gates, -jnp.inf), axis=-2)
    return (probs * jnp.where(exists[..., None], values, 0)).sum(-2)


@jax.jit(static_argnames=("overlap", "dtype"))
def compress(
    raw: Array,  # [T, 2w] float32: values, then gates
    bias: Array,  # [layers, ratio, w] float32
    tails: Array,  # [layers, slots, ring rows, 2w] float32: raw rows, by position modulo the ring
    layer: Index,
    slot: Array,  # [T] int32; a sequence's rows are adjacent and in order
    position: Array,  # [T] int32; negative for padding
    *,
    overlap: bool,
    dtype: DTypeLike,
) -> tuple[Array, Array]:
    """Returns the pooled entry [T, e] at each row that completes a group, and the new tails.

    Other rows of the result are undefined.
    """
    _, slots, ring, _ = tails.shape
    _, ratio, width = bias.shape
    span = ratio * (1 + overlap)

    def tile(tails: Array, rows: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        raw, slot, position = rows
        target = jnp.where(position < 0, slots, slot)
        tails = tails.at[layer, target, position % ring].set(raw, mode="drop")
        completes = (position >= 0) & (position % ratio == ratio - 1)
        completing = jnp.flatnonzero(completes, size=TILE_ROWS)

        def complete(i: Array, entries: Array) -> Array:
            row = completing[i]
            positions = position[row] + jnp.arange(1 - span, 1)
            entry = pool(tails[layer, slot[row], positions % ring], bias[layer], positions >= 0)
            return entries.at[row].set(entry)

        entries = jnp.zeros((TILE_ROWS, width // (1 + overlap)), jnp.float32)
        return tails, narrow(lax.fori_loop(0, completes.sum(), complete, entries), dtype)

    tiles = to_tiles(raw), to_tiles(slot), to_tiles(position, fill=-1)
    tails, entries = lax.scan(tile, tails, tiles)
    return from_tiles(entries, len(raw)), tails
