"""Implements the one matrix product behind linears, grouped linears and experts.

Blocks are persistent, and loop over output tiles. In each, a producer warpgroup fills a ring of
shared-memory stages by TMA, and the consumer warpgroups multiply and store. A `Weights` object says
how its format is fetched and multiplied. Here a slab is 64 rows of the weight, a step is 128 input
channels, and a slot is a stage's index in the ring.

Weights are as a rule the 64-row operand of `wgmma` and tokens the narrow one, so eight tokens need
no padding. A token's sum runs through the input channels in order whatever the `Tiles`, which
therefore affect only speed. With few tokens the kernel is bound by reading the weights, and with
many by the tensor cores.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.formats.weights import TILE_IN, TILE_OUT, Index
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.collectives import sync_group
from pallas_kernels.hopper.launch import launch, like, scalar, swizzled, tile_buffer
from pallas_kernels.hopper.matmul_ring import Ring
from pallas_kernels.hopper.thread import MULTIPROCESSORS, Ref

FEWEST_TOKENS, MOST_TOKENS = 8, 128  # in a tile. Only weights that are converted get wider ones
UNSTAGED = 32  # up to this many tokens, all results go from registers straight to memory
ROUTER_ROWS = 384  # a weight as short as a router's takes few multiprocessors
LONG_COLUMNS = 4096  # a shorter product is over before a deep ring pays
BAND_BYTES = 4 << 20  # of tokens, which stay in L2 while all the weights pass by them
SHARED_BYTES = 224 << 10  # of a multiprocessor, less barriers and what each block reserves
ALL_SHARED_BYTES = 227 << 10  # for the widest tiles, which run with no other kernel beside them


@dataclass(frozen=True)
class Tiles:
    """Sets the size of a block's output tile, and how warpgroups and stages divide the work."""

    tokens: int  # in a block's tile
    consumers: int = 1  # multiplying warpgroups
    slabs: int = 1  # 64-row slabs of the weight that each of them takes
    depth: int = 1  # steps of 128 input channels in a stage
    blocks: int = 1  # resident on one multiprocessor
    height: int = TILE_OUT  # the rows that are fetched and kept, if a block has but one slab

    @property
    def rows(self) -> int:
        return self.consumers * self.slabs * self.height

    @property
    def fillings(self) -> tuple[int, ...]:
        """Lists the token counts that get code of their own, for experts' partly filled tiles."""
        if self.tokens >= MOST_TOKENS:
            # Experts with wider tiles fill several, so a finer step would save them nothing.
            eighths = (4, 6, 7, 8) if self.tokens == MOST_TOKENS else (4, 6, 8)
            return tuple(self.tokens * part // 8 for part in eighths)
        return (FEWEST_TOKENS, self.tokens) if self.tokens == 2 * FEWEST_TOKENS else (self.tokens,)


class Work(NamedTuple):
    """Locates one output tile, and the weights that it is computed from."""

    tiles: Tiles
    refs: Any  # `Weights.operands`, inside the kernel
    buffers: Any  # the shared memory that `Weights.buffers` describes
    layer: Array
    matrix: Array  # the group or expert
    row: Array  # within that matrix
    token: Array
    slab: Array  # this warpgroup's first slab within the tile
    filled: Array | None  # the tokens from the tile's first to its matrix's last, if scheduled

    def on_filled(self, body: Callable[[int], Any]) -> Any:
        """Calls `body` with the fewest of `Tiles.fillings` that cover the tokens in use."""

        def choose(fewest: int, *more: int) -> Any:
            if not more or self.filled is None:
                return body(max((fewest, *more)))
            return lax.cond(self.filled <= fewest, lambda: body(fewest), lambda: choose(*more))

        return choose(*self.tiles.fillings)


class Weights(Protocol):
    """Fetches and multiplies one weight format."""

    operands: Any  # its arrays
    input_dtype: DTypeLike
    matrices: int
    rows: int  # of one matrix
    columns: int  # a multiple of 64; beyond them, the last step must hold zeros
    overhangs: bool  # whether a tile may reach past the last row
    least_height: int
    swaps: bool  # whether `multiply` gives [64 tokens, rows] for tiles of whole slabs of tokens

    def copies(self, tiles: Tiles) -> int:
        """Returns how many copies `fetch` starts, each of which arrives on the barrier."""

    def stage_bytes(self, tiles: Tiles) -> int: ...

    def buffers(self, tiles: Tiles, stages: int) -> Any: ...

    def fetch(self, work: Work, slot: Array, step: Array, full: Ref) -> None:
        """Starts the copies of one stage, from `step` on. They arrive on the barrier `full`."""

    def multiply(self, work: Work, x: Ref, ring: Ring) -> list[Array]:
        """Returns this warpgroup's slabs of the product, float32 [64, tokens] each."""


class Assignment(Protocol):
    """Tells a kernel how many token tiles are in use, and each one's matrix and `Work.filled`."""

    def used(self) -> Array: ...

    def matrix(self, tile: Array) -> Array: ...

    def filled(self, tile: Array) -> Array | None: ...


class Schedule(NamedTuple):
    """Assigns token tiles to matrices at run time, as experts need."""

    most_tiles: int
    operand: Any  # arrays, in any tree
    read: Callable[[Ref], Assignment]


def step_count(weights: Weights) -> int:
    return -(-weights.columns // TILE_IN)


def fetch_weights(tiles: Tiles, source: Ref, target: Ref, full: Ref, **options: Any) -> None:
    """Starts copying weights to shared memory.

    With few tokens a weight is read only once, so it is marked evict-first: it should not push the
    model's code and activations out of L2.
    """
    plgpu.copy_gmem_to_smem(source, target, full, **options)
    if tiles.tokens < MOST_TOKENS:
        thread.evict_first()


def _is_staged(tiles: Tiles, weights: Weights, dtype: DTypeLike) -> bool:
    """Says whether results leave through shared memory.

    Float32 results would crowd out the ring there, and eight lanes' values fill a sector anyway.
    """
    return tiles.tokens > UNSTAGED and (weights.swaps or jnp.dtype(dtype).itemsize == 2)


def _band(tiles: Tiles, weights: Weights, token_tiles: int) -> int:
    """Returns how many token tiles meet a tile of weights before the next one's turn."""
    tile_bytes = tiles.tokens * weights.columns * jnp.dtype(weights.input_dtype).itemsize
    return math.gcd(token_tiles, max(8, BAND_BYTES // pl.next_power_of_2(tile_bytes)))


def _leaves_multiprocessors_free(tiles: Tiles, weights: Weights) -> bool:
    """Says whether a product of few tokens has so few blocks that each needs a deep ring."""
    rows = weights.matrices * weights.rows
    has_few_slabs = tiles.height == TILE_OUT and rows <= TILE_OUT * MULTIPROCESSORS * 2 // 3
    return rows <= ROUTER_ROWS or (has_few_slabs and weights.columns >= LONG_COLUMNS)


def stage_count(tiles: Tiles, weights: Weights, dtype: DTypeLike) -> int:
    """Returns how many stages the ring has: as a rule, as many as fit shared memory, up to 8."""
    inputs = tiles.tokens * tiles.depth * TILE_IN * jnp.dtype(weights.input_dtype).itemsize
    outputs = tiles.tokens * tiles.rows * jnp.dtype(dtype).itemsize
    outputs *= _is_staged(tiles, weights, dtype)
    unfetched = weights.stage_bytes(replace(tiles, height=TILE_OUT)) - weights.stage_bytes(tiles)
    shared = ALL_SHARED_BYTES if tiles.tokens >= MOST_TOKENS else SHARED_BYTES

    def fitting(blocks: int) -> int:
        free = shared // blocks - outputs - unfetched - 2048
        return min(free // (inputs + weights.stage_bytes(tiles)), 8)

    if tiles.tokens > FEWEST_TOKENS or _leaves_multiprocessors_free(tiles, weights):
        return fitting(tiles.blocks)
    # Such short kernels should leave shared memory for a concurrent kernel of another branch.
    return min(fitting(tiles.blocks), max(fitting(2 * tiles.blocks), 2))


def _store_slab(slab: Array, out: Ref, work: Work, column: Array, height: int) -> None:
    """Writes the first `height` rows of a slab [64, tokens], transposed, from `column` on."""
    rows, first = thread.own_rows(), 2 * (thread.index() & 3)
    for i, value in enumerate(thread.split(slab, layout=plgpu.Layout.WGMMA)):
        token, row = first + i // 4 * 8 + i % 2, rows[i // 2 % 2]
        in_bounds = (row < height) & (work.filled is None or token < work.filled)
        thread.store(out, work.token + token, column + row, value=value, when=in_bounds)


def _stage_transposed(slab: Array, staging: Ref, index: int) -> None:
    """Writes a slab [64, tokens] as the `index`th 64 columns of `staging` [tokens, width]."""
    # Pallas would shuffle, where `stmatrix` transposes 16-bit values for free.
    tid = thread.index()
    token, piece = tid & 7, ((tid >> 5) & 3) * 2 + ((tid >> 3) & 1)
    address = thread.shared_address(staging, swizzled(slab.dtype))
    address += token * 128 + (piece ^ token) * 16
    words = thread.split(slab, jnp.uint32, plgpu.Layout.WGMMA)
    for eight in range(len(words) // 2):
        offset = eight * 16 * staging.shape[1] + index * 1024
        store = f"stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [$0 + {offset}], {{$1, $2}};"
        thread.ptx(store, address, *words[2 * eight : 2 * eight + 2])


def matmul(
    name: str,
    x: Array,  # [T, in], or [T, matrices * in] without `schedule`
    weights: Weights,
    layer: Index,
    tiles: Tiles,
    dtype: DTypeLike,
    schedule: Schedule | None = None,
) -> Array:
    """Multiplies tokens by the transposed matrices of one layer of `weights`.

    Without a `schedule`, matrix g reads the gth slice of the columns of x and fills the gth slice
    of the output. With one, each token tile is multiplied by the matrix that the schedule names.

    T is a multiple of the token tile. If x is a single tile, all of a schedule's tiles read it.
    Each matrix's rows are rounded up to a whole tile, and the extra outputs are undefined.
    """
    token_tiles = schedule.most_tiles if schedule else len(x) // tiles.tokens
    tile_rows = -(-weights.rows // tiles.rows)
    row_blocks = tile_rows * (weights.matrices if schedule is None else 1)
    grid = min(token_tiles * row_blocks, MULTIPROCESSORS * tiles.blocks)
    # Neighbouring blocks share a few token tiles and a few weight rows, which stay in L2.
    band = _band(tiles, weights, token_tiles) if schedule is None else 1

    stages, stage_columns = stage_count(tiles, weights, dtype), tiles.depth * TILE_IN
    # Two consumers with wide accumulators need the registers that the producer can spare.
    moves_registers = tiles.consumers == 2 and tiles.blocks == 1
    producer_registers, consumer_registers = (24, 240) if tiles.tokens > MOST_TOKENS else (40, 232)
    width, staged = tiles.slabs * TILE_OUT, _is_staged(tiles, weights, dtype)
    iterations, alignment = step_count(weights) // tiles.depth, math.gcd(weights.columns, TILE_IN)

    def kernel(block: Array, *refs: Any) -> None:
        x_ref, weight_refs, layer_ref, schedule_ref, out_ref, *scratch = refs
        x_smem, out_smem, buffers, full, empty = scratch
        group, layer = lax.axis_index("group"), thread.read(layer_ref, 0)
        first_slab = group * tiles.slabs
        assignment = schedule.read(schedule_ref) if schedule else None
        used = token_tiles if assignment is None else assignment.used()

        def for_each_tile(body: Callable[[Work, Ring, Array, Array], None]) -> None:
            @pl.loop(0, thread.divide_up(used * row_blocks - block, grid))
            def _(count: Array) -> None:
                band_index, within = thread.divide(block + count * grid, band * row_blocks)
                row_block, tile = thread.divide(within, band)
                tile += band_index * band
                matrix, tile_row = thread.divide(row_block, tile_rows)
                x_column, filled = matrix * weights.columns, None
                if assignment is not None:
                    matrix, filled = assignment.matrix(tile), assignment.filled(tile)
                start = tile_row * tiles.rows, tile * tiles.tokens, first_slab
                work = Work(tiles, weight_refs, buffers, layer, matrix, *start, filled)
                ring = Ring(full, empty, stages, tiles.depth, iterations, count)
                body(work, ring, x_column, row_block * tiles.rows)

        def produce(work: Work, ring: Ring, x_column: Array, _out_column: Array) -> None:
            def fetch(slot: Array, step: Array, barrier: Ref) -> None:
                weights.fetch(work, slot, step, barrier)
                start = pl.multiple_of(x_column + step * TILE_IN, alignment)
                columns = pl.ds(start, stage_columns)
                first = pl.multiple_of(work.token, 8) if len(x) > tiles.tokens else 0

                def fetch_inputs(tokens: int) -> None:
                    source = x_ref.at[pl.ds(first, tokens), columns]
                    plgpu.copy_gmem_to_smem(source, x_smem.at[slot, :tokens], barrier)

                work.on_filled(fetch_inputs)

            ring.fill(fetch)

        def consume(work: Work, ring: Ring, _x_column: Array, out_column: Array) -> None:
            slabs = weights.multiply(work, x_smem, ring)
            store([slab.astype(dtype) for slab in slabs], work, out_column + group * width)

        def store(slabs: list[Array], work: Work, column: Array) -> None:
            if out_smem is None:
                for i, slab in enumerate(slabs):
                    _store_slab(slab, out_ref, work, column + i * TILE_OUT, tiles.height)
                return
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            sync_group()
            for i, slab in enumerate(slabs):
                if weights.swaps:
                    out_smem[group, pl.ds(i * len(slab), len(slab))] = slab
                else:
                    _stage_transposed(slab, out_smem.at[group], i)
            plgpu.commit_smem()
            tokens = pl.ds(pl.multiple_of(work.token, 8), tiles.tokens)
            columns = pl.ds(pl.multiple_of(column, width), width)
            plgpu.copy_smem_to_gmem(out_smem.at[group], out_ref.at[tokens, columns])

        @pl.when(group == tiles.consumers)
        def _() -> None:
            if moves_registers:
                plgpu.set_max_registers(producer_registers, action="decrease")
            for_each_tile(produce)

        @pl.when(group < tiles.consumers)
        def _() -> None:
            if moves_registers:
                plgpu.set_max_registers(consumer_registers, action="increase")
            for_each_tile(consume)
            plgpu.wait_smem_to_gmem(0)

    return launch(
        name,
        kernel,
        *(x, weights.operands, scalar(layer), schedule and schedule.operand),
        grid=(grid,),
        groups=tiles.consumers + 1,
        out=[like((token_tiles * tiles.tokens, row_blocks * tiles.rows), dtype)],
        scratch=[
            tile_buffer((stages, tiles.tokens, stage_columns), x.dtype),
            tile_buffer((tiles.consumers, tiles.tokens, width), dtype) if staged else None,
            weights.buffers(tiles, stages),
            plgpu.Barrier(num_arrivals=1 + weights.copies(tiles), num_barriers=stages),
            plgpu.Barrier(num_arrivals=tiles.consumers, num_barriers=stages),
        ],
    )[0]
