"""Finds NaN and infinity in weights, by their bits, so that nothing has to be unpacked."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from dsv4_jax.families.tensors.dtypes import DTYPES
from pallas_kernels.formats.weights import TILE_IN, TILE_OUT, Fp8, Plain, Split, Tiled

NOT_FINITE = "holds NaN or infinity, or a value too large for its format"

_BF16, _F32, _E4M3, _E8M0 = (DTYPES[name] for name in ("BF16", "F32", "F8_E4M3", "F8_E8M0"))
# The bits that are all set in NaN and infinity, and in no other value.
_SPECIAL_BITS = {_F32: 0x7F800000, _BF16: 0x7F80, _E4M3: 0x7F, _E8M0: 0xFF}
_SCRATCH_BYTES = 16 << 20


def is_finite(values: np.ndarray) -> bool:
    """Checks float32, bfloat16 or FP8 a few rows at a time, however large the array is."""
    if values.nbytes > _SCRATCH_BYTES:
        halves = np.array_split(values, 2) if len(values) > 1 else values
        return all(map(is_finite, halves))
    special = _SPECIAL_BITS[values.dtype]
    return bool((values.view(f"uint{8 * values.itemsize}") & special).max(initial=0) < special)


def is_packed_finite(param: Any) -> bool:
    """Checks a packed parameter, or a piece of one, in host memory."""
    return all(map(is_finite, _floats(param)))


def _floats(param: Any) -> Iterator[np.ndarray]:
    """Yields views of the parameter's values and scales whose formats have a NaN. FP4 has none."""
    match param:
        case Plain(values=bits) | Split(terms=bits):
            yield _view(bits, _BF16 if bits.dtype == np.uint16 else _F32)
        case Fp8():
            yield from (_view(param.codes, _E4M3), _view(param.scales, _F32))
        case Tiled(bits=16):
            yield _view(param.words, _BF16)
        case Tiled(bits=width, row_scales=row_scales):
            words = np.ascontiguousarray(param.words)
            codes, scales = np.split(words, [TILE_OUT * TILE_IN * width // 32], axis=-1)
            if width == 8:
                yield from (codes.view(_E4M3), scales.view(_F32))
            elif row_scales is None:
                yield scales.view(_E8M0)
            else:
                yield from (scales.view(_E4M3), _view(row_scales, _F32))
        case _ if param.dtype == _F32:
            yield param


def _view(array: Any, dtype: np.dtype) -> np.ndarray:
    return np.ascontiguousarray(array).view(dtype)
