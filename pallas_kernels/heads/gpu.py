"""Normalises and rotates heads, and writes keys and values straight to where they are kept.

A thread takes a run from each half of one head, and so holds both channels of its pairs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.formats.rows import Bf16Rows, PagedRows
from pallas_kernels.formats.weights import Index
from pallas_kernels.heads import reference
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.codes import RUN, load_floats, round_bf16, to_bf16
from pallas_kernels.hopper.collectives import across_lanes, fold, inverse_rms
from pallas_kernels.hopper.launch import launch, like, scalar
from pallas_kernels.hopper.paging import Pages
from pallas_kernels.hopper.rowwise import rotate_pairs, run_blocks, run_index
from pallas_kernels.hopper.thread import Ref, Vector
from pallas_kernels.ops import Ops, supports

SIZES = {"grouped_head_size": [64, 128, 256]}

# Given a token, returns a function that stores a run at a channel of its row, if a condition holds.
RowWriter = Callable[[Array], Callable[[Array, Vector, Array], None]]


def _prepare(
    block: Array, inputs: tuple[Ref, ...], queries: Ref, row_writer: RowWriter, eps: float
) -> None:
    """Runs one block of either kernel. `inputs` are the operands of `prepare_heads`."""
    qkv, gains, cos_sin, layer = inputs
    tokens, kv_heads, members, size = qkv.shape
    row, column, real = run_index(block, tokens * kv_heads * members, size // 2)
    row, member = thread.divide(row, members)
    (token, kv_head), group = thread.divide(row, kv_heads), members - 2
    columns, write_row = (column, column + size // 2), row_writer(token)
    halves = stored = [load_floats(qkv, token, kv_head, member, at) for at in columns]
    angles = thread.read_run(cos_sin, token, 2 * column, n=2 * RUN)
    if gains is not None:
        which = thread.read(layer, 0), jnp.int32(member >= group)
        squares = across_lanes(fold([fold(run * run) for run in halves]), size // (2 * RUN))
        factor, runs = inverse_rms(squares, size, eps), zip(halves, columns, strict=True)
        halves = [round_bf16(load_floats(gains, *which, at) * (run * factor)) for run, at in runs]
    pairs = zip(*map(thread.split, halves), strict=True)
    rotated = rotate_pairs([value for pair in pairs for value in pair], angles)
    for half, at in enumerate(columns):
        run = to_bf16(thread.join(rotated[half::2]))
        head = kv_head * group + member
        thread.store(queries, token, head, at, value=run, when=real & (member < group))
        key = 2 * kv_head * size + at
        write_row(key, run, real & (member == group))
        write_row(key + size, to_bf16(stored[half]), real & (member > group))


def _launch(name: str, kernel: Any, inputs: tuple[Any, ...], *more: Any, out: list[Any]) -> Any:
    """Launches a kernel whose outputs are the queries, and then any in `out`."""
    tokens, kv_heads, members, size = inputs[0].shape
    queries = like((tokens, kv_heads * (members - 2), size), jnp.bfloat16)
    grid = run_blocks(tokens * kv_heads * members, size // 2)
    return launch(name, kernel, inputs, *more, grid=grid, out=[queries, *out])


@supports(**SIZES)
@jax.jit(static_argnames="eps")
def prepare_heads(
    qkv: Array, gains: Array | None, cos_sin: Array, layer: Index, *, eps: float
) -> tuple[Array, Array]:
    """Returns the queries [T, H, d] and the rows to cache [T, KV heads * 2 * d]."""

    def kernel(block: Array, inputs: tuple[Ref, ...], queries: Ref, rows: Ref) -> None:
        def write(token: Array, channel: Array, run: Vector, when: Array) -> None:
            thread.store(rows, token, channel, value=run, when=when)

        _prepare(block, inputs, queries, lambda token: partial(write, token), eps)

    rows = like((len(qkv), qkv.shape[1] * 2 * qkv.shape[3]), qkv.dtype)
    return _launch("prepare_heads", kernel, (qkv, gains, cos_sin, scalar(layer)), out=[rows])


@supports(**SIZES)
@jax.jit(static_argnames=("ops", "eps"))
def store_heads(
    ops: Ops,
    qkv: Array,
    gains: Array | None,
    cos_sin: Array,
    layer: Index,
    rows: PagedRows,
    slot: Array,
    index: Array,
    *,
    eps: float,
) -> tuple[Array, Array]:
    """Returns the bits that the kernels of `prepare_heads` and `store_rows` give in turn."""
    if not isinstance(rows.format, Bf16Rows):
        return reference.store_heads(ops, qkv, gains, cos_sin, layer, rows, slot, index, eps=eps)
    pool = jax.new_ref(rows.pool)

    def kernel(block: Array, inputs: tuple[Ref, ...], *refs: Ref) -> None:
        pages, slots, indices, queries = refs

        def row_writer(token: Array) -> Callable[[Array, Vector, Array], None]:
            index = thread.read(indices, token)
            address = pages.find(pool, thread.read(slots, token), index, index >= 0)
            return lambda channel, run, when: thread.store(
                pool, *address, channel >> 1, value=run, when=when & (index >= 0)
            )

        _prepare(block, inputs, queries, row_writer, eps)

    inputs = qkv, gains, cos_sin, scalar(layer)
    (queries,) = _launch("store_heads", kernel, inputs, Pages.of(rows), slot, index, out=[])
    return queries, jax.freeze(pool)
