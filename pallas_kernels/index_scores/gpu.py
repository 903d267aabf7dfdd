"""Index scores on the FP8 tensor cores, straight from FP4 pages.

A block takes a run of one request's queries and a share of its keys. Each warpgroup turns 64 keys
at a time into an FP8 operand in registers and meets every query of the run with it; ReLU, head
weights and the sum over heads happen in registers. With long runs the tensor cores and that sum
bound it, and with single queries the conversion does.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.formats.rows import PagedRows
from pallas_kernels.hopper import codes, thread
from pallas_kernels.hopper.collectives import across_warp, exchange, fold, sync_block
from pallas_kernels.hopper.launch import MULTIPROCESSORS, launch, like, tile_buffer
from pallas_kernels.hopper.paging import Pages
from pallas_kernels.hopper.thread import GROUP, WARP, Ref, Scalar

TILE, WIDTH, GROUPS = 64, 128, 2
SCALE_WORD = WIDTH // 8
# FP4 values times 2 ** 6 as e4m3 bytes, which leaves room to halve them exactly 11 times.
LIFT, ROOM, LOW_CODES, HIGH_CODES = 6, 11, 0x6C686000, 0x7C787470

Row = tuple[list[Array], Array]  # a thread's 32 codes of a row, and the row's four scales


def _read_row(ref: Ref, at: tuple[Scalar, ...], quarter: Array, when: Array | bool) -> Row:
    words = [thread.read(ref, *at, 4 * quarter + i, when=when) for i in range(4)]
    return words, thread.read(ref, *at, SCALE_WORD, when=when)


def _to_fp8(rows: list[Row], quarter: Array) -> tuple[Array, list[Array]]:
    """A thread's two rows as its part of an operand [64, 128], and each row's scale.

    Channels are permuted, alike in queries and keys. A group's scale is folded into its codes,
    relative to the row's largest; one more than 2 ** 11 times smaller becomes zero.
    """
    lookup = """{ .reg .b32 low, high, moved, signs;
        and.b32 low, $2, 0x77777777;        shr.u32 high, low, 16;
        prmt.b32 low, $3, $4, low;          prmt.b32 high, $3, $4, high;
        shl.b32 moved, $2, 4;
        prmt.b32 signs, moved, $2, 0xD9C8;  and.b32 signs, signs, 0x80808080;
        or.b32 low, low, signs;
        prmt.b32 signs, moved, $2, 0xFBEA;  and.b32 signs, signs, 0x80808080;
        or.b32 $1, high, signs;             mov.b32 $0, low; }"""
    converted, scales = [], []
    for words, exponents in rows:
        largest = fold([codes.byte_of(exponents, i) for i in range(4)], jnp.maximum)
        gap = largest - codes.byte_of(exponents, quarter)
        low = jnp.where(gap > ROOM, 0, LOW_CODES - gap * 0x08080800)
        high = jnp.where(gap > ROOM, 0, HIGH_CODES - gap * 0x08080808)
        pairs = [
            thread.ptx(lookup, w, low, high, returns=[jnp.uint32] * 2, pure=True) for w in words
        ]
        converted.append([half for pair in pairs for half in pair])
        scales.append(codes.power_of_two(largest) * 2.0**-LIFT)
    ordered = [word for pair in zip(*converted, strict=True) for word in pair]
    return thread.join(ordered, jnp.float8_e4m3fn, (TILE, WIDTH), plgpu.Layout.WGMMA_8BIT), scales


@jax.jit
def index_scores(
    queries: Array, head_weights: Array, keys: PagedRows, slot: Array, count: Array
) -> Array:
    tokens, heads, _ = queries.shape
    longest_run = 1 if tokens <= 64 else 8
    # Enough shares for a few waves of blocks, but one row should not need more than one wave.
    wave = 2 * MULTIPROCESSORS
    shares = min(-(-keys.capacity // (TILE * GROUPS)), wave, max(4, 4 * wave // tokens))
    stride = shares * GROUPS * TILE

    def kernel(first: Array, share: Array, *refs: Ref) -> None:
        queries, head_weights, pool, pages, slots, counts, out, query_smem, weight_smem = refs
        group, me = thread.divide(thread.index(), GROUP)
        lane, quarter = me & (WARP - 1), me & 3
        own_rows = thread.own_rows()

        # Runs end at multiples of their longest length, and where the request changes.
        slot, offset = thread.read(slots, first), thread.divide(first, longest_run)[1]
        leads = (offset == 0) | (thread.read(slots, jnp.maximum(first - 1, 0)) != slot)
        near = (offset + lane < longest_run) & (first + lane < tokens)
        lane_slot, lane_count = (
            thread.read(ref, first + lane, when=near) for ref in (slots, counts)
        )
        run = across_warp(jnp.where(near & (lane_slot == slot), WARP, lane), "min")
        visible = across_warp(jnp.where(lane < run, lane_count, 0), "max")

        def stage_query(i: Array) -> None:
            own_heads = [jnp.minimum(row, heads - 1) for row in own_rows]
            rows = [_read_row(queries, (first + i, head), quarter, True) for head in own_heads]
            weights = [thread.read(head_weights, first + i, head) for head in own_heads]
            query_smem[i], scales = _to_fp8(rows, quarter)
            for row, weight, scale in zip(own_rows, weights, scales, strict=True):
                weight = codes.round_bf16(jnp.float32(weight) * (WIDTH * heads) ** -0.5)
                thread.store(weight_smem, i, row, value=weight * scale, when=quarter == 0)

        def find(start: Array) -> list[Any]:
            return [pages.find(pool, slot, start + row, start + row < visible) for row in own_rows]

        def fetch(start: Array, places: list[Any]) -> list[Row]:
            pairs = zip(places, own_rows, strict=True)
            return [_read_row(pool, place, quarter, start + row < visible) for place, row in pairs]

        def score_tile(start: Array, ahead: tuple[list[Row], list[Any]]) -> tuple[Any, Any]:
            """Keys are read a tile ahead, and their pages looked up two ahead."""
            operand, scales = _to_fp8(ahead[0], quarter)
            ahead = fetch(start + stride, ahead[1]), find(start + 2 * stride)
            indices = [start + row for row in own_rows]
            # Even lanes finish the first row and odd lanes the second.
            odd = (lane & 1) == 1
            index, scale = (jnp.where(odd, b, a) for a, b in (indices, scales))

            @pl.loop(0, run)
            def _(i: Array) -> None:
                def multiply(dots: Ref) -> Array:
                    plgpu.wgmma(dots, operand, query_smem.at[i, :heads].transpose((1, 0)))
                    return dots[...]

                weights = [
                    thread.read_run(weight_smem, i, h + 2 * quarter, n=2)
                    for h in range(0, heads, 8)
                ]
                dots = pl.run_scoped(multiply, plgpu.ACC((TILE, heads), jnp.float32))
                # Twice the ReLU, since additions issue at twice the rate of comparisons.
                dots = thread.split(dots + jnp.abs(dots), layout=plgpu.Layout.WGMMA)
                terms = [dot * weights[at // 4][at % 2] for at, dot in enumerate(dots)]
                sums = [sum(terms[at + 4 :: 4], terms[at]) for at in range(4)]
                upper, lower = sums[0] + sums[1], sums[2] + sums[3]
                total = jnp.where(odd, lower, upper) + exchange(jnp.where(odd, upper, lower), 1)
                total += exchange(total, 2)
                wanted = (quarter < 2) & (index < visible)
                thread.store(out, first + i, index, value=total * (scale / 2), when=wanted)

            return ahead

        @pl.when(leads & (share * GROUPS * TILE < visible))
        def _() -> None:
            start = (share * GROUPS + group) * TILE
            places = find(start), find(start + stride)
            pl.loop(group, run, step=GROUPS)(stage_query)
            plgpu.commit_smem()
            ahead = fetch(start, places[0]), places[1]
            sync_block()
            pl.loop(start, visible, step=stride, init_carry=ahead)(score_tile)

    return launch(
        "index_scores",
        kernel,
        *(queries, head_weights, keys.pool, Pages.of(keys), slot, count),
        grid=(tokens, shares),
        groups=GROUPS,
        out=[like((tokens, keys.capacity), jnp.float32)],
        scratch=[
            tile_buffer((longest_run, TILE, WIDTH), jnp.float8_e4m3fn),
            plgpu.SMEM((longest_run, TILE), jnp.float32),
        ],
    )[0]
