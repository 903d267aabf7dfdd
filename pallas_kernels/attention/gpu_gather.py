"""The warpgroup of the attention kernel that turns listed, packed rows into bfloat16 tiles.

Eight threads take a row, so that each of their stores fills 128 bytes, and they take four rows of
a tile. A row is three dependent loads away: its index, its page, its words. All three are issued
together, for three different tiles, since a thread that waits for one load waits for them all.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention.reference import KEY_TILE
from pallas_kernels.formats.rows import Fp8Rows
from pallas_kernels.hopper import codes, thread
from pallas_kernels.hopper.collectives import from_lane
from pallas_kernels.hopper.launch import swizzled
from pallas_kernels.hopper.paging import Pages
from pallas_kernels.hopper.thread import GROUP, Ref

TAIL = 64  # bfloat16 channels of a row: one column tile
PIECES = 8  # threads that share a row
PASS_ROWS = GROUP // PIECES
PASSES = KEY_TILE // PASS_ROWS

Words = list[list[Array]]  # a thread's part of a row: four scales, the tail, each group of codes


class Listed(NamedTuple):
    """A `RowList` as kernel operands."""

    pool: Any
    pages: Pages
    indices: Any
    count: Any


def _from_peer(x: Array, piece: int) -> Array:
    """x of one of the threads that share this one's rows."""
    return from_lane(x, (thread.index() & -PIECES) + piece)


def _widen(words: Words) -> list[list[Array]]:
    """This thread's 16 bytes of each 64 channels. Thread g decodes the scale of group g."""
    ((scales,), tail, *groups), pieces = words, []
    exponent = codes.byte_of(scales, thread.index() & 3) + codes.FP8_SHORTFALL
    own_scale = codes.bf16_power_pair(jnp.minimum(exponent, 255))
    for group, packed in enumerate(groups):
        scale = _from_peer(own_scale, group)
        pieces.append([pair for word in packed for pair in codes.widen_fp8(word, scale)])
    return [*pieces, tail]


def gather(
    listed: Listed,
    token: Array,
    request: Array,
    count: Array,
    tiles: tuple[Array | int, Array],  # the first, and the one after the last
    buffer: Ref,  # [slot, part, row, channel]
    acquire: Callable[[Array], Array] = lambda tile: jnp.int32(0),  # waits for a tile's slot
    release: Callable[[Array], None] = lambda slot: None,  # hands it on
) -> None:
    """Rows past `count` become zeros."""
    _, parts, _, part_width = buffer.shape
    row_format, row_bytes = Fp8Rows(parts * part_width, TAIL), 2 * part_width
    first_row, piece = thread.divide(thread.index() & (GROUP - 1), PIECES)
    # Tiles of 8 rows x 128 bytes lie side by side, and a row's pieces are swizzled within one.
    eight, within = thread.divide(first_row, 8)
    origin = thread.shared_address(buffer, swizzled(jnp.bfloat16))
    origin += eight * 8 * row_bytes + within * 128 + (piece ^ within) * 16
    layer = thread.read(listed.pages.layer, 0)
    start = thread.read(listed.indices, token) if listed.indices.ndim == 1 else None

    def place(tile: Array | int) -> Array:
        """Each thread looks up one of the four rows, for the eight that share them."""
        return tile * KEY_TILE + first_row + (piece & (PASSES - 1)) * PASS_ROWS

    def name(tile: Array | int) -> Array:
        at = place(tile)
        return (
            thread.read(listed.indices, token, at, when=at < count) if start is None else start + at
        )

    def find(tile: Array | int, index: Array) -> Any:
        return listed.pages.find(listed.pool, request, index, place(tile) < count)[1:]

    def own_rows(tile: Array | int, page: Array, row: Array) -> list[Array]:
        """Their numbers within the pool's layer, or -1."""
        number = jnp.where(place(tile) < count, page * listed.pool.shape[2] + row, -1)
        return [_from_peer(number, i) for i in range(PASSES)]

    def fetch(row: Array) -> Words:
        runs = [(row_format.scale_word + (piece >> 2), 1), (row_format.tail_word + 4 * piece, 4)]
        runs += [(16 * group + 2 * piece, 2) for group in range(row_format.groups)]
        return [
            thread.read_run(listed.pool, layer, 0, row, at, n=n, when=row >= 0) for at, n in runs
        ]

    def fill(tile: Array, ahead: tuple[list[Words], Any, Array]) -> tuple[list[Words], Any, Array]:
        fetched, found, index = ahead
        slot = acquire(tile)
        address = origin + slot * (parts * KEY_TILE * row_bytes)
        for i, words in enumerate(fetched):
            for column_tile, values in enumerate(_widen(words)):
                part, across = divmod(column_tile, part_width // 64)
                offset = (part * KEY_TILE + i * PASS_ROWS) * row_bytes + across * 1024
                store = f"st.shared.v4.b32 [$0 + {offset}], {{$1, $2, $3, $4}};"
                thread.ptx(store, address, *values)
        release(slot)
        fetched = [fetch(row) for row in own_rows(tile + 1, *found)]
        return fetched, find(tile + 2, index), name(tile + 3)

    indices = [name(tiles[0] + ahead) for ahead in range(3)]
    first, second = (find(tiles[0] + ahead, indices[ahead]) for ahead in range(2))
    fetched = [fetch(row) for row in own_rows(tiles[0], *first)]
    lax.fori_loop(*tiles, fill, (fetched, second, indices[2]))
