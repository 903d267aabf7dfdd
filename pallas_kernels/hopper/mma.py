"""Multiplies within one warp by `mma`, in the register layout of a warp's part of a `wgmma`."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from pallas_kernels.hopper import thread
from pallas_kernels.hopper.launch import swizzled
from pallas_kernels.hopper.thread import WARP, Ref

EIGHT = 8  # tokens in one `mma`


def multiply_add(total: Sequence[Array], rows: Sequence[Array], x: Sequence[Array]) -> list[Array]:
    """Returns float32 `total` [16, 8] + bfloat16 `rows` [16, 16] @ `x` [16, 8].

    A lane holds 4 words of `total`, 4 of `rows` and 2 of `x`.
    """
    code = """mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32
        {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"""
    return thread.ptx(code, *rows, *x, *total, returns=[jnp.float32] * 4)


def add_products(total: list[Array], rows: list[Array], x: list[list[Array]]) -> list[Array]:
    """Returns `total` [16, T] + `rows` [16, 64] @ `x`, which comes from `load_tokens`.

    If `x` has fewer than T tokens, the others keep their sums.
    """
    fragments = [total[i : i + 4] for i in range(0, len(total), 4)]
    for i in range(4):
        for j, words in enumerate(x):
            operands = rows[4 * i : 4 * i + 4], words[2 * i : 2 * i + 2]
            fragments[j] = multiply_add(fragments[j], *operands)
    return [value for j in fragments for value in j]


def load_tokens(x: Ref, slot: Array, tokens: int, column: int) -> list[list[Array]]:
    """Loads 64 columns of the first `tokens` tokens of `x`, as a fragment for each eight tokens.

    `x` is a tile buffer [stages, T, columns], and `slot` is the stage's index.
    """
    (_, rows, columns), (piece, token) = x.shape, thread.divide(thread.index() & (WARP - 1), EIGHT)
    start = thread.shared_address(x, swizzled(x.dtype)) + slot * (2 * rows * columns) + token * 128
    addresses = [start + ((first + piece) ^ token) * 16 for first in (0, 4)]

    def load(offset: int) -> list[Array]:
        code = f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{$0, $1, $2, $3}}, [$4 + {offset}];"
        fours = (thread.ptx(code, address, returns=[jnp.uint32] * 4) for address in addresses)
        return [word for four in fours for word in four]

    return [load(2 * (first * columns + EIGHT * column)) for first in range(0, tokens, EIGHT)]
