import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pallas_kernels.formats.rows import PagedRows


class Stored(struct.PyTreeNode):
    """Numbers the packed rows, or the whole pages, of one layer of a pool."""

    rows: PagedRows
    by_page: bool = struct.field(pytree_node=False, default=False)

    def __len__(self) -> int:
        return self.rows.pool.shape[1] * (1 if self.by_page else self.rows.page_rows)

    def __getitem__(self, number: Array) -> Array:
        if self.by_page:
            return self.rows.pool[self.rows.layer, number]
        return self.rows.packed(*jnp.divmod(number, self.rows.page_rows))


def send_rows(
    source: Array | Stored,  # [rows, ...]
    leaving: Array,  # [N, room] int32: the rows for each device, followed by -1s
    arriving: Array,  # [N] int32: how many rows each device sends to this one
    *,
    axes: tuple[str, ...],  # of the mesh, with N devices in all
    usual: float,  # how many rows a list has on average. It affects only speed
) -> Array:
    """Returns the rows [N, room, ...] that each device sends. Unused rows are undefined.

    This version sends the unused rows too, so its traffic is that of the worst case.
    """

    def listed(blocks: Array, is_used: Array) -> Array:
        return jnp.where(jnp.expand_dims(is_used, range(2, blocks.ndim)), blocks, 0)

    blocks = lax.all_to_all(listed(source[leaving], leaving >= 0), axes, 0, 0)
    return listed(blocks, jnp.arange(leaving.shape[1]) < arriving[:, None])
