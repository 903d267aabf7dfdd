"""Double-buffers copies into VMEM, and gathers tiles of 128 pool rows, each into a lane."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.formats.tpu import LANES, Lines
from pallas_kernels.tpu.launch import Ref, iota

TILE = LANES


@dataclass(frozen=True)
class Gather:
    """Describes how a pool's rows are copied to a buffer, a unit at a time, and read from it."""

    lines: Lines
    unit: int  # rows in one copy: 1, or a multiple of WHOLE_LINES that divides a page

    @property
    def unit_lines(self) -> int:
        return self.lines.span if self.unit == 1 else self.unit * self.lines.stride // LANES

    @property
    def tile_lines(self) -> int:
        return TILE // self.unit * self.unit_lines

    def scratch(self, tiles: int = 1) -> tuple[Any, Any]:
        """Returns the scratch shapes for two buffers, and a DMA semaphore for each."""
        buffers = pltpu.VMEM((2, tiles * self.tile_lines, LANES), jnp.uint32)
        return buffers, pltpu.SemaphoreType.DMA((2,))

    def copy(self, page: Ref, row: Array | int, buffer: Ref, index: Array, arrived: Ref) -> Any:
        """Returns the DMA from the unit at a page's `row` to the buffer's unit `index`."""
        source = page.at[pl.ds(self.lines.locate(row)[0], self.unit_lines)]
        target = buffer.at[pl.ds(index * self.unit_lines, self.unit_lines)]
        return pltpu.make_async_copy(source, target, arrived)

    def words(self, buffer: Ref, tile: int = 0, index: Array | None = None) -> Array:
        """Reads one tile of the buffer as [words a row, 128].

        Rows that were copied one by one need their `index` [1, 128].
        """
        lines, first = self.lines, tile * self.tile_lines
        if self.unit == 1:
            assert index is not None
            row_lines = [buffer[pl.ds(first + i, TILE, lines.span), :] for i in range(lines.span)]
            return self._align(row_lines, lines.locate(index & (lines.rows - 1))[1], lines.offsets)

        # Rows that are a period apart start equally far into a line, so one load takes them all.
        period = LANES // math.gcd(lines.stride, LANES)
        step, rows_a_load = period * lines.stride // LANES, TILE // period
        starts = [divmod(row * lines.stride, LANES) for row in range(period)]

        def load(line: int) -> Array:
            return buffer[pl.ds(first + min(line, step - 1), rows_a_load, step), :]

        spanned = range(lines.span)
        row_lines = [jnp.concatenate([load(line + i) for line, _ in starts]) for i in spanned]
        offset = (iota((1, TILE), 1) >> rows_a_load.bit_length() - 1) * lines.stride & (LANES - 1)
        words = self._align(row_lines, offset, [offset for _, offset in starts])
        row = iota(words.shape, 1)
        lane = (row & (period - 1)) * rows_a_load + (row >> period.bit_length() - 1)
        return jnp.take_along_axis(words, lane, axis=1, mode="promise_in_bounds")

    def _align(self, lines: list[Array], offset: Array, offsets: list[int]) -> Array:
        """Returns each row's words [stride, 128], from its lines [128, 128] and offset in them."""
        words, stride = jnp.concatenate([line.T for line in lines]), self.lines.stride
        aligned = words[:stride]
        for start in offsets[1:]:
            aligned = jnp.where(offset == start, words[start : start + stride], aligned)
        return aligned


def double_buffered(
    copies: Callable[[Array, Array, str], None],
    first: Array | int,
    end: Array,
    work: Callable[[Array, Array, Any], Any],
    carry: Any = None,
    *,
    started: bool = False,
) -> Any:
    """Folds `work(step, side, carry)` over a range, while the next step's data is on its way.

    `copies(step, side, action)` must "start" or "wait" for a step's copies into buffer `side`.
    `started` says that the caller has already called `start_first_copies`.
    """
    if not started:
        start_first_copies(copies, first, end)

    def run(step: Array, carry: Any) -> Any:
        side = step & 1
        pl.when(step + 1 < end)(lambda: copies(step + 1, 1 - side, "start"))
        copies(step, side, "wait")
        return work(step, side, carry)

    return lax.fori_loop(first, end, run, carry)


def start_first_copies(
    copies: Callable[[Any, Any, str], None], first: Array | int, end: Array
) -> None:
    """Starts the first step's copies for `double_buffered`, unless the range is empty."""
    pl.when(first < end)(lambda: copies(first, first & 1, "start"))
