"""The warpgroup of the attention kernel that turns listed, packed rows into bfloat16 tiles.

Eight threads take a row, so that each of their stores fills 128 bytes, and they take four rows of
a tile. A row is three dependent loads away: its index, its page, its words. All three are issued
together, for three different tiles, since a thread that waits for one load waits for them all.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pallas_kernels.attention.gpu_softmax import HALVES, Tiles
from pallas_kernels.attention.reference import KEY_TILE, RowList
from pallas_kernels.formats.rows import Fp8Rows, Nvfp4Rows
from pallas_kernels.hopper import codes, thread
from pallas_kernels.hopper.codes import RUN
from pallas_kernels.hopper.collectives import from_lane
from pallas_kernels.hopper.launch import swizzled
from pallas_kernels.hopper.paging import Pages
from pallas_kernels.hopper.thread import GROUP, Ref, Scalar

COLUMNS = 64  # channels of a column tile; a row's bfloat16 tail is one
PIECES = 8  # threads that share a row
PASS_ROWS = GROUP // PIECES
PASSES = KEY_TILE // PASS_ROWS

Words = list[list[Array]]  # a thread's part of a row: some scales, then its piece of each tile


class Listed(struct.PyTreeNode):
    """A `RowList` as kernel operands."""

    pool: Any
    pages: Pages
    indices: Any
    count: Any
    format: Fp8Rows | Nvfp4Rows = struct.field(pytree_node=False)

    @classmethod
    def of(cls, listed: RowList) -> "Listed":
        rows = listed.rows
        assert isinstance(rows.format, Fp8Rows | Nvfp4Rows)
        return cls(rows.pool, Pages.of(rows), listed.indices, listed.count, rows.format)


def _from_peer(x: Array, piece: Scalar) -> Array:
    """x of one of the threads that share this one's rows."""
    return from_lane(x, (thread.index() & -PIECES) + piece)


class _Reader:
    """Takes a thread's eight channels of each column tile from a packed row.

    The threads whose channels lie in the same groups share out the decoding of those scales.
    """

    def __init__(self, row_format: Fp8Rows | Nvfp4Rows, piece: Array) -> None:
        self._format, self._piece = row_format, piece
        self._across, self._sharers = COLUMNS // row_format.group, row_format.group // RUN
        self._tiles = row_format.groups // self._across  # that hold codes
        self._decoded = -(-self._tiles // self._sharers)  # scales, by each thread
        self._group, turn = thread.divide(piece, self._sharers)
        self._first_scale = jnp.minimum(turn * self._decoded, self._tiles - 1) * self._across

    def runs(self) -> list[tuple[Array, int]]:
        """The first word and the length of each run of `Words`."""
        row_format, piece = self._format, self._piece
        n = 2 if isinstance(row_format, Fp8Rows) else 1
        scale_words = -(-self._decoded * self._across // 4)
        runs = [(row_format.scale_word + (self._first_scale >> 2), scale_words)]
        runs += [(n * (PIECES * tile + piece), n) for tile in range(self._tiles)]
        if isinstance(row_format, Fp8Rows) and row_format.tail:
            runs.append((row_format.tail_word + 4 * piece, 4))
        return runs

    def widen(self, words: Words) -> list[list[Array]]:
        """16 bytes of bfloat16 for each column tile."""
        (scale_words, *pieces), fp8, scales = words, isinstance(self._format, Fp8Rows), []
        for at in range(0, self._decoded * self._across, self._across):
            byte = codes.byte_of(scale_words[at // 4], (self._first_scale + at + self._group) & 3)
            scales.append(
                codes.bf16_power_pair(jnp.minimum(byte + codes.FP8_SHORTFALL, 255))
                if fp8
                else codes.bf16_pair_of_fp8(byte)
            )
        widen = codes.widen_fp8 if fp8 else codes.widen_nibbles
        for tile in range(self._tiles):
            turn, which = divmod(tile, self._decoded)
            scale = _from_peer(scales[which], self._group * self._sharers + turn)
            pieces[tile] = [pair for word in pieces[tile] for pair in widen(word, scale)]
        return pieces


def _storer(buffer: Ref, first_row: Array, piece: Array) -> Callable[..., None]:
    """Stores this thread's piece of each column tile in `buffer` [slot, ..., row, channel]."""
    row_bytes = 2 * buffer.shape[-1]
    # Tiles of 8 rows x 128 bytes lie side by side, and a row's pieces are swizzled within one.
    eight, within = thread.divide(first_row, 8)
    origin = thread.shared_address(buffer, swizzled(jnp.bfloat16))
    origin += eight * 8 * row_bytes + within * 128 + (piece ^ within) * 16

    def store(slot: Array, row: int, pieces: list[list[Array]]) -> None:
        address = origin + slot * (2 * math.prod(buffer.shape[1:]))
        for column_tile, values in enumerate(pieces):
            part, across = divmod(column_tile, buffer.shape[-1] // COLUMNS)
            offset = (part * KEY_TILE + row) * row_bytes + across * 1024
            thread.ptx(f"st.shared.v4.b32 [$0 + {offset}], {{$1, $2, $3, $4}};", address, *values)

    return store


def gather(
    listed: Listed,
    token: Array,
    request: Array,
    count: Array,
    tiles: tuple[Array | int, Array],  # the first, and the one after the last
    buffer: Tiles,
    acquire: Callable[[Array], Array] = lambda tile: jnp.int32(0),  # waits for a tile's slot
    release: Callable[[Array], None] = lambda slot: None,  # hands it on
) -> None:
    """Rows past `count` become zeros."""
    first_row, piece = thread.divide(thread.index() & (GROUP - 1), PIECES)
    reader, value_tiles = _Reader(listed.format, piece), HALVES * buffer.halves.shape[-1] // COLUMNS
    stores = [_storer(part, first_row, piece) for part in buffer if part is not None]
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
        read = partial(thread.read_run, listed.pool, layer, 0, row, when=row >= 0)
        return [read(at, n=n) for at, n in reader.runs()]

    def fill(tile: Array, ahead: tuple[list[Words], Any, Array]) -> tuple[list[Words], Any, Array]:
        fetched, found, index = ahead
        slot = acquire(tile)
        for i, pieces in enumerate(map(reader.widen, fetched)):
            for store, part in zip(
                stores, (pieces[:value_tiles], pieces[value_tiles:]), strict=False
            ):
                store(slot, i * PASS_ROWS, part)
        release(slot)
        fetched = [fetch(row) for row in own_rows(tile + 1, *found)]
        return fetched, find(tile + 2, index), name(tile + 3)

    indices = [name(tiles[0] + ahead) for ahead in range(3)]
    first, second = (find(tiles[0] + ahead, indices[ahead]) for ahead in range(2))
    fetched = [fetch(row) for row in own_rows(tiles[0], *first)]
    lax.fori_loop(*tiles, fill, (fetched, second, indices[2]))
