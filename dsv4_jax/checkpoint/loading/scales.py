"""Reads and checks the scales of quantised tensors, and expands those that do not stay packed."""

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from dsv4_jax.checkpoint.files import Tensor
from dsv4_jax.checkpoint.inventory import Inventory
from dsv4_jax.families.tensors.dtypes import DTYPES
from dsv4_jax.families.tensors.spec import Form, ParamSpec, Storage, nvfp4_names, scales_name
from pallas_kernels.formats.weights import FP8_BLOCK, LARGEST_TILE_SCALE

_E8M0, _E4M3 = DTYPES["F8_E8M0"], DTYPES["F8_E4M3"]
_BYTES = np.arange(256, dtype=np.uint8)
# The values that each byte holds. Looking them up is far quicker than a cast.
_FP8_VALUES = _BYTES.view(_E4M3).astype(np.float32)
_FP4_PAIRS = np.stack([_BYTES & 15, _BYTES >> 4], 1).view(ml_dtypes.float4_e2m1fn).astype("float32")


def read_scales_into(
    outs: Sequence[np.ndarray], spec: ParamSpec, inventory: Inventory, name: str, first_row: int
) -> None:
    """Reads a tensor's scales into `outs`, in the form that packing takes.

    FP8 gets a row of scales for each `spec.block` of rows from `first_row` on.
    """
    storage, out = inventory.storage(name), outs[0]
    if storage is Storage.NVFP4:
        group_scales, matrix_scale = (inventory[x] for x in nvfp4_names(name))
        _read(group_scales, out=out.view(_E4M3))
        outs[1][...] = _read(matrix_scale)
        return
    tensor = inventory[scales_name(name, spec.scaling)]
    after_product = spec.form is Form.DENSE and spec.scaling.block == (FP8_BLOCK, FP8_BLOCK)
    largest = math.inf if after_product else LARGEST_TILE_SCALE
    if storage is Storage.FP8:
        rows = first_row + spec.block[0] * np.arange(len(out))
        out[...] = _read(tensor, largest).astype(np.float32)[rows // spec.scaling.block[0]]
    elif tensor.dtype == "F8_E8M0":
        _read(tensor, largest, out.view(_E8M0))
    else:
        exponents = out.view(_E8M0)
        exponents[...] = stored = _read(tensor, largest)
        if (exponents.astype(np.float32) != stored).any():
            raise tensor.error("scales FP4 values, so it must hold only powers of two")


def expand_into(
    out: np.ndarray, spec: ParamSpec, inventory: Inventory, name: str, first_row: int
) -> None:
    """Dequantises the rows of an FP8 or NVFP4 matrix from `first_row` on into `out`."""
    tensor, storage = inventory[name], inventory.storage(name)
    assert storage
    codes = np.empty((len(out), tensor.shape[1]), np.uint8)
    tensor.read_into(codes.view(DTYPES[tensor.dtype]), first_row)
    if storage is Storage.NVFP4:
        values = _FP4_PAIRS[codes].reshape(len(out), -1)
        scales, matrix_scale = (_read(inventory[x]) for x in nvfp4_names(name))
    else:
        values, matrix_scale = _FP8_VALUES[codes], np.ones((), np.float32)
        scales = _read(inventory[scales_name(name, spec.scaling)])
    (rows, columns), (down, across) = out.shape, storage.block(spec.scaling.block)
    scales = scales[(first_row + np.arange(rows)) // down].astype(np.float32)
    out[...] = values[:, :columns] * scales.repeat(across, axis=1)[:, :columns] * matrix_scale


def _read(tensor: Tensor, largest: float = math.inf, out: np.ndarray | None = None) -> np.ndarray:
    """Reads scales as they are stored, into `out` if that is given, and checks their range."""
    stored = np.empty(tensor.shape, DTYPES[tensor.dtype]) if out is None else out
    tensor.read_into(stored)
    # An expert has too many scales to widen them all. The bytes sort by magnitude, with NaN last.
    if stored.itemsize == 1:
        sizes = stored.view(np.uint8) & 0x7F if stored.dtype == _E4M3 else stored.view(np.uint8)
        top = float(sizes.max().view(stored.dtype))
    else:
        top = float(abs(stored).max())
    if not math.isfinite(top):
        raise tensor.error(f"holds the scale {top}")
    if top > largest:
        raise tensor.error(f"holds the scale {top:g}; the largest supported is {largest:g}")
    return stored
