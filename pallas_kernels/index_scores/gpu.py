"""Index scores on the FP8 tensor cores, straight from FP4 or FP8 pages.

A block takes a run of one request's queries and a share of its keys. Each warpgroup turns 64 keys
at a time into an FP8 operand in registers and meets every query of the run with it; ReLU, head
weights and the sum over heads happen in registers. With long runs the tensor cores and that sum
bound it, and with single queries the loads and the conversion do.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.formats.rows import Fp4Rows, Fp8Rows, PagedRows
from pallas_kernels.hopper import codes, thread
from pallas_kernels.hopper.collectives import across_warp, exchange, fold, sync_block, sync_warp
from pallas_kernels.hopper.launch import MULTIPROCESSORS, launch, like, tile_buffer
from pallas_kernels.hopper.paging import Pages
from pallas_kernels.hopper.thread import GROUP, WARP, Ref, Scalar

TILE, WIDTH, GROUPS = 64, 128, 2
FEW_QUERIES, OPERANDS = 64, 8  # more queries than that form runs, of at most this many operands
# FP4 values times 2 ** 6 as e4m3 bytes, which leaves room to halve them exactly 11 times.
LIFT, ROOM, LOW_CODES, HIGH_CODES = 6, 11, 0x6C686000, 0x7C787470

Row = tuple[list[Array], Array]  # a thread's 32 codes of a row, and the word with the row's scales


def _read_row(read: Callable[[Scalar], Array], fp8: bool) -> Row:
    """Four threads share a row. Channels are permuted, alike in queries and keys."""
    each = 8 if fp8 else 4
    return [read(each * (thread.index() & 3) + i) for i in range(each)], read(4 * each)


def _fp4_to_fp8(words: list[Array], exponents: Array) -> tuple[list[Array], Array]:
    """A group's scale is folded into its codes, relative to the row's largest.

    One that is more than 2 ** 11 times smaller becomes zero.
    """
    largest = fold([codes.byte_of(exponents, i) for i in range(4)], jnp.maximum)
    gap = largest - codes.byte_of(exponents, thread.index() & 3)
    low = jnp.where(gap > ROOM, 0, LOW_CODES - gap * 0x08080800)
    high = jnp.where(gap > ROOM, 0, HIGH_CODES - gap * 0x08080808)
    converted = [half for word in words for half in codes.look_up_fp4(word, low, high)]
    return converted, codes.power_of_two(largest) * 2.0**-LIFT


def _to_operand(rows: list[Row], fp8: bool) -> tuple[Array, list[Array]]:
    """A thread's two rows as its part of an FP8 operand [64, 128], and each row's scale."""
    (upper, upper_scale), (lower, lower_scale) = (
        (words, codes.power_of_two(codes.byte_of(scales, 0))) if fp8 else _fp4_to_fp8(words, scales)
        for words, scales in rows
    )
    ordered = [word for pair in zip(upper, lower, strict=True) for word in pair]
    operand = thread.join(ordered, jnp.float8_e4m3fn, (TILE, WIDTH), plgpu.Layout.WGMMA_8BIT)
    return operand, [upper_scale, lower_scale]


def _find_run(token: Array, slots: Ref, counts: Ref, longest: int) -> tuple[Array | int, ...]:
    """The first token of this one's run, the run's length, and its largest count.

    Runs end at multiples of their longest length, and where the request changes.
    """
    if longest == 1:
        return token, 1, thread.read(counts, token)
    lane, own = thread.index() & (WARP - 1), thread.divide(token, longest)[1]
    other = token - own + lane
    near = (lane < longest) & (other < slots.shape[0])
    slot, count = (thread.read(ref, other, when=near) for ref in (slots, counts))
    apart = ~near | (slot != thread.read(slots, token))
    start = across_warp(jnp.where(apart & (lane < own), lane + 1, 0), "max")
    end = across_warp(jnp.where(apart & (lane > own), lane, WARP), "min")
    visible = across_warp(jnp.where((lane >= start) & (lane < end), count, 0), "max")
    return token - own + start, end - start, visible


def _sum_heads(terms: list[Array], odd: Array) -> Array:
    """Of one query's terms as they lie in registers: the first row's sum, or the second's."""
    sums = [sum(terms[at + 4 :: 4], terms[at]) for at in range(4)]
    upper, lower = sums[0] + sums[1], sums[2] + sums[3]
    total = jnp.where(odd, lower, upper) + exchange(jnp.where(odd, upper, lower), 1)
    return total + exchange(total, 2)


@partial(jax.jit, static_argnames="block_size")
def index_scores(
    queries: Array,
    head_weights: Array,
    keys: PagedRows,
    slot: Array,
    count: Array,
    blocks: Array | None = None,
    *,
    block_size: int = 1,
) -> Array:
    tokens, heads, _ = queries.shape
    fp8 = keys.format == Fp8Rows(WIDTH, group=WIDTH)
    if not fp8 and not (isinstance(keys.format, Fp4Rows) and keys.format.width == WIDTH):
        raise ValueError(f"The kernel does not take keys in {keys.format}.")
    places = keys.capacity if blocks is None else blocks.shape[1] * block_size
    in_runs = tokens > FEW_QUERIES and blocks is None
    together = 2 if in_runs and 2 * heads <= TILE else 1  # queries in one operand
    operands, columns = OPERANDS if in_runs else 1, together * heads
    # Enough shares for a few waves of blocks, but one row should not need more than one wave.
    wave = 2 * MULTIPROCESSORS
    shares = min(-(-places // (TILE * GROUPS)), wave, max(1, 4 * wave // tokens))
    # No row is aligned for wide loads, but four neighbours are. Two lanes for each load such a
    # bundle, and shared memory then deals a warp's rows out to the threads that multiply them.
    words = keys.format.words
    bundle = math.gcd(4, keys.page_rows, 0 if blocks is None else block_size)

    def kernel(token: Array, share: Array, *refs: Ref) -> None:
        queries, head_weights, pool, pages, slots, counts, blocks, out = refs[:-3]
        staged, weight_smem, key_smem = refs[-3:]
        group, me = thread.divide(thread.index(), GROUP)
        quarter, own_rows, slot = me & 3, thread.own_rows(), thread.read(slots, token)
        first, run, visible = _find_run(token, slots, counts, operands * together)
        # The blocks of all of a run's tokens share out its keys.
        share, stride = share * run + token - first, run * (shares * GROUPS * TILE)
        filled = thread.divide(run + together - 1, together)[0]

        def stage_queries(i: Array) -> None:
            own = [thread.divide(jnp.minimum(row, columns - 1), heads) for row in own_rows]
            own = [(first + jnp.minimum(i * together + j, run - 1), head) for j, head in own]
            rows = [_read_row(partial(thread.read, queries, *at), fp8) for at in own]
            weights = [thread.read(head_weights, *at) for at in own]
            staged[i], scales = _to_operand(rows, fp8)
            for row, weight, scale in zip(own_rows, weights, scales, strict=True):
                weight = codes.round_bf16(jnp.float32(weight) * (WIDTH * heads) ** -0.5)
                thread.store(weight_smem, i, row, value=weight * scale, when=quarter == 0)

        which, lane = thread.divide(me, 2 * bundle)
        first_row = which * bundle
        loads = [(lane + i) * bundle for i in range(0, words, 2 * bundle)]

        def block_of(start: Array) -> Array | None:
            if blocks is None:
                return None
            place = start + first_row
            listed = thread.divide(place, block_size)[0]
            return thread.read(blocks, token, listed, when=place < visible)

        def find(start: Array, block: Array | None) -> tuple[Scalar, ...]:
            index = place = start + first_row
            if block is not None:
                index = block * block_size + thread.divide(place, block_size)[1]
            return pages.find(pool, slot, index, place < visible)

        def fetch(start: Array, found: tuple[Scalar, ...]) -> list[list[Array]]:
            read, wanted = partial(thread.read_run, pool, *found), start + first_row < visible
            return [read(at, n=bundle, when=wanted & (at < bundle * words)) for at in loads]

        def score_tile(start: Array, ahead: tuple[Any, ...]) -> tuple[Any, ...]:
            """Keys are read a tile ahead, their pages two ahead, and their blocks three."""
            sync_warp()
            for at, loaded in zip(loads, ahead[0], strict=True):
                target = key_smem, group, first_row, at
                thread.store(*target, value=thread.join(loaded), when=at < bundle * words)
            ahead = (
                fetch(start + stride, ahead[1]),
                find(start + 2 * stride, ahead[2]),
                block_of(start + 3 * stride),
            )
            sync_warp()
            rows = [_read_row(partial(thread.read, key_smem, group, row), fp8) for row in own_rows]
            operand, scales = _to_operand(rows, fp8)
            # Even lanes finish the first row and odd lanes the second.
            odd, indices = (me & 1) == 1, [start + row for row in own_rows]
            index, scale = (jnp.where(odd, b, a) for a, b in (indices, scales))

            @pl.loop(0, filled)
            def _(i: Array) -> None:
                def multiply(dots: Ref) -> Array:
                    plgpu.wgmma(dots, operand, staged.at[i, :columns].transpose((1, 0)))
                    return dots[...]

                weights = [
                    thread.read_run(weight_smem, i, h + 2 * quarter, n=2)
                    for h in range(0, columns, 8)
                ]
                dots = pl.run_scoped(multiply, plgpu.ACC((TILE, columns), jnp.float32))
                # Twice the ReLU, since additions issue at twice the rate of comparisons.
                dots = thread.split(dots + jnp.abs(dots), layout=plgpu.Layout.WGMMA)
                terms = [dot * weights[at // 4][at % 2] for at, dot in enumerate(dots)]
                totals = [
                    _sum_heads(terms[at : at + heads // 2], odd)
                    for at in range(0, len(terms), heads // 2)
                ]
                # The first two of four lanes store the first query's, and the others the second's.
                second = quarter >> 1
                query, total = i * together + second, jnp.where(second == 1, totals[-1], totals[0])
                wanted = (second < together) & (query < run) & (index < visible)
                thread.store(out, first + query, index, value=total * (scale / 2), when=wanted)

            return ahead

        @pl.when(share * GROUPS * TILE < visible)
        def _() -> None:
            start = (share * GROUPS + group) * TILE
            listed = [block_of(start + step * stride) for step in range(3)]
            found = [find(start + step * stride, listed[step]) for step in range(2)]
            pl.loop(group, filled, step=GROUPS)(stage_queries)
            plgpu.commit_smem()
            ahead = fetch(start, found[0]), found[1], listed[2]
            sync_block()
            pl.loop(start, visible, step=stride, init_carry=ahead)(score_tile)

    return launch(
        "index_scores",
        kernel,
        *(queries, head_weights, keys.pool, Pages.of(keys), slot, count, blocks),
        grid=(tokens, shares),
        groups=GROUPS,
        out=[like((tokens, places), jnp.float32)],
        scratch=[
            tile_buffer((operands, TILE, WIDTH), jnp.float8_e4m3fn),
            plgpu.SMEM((operands, TILE), jnp.float32),
            plgpu.SMEM((GROUPS, TILE, words), jnp.uint32),
        ],
    )[0]
