"""Gathers listed, packed KV rows into bfloat16 tiles in shared memory, with one warpgroup.

Four threads share a row, and each such quad takes two rows of a tile. A row takes three dependent
loads: its index, its page and its words. They are software-pipelined: an iteration issues all
three, for three different tiles, since a thread that waits for one load waits for them all. The
next row is fetched as soon as the previous one has left its registers. Bypassing L1 for the rows is
21 to 38% slower.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.attention.gpu_softmax import Sinks, Tiles
from pallas_kernels.attention.reference import KEY_TILE, RowList
from pallas_kernels.formats.rows import Fp8Rows, Nvfp4Rows
from pallas_kernels.hopper import codes, thread
from pallas_kernels.hopper.collectives import fold, from_lane, scheduling_fence
from pallas_kernels.hopper.launch import swizzled
from pallas_kernels.hopper.paging import Pages
from pallas_kernels.hopper.thread import GROUP, Ref, Scalar
from pallas_kernels.rotary_attention.reference import Rope

COLUMNS = 64  # channels of a column tile; a row's bfloat16 rotary channels are one
PIECES = 4  # threads that share a row
PIECE = COLUMNS // PIECES
PASS_ROWS = GROUP // PIECES
PASSES = KEY_TILE // PASS_ROWS
# The largest E8M0 scale that one multiply in bfloat16 can apply: that of values up to 57,344.
LARGEST_SCALE = 254 - codes.FP8_SHORTFALL

Format = Fp8Rows | Nvfp4Rows
Words = list[list[Array]]  # a thread's part of a row: the scales, then its piece of each tile


class Target(NamedTuple):
    """Says where the two halves of a thread's piece lie in shared memory."""

    addresses: tuple[Array, Array]
    offset: int  # from each address


class Listed(struct.PyTreeNode):
    """Holds a `RowList` as kernel operands."""

    pool: Any
    pages: Pages
    indices: Any
    count: Any
    format: Format = struct.field(pytree_node=False)

    @classmethod
    def of(cls, listed: RowList) -> "Listed":
        rows = listed.rows
        assert isinstance(rows.format, Format)
        return cls(rows.pool, Pages.of(rows), listed.indices, listed.count, rows.format)


class Call(NamedTuple):
    """Holds the arguments of one attention, as the kernels take them."""

    queries: Array  # [T, H, d], padded to whole tiles of heads
    slot: Array
    lists: list[Listed]
    sinks: Sinks
    rope: Rope | None
    scale: float
    out: list[Any]  # the result's shape, as the list that `launch` takes


def _runs(row_format: Format, piece: Array) -> list[tuple[Scalar, int]]:
    """Returns the first word and the length of each run of `Words`."""
    n = PIECE // (4 if isinstance(row_format, Fp8Rows) else 8)
    runs: list[tuple[Scalar, int]] = [(row_format.scale_word, -(-row_format.groups // 4))]
    runs += [(n * (PIECES * tile + piece), n) for tile in range(_coded_tiles(row_format))]
    if isinstance(row_format, Fp8Rows) and row_format.tail:
        runs.append((row_format.rotary_word + PIECE // 2 * piece, PIECE // 2))
    return runs


def _coded_tiles(row_format: Format) -> int:
    return row_format.groups * row_format.group // COLUMNS


def _scale_bytes(row_format: Format, piece: Array, scales: list[Array]) -> Iterator[Array]:
    """Yields the scale of this thread's piece of each coded tile."""
    across = COLUMNS // row_format.group
    group = 0 if across == 1 else thread.divide(piece * PIECE, row_format.group)[0]
    for tile in range(_coded_tiles(row_format)):
        word, first = divmod(tile * across, 4)
        yield codes.byte_of(scales[word], first + group)


def _has_large_scale(scales: list[Array]) -> Array:
    """Says whether any byte of these words is above `LARGEST_SCALE`, which is over 127."""
    seven_bits, carrying = jnp.uint32(0x7F7F7F7F), jnp.uint32((255 - LARGEST_SCALE) * 0x01010101)
    large = fold([((word & seven_bits) + carrying) & word for word in scales], jnp.bitwise_or)
    return large & ~seven_bits != 0


def _widen(row_format: Format, piece: Array, words: Words) -> list[list[Array]]:
    """Widens this thread's piece of each column tile to bfloat16 pairs."""
    scales, *pieces = words
    for tile, byte in enumerate(_scale_bytes(row_format, piece, scales)):
        if isinstance(row_format, Fp8Rows):
            scale = codes.bf16_power_pair(jnp.minimum(byte + codes.FP8_SHORTFALL, 254))
            pairs = [codes.widen_fp8(word, scale) for word in pieces[tile]]
        else:
            scale = codes.bf16_pair_of_fp8(byte)
            pairs = [codes.widen_nibbles(word, scale) for word in pieces[tile]]
        pieces[tile] = [pair for word_pairs in pairs for pair in word_pairs]
    return pieces


def _locator(buffer: Ref, first_row: Array, piece: Array) -> Callable[..., list[Target]]:
    """Returns a function that finds this thread's piece of each column tile in `buffer`.

    `buffer` is [stage, ..., row, channel].
    """
    row_bytes, across = 2 * buffer.shape[-1], buffer.shape[-1] // COLUMNS
    # Tiles of 8 rows x 128 bytes lie side by side, and each 16 bytes are swizzled within a row.
    eight, within = thread.divide(first_row, 8)
    origin = thread.shared_address(buffer, swizzled(jnp.bfloat16))
    origin += eight * 8 * row_bytes + within * 128 + ((2 * piece) ^ within) * 16

    def locate(stage: Array, row: int) -> list[Target]:
        address = origin + stage * (2 * math.prod(buffer.shape[1:]))
        return [
            Target((address, address ^ 16), (part * KEY_TILE + row) * row_bytes + tile * 1024)
            for part in range(math.prod(buffer.shape[1:-2]))
            for tile in range(across)
        ]

    return locate


def _store(target: Target, pairs: list[Array]) -> None:
    code = f"st.shared.v4.b32 [$0 + {target.offset}], {{$1, $2, $3, $4}};"
    for address, four in zip(target.addresses, (pairs[:4], pairs[4:]), strict=True):
        thread.ptx(code, address, *four)


def _finish_scaling(target: Target, byte: Array) -> None:
    """Multiplies a stored piece by what `_widen` has left out of its scale. 255 stands for NaN."""
    excess = 127 + jnp.maximum(byte - LARGEST_SCALE, 0)
    factor = codes.bf16_power_pair(excess + jnp.int32(byte == 255) * (255 - excess))
    code = f"""{{ .reg .b32 a, b, c, d;  ld.shared.v4.b32 {{a, b, c, d}}, [$0 + {target.offset}];
        mul.rn.bf16x2 a, a, $1;  mul.rn.bf16x2 b, b, $1;
        mul.rn.bf16x2 c, c, $1;  mul.rn.bf16x2 d, d, $1;
        st.shared.v4.b32 [$0 + {target.offset}], {{a, b, c, d}}; }}"""
    for address in target.addresses:
        thread.ptx(code, address, factor)


def gather(
    listed: Listed,
    token: Array,
    slot: Array,
    count: Array,
    tiles: tuple[Array | int, Array],  # the first, and the one after the last
    buffer: Tiles,
    acquire: Callable[[Array], Array] = lambda tile: jnp.int32(0),  # waits for a free stage
    release: Callable[[Array], None] = lambda stage: None,  # marks the stage as filled
) -> None:
    """Gathers a range of one query's tiles into `buffer`. Rows past `count` become zeros."""
    first_row, piece = thread.divide(thread.index() & (GROUP - 1), PIECES)
    locators = [_locator(part, first_row, piece) for part in buffer if part is not None]
    layer = thread.read(listed.pages.layer, 0)
    start = thread.read(listed.indices, token) if listed.indices.ndim == 1 else None

    def position(tile: Array | int) -> Array:
        """Returns the list position that this thread looks up: one of its quad's two rows."""
        return tile * KEY_TILE + first_row + (piece & (PASSES - 1)) * PASS_ROWS

    def read_index(tile: Array | int) -> Array:
        offset = position(tile)
        if start is not None:
            return start + offset
        return thread.read(listed.indices, token, offset, when=offset < count)

    def find_page(tile: Array | int, index: Array) -> Any:
        return listed.pages.find(listed.pool, slot, index, position(tile) < count)[1:]

    def quad_rows(tile: Array | int, page: Array, row: Array) -> list[Array]:
        """Returns the indices of the quad's two rows within the pool's layer, or -1."""
        number = jnp.where(position(tile) < count, page * listed.pool.shape[2] + row, -1)
        # Thread i of the quad has looked up row i.
        return [from_lane(number, (thread.index() & -PIECES) + i) for i in range(PASSES)]

    def fetch(row: Array) -> Words:
        read = partial(thread.read_run, listed.pool, layer, 0, row, when=row >= 0)
        return [read(offset, n=n) for offset, n in _runs(listed.format, piece)]

    def store_row(stage: Array, row: int, words: Words) -> None:
        targets = [target for locate in locators for target in locate(stage, row)]
        for target, pairs in zip(targets, _widen(listed.format, piece, words), strict=True):
            _store(target, pairs)
        if isinstance(listed.format, Fp8Rows):

            @pl.when(_has_large_scale(words[0]))  # rare, so the usual row pays for one multiply
            def _() -> None:
                scales = _scale_bytes(listed.format, piece, words[0])
                for target, byte in zip(targets, scales, strict=False):
                    _finish_scaling(target, byte)

    def fill(tile: Array, ahead: tuple[list[Words], Any, Array]) -> tuple[list[Words], Any, Array]:
        (upper, lower), page_and_row, index = ahead
        next_rows = quad_rows(tile + 1, *page_and_row)
        stage = acquire(tile)
        store_row(stage, 0, upper)
        scheduling_fence()
        upper = fetch(next_rows[0])
        scheduling_fence()
        store_row(stage, PASS_ROWS, lower)
        release(stage)
        scheduling_fence()  # otherwise the next iteration's widening moves up and spills
        return [upper, fetch(next_rows[1])], find_page(tile + 2, index), read_index(tile + 3)

    indices = [read_index(tiles[0] + ahead) for ahead in range(3)]
    first, second = (find_page(tiles[0] + ahead, indices[ahead]) for ahead in range(2))
    fetched = [fetch(row) for row in quad_rows(tiles[0], *first)]
    lax.fori_loop(*tiles, fill, (fetched, second, indices[2]))
