"""Turns the sums of `gpu_project` into each token's read weights, write weights and mixing.

Sixteen lanes take a token, one for each element of its mixing matrix. The Sinkhorn rounds are a
long serial chain, so this is bound by latency.
"""

import operator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.formats.weights import Index
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.collectives import across_lanes, fold, from_lane, inverse_rms, reciprocal
from pallas_kernels.hopper.launch import launch, like, scalar
from pallas_kernels.hopper.thread import GROUP, Ref, Scalar
from pallas_kernels.hyper_connection.gpu_project import FIRST_DOT, PIECE, SQUARES, STREAMS

LANES = STREAMS * STREAMS  # that share a token
READ, WRITE, MIX = range(3)  # the kinds of logit, in the order of their scales and rows


class Projected(NamedTuple):
    """Holds what a token's stream weights are made from: arrays outside a kernel, refs inside."""

    sums: Any  # of `project`
    scale: Any
    base: Any

    def logit(
        self, layer: Array, token: Array, kind: int, index: Array, lanes: int, norm_eps: float
    ) -> Array:
        """Returns the `index`th logit of one kind.

        `lanes` lanes, four apart, must ask for the same logit, and they share the work of summing.
        """
        pieces, first = self.sums.shape[1], (thread.index() >> 2) & (lanes - 1)
        row = kind * STREAMS + index

        def total(column: Scalar) -> Array:
            lane_pieces = [first + start for start in range(0, pieces, lanes)]
            parts = [thread.read(self.sums, token, p, column, when=p < pieces) for p in lane_pieces]
            return across_lanes(fold(parts), lanes, apart=STREAMS)

        factor = inverse_rms(total(SQUARES), STREAMS * PIECE * pieces, norm_eps)
        scale, base = thread.read(self.scale, layer, kind), thread.read(self.base, layer, row)
        return scale * (total(FIRST_DOT + row) * factor) + base


def sigmoid(x: Array) -> Array:
    return reciprocal(1 + jnp.exp(-x))


def _sinkhorn(logit: Array, rounds: int, eps: float) -> Array:
    """Runs Sinkhorn normalisation on a matrix that 16 neighbouring lanes hold, row after row."""
    exps = jnp.exp(logit - across_lanes(logit, STREAMS, jnp.maximum))
    x = exps * reciprocal(across_lanes(exps, STREAMS)) + eps
    x *= reciprocal(across_lanes(x, STREAMS, apart=STREAMS) + eps)

    def normalize_and_transpose(rows: list[list[Array]]) -> list[list[Array]]:
        factors = [reciprocal(fold(row) + eps) for row in rows]
        return [[*map(operator.mul, column, factors)] for column in zip(*rows, strict=True)]

    # Every lane repeats the other rounds on the whole matrix, which is quicker than shuffling.
    first_lane, element = thread.index() & -LANES, thread.index() & (LANES - 1)
    whole = [from_lane(x, first_lane + i) for i in range(LANES)]
    rows = [whole[start : start + STREAMS] for start in range(0, LANES, STREAMS)]
    turn = normalize_and_transpose
    rows = lax.fori_loop(1, rounds, lambda _, rows: turn(turn(rows)), rows)
    for i, value in enumerate(value for row in rows for value in row):
        x = jnp.where(element == i, value, x)
    return x


def weighing_blocks(tokens: int) -> int:
    """Returns how many blocks must call `weigh_tokens`."""
    return -(-tokens * LANES // GROUP)


def weigh_tokens(
    block: Array,
    projected: Projected,
    layer: Ref,
    weights: Ref | None,
    mixing: Ref,
    *,
    rounds: int,
    eps: float,
    norm_eps: float,
) -> None:
    """Stores eight tokens' `mixing` and any read `weights`, from a block's first warpgroup."""
    tokens = mixing.shape[0]
    index, element = thread.divide(block * GROUP + thread.index(), LANES)
    token, (source, target) = jnp.minimum(index, tokens - 1), thread.divide(element, STREAMS)
    logit = partial(projected.logit, thread.read(layer, 0), token, norm_eps=norm_eps)
    read, write = (logit(kind, target, lanes=STREAMS) for kind in (READ, WRITE))
    mix, first_row = logit(MIX, element, lanes=1), (index < tokens) & (source == 0)
    if weights is not None:
        thread.store(weights, token, target, value=sigmoid(read) + eps, when=first_row)
    thread.store(mixing, token, 0, target, value=2 * sigmoid(write), when=first_row)
    mix = _sinkhorn(mix, rounds, eps)
    thread.store(mixing, token, 1 + source, target, value=mix, when=index < tokens)


def mixing_like(tokens: int) -> jax.ShapeDtypeStruct:
    return like((tokens, 1 + STREAMS, STREAMS), jnp.float32)


@jax.jit(static_argnames=("rounds", "eps", "norm_eps"))
def weigh(projected: Projected, layer: Index, **constants: Any) -> tuple[Array, Array]:
    """Returns the read weights [T, n] and `mixing` [T, 1 + n, n], from a kernel of their own."""
    tokens, kernel = len(projected.sums), partial(weigh_tokens, **constants)
    grid, out = (weighing_blocks(tokens),), [like((tokens, STREAMS), jnp.float32)]
    out.append(mixing_like(tokens))
    return launch("sinkhorn", kernel, projected, scalar(layer), grid=grid, out=out)
