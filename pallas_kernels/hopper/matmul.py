"""The one matrix product behind linears, grouped linears and experts.

Weights are as a rule the 64-row operand of `wgmma` and tokens the narrow one, so eight tokens cost
no more than they must. Blocks are persistent. In each, one warpgroup keeps a ring of shared-memory
stages full, and the others multiply: a `Weights` object says how its format is fetched and
multiplied. A token's sum runs through the input channels in order, whatever the `Tiles`, which
therefore change speed and never a bit. Few tokens are bound by reading the weights, many by tensor
cores.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.formats.weights import TILE_IN, TILE_OUT, Index
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.collectives import sync_group
from pallas_kernels.hopper.launch import (
    MULTIPROCESSORS,
    launch,
    like,
    scalar,
    swizzled,
    tile_buffer,
)
from pallas_kernels.hopper.thread import Ref

FEWEST_TOKENS, MOST_TOKENS = 8, 128  # in a tile
UNSTAGED = 32  # up to this many, results go from registers straight to memory
SHARED_BYTES = 224 << 10  # of a multiprocessor, less barriers and what each block reserves


@dataclass(frozen=True)
class Tiles:
    tokens: int  # of a block
    consumers: int = 1  # multiplying warpgroups
    slabs: int = 1  # 64-row slabs of the weight that each of them takes
    depth: int = 1  # steps of 128 input channels in a stage
    blocks: int = 1  # that share a multiprocessor
    height: int = TILE_OUT  # the rows that are fetched and kept, if a block has but one slab

    @property
    def rows(self) -> int:
        return self.consumers * self.slabs * self.height


class Work(NamedTuple):
    """One output tile."""

    layer: Array
    matrix: Array  # the group or expert
    row: Array  # within that matrix
    token: Array
    slab: Array  # of the tile: this warpgroup's first
    filled: Array | None  # the tokens from the tile's first to its matrix's last, if scheduled

    def on_filled(self, tiles: Tiles, body: Callable[[int], Any]) -> Any:
        """Calls `body` with the tokens that matter: most tiles of 16 need only their first half."""
        if self.filled is None or tiles.tokens != 2 * FEWEST_TOKENS:
            return body(tiles.tokens)
        short, whole = (partial(body, tokens) for tokens in (FEWEST_TOKENS, tiles.tokens))
        return lax.cond(self.filled <= FEWEST_TOKENS, short, whole)


# Waits for a stage, calls the function with its slot and first step, and frees the stage.
ForEachStage = Callable[[Callable[[Array, Array, Any], Any], Any], Any]


class Weights(Protocol):
    """A weight format. `operands` are its arrays; `refs` and `buffers` stand for its parts."""

    operands: Any
    input_dtype: DTypeLike
    matrices: int
    rows: int  # of one matrix
    columns: int  # a multiple of 64; beyond them, the last step must hold zeros
    overhangs: bool  # whether a tile may reach past the last row
    least_height: int
    swaps: bool  # whether `multiply` gives [64 tokens, rows] for tiles of whole slabs of tokens

    def copies(self, tiles: Tiles) -> int: ...

    def stage_bytes(self, tiles: Tiles) -> int: ...

    def buffers(self, tiles: Tiles, stages: int) -> Any: ...

    def fetch(
        self, tiles: Tiles, refs: Any, buffers: Any, work: Work, slot: Array, step: Array, full: Ref
    ) -> None: ...

    def multiply(
        self, tiles: Tiles, refs: Any, buffers: Any, work: Work, x: Ref, for_each: ForEachStage
    ) -> list[Array]:
        """This warpgroup's slabs of the product, float32 [64, tokens] each."""
        ...


class Assignment(Protocol):
    """Within a kernel: how many token tiles are in use, and what each holds."""

    def used(self) -> Array: ...

    def matrix(self, tile: Array) -> Array: ...

    def filled(self, tile: Array) -> Array | None: ...


class Schedule(NamedTuple):
    most_tiles: int
    operand: Any  # arrays, in any tree
    read: Callable[[Ref], Assignment]


def step_count(weights: Weights) -> int:
    return -(-weights.columns // TILE_IN)


def fetch_weights(tiles: Tiles, source: Ref, target: Ref, full: Ref, **options: Any) -> None:
    """Few tokens read a weight once, and it should not push a step's code and inputs out of L2."""
    plgpu.copy_gmem_to_smem(source, target, full, **options)
    if tiles.tokens < MOST_TOKENS:
        thread.evict_first()


def stage_count(tiles: Tiles, weights: Weights, dtype: DTypeLike) -> int:
    inputs = tiles.tokens * tiles.depth * TILE_IN * jnp.dtype(weights.input_dtype).itemsize
    outputs = tiles.tokens * tiles.rows * jnp.dtype(dtype).itemsize * (tiles.tokens > UNSTAGED)
    unfetched = weights.stage_bytes(replace(tiles, height=TILE_OUT)) - weights.stage_bytes(tiles)

    def fitting(blocks: int) -> int:
        free = SHARED_BYTES // blocks - outputs - unfetched - 2048
        return min(free // (inputs + weights.stage_bytes(tiles)), 8)

    if tiles.tokens > FEWEST_TOKENS:
        return fitting(tiles.blocks)
    # These are so short that they should leave room for the kernel of another branch.
    return min(fitting(tiles.blocks), max(fitting(2 * tiles.blocks), 2))


def _store_slab(slab: Array, out: Ref, work: Work, column: Array, height: int) -> None:
    """Writes the first `height` rows of [64, tokens], transposed, from `column` on."""
    rows, first = thread.own_rows(), 2 * (thread.index() & 3)
    for i, value in enumerate(thread.split(slab, layout=plgpu.Layout.WGMMA)):
        token, row = first + i // 4 * 8 + i % 2, rows[i // 2 % 2]
        wanted = (row < height) & (work.filled is None or token < work.filled)
        thread.store(out, work.token + token, column + row, value=value, when=wanted)


def _stage_transposed(slab: Array, staging: Ref, index: int) -> None:
    """Writes [64, tokens] as the `index`th 64 columns of the tile buffer [tokens, width]."""
    if slab.dtype == jnp.float32:
        columns = staging.at[:, pl.ds(index * TILE_OUT, TILE_OUT)].transpose((1, 0))
        columns[...] = plgpu.layout_cast(slab, plgpu.Layout.WGMMA_TRANSPOSED)
        return
    # Pallas would shuffle, where `stmatrix` transposes 16-bit values for nothing.
    me = thread.index()
    token, piece = me & 7, ((me >> 5) & 3) * 2 + ((me >> 3) & 1)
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
    """Without a `schedule`, matrix g takes run g of the columns of x and fills run g of the output.

    T is a multiple of the token tile. If it is just one, that serves all of a schedule's tiles.
    Each matrix's rows are rounded up to a whole tile, and the extra ones are undefined.
    """
    token_tiles = schedule.most_tiles if schedule else len(x) // tiles.tokens
    blocks_down = -(-weights.rows // tiles.rows)
    row_blocks = blocks_down * (weights.matrices if schedule is None else 1)
    grid = min(token_tiles * row_blocks, MULTIPROCESSORS * tiles.blocks)
    # Neighbouring blocks share a few token tiles and a few weight rows, which stay in L2.
    band = math.gcd(token_tiles, 8) if schedule is None else 1

    stages, stage_columns = stage_count(tiles, weights, dtype), tiles.depth * TILE_IN
    # Two consumers with wide accumulators need the registers that the producer can spare.
    crowded = tiles.consumers == 2 and tiles.blocks == 1
    width, staged = tiles.slabs * TILE_OUT, tiles.tokens > UNSTAGED
    stages_each, alignment = step_count(weights) // tiles.depth, math.gcd(weights.columns, TILE_IN)

    def kernel(block: Array, *refs: Any) -> None:
        x_ref, weight_refs, layer_ref, schedule_ref, out_ref, *scratch = refs
        x_smem, out_smem, buffers, full, empty = scratch
        group, layer = lax.axis_index("group"), thread.read(layer_ref, 0)
        own_slab = group * tiles.slabs
        assigned = schedule.read(schedule_ref) if schedule else None
        used = token_tiles if assigned is None else assigned.used()

        def for_each_item(body: Callable[[Work, Array, Array, Array], None]) -> None:
            @pl.loop(0, thread.divide_up(used * row_blocks - block, grid))
            def _(count: Array) -> None:
                band_index, within = thread.divide(block + count * grid, band * row_blocks)
                row_block, tile = thread.divide(within, band)
                tile += band_index * band
                matrix, down = thread.divide(row_block, blocks_down)
                x_column, filled = matrix * weights.columns, None
                if assigned is not None:
                    matrix, filled = assigned.matrix(tile), assigned.filled(tile)
                work = Work(layer, matrix, down * tiles.rows, tile * tiles.tokens, own_slab, filled)
                body(work, x_column, row_block * tiles.rows, count * stages_each)

        def around_ring(done: Array, body: Callable[[Array, Array, Any], Any], first: Any) -> Any:
            """Calls `body` with the slot and number of each stage of an item."""

            def run(stage: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
                slot, state = carry
                return jnp.where(slot == stages - 1, 0, slot + 1), body(slot, stage, state)

            return lax.fori_loop(0, stages_each, run, (thread.divide(done, stages)[1], first))[1]

        def produce(work: Work, x_column: Array, _out_column: Array, done: Array) -> None:
            def fill(slot: Array, stage: Array, _: None) -> None:
                pl.when(done + stage >= stages)(lambda: plgpu.barrier_wait(empty.at[slot]))
                step = stage * tiles.depth
                weights.fetch(tiles, weight_refs, buffers, work, slot, step, full.at[slot])
                start = pl.multiple_of(x_column + step * TILE_IN, alignment)
                columns = pl.ds(start, stage_columns)
                first = pl.multiple_of(work.token, 8) if len(x) > tiles.tokens else 0

                def fetch_inputs(tokens: int) -> None:
                    source = x_ref.at[pl.ds(first, tokens), columns]
                    plgpu.copy_gmem_to_smem(source, x_smem.at[slot, :tokens], full.at[slot])

                work.on_filled(tiles, fetch_inputs)

            around_ring(done, fill, None)

        def consume(work: Work, _x_column: Array, out_column: Array, done: Array) -> None:
            def for_each_stage(body: Callable[[Array, Array, Any], Any], first: Any) -> Any:
                def run(slot: Array, stage: Array, carry: Any) -> Any:
                    plgpu.barrier_wait(full.at[slot])
                    carry = body(slot, stage * tiles.depth, carry)
                    plgpu.barrier_arrive(empty.at[slot])
                    return carry

                return around_ring(done, run, first)

            slabs = weights.multiply(tiles, weight_refs, buffers, work, x_smem, for_each_stage)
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
            if crowded:
                plgpu.set_max_registers(40, action="decrease")
            for_each_item(produce)

        @pl.when(group < tiles.consumers)
        def _() -> None:
            if crowded:
                plgpu.set_max_registers(232, action="increase")
            for_each_item(consume)
            plgpu.wait_smem_to_gmem(0)

    (out,) = launch(
        name,
        kernel,
        x,
        weights.operands,
        scalar(layer),
        schedule and schedule.operand,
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
    )
    return out
