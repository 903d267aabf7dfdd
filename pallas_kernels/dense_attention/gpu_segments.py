"""Merges the softmaxes of a context's segments in order, and stores the result.

The attention kernels and the kernel that merges partial results all use this arithmetic, on
quartets: the four of each 16 value channels that one thread holds of a `wgmma` result's row.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.reference import NO_LOGIT
from pallas_kernels.dense_attention.gpu_plan import SEGMENT, Item, Plan, Query, Shape
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.codes import to_bf16
from pallas_kernels.hopper.collectives import reciprocal
from pallas_kernels.hopper.launch import launch, like
from pallas_kernels.hopper.thread import GROUP, Ref, Scalar

QUARTET, SPAN = 4, 16  # four threads' quartets make a span of channels
LOADED_AT_ONCE = 8  # quartets, so that their latencies overlap

Quartet = Sequence[Array]


class Totals(NamedTuple):
    """Holds the state of one query's softmax. Logits are in base 2."""

    peak: Array
    total: Array

    @classmethod
    def empty(cls) -> "Totals":
        return cls(jnp.float32(NO_LOGIT), jnp.float32(0))

    def merge(self, later: "Totals") -> tuple["Totals", tuple[Array, Array]]:
        """Returns the state of both softmaxes together, and the weight of each one's values."""
        peak = jnp.maximum(self.peak, later.peak)
        weights = jnp.exp2(self.peak - peak), jnp.exp2(later.peak - peak)
        return Totals(peak, *_blend([self.total], [later.total], weights)), weights


def _blend(earlier: Quartet, later: Quartet, weights: tuple[Array, Array]) -> list[Array]:
    """Returns the weighted sums of two lists. It is PTX, so that all kernels round alike."""
    n = len(later)
    steps = (
        f"mul.rn.f32 t, ${n + i}, ${3 * n};  fma.rn.f32 ${i}, ${2 * n + i}, ${3 * n + 1}, t;"
        for i in range(n)
    )
    code = "{ .reg .f32 t;  " + "  ".join(steps) + " }"
    return thread.ptx(code, *earlier, *later, *weights, returns=[jnp.float32] * n, pure=True)


def _store_result(out: Ref, query: Query, span: Scalar, values: Quartet, totals: Totals) -> None:
    """Normalises this thread's quartet of the span that starts at channel `span`, and stores it."""
    factor = reciprocal(jnp.maximum(totals.total, 1e-30))  # a query with no rows has only zeros
    words = thread.split(to_bf16(thread.join(values) * factor), jnp.uint32)
    for i, word in enumerate(words):
        channel = span + 2 * (thread.index() & 3) + i * SPAN // 2
        thread.store(out, query.token, query.head, channel, value=word, when=query.real)


def outputs(shape: Shape) -> list[Any]:
    """Describes what an attention kernel writes: the result, or partial results and `Totals`."""
    queries, channels = (shape.tokens, shape.heads.count), shape.heads.value_size
    if shape.parts == 1:
        return [like((*queries, channels), jnp.bfloat16)]
    return [like((*queries, shape.parts, width), jnp.float32) for width in (channels, 2)]


def stash_shape(channels: int) -> tuple[int, int]:
    """Returns the shape of the float32 array in which a warpgroup keeps its merged values."""
    return 2 * channels // SPAN, GROUP * QUARTET


class Merger(NamedTuple):
    """Merges the segments of a warpgroup's queries, of which each thread has two.

    The merged values wait in a stash, since the registers hold those of the current segment.
    """

    item: Item
    queries: list[Query]
    stash: tuple[Any, ...]  # a ref, and the index in it of an array of `stash_shape`

    def is_boundary(self, position: Array) -> Array:
        """Says whether the tile of rows at `position` follows another of the item's segments."""
        return (position > self.item.start) & (position & (SEGMENT - 1) == 0)

    def set_aside(
        self, position: Array, merged: list[Totals], latest: list[Totals], sums: list[Array]
    ) -> list[Totals]:
        """Merges the segment that ends at `position` into the stash, and returns the new totals.

        `sums` are its weighted values, as slices [64, channels] of a `wgmma` result.
        """

        def keep(half: int, span: int, values: Quartet, _: Totals) -> None:
            thread.store(*self._place(half, span), value=thread.join(values))

        return self._merge(position, merged, latest, sums, keep)

    def finish(
        self, merged: list[Totals], latest: list[Totals], sums: list[Array], out: Any, first: Scalar
    ) -> None:
        """Merges the last segment, and stores `outputs` from channel `first` on."""

        def store(half: int, span: int, values: Quartet, totals: Totals) -> None:
            query, channel = self.queries[half], first + span * SPAN
            if len(out) == 1:
                return _store_result(out[0], query, channel, values, totals)
            part, lane = (query.token, query.head, self.item.part), thread.index() & 3
            value = thread.join(values)
            thread.store(out[0], *part, channel + lane * QUARTET, value=value, when=query.real)
            if span == 0:
                once = query.real & (lane == 0) & (first == 0)
                thread.store(out[1], *part, 0, value=thread.join(totals), when=once)
            return None

        self._merge(self.item.end, merged, latest, sums, store)

    def _place(self, half: int, span: int) -> tuple[Any, ...]:
        return *self.stash, 2 * span + half, (thread.index() & (GROUP - 1)) * QUARTET

    def _merge(
        self, end: Array, merged: list[Totals], latest: list[Totals], sums: list[Array], put: Any
    ) -> list[Totals]:
        """Calls `put` with each quartet of the segments up to `end`, and returns their totals."""
        is_stashed = end > self.item.start + SEGMENT
        totals, weights = zip(*map(Totals.merge, merged, latest), strict=True)
        values = [x for part in sums for x in thread.split(part, layout=plgpu.Layout.WGMMA)]
        places = [(half, span) for span in range(len(values) // 8) for half in range(2)]
        for start in range(0, len(places), LOADED_AT_ONCE):
            batch = places[start : start + LOADED_AT_ONCE]
            stashed = [thread.read_run(*self._place(*at), n=4, when=is_stashed) for at in batch]
            for (half, span), earlier in zip(batch, stashed, strict=True):
                later = [values[8 * span + 2 * half + i] for i in (0, 1, 4, 5)]
                put(half, span, _blend(earlier, later, weights[half]), totals[half])
        return list(totals)


def merge_parts(plan: Plan, values: Array, totals: Array) -> Array:
    """Merges each query's partial results in order. A thread takes one quartet."""
    tokens, heads, _, channels = values.shape
    at_once = LOADED_AT_ONCE * (2 if tokens <= 8 else 1)  # few threads have more latency to hide

    def kernel(block: Array, by_token: Ref, values: Ref, totals: Ref, out: Ref) -> None:
        row, quartet = thread.divide(block * GROUP + thread.index(), channels // QUARTET)
        token, head = thread.divide(jnp.minimum(row, tokens * heads - 1), heads)
        count, column = thread.read(by_token, token, 1), quartet * QUARTET

        def add(batch: Array, state: tuple[Totals, Quartet]) -> tuple[Totals, Quartet]:
            merged, sums = state
            numbers = [batch * at_once + i for i in range(at_once)]
            at = [(token, head, jnp.minimum(number, count - 1)) for number in numbers]
            states = [thread.read_run(totals, *part, 0, n=2) for part in at]
            quartets = [thread.read_run(values, *part, column, n=QUARTET) for part in at]
            for number, (peak, total), later in zip(numbers, states, quartets, strict=True):
                latest = Totals(jnp.where(number < count, peak, NO_LOGIT), total)  # or no weight
                merged, weights = merged.merge(latest)
                sums = _blend(sums, later, weights)
            return merged, sums

        empty = Totals.empty(), [jnp.float32(0)] * QUARTET
        merged, sums = lax.fori_loop(0, thread.divide_up(count, at_once), add, empty)
        _store_result(out, Query(token, head, row < tokens * heads), column & -SPAN, sums, merged)

    grid = (-(-tokens * heads * channels // (QUARTET * GROUP)),)
    out = [like((tokens, heads, channels), jnp.bfloat16)]
    operands = plan.tokens, values, totals
    return launch("merge_segments", kernel, *operands, grid=grid, out=out, approx_math=True)[0]
