"""Follows a page table from inside a kernel."""

from typing import Any, NamedTuple

from jax import Array

from pallas_kernels.formats.rows import PagedRows
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.launch import scalar
from pallas_kernels.hopper.thread import Ref, Scalar


class Pages(NamedTuple):
    """Holds what a kernel needs to find a row of a pool: arrays outside the kernel, refs inside."""

    layer: Any
    table: Any

    @classmethod
    def of(cls, rows: PagedRows) -> "Pages":
        return cls(scalar(rows.layer), rows.table)

    def find(self, pool: Ref, slot: Array, index: Array, when: Array) -> tuple[Scalar, ...]:
        """Returns the layer, page and row in `pool` of row `index` of the sequence in `slot`."""
        page, row = thread.divide(index, pool.shape[2])
        return thread.read(self.layer, 0), thread.read(self.table, slot, page, when=when), row
