"""Runs the routed experts as two grouped products on `hopper.matmul`.

The (token, expert) pairs are grouped into tiles of one expert each. Small kernels, with a thread
for each eight values, scatter the rows into the tiles, apply SwiGLU and the routing weights between
the products, and sum each token's outputs. Only the experts that some token chose are read. A row's
position in its tile varies from run to run, but its result does not, since a product never mixes
tokens. Up to eight tokens do not wait to be grouped: the first product multiplies them all by every
expert that any of them chose.

Inputs are rounded to FP8 where the publisher's are. A weight that `is_w4a8` multiplies them in FP8,
and any other in bfloat16.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.experts import reference
from pallas_kernels.experts.gpu_grouping import ExpertSet, Grouping, InSlots, group_rows
from pallas_kernels.formats.activations import Operand, plain
from pallas_kernels.formats.numbers import ACTIVATION_GROUP
from pallas_kernels.formats.weights import TILE_IN, TILE_OUT, Index, Tiled
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.codes import load_floats, quantize_fp8, round_bf16, through_fp8, to_bf16
from pallas_kernels.hopper.launch import launch, like
from pallas_kernels.hopper.matmul import FEWEST_TOKENS, Schedule, Tiles, matmul, step_count
from pallas_kernels.hopper.matmul_fp4 import Fp4Weights
from pallas_kernels.hopper.matmul_tiling import choose_tiles, token_tile, warn_of_fallback
from pallas_kernels.hopper.matmul_widening import TiledWeights
from pallas_kernels.hopper.rowwise import Place, codes_and_scales, run_blocks, run_index, store_fp8
from pallas_kernels.hopper.thread import MULTIPROCESSORS, Ref, Vector
from pallas_kernels.linear import gpu as linear
from pallas_kernels.ops import multiples, supports
from pallas_kernels.swiglu.gpu import activate_run

Inputs = Sequence[Array]  # a product's rows in bfloat16, or their FP8 codes and scales
# A wider tile converts W4A8 weights less often, which repays its padding if experts are this busy.
WIDE_TOKENS, BUSY_ROWS = 160, 384


def _inputs_like(rows: int, weight: Tiled) -> list[jax.ShapeDtypeStruct]:
    width = weight.shape[-1]
    return codes_and_scales(rows, width) if weight.is_w4a8 else [like((rows, width), jnp.bfloat16)]


def _input_storer(out: Sequence[Ref], run: Vector, weight: Tiled) -> Callable[[Place], None]:
    """Rounds a run as the weight's product reads it. Returns a function that stores it."""
    if weight.is_w4a8:
        return partial(store_fp8, out, quantize_fp8(run, ACTIVATION_GROUP))
    rounded = to_bf16(through_fp8(run, weight.input_group))
    return lambda to: thread.store(out[0], to.row, to.column, value=rounded, when=to.real)


def _scatter(x: Array, grouping: Grouping, weight: Tiled) -> Inputs:
    """Copies each token to its row in the tile of each of its experts."""

    def kernel(block: Array, x: Ref, row_of: Ref, *out: Ref) -> None:
        token, column, real = run_index(block, *x.shape)
        targets = [thread.read(row_of, token, i) for i in range(row_of.shape[1])]
        store = _input_storer(out, load_floats(x, token, column), weight)
        for row in targets:
            store(Place(row, column, real & (row >= 0)))

    out = _inputs_like(grouping.rows, weight)
    return launch("scatter_rows", kernel, x, grouping.row_of, grid=run_blocks(*x.shape), out=out)


def _one_tile(x: Operand, weight: Tiled) -> Inputs:
    """Pads a few tokens to the one tile that all their experts read."""
    rows, *scales = linear.as_fp8(x) if weight.is_w4a8 else [plain(x)]
    rows = jnp.pad(rows, ((0, FEWEST_TOKENS - len(rows)), (0, 0)))
    if weight.input_group and not scales:
        rows = linear.through_fp8(rows, weight.input_group)
    return rows, *scales


def _activate(
    projected: Array, chosen: Array, routing: Array, grouping: Grouping, down: Tiled, limit: float
) -> Inputs:
    """Applies SwiGLU and the routing weights, and writes the second product's grouped inputs."""
    (tokens, k), shape = chosen.shape, (chosen.size, projected.shape[1] // 2)

    def kernel(block: Array, *refs: Ref) -> None:
        projected, chosen, routing, row_of, *out = refs
        pair, column, real = run_index(block, *shape)
        source = row = thread.read(row_of, pair)
        if tokens <= FEWEST_TOKENS:
            tile = ExpertSet.read(chosen, grouping.experts).rank(thread.read(chosen, pair))
            source = tile * FEWEST_TOKENS + thread.divide(pair, k)[0]
        run = activate_run(projected, jnp.maximum(source, 0), column, limit)
        run = round_bf16(thread.read(routing, pair) * run)
        _input_storer(out, run, down)(Place(row, column, real & (row >= 0)))

    by_pair = chosen.ravel(), routing.ravel(), grouping.row_of.ravel()
    grid, out = run_blocks(*shape), _inputs_like(grouping.rows, down)
    return launch("activate_rows", kernel, projected, *by_pair, grid=grid, out=out)


@supports(hidden_size=multiples(8))
def add_expert_outputs(outputs: Array, row_of: Array, shared: Array | None) -> Array:
    """Sums each token's expert outputs, and any `shared`."""
    shape = len(row_of), outputs.shape[1]

    def kernel(block: Array, outputs: Ref, row_of: Ref, shared: Ref, out: Ref) -> None:
        token, column, real = run_index(block, *shape)
        sources = [thread.read(row_of, token, i) for i in range(row_of.shape[1])]
        runs = [thread.load(outputs, row, column, n=8, when=row >= 0) for row in sources]
        first, *rest = (run.astype(jnp.float32) for run in runs)
        total = sum(rest, first)
        if shared is not None:
            total += load_floats(shared, token, column)
        thread.store(out, token, column, value=to_bf16(total), when=real)

    grid, out = run_blocks(*shape), [like(shape, outputs.dtype)]
    return launch("combine_rows", kernel, outputs, row_of, shared, grid=grid, out=out)[0]


def _tile_tokens(weight: Tiled, tokens: int, mean_rows: float) -> int:
    """Returns how many rows a tile should have, if an expert has `mean_rows` on average."""
    _, _, rows, columns = weight.shape
    if weight.is_w4a8 and math.gcd(rows, columns) % (4 * TILE_OUT) == 0 and mean_rows >= BUSY_ROWS:
        return WIDE_TOKENS
    # Most experts should fit one tile, so that their weights are read once.
    return token_tile(min(tokens, math.ceil(mean_rows + 2 * mean_rows**0.5)))


def _depth(weights: TiledWeights) -> int:
    """Returns `Tiles.depth`: how many steps of 128 input channels a pipeline stage holds.

    It aims at 16 KB for each slab of 64 weight rows. More, smaller stages are slower.
    """
    return math.gcd(16 // weights.weight.bits, step_count(weights))


def _tiles_for_few(weights: TiledWeights, tokens: int, k: int) -> Tiles:
    """Returns the tiles that spread one token's slabs most evenly over the GPU.

    With so few experts the product is bound by converting the weights, not by reading them.
    """
    slabs, depth = weights.rows // TILE_OUT, _depth(weights)

    def busiest(tiles: Tiles) -> int:
        at_once = tiles.consumers * tiles.blocks
        return -(-k * slabs // (at_once * MULTIPROCESSORS)) * at_once

    single = Tiles(tokens, depth=depth, blocks=3)
    paired = Tiles(tokens, consumers=2, depth=depth, blocks=2)
    return single if slabs % 2 else min(single, paired, key=busiest)


def _tiles(weights: TiledWeights, grouping: Grouping) -> Tiles:
    (tokens, k), tile, depth = grouping.row_of.shape, grouping.tile, _depth(weights)
    if tokens <= FEWEST_TOKENS:
        return _tiles_for_few(weights, tile, k)
    if weights.rows % (4 * TILE_OUT) == 0:
        if tile == 2 * FEWEST_TOKENS:
            # The inputs take as many bytes as half a slab of FP4, so four slabs share them.
            return Tiles(tile, consumers=4, depth=depth)
        if weights.weight.is_w4a8 and tile > FEWEST_TOKENS:
            # A warpgroup stalls on each `wgmma`, so use as many warpgroups as the registers allow.
            consumers = 2 if tile >= 128 else 4
            return Tiles(tile, consumers, depth=1 if tile == 64 else math.gcd(depth, 2))
    return choose_tiles(tile, min(tokens * k, grouping.experts), weights, jnp.bfloat16)


def _multiply(
    name: str, inputs: Inputs, weight: Tiled, layer: Index, grouping: Grouping, slots: Array | None
) -> Array:
    (rows, *scales), schedule, weights = inputs, grouping.schedule, TiledWeights(weight)
    if weight.is_w4a8:
        weights = Fp4Weights(weight, *scales, one_tile=len(rows) == grouping.tile)
    if slots is not None:
        operands = schedule.operand, slots
        schedule = Schedule(schedule.most_tiles, operands, partial(InSlots.read, schedule.read))
    return matmul(name, rows, weights, layer, _tiles(weights, grouping), jnp.bfloat16, schedule)


def gate_and_up(
    x: Operand,
    chosen: Array,
    weight: Tiled,
    layer: Index,
    slots: Array | None = None,
    devices: int = 1,
) -> tuple[Array, Grouping]:
    """Returns the first product [rows, 2F], and the grouping for the second."""
    count = weight.shape[1] if slots is None else len(slots)
    tile = _tile_tokens(weight, len(chosen), chosen.size / (count * devices))
    grouping = group_rows(chosen, count, tile)
    if len(chosen) > FEWEST_TOKENS:
        rows, first = _scatter(plain(x), grouping, weight), grouping
    else:
        rows = _one_tile(x, weight)
        as_set = partial(ExpertSet.read, experts=count)
        schedule = Schedule(min(chosen.size, count), chosen.ravel(), as_set)
        first = grouping._replace(schedule=schedule)
    return _multiply("experts_up", rows, weight, layer, first, slots), grouping


@supports(expert_count=range(1024 + 1))
@jax.jit(static_argnames="limit")
def experts(
    x: Operand,
    chosen: Array,
    weights: Array,
    shared: Array | None,
    gate_up: Tiled,
    down: Tiled,
    layer: Index,
    *,
    limit: float,
    slots: Array | None = None,
) -> Array:
    """Sums the weighted outputs of each token's top-k experts, plus any `shared`."""
    operands = x, chosen, weights, gate_up, down, layer
    if not _takes(gate_up, down):
        return reference.experts(*operands[:3], shared, *operands[3:], limit=limit, slots=slots)
    return add_expert_outputs(*_two_products(*operands, limit, slots), shared)


@supports(expert_count=range(1024 + 1))
@jax.jit(static_argnames=("limit", "devices"))
def expert_outputs(
    x: Operand,
    chosen: Array,
    weights: Array,
    gate_up: Tiled,
    down: Tiled,
    layer: Index,
    *,
    limit: float,
    slots: Array | None = None,
    devices: int = 1,
) -> tuple[Array, Array]:
    """Returns the weighted outputs [rows, D] in their tiles, and each choice's row [T, k]."""
    operands = x, chosen, weights, gate_up, down, layer
    if not _takes(gate_up, down):
        return reference.expert_outputs(*operands, limit=limit, slots=slots)
    return _two_products(*operands, limit, slots, devices)


def _takes(*weights: Tiled) -> bool:
    """Says whether the kernels support these weights, and warns if they do not."""
    for weight in weights:
        if not TiledWeights.takes(weight) or weight.shape[-1] % TILE_IN:
            warn_of_fallback("experts", weight)
            return False
    return True


def _two_products(
    x: Operand,
    chosen: Array,
    weights: Array,
    gate_up: Tiled,
    down: Tiled,
    layer: Index,
    limit: float,
    slots: Array | None,
    devices: int = 1,
) -> tuple[Array, Array]:
    projected, grouping = gate_and_up(x, chosen, gate_up, layer, slots, devices)
    hidden = _activate(projected, chosen, weights, grouping, down, limit)
    return _multiply("experts_down", hidden, down, layer, grouping, slots), grouping.row_of
