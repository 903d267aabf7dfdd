"""Products of a single warp. Their registers are laid out as each warp's part of a `wgmma`."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from pallas_kernels.hopper import thread
from pallas_kernels.hopper.launch import swizzled
from pallas_kernels.hopper.thread import WARP, Ref

EIGHT = 8  # tokens in a product


def multiply_add(total: Sequence[Array], rows: Sequence[Array], x: Sequence[Array]) -> list[Array]:
    """float32 [16, 8] + bfloat16 [16, 16] @ [16, 8]. A lane holds 4, 4 and 2 words of them."""
    code = """mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32
        {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"""
    return thread.ptx(code, *rows, *x, *total, returns=[jnp.float32] * 4)


def add_products(total: list[Array], rows: list[Array], x: list[list[Array]]) -> list[Array]:
    """[16, T] + [16, 64] @ the result of `load_tokens`. Any further tokens keep their sums."""
    eights = [total[i : i + 4] for i in range(0, len(total), 4)]
    for i in range(4):
        for eight, words in enumerate(x):
            operands = rows[4 * i : 4 * i + 4], words[2 * i : 2 * i + 2]
            eights[eight] = multiply_add(eights[eight], *operands)
    return [value for eight in eights for value in eight]


def load_tokens(x: Ref, slot: Array, tokens: int, column: int) -> list[list[Array]]:
    """64 columns of the first `tokens` in a tile buffer [slots, T, columns], eight at a time."""
    (_, held, columns), (piece, token) = x.shape, thread.divide(thread.index() & (WARP - 1), EIGHT)
    start = thread.shared_address(x, swizzled(x.dtype)) + slot * (2 * held * columns) + token * 128
    addresses = [start + ((first + piece) ^ token) * 16 for first in (0, 4)]

    def load(offset: int) -> list[Array]:
        code = f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{$0, $1, $2, $3}}, [$4 + {offset}];"
        return [word for at in addresses for word in thread.ptx(code, at, returns=[jnp.uint32] * 4)]

    return [load(2 * (first * columns + EIGHT * column)) for first in range(0, tokens, EIGHT)]
