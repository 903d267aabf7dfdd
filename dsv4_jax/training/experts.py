"""Runs routed experts in a differentiable form, a tile of one expert's rows at a time.

The experts' masters are most of a model. So they pass through the op whole, and its backward pass
adds each tile's gradient straight to theirs.
"""

import math
from collections.abc import Callable
from functools import partial
from operator import itemgetter

import jax
import jax.numpy as jnp
from jax import Array, lax

from dsv4_jax.parallel.collectives import Axes, gather, rank
from dsv4_jax.training.gradients import Lent, straight_through, sum_tiles, trainable
from dsv4_jax.training.products import Product
from pallas_kernels.expert_bank.reference import Matrices
from pallas_kernels.formats.numbers import widen
from pallas_kernels.formats.weights import Grouped, Index
from pallas_kernels.swiglu.reference import activate

EXPERT_TILE = 1024  # the most rows in a tile

ExpertMasters = Matrices | None  # float32 [layers, experts, out, in], or None if they are frozen


def experts(
    product: Product,
    kernel: Callable[..., Array] | None,  # the engine's op, if it is quicker than the tiles
    axes: Axes,  # over which the experts are shared out
    masters: ExpertMasters,
    master_layer: Index,
    x: Array,  # from here on, the arguments are those of `Ops.experts`
    chosen: Array,
    weights: Array,
    shared: Array | None,
    gate_up: Grouped,
    down: Grouped,
    layer: Index,
    *,
    limit: float,
) -> tuple[Array, ExpertMasters]:
    """Runs this device's experts on all devices' rows. A gradient's sums may have any order."""
    (x, chosen, weights), held = gather((x, chosen, weights), axes), down.shape[1]
    chosen -= rank(axes) * held
    chosen = jnp.where((chosen >= 0) & (chosen < held), chosen, -1)
    expert, pair, tiles = _in_tiles(chosen.ravel(), held)
    tables = [x, weights.ravel(), jax.tree.map(itemgetter(layer), (gate_up, down))]
    indices = [pair // chosen.shape[1], pair, expert]
    lent = Lent(masters, (jnp.full_like(expert, master_layer), expert))
    routed, masters = sum_tiles(partial(_run_expert, product, limit), lent, tables, indices, tiles)
    if kernel:  # then the tiles run only for the gradient
        operands = lax.stop_gradient((x.astype(jnp.bfloat16), chosen, weights, None, gate_up, down))
        routed = straight_through(routed, widen(kernel(*operands, layer, limit=limit)))
    routed = lax.psum_scatter(routed, axes, tiled=True) if axes else routed
    return routed if shared is None else routed + shared, masters


def _in_tiles(chosen: Array, experts: int) -> tuple[Array, Array, Array]:
    """Groups (token, expert) pairs into tiles of one expert each.

    `chosen` has each pair's expert, or -1. Returns each tile's expert, its pairs [most tiles,
    rows], and how many tiles are in use. A pair past the last is padding.
    """
    pairs = len(chosen)
    rows = min(math.ceil(1.25 * pairs / experts), EXPERT_TILE)  # most experts then fit one tile
    chosen = jnp.where(chosen < 0, experts, chosen)
    sizes = jnp.bincount(chosen, length=experts + 1)[:experts]
    tiles = -(-sizes // rows)
    number = jnp.arange(pairs // rows + experts)
    expert = (number[:, None] >= tiles.cumsum()).sum(1, dtype=jnp.int32)
    offset = (number - (tiles.cumsum() - tiles)[expert])[:, None] * rows + jnp.arange(rows)
    pair = jnp.argsort(chosen)[(sizes.cumsum() - sizes)[expert, None] + offset]
    return expert, jnp.where(offset < sizes[expert, None], pair, pairs), tiles.sum()


def _run_expert(
    product: Product,
    limit: float,
    masters: ExpertMasters,
    x: Array,
    weights: Array,
    packed: Matrices,
) -> Array:
    gate_up, down = (matrix.expand() for matrix in trainable(masters, packed))
    gate, up = jnp.split(product("ti,oi->to", x, gate_up), 2, axis=1)
    return product("ti,oi->to", weights[:, None] * activate(gate, up, limit), down)
