"""Provides barriers, shuffles, and reductions and scans across threads in one fixed order."""

import operator
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.hopper import thread
from pallas_kernels.hopper.thread import GROUP, WARP, Ref, Scalar, Vector

Combine = Callable[[Array, Array], Array]


def sync_block() -> None:
    thread.ptx("bar.sync 0;")


def sync_group() -> None:
    """Synchronises this warpgroup, on the hardware barrier that Pallas uses for it."""
    thread.ptx(f"bar.sync $0, {GROUP};", thread.divide(thread.index(), GROUP)[0] + 1)


def sync_warp() -> None:
    thread.ptx("bar.warp.sync -1;")


def proxy_fence() -> None:
    """Orders this thread's loads and stores of shared memory before copies and `wgmma`.

    A barrier alone does not: it can be passed while a load is still queued.
    """
    thread.ptx("fence.proxy.async.shared::cta;")


def scheduling_fence() -> None:
    """Keeps the compiler from moving earlier loads down past this point.

    It emits a profiler event, across which `ptxas` moves nothing.
    """
    thread.ptx("pmevent 0;")


def finish_first(x: Array) -> Array:
    """Returns x, and makes the compiler compute it before whatever follows."""
    x = lax.optimization_barrier(x)
    scheduling_fence()
    return x


def exchange(x: Array, distance: int) -> Array:
    """Returns the x of the lane whose index is this lane's XOR `distance`."""
    return thread.ptx(f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;", x, returns=[x.dtype])[0]


def from_lane(x: Array, lane: Scalar) -> Array:
    """Returns the x of lane `lane` modulo 32."""
    return thread.ptx("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", x, lane, returns=[x.dtype])[0]


def fold(values: Vector | Sequence[Array], combine: Combine = operator.add) -> Array:
    """Reduces one thread's values, pairwise."""
    level = list(values) if isinstance(values, Sequence) else thread.split(values)
    while len(level) > 1:
        level = [*map(combine, level[0::2], level[1::2]), *level[len(level) & ~1 :]]
    return level[0]


def across_lanes(x: Array, lanes: int, combine: Combine = operator.add, apart: int = 1) -> Array:
    """All-reduces x over each set of `lanes` lanes, whose indices are `apart` apart."""
    for step in range(lanes.bit_length() - 1):
        x = combine(x, exchange(x, apart << step))
    return x


def across_warp(x: Array, op: str) -> Array:
    """All-reduces int32 x over the warp by "add", "min", "max" or "or", in one instruction."""
    kind = "b32" if op == "or" else "s32"
    return thread.ptx(f"redux.sync.{op}.{kind} $0, $1, -1;", x, returns=[jnp.int32])[0]


def _warp_totals(total: Array, scratch: Ref, threads: int) -> Array:
    """Publishes each warp's `total`, taken from its last lane; lane w gets that of warp w."""
    warp, lane = thread.divide(thread.index(), WARP)
    thread.store(scratch, warp, value=total, when=lane == WARP - 1)
    sync_block()
    return thread.read(scratch, lane, when=lane < threads // WARP)


def block_sum(x: Array, scratch: Ref, threads: int) -> Array:
    """Sums x over the block. `scratch` [32] is in use until the next barrier."""
    return across_lanes(_warp_totals(across_lanes(x, WARP), scratch, threads), WARP)


def warp_prefix(x: Array) -> Array:
    """Returns the inclusive prefix sum of int32 x over the warp."""
    lane = thread.index() & (WARP - 1)
    for distance in (1, 2, 4, 8, 16):
        shift = f"shfl.sync.up.b32 $0, $1, {distance}, 0, -1;"
        (earlier,) = thread.ptx(shift, x, returns=[jnp.int32])
        x += jnp.where(lane >= distance, earlier, 0)
    return x


def block_prefix(x: Array, scratch: Ref, threads: int) -> tuple[Array, Array]:
    """Returns the exclusive prefix sum of int32 x over the block, and the total.

    `scratch` [32] is in use until the next barrier.
    """
    (warp, lane), inclusive = thread.divide(thread.index(), WARP), warp_prefix(x)
    totals = _warp_totals(inclusive, scratch, threads)
    before = across_warp(jnp.where(lane < warp, totals, 0), "add")
    return before + inclusive - x, across_warp(totals, "add")


def fetch_and_add(counters: Ref, index: Scalar, amount: Scalar) -> Array:
    """Adds to an int32 in shared memory atomically, and returns what was there."""
    address = thread.shared_address(counters) + 4 * index
    return thread.ptx("atom.shared.add.s32 $0, [$1], $2;", address, amount, returns=[jnp.int32])[0]


def reciprocal(x: Array) -> Array:
    """Returns 1 / x to within one unit in the last place, with no slow path."""
    return thread.ptx("rcp.approx.ftz.f32 $0, $1;", x, returns=[jnp.float32], pure=True)[0]


def inverse_rms(squares: Array, width: int, eps: float) -> Array:
    """Returns the factor of an RMS norm, given the sum of `width` squares."""
    return lax.rsqrt(squares * (1 / width) + eps)
