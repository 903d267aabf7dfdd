import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.formats.numbers import narrow, rounded, widen
from pallas_kernels.formats.rows import Fp4Rows, PagedRows, RowFormat
from pallas_kernels.linear.reference import project
from pallas_kernels.norm.reference import normalize
from pallas_kernels.rotary.reference import rotate
from pallas_kernels.tiling import in_fixed_tiles


def hadamard(x: Array) -> Array:
    """Applies the orthogonal Walsh-Hadamard transform to float32 [..., C], C a power of two."""
    signs = np.ones((1, 1), np.float32)
    while len(signs) < x.shape[-1]:
        signs = np.block([[signs, signs], [signs, -signs]])
    return project(x, jnp.asarray(signs)) * x.shape[-1] ** -0.5


def _rotate_and_pack(x: Array, cos_sin: Array | None, row_format: RowFormat) -> Array:
    rows = widen(x) if cos_sin is None else rounded(rotate(widen(x), cos_sin), x.dtype)
    if isinstance(row_format, Fp4Rows) and row_format.hadamard:
        rows = rounded(hadamard(rows), x.dtype)  # spreads outliers, and leaves dot products alone
    return row_format.pack(rows)


@jax.jit(static_argnames="eps")
def store_rows(
    x: Array,  # [T, C]
    gains: Array | None,  # [layers, n] float32: for the first n channels; None skips the norm
    cos_sin: Array | None,  # [T, r] float32; None skips the rotation
    rows: PagedRows,
    slot: Array,  # [T] int32
    index: Array,  # [T] int32: the row's index within its slot; negative stores nothing
    *,
    eps: float,
) -> Array:
    """Normalises, rotates and packs x, and returns the pool with those rows written."""

    def pack(x: Array, cos_sin: Array | None) -> Array:
        if gains is not None:
            normed = gains[rows.layer] * normalize(widen(x[:, : gains.shape[1]]), eps)
            x = jnp.concatenate([narrow(normed, x.dtype), x[:, gains.shape[1] :]], axis=1)
        return _rotate_and_pack(x, cos_sin, rows.format)

    return rows.write(slot, index, in_fixed_tiles(pack, x, cos_sin))


@jax.jit(static_argnames="row_format")
def pack_queries(
    queries: Array,  # [T, H, C]
    cos_sin: Array,  # [T, r] float32
    *,
    row_format: RowFormat,
) -> Array:
    """Rotates index queries and packs them in the keys' format, as [T, H, words]."""
    return in_fixed_tiles(
        lambda x, cos_sin: _rotate_and_pack(x, cos_sin[:, None], row_format), queries, cos_sin
    )
