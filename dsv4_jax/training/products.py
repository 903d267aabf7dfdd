"""Defines the backward pass's matrix products, in float32 or on bfloat16 operands."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.formats.weights import Dense, Grouped, Index

# Multiplies two float32 arrays as `jnp.einsum` does. Every axis is in two of the three subscripts.
Product = Callable[[str, Array, Array], Array]

float32_product: Product = partial(jnp.einsum, precision=lax.Precision.HIGHEST)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def bfloat16_product(subscripts: str, x: Array, y: Array) -> Array:
    """Rounds the operands to bfloat16 and sums in float32, in the gradient's two products too.

    Asking XLA only for that precision would leave the operands in float32 in memory.
    """
    return _forward(subscripts, x, y)[0]


def _forward(subscripts: str, x: Array, y: Array) -> tuple[Array, tuple[Array, Array]]:
    operands = x.astype(jnp.bfloat16), y.astype(jnp.bfloat16)
    return _multiply(subscripts, *operands), operands


def _backward(subscripts: str, operands: tuple[Array, Array], slope: Array) -> tuple[Array, Array]:
    (x, y), (left, right, result) = operands, subscripts.replace("->", ",").split(",")
    slope = slope.astype(jnp.bfloat16)
    by_x = _multiply(f"{result},{right}->{left}", slope, y)
    return by_x, _multiply(f"{result},{left}->{right}", slope, x)


bfloat16_product.defvjp(_forward, _backward)

_multiply = partial(jnp.einsum, precision=lax.Precision.DEFAULT, preferred_element_type=jnp.float32)


def linear(product: Product, x: Array, weight: Dense, layer: Index, **_: object) -> Array:
    return product("ti,oi->to", x, weight.expand(layer))


def grouped_linear(product: Product, x: Array, weight: Grouped, layer: Index, **_: object) -> Array:
    groups = x.reshape(len(x), weight.shape[1], -1)
    return product("tgi,goi->tgo", groups, weight.expand(layer)).reshape(len(x), -1)
