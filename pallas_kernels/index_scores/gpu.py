"""Index scores on the FP8 tensor cores, straight from FP4 or FP8 pages.

A block takes a run of one request's queries and a share of its keys. Each warpgroup turns 64 keys
at a time into an FP8 operand in registers and meets the run's queries with it, two at a time; ReLU,
head weights and the sum over heads happen in registers. With long runs the tensor cores and that
sum bound it, and with single queries the loads and the conversion do.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.formats.rows import Fp4Rows, Fp8Rows, PagedRows
from pallas_kernels.hopper import codes, thread
from pallas_kernels.hopper.collectives import exchange, fold, sync_block
from pallas_kernels.hopper.launch import MULTIPROCESSORS, launch, like, swizzled, tile_buffer
from pallas_kernels.hopper.paging import Pages
from pallas_kernels.hopper.thread import Ref, Scalar, divide_up
from pallas_kernels.index_scores.gpu_keys import STAGES, TILE, KeyStream
from pallas_kernels.index_scores.gpu_shares import Share, by_count, by_run

WIDTH, WAVES = 128, 4
FEWEST_QUERIES = 16  # get small blocks, which fit beside those of a step's other kernels
FEW_QUERIES, RUN_HEADS = 64, 1024  # more queries than that form runs, with room for so many heads
SWIZZLED_ROWS = 0x40000040  # in a `wgmma` descriptor: swizzled by 128 bytes, eight rows in 1,024
# FP4 values times 2 ** 6 as e4m3 bytes, which leaves room to halve them exactly 11 times.
LIFT, ROOM, LOW_CODES, HIGH_CODES = 6, 11, 0x6C686000, 0x7C787470

Row = tuple[list[Array], Array]  # a thread's 32 codes of a row, and the word with the row's scales


class Staged(NamedTuple):
    """A run's queries in shared memory."""

    heads: Any  # [pair of queries, head, channel]
    weights: Any  # [pair of queries, head], times its scale


class Job(NamedTuple):
    share: Share
    staged: Staged
    heads: int  # of a query
    fp8: bool  # or else FP4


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


def _to_operand(rows: list[Row], fp8: bool) -> tuple[list[Array], list[Array]]:
    """A thread's two rows as its part of an FP8 operand [64, 128], and each row's scale."""
    (upper, upper_scale), (lower, lower_scale) = (
        (words, codes.power_of_two(codes.byte_of(scales, 0))) if fp8 else _fp4_to_fp8(words, scales)
        for words, scales in rows
    )
    ordered = [word for pair in zip(upper, lower, strict=True) for word in pair]
    return ordered, [upper_scale, lower_scale]


def _trade(first: Array, second: Array, distance: int) -> Array:
    """Of two lanes, one gets the sum of their `first` and the other that of their `second`."""
    takes_second = thread.index() & distance != 0
    kept, given = (jnp.where(takes_second, *pair) for pair in [(second, first), (first, second)])
    return kept + exchange(given, distance)


def _stage_pair(pair: Array, *, job: Job, queries: Ref, head_weights: Ref) -> None:
    (share, staged, heads, fp8), loaded = job, {}
    for start in range(0, staged.heads.shape[1], TILE):
        own = [thread.divide(start + row, heads) for row in thread.own_rows()]
        own = [(share.first + jnp.minimum(2 * pair + i, share.run - 1), head) for i, head in own]
        rows = [_read_row(partial(thread.read, queries, *at), fp8) for at in own]
        loaded[start] = rows, [thread.read(head_weights, *at) for at in own]
    for start, (rows, weights) in loaded.items():
        words, scales = _to_operand(rows, fp8)
        tile = thread.join(words, jnp.float8_e4m3fn, (TILE, WIDTH), plgpu.Layout.WGMMA_8BIT)
        staged.heads[pair, start : start + TILE] = tile
        for row, weight, scale in zip(thread.own_rows(), weights, scales, strict=True):
            weight = codes.round_bf16(jnp.float32(weight) * (WIDTH * heads) ** -0.5) * scale
            thread.store(
                staged.weights, pair, start + row, value=weight, when=thread.index() & 3 == 0
            )


def _read_weights(staged: Staged, pair: Scalar, first: int, heads: int) -> list[Array]:
    """One for each of a query's dots, as they lie in this thread's registers."""
    starts = (head + 2 * (thread.index() & 3) for head in range(first, first + heads, 8))
    return [w for start in starts for w in thread.read_run(staged.weights, pair, start, n=2) * 2]


def _sum_heads(dots: list[Array], weights: list[Array]) -> Array:
    """A part of twice a score: the first row's in even lanes, and the second's in odd ones."""
    # Twice the ReLU, since additions issue at twice the rate of comparisons.
    terms = [(dot + jnp.abs(dot)) * weight for dot, weight in zip(dots, weights, strict=True)]
    sums = [sum(terms[at + 4 :: 4], terms[at]) for at in range(4)]
    return _trade(sums[0] + sums[1], sums[2] + sums[3], 1)


def _multiply(keys: list[Array], staged: Staged, pair: Scalar, heads: int) -> list[Array]:
    """This thread's dots of a tile of keys with a pair's first `heads`.

    Pallas's `wgmma` would first clear the result, which is a tenth of a single query's work.
    """
    dots = heads // 2
    *names, start = (f"${i}" for i in range(dots + len(keys) + 1))
    products = "".join(
        f"""add.u32 low, {start}, {2 * step};  mov.b64 tile, {{low, {SWIZZLED_ROWS}}};
        wgmma.mma_async.sync.aligned.m64n{heads}k32.f32.e4m3.e4m3 {{{", ".join(names[:dots])}}},
            {{{", ".join(names[at : at + 4])}}}, tile, {min(step, 1)}, 1, 1;"""
        for step, at in enumerate(range(dots, len(names), 4))
    )
    code = f"""{{ .reg .b32 low; .reg .b64 tile;  wgmma.fence.sync.aligned;  {products}
        wgmma.commit_group.sync.aligned;  wgmma.wait_group.sync.aligned 0; }}"""
    address = thread.shared_address(staged.heads, swizzled(jnp.float8_e4m3fn))
    low = ((address >> 4) & 0x3FFF) + pair * (staged.heads.shape[1] * WIDTH >> 4)
    return thread.ptx(code, *keys, low, returns=[jnp.float32] * dots)


def _meet(keys: list[Array], staged: Staged, pair: Scalar, queries: int, heads: int) -> list[Array]:
    """The `_sum_heads` of a pair's first query, or of both."""
    weights = _read_weights(staged, pair, 0, heads)
    dots = _multiply(keys, staged, pair, queries * heads)
    sums = [_sum_heads(dots[: heads // 2], weights)]
    if queries == 2:
        sums.append(_sum_heads(dots[heads // 2 :], _read_weights(staged, pair, heads, heads)))
    return sums


def _score_turn(
    first: Array, end: Array, read: Callable[..., Array], *, job: Job, tiles: int, out: Ref
) -> None:
    """One query meets two tiles, or a run's pairs of queries meet one.

    Four lanes hold two keys of a tile. The upper two finish the second tile or query.
    """
    (share, staged, heads, fp8), own, quarter = job, thread.own_rows(), thread.index() & 3
    keys, scales = zip(
        *(
            _to_operand([_read_row(partial(read, tile * TILE + row), fp8) for row in own], fp8)
            for tile in range(tiles)
        ),
        strict=True,
    )
    row, *scale = (jnp.where(quarter & 1 == 0, even, odd) for even, odd in (own, *scales))
    second = quarter >> 1
    factor = jnp.where(second == 0, scale[0], scale[-1]) / 2

    def store(sums: list[Array], query: Scalar, place: Array) -> None:
        value, wanted = _trade(sums[0], sums[-1], 2) * factor, (second < len(sums)) & (place < end)
        thread.store(out, share.first + query, place, value=value, when=wanted)

    if tiles == 2:
        sums = [_meet(tile, staged, 0, 1, heads)[0] for tile in keys]
        store(sums, 0, first + second * TILE + row)
        return

    @pl.loop(0, share.run >> 1)
    def _(pair: Array) -> None:
        store(_meet(keys[0], staged, pair, 2, heads), 2 * pair + second, first + row)

    @pl.when(share.run & 1 == 1)
    def _() -> None:
        store(_meet(keys[0], staged, share.run >> 1, 1, heads), share.run - 1, first + row)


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
    few = tokens <= FEW_QUERIES
    in_runs = not few and blocks is None
    pair_heads = -(-heads * (2 if in_runs else 1) // TILE) * TILE
    pairs, tiles = (RUN_HEADS // pair_heads, 1) if in_runs else (1, 2)
    turn = tiles * TILE
    turns = -(-places // turn)
    groups, resident = (1, 2) if tokens <= FEWEST_QUERIES else (4, 1)
    if few:
        grid = 1, min(resident * MULTIPROCESSORS, tokens * (turns + 1))
    else:
        grid = tokens, max(1, min(turns // groups, WAVES * MULTIPROCESSORS // tokens))

    def kernel(block: Array, copy: Array, *refs: Any) -> None:
        queries, head_weights, pool, pages, slots, counts, blocks, out, staged, rings = refs
        group, layer = lax.axis_index("group"), thread.read(pages.layer, 0)
        if few:
            share = by_count(copy, grid[1], slots, counts, turn)
        else:  # a prompt's last tokens see the most keys, so they start first
            longest = 2 * pairs if in_runs else 1
            share = by_run(tokens - 1 - block, copy, grid[1], slots, counts, longest)
        job = Job(share, staged, heads, fp8)

        def stage_queries() -> None:
            stage = partial(_stage_pair, job=job, queries=queries, head_weights=head_weights)
            pl.loop(groups - 1 - group, divide_up(share.run, 2), step=groups)(stage)
            plgpu.commit_smem()
            sync_block()

        @pl.when(share.number < share.among)
        def _() -> None:
            each = divide_up(divide_up(share.visible, turn), share.among * groups) * turn
            start = (group * share.among + share.number) * each
            span = start, jnp.minimum(start + each, share.visible)
            stream = KeyStream(
                pool, layer, pages, blocks, block_size, share, *span, rings.at[group]
            )
            stream.visit(stage_queries, partial(_score_turn, job=job, tiles=tiles, out=out))

    return launch(
        "index_scores",
        kernel,
        *(queries, head_weights, keys.pool, Pages.of(keys), slot, count, blocks),
        grid=grid,
        groups=groups,
        out=[like((tokens, places), jnp.float32)],
        scratch=[
            Staged(
                tile_buffer((pairs, pair_heads, WIDTH), jnp.float8_e4m3fn),
                plgpu.SMEM((pairs, pair_heads), jnp.float32),
            ),
            plgpu.SMEM((groups, STAGES, turn, keys.format.words), jnp.uint32),
        ],
    )[0]
