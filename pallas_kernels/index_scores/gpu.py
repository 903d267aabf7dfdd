"""Computes the indexer's scores on the FP8 tensor cores, straight from FP4 or FP8 pages.

A block takes a run of one sequence's queries, which it stages in shared memory, and a share of that
sequence's keys. Each warpgroup takes a range of those keys. It converts 64 at a time to an FP8
operand in registers, and multiplies that by the run's queries, two at a time. ReLU, the head
weights and the sum over heads are applied in registers. Long runs are bound by the tensor cores and
that sum, and single queries by the loads and the conversion.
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
from pallas_kernels.hopper.launch import launch, like, swizzled, tile_buffer
from pallas_kernels.hopper.paging import Pages
from pallas_kernels.hopper.thread import MULTIPROCESSORS, Ref, Scalar, divide_up
from pallas_kernels.index_scores.gpu_keys import STAGES, TILE, KeyStream
from pallas_kernels.index_scores.gpu_shares import Share, by_count, by_run
from pallas_kernels.ops import multiples, supports

WIDTH, WAVES = 128, 4
# Up to this many queries get two blocks of one warpgroup on each multiprocessor. More such blocks
# are slower, and a block of four warpgroups leaves no registers for the step's other kernels.
SMALL_BLOCK_QUERIES = 16
# More than `FEW_QUERIES` queries are grouped into runs, of at most `RUN_HEADS` heads in all.
FEW_QUERIES, RUN_HEADS = 64, 1024
SWIZZLED_ROWS = 0x40000040  # in a `wgmma` descriptor: swizzled by 128 bytes, eight rows in 1,024
# FP4 values times 2 ** 6 as e4m3 bytes, which leaves room to halve them exactly 11 times.
LIFT, ROOM, LOW_CODES, HIGH_CODES = 6, 11, 0x6C686000, 0x7C787470

Row = tuple[list[Array], Array]  # a thread's 32 codes of a row, and the word with the row's scales


class Staged(NamedTuple):
    """Holds a run's queries in shared memory."""

    heads: Any  # [pair of queries, head, channel]
    weights: Any  # [pair of queries, head]: the head's weight times its FP8 scale


class Job(NamedTuple):
    """Holds what all the warpgroups of a block work on."""

    share: Share
    staged: Staged
    heads: int  # of a query
    fp8: bool  # or else FP4


def _read_row(read: Callable[[Scalar], Array], fp8: bool) -> Row:
    """Reads this thread's quarter of a row. Channels are permuted, alike in queries and keys."""
    words = 8 if fp8 else 4
    return [read(words * (thread.index() & 3) + i) for i in range(words)], read(4 * words)


def _fp4_to_fp8(words: list[Array], exponents: Array) -> tuple[list[Array], Array]:
    """Converts FP4 codes to e4m3, and returns them with one scale for the row.

    A group's scale is folded into its codes, relative to the row's largest. A group whose scale is
    more than 2 ** 11 times smaller becomes zero.
    """
    largest = fold([codes.byte_of(exponents, i) for i in range(4)], jnp.maximum)
    gap = largest - codes.byte_of(exponents, thread.index() & 3)
    low = jnp.where(gap > ROOM, 0, LOW_CODES - gap * 0x08080800)
    high = jnp.where(gap > ROOM, 0, HIGH_CODES - gap * 0x08080808)
    converted = [half for word in words for half in codes.look_up_fp4(word, low, high)]
    return converted, codes.power_of_two(largest) * 2.0**-LIFT


def _to_operand(rows: list[Row], fp8: bool) -> tuple[list[Array], list[Array]]:
    """Returns a thread's two rows as its part of an FP8 operand [64, 128], and each row's scale."""
    (upper, upper_scale), (lower, lower_scale) = (
        (words, codes.power_of_two(codes.byte_of(scales, 0))) if fp8 else _fp4_to_fp8(words, scales)
        for words, scales in rows
    )
    ordered = [word for pair in zip(upper, lower, strict=True) for word in pair]
    return ordered, [upper_scale, lower_scale]


def _reduce_scatter(first: Array, second: Array, distance: int) -> Array:
    """Reduce-scatters over two lanes: one gets the sum of `first`, the other that of `second`."""
    takes_second = thread.index() & distance != 0
    retained, sent = (jnp.where(takes_second, *pair) for pair in [(second, first), (first, second)])
    return retained + exchange(sent, distance)


def _stage_pair(pair: Array, *, job: Job, queries: Ref, head_weights: Ref) -> None:
    """Converts a pair of queries to FP8, and stores them and their head weights in `job.staged`."""
    (share, staged, heads, fp8), loaded = job, {}
    for start in range(0, staged.heads.shape[1], TILE):
        heads_held = [thread.divide(start + row, heads) for row in thread.own_rows()]
        heads_held = [
            (share.first + jnp.minimum(2 * pair + i, share.run - 1), head) for i, head in heads_held
        ]
        rows = [_read_row(partial(thread.read, queries, *index), fp8) for index in heads_held]
        loaded[start] = rows, [thread.read(head_weights, *index) for index in heads_held]
    for start, (rows, weights) in loaded.items():
        words, scales = _to_operand(rows, fp8)
        tile = thread.join(words, jnp.float8_e4m3fn, (TILE, WIDTH), plgpu.Layout.WGMMA_8BIT)
        staged.heads[pair, start : start + TILE] = tile
        for row, weight, scale in zip(thread.own_rows(), weights, scales, strict=True):
            weight = codes.round_bf16(jnp.float32(weight) * (WIDTH * heads) ** -0.5) * scale
            column, stores = start + row, thread.index() & 3 == 0
            thread.store(staged.weights, pair, column, value=weight, when=stores)


def _read_weights(staged: Staged, pair: Scalar, first: int, heads: int) -> list[Array]:
    """Returns the head weight for each of a query's dot products, in register order."""
    starts = (head + 2 * (thread.index() & 3) for head in range(first, first + heads, 8))
    return [w for start in starts for w in thread.read_run(staged.weights, pair, start, n=2) * 2]


def _sum_heads(dots: list[Array], weights: list[Array]) -> Array:
    """Returns part of twice a score: the first key's in even lanes, the second's in odd ones."""
    # Twice the ReLU, since additions issue at twice the rate of comparisons.
    terms = [(dot + jnp.abs(dot)) * weight for dot, weight in zip(dots, weights, strict=True)]
    sums = [sum(terms[i + 4 :: 4], terms[i]) for i in range(4)]
    return _reduce_scatter(sums[0] + sums[1], sums[2] + sums[3], 1)


def _multiply(keys: list[Array], staged: Staged, pair: Scalar, heads: int) -> list[Array]:
    """Returns this thread's dot products of a tile of keys with a pair's first `heads` heads.

    This is PTX because Pallas's `wgmma` would first clear the result, which is a tenth of a single
    query's work.
    """
    dots = heads // 2
    *names, start = (f"${i}" for i in range(dots + len(keys) + 1))
    products = "".join(
        f"""add.u32 low, {start}, {2 * step};  mov.b64 tile, {{low, {SWIZZLED_ROWS}}};
        wgmma.mma_async.sync.aligned.m64n{heads}k32.f32.e4m3.e4m3 {{{", ".join(names[:dots])}}},
            {{{", ".join(names[first : first + 4])}}}, tile, {min(step, 1)}, 1, 1;"""
        for step, first in enumerate(range(dots, len(names), 4))
    )
    code = f"""{{ .reg .b32 low; .reg .b64 tile;  wgmma.fence.sync.aligned;  {products}
        wgmma.commit_group.sync.aligned;  wgmma.wait_group.sync.aligned 0; }}"""
    address = thread.shared_address(staged.heads, swizzled(jnp.float8_e4m3fn))
    low = ((address >> 4) & 0x3FFF) + pair * (staged.heads.shape[1] * WIDTH >> 4)
    return thread.ptx(code, *keys, low, returns=[jnp.float32] * dots)


def _score_pair(
    keys: list[Array], staged: Staged, pair: Scalar, queries: int, heads: int
) -> list[Array]:
    """Multiplies a tile of keys by one or both queries of a pair. Returns each `_sum_heads`."""
    weights = _read_weights(staged, pair, 0, heads)
    dots = _multiply(keys, staged, pair, queries * heads)
    sums = [_sum_heads(dots[: heads // 2], weights)]
    if queries == 2:
        sums.append(_sum_heads(dots[heads // 2 :], _read_weights(staged, pair, heads, heads)))
    return sums


def _score_keys(
    first: Array, end: Array, read: Callable[..., Array], *, job: Job, tiles: int, out: Ref
) -> None:
    """Scores one iteration's keys: two tiles against one query, or one tile against a whole run.

    Four lanes hold two keys of a tile. The upper two lanes finish the second tile or query.
    """
    (share, staged, heads, fp8), lane_rows, quarter = job, thread.own_rows(), thread.index() & 3
    starts = range(0, tiles * TILE, TILE)
    rows = ([_read_row(partial(read, start + row), fp8) for row in lane_rows] for start in starts)
    keys, scales = zip(*(_to_operand(pair, fp8) for pair in rows), strict=True)
    row, *scale = (jnp.where(quarter & 1 == 0, even, odd) for even, odd in (lane_rows, *scales))
    second = quarter >> 1
    factor = jnp.where(second == 0, scale[0], scale[-1]) / 2

    def store(sums: list[Array], query: Scalar, column: Array) -> None:
        value = _reduce_scatter(sums[0], sums[-1], 2) * factor
        valid = (second < len(sums)) & (column < end)
        thread.store(out, share.first + query, column, value=value, when=valid)

    if tiles == 2:
        sums = [_score_pair(tile, staged, 0, 1, heads)[0] for tile in keys]
        store(sums, 0, first + second * TILE + row)
        return

    @pl.loop(0, share.run >> 1)
    def _(pair: Array) -> None:
        store(_score_pair(keys[0], staged, pair, 2, heads), 2 * pair + second, first + row)

    @pl.when(share.run & 1 == 1)
    def _() -> None:
        store(_score_pair(keys[0], staged, share.run >> 1, 1, heads), share.run - 1, first + row)


@supports(index_head_size=[WIDTH], index_head_count=multiples(8, 64), candidate_block_size=[8])
@jax.jit(static_argnames="block_size")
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
    """Returns each query's float32 score of each key: the heads' sum of weight * relu(q . k)."""
    tokens, heads, _ = queries.shape
    fp8 = keys.format == Fp8Rows(WIDTH, group=WIDTH)
    if not fp8 and not (isinstance(keys.format, Fp4Rows) and keys.format.width == WIDTH):
        raise ValueError(f"The kernel does not take keys in {keys.format}.")
    columns = keys.capacity if blocks is None else blocks.shape[1] * block_size
    few = tokens <= FEW_QUERIES
    in_runs = not few and blocks is None
    pair_heads = -(-heads * (2 if in_runs else 1) // TILE) * TILE
    pairs, tiles = (RUN_HEADS // pair_heads, 1) if in_runs else (1, 2)
    stage_keys = tiles * TILE
    iterations = -(-columns // stage_keys)
    groups, resident = (1, 2) if tokens <= SMALL_BLOCK_QUERIES else (4, 1)
    if few:
        grid = 1, min(resident * MULTIPROCESSORS, tokens * (iterations + 1))
    else:
        grid = tokens, max(1, min(iterations // groups, WAVES * MULTIPROCESSORS // tokens))

    def kernel(block: Array, copy: Array, *refs: Any) -> None:
        queries, head_weights, pool, pages, slots, counts, blocks, out, staged, rings = refs
        group, layer = lax.axis_index("group"), thread.read(pages.layer, 0)
        if few:
            share = by_count(copy, grid[1], slots, counts, stage_keys)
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
            stages = divide_up(divide_up(share.visible, stage_keys), share.among * groups)
            group_keys = stages * stage_keys
            start = (group * share.among + share.number) * group_keys
            end, ring = jnp.minimum(start + group_keys, share.visible), rings.at[group]
            stream = KeyStream(pool, layer, pages, blocks, block_size, share, start, end, ring)
            stream.visit(stage_queries, partial(_score_keys, job=job, tiles=tiles, out=out))

    staged_heads = tile_buffer((pairs, pair_heads, WIDTH), jnp.float8_e4m3fn)
    rings = plgpu.SMEM((groups, STAGES, stage_keys, keys.format.words), jnp.uint32)
    return launch(
        "index_scores",
        kernel,
        *(queries, head_weights, keys.pool, Pages.of(keys), slot, count, blocks),
        grid=grid,
        groups=groups,
        out=[like((tokens, columns), jnp.float32)],
        scratch=[Staged(staged_heads, plgpu.SMEM((pairs, pair_heads), jnp.float32)), rings],
    )[0]
