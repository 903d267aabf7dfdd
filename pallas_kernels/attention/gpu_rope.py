"""Applies RoPE inside the attention kernels, with the arithmetic of `rotary.gpu`.

A query is rotated in shared memory, and a result in registers. Each function here first loads the
angles, and returns another that does the work, so that nothing waits for those loads.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.gpu_softmax import HALVES, HEADS, WGMMA, Tiles
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.codes import RUN
from pallas_kernels.hopper.collectives import from_lane
from pallas_kernels.hopper.launch import swizzled
from pallas_kernels.hopper.thread import GROUP, WARP, Vector
from pallas_kernels.rotary.gpu import LANES, ROTARY, normalize_head, rotate_bf16
from pallas_kernels.rotary_attention.reference import Rope


def _run_addresses(query: Tiles, head: Array, lane: Array) -> list[Array]:
    """Returns where a lane's runs of a head lie in shared memory, left to right."""
    (eight, within), addresses = thread.divide(head, 8), []
    for buffer, parts in (query.halves, HALVES), (query.key_only, 1):
        if buffer is not None:
            # Tiles of 8 heads x 128 bytes lie side by side, and are swizzled by 16 bytes.
            row_bytes, start = 2 * buffer.shape[-1], within * 128 + (lane ^ within) * 16
            start += thread.shared_address(buffer, swizzled(jnp.bfloat16)) + eight * 8 * row_bytes
            firsts = range(0, parts * HEADS * row_bytes, HEADS * row_bytes)
            addresses += [start + (at + i) for at in firsts for i in range(0, 8 * row_bytes, 1024)]
    return addresses


def _load(address: Array) -> Vector:
    code = "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];"
    return thread.join(thread.ptx(code, address, returns=[jnp.uint32] * 4), jnp.bfloat16)


def query_rotator(rope: Rope | None, token: Array, query: Tiles) -> Callable[[], None]:
    """Returns a function with which a warpgroup normalises and rotates the query, in place."""
    if rope is None:
        return lambda: None
    head, lane = thread.divide(thread.index() & (GROUP - 1), LANES)
    angles = thread.read_run(rope.cos_sin, token, lane * RUN, n=RUN)

    def rotate() -> None:
        @pl.loop(0, HEADS, step=GROUP // LANES)  # with two heads a thread, it is far slower
        def _(first: Array) -> None:
            addresses = _run_addresses(query, first + head, lane)
            if rope.norm_eps is None:
                addresses, runs = addresses[-1:], [_load(addresses[-1])]
            else:
                runs = normalize_head([_load(address) for address in addresses], rope.norm_eps)
            runs[-1] = rotate_bf16(runs[-1], angles)
            for address, run in zip(addresses, runs, strict=True):
                code = "st.shared.v4.b32 [$0], {$1, $2, $3, $4};"
                thread.ptx(code, address, *thread.split(run, jnp.uint32))

        plgpu.commit_smem()

    return rotate


def result_rotator(rope: Rope | None, token: Array, when: Array) -> Callable[[Array], Array]:
    """Returns a function that rotates the last channels of a result [64, n] back, if `when`."""
    if rope is None or rope.inverse is None:
        return lambda result: result
    lane = thread.index() & (WARP - 1)
    angle = thread.read_run(rope.inverse, token, 2 * lane, n=2)  # a lane keeps one pair's

    def rotate(result: Array) -> Array:
        # Of every eight channels, a thread has one pair in each of its two heads.
        words = thread.split(result, jnp.uint32, WGMMA)
        for eight, i in enumerate(range(len(words) - ROTARY // 4, len(words), 2)):
            cos_sin = [from_lane(x, 4 * eight + (lane & 3)) for x in angle]
            run = rotate_bf16(thread.join(words[i : i + 2], jnp.bfloat16), cos_sin * 2)
            pairs = zip(thread.split(run, jnp.uint32), words[i : i + 2], strict=True)
            words[i : i + 2] = [jnp.where(when, new, old) for new, old in pairs]
        return thread.join(words, jnp.bfloat16, result.shape, WGMMA)

    return rotate
