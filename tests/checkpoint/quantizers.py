"""Quantises matrices as publishers do, in NumPy and with nothing of the loader's."""

import numpy as np
from ml_dtypes import float4_e2m1fn, float8_e4m3fn


def _block_amax(matrix, block):
    """The largest size in each block, and a function that spreads such values over the matrix."""
    padded = np.pad(abs(matrix), [(0, -n % b) for n, b in zip(matrix.shape, block, strict=True)])
    amax = padded.reshape(len(padded) // block[0], block[0], -1, block[1]).max((1, 3))
    rows, columns = np.indices(matrix.shape)
    return amax, lambda scales: scales.astype(np.float32)[rows // block[0], columns // block[1]]


def to_fp8(matrix, block, suffix="weight_scale_inv"):
    """The tensors by the ends of their names, and the float32 matrix that they stand for."""
    amax, spread = _block_amax(matrix, block)
    scales = amax / np.float32(440)
    codes = (matrix / spread(scales)).astype(float8_e4m3fn)
    return {"weight": codes, suffix: scales}, codes.astype(np.float32) * spread(scales)


def to_nvfp4(matrix):
    amax, spread = _block_amax(matrix, (1, 16))
    whole = amax.max() / np.float32(6 * 440)
    scales = np.maximum(amax / 6 / whole, 2**-6).astype(float8_e4m3fn)
    codes = np.clip(matrix / (spread(scales) * whole), -6, 6).astype(float4_e2m1fn)
    nibbles = codes.view(np.uint8)
    tensors = {
        "weight": nibbles[:, 0::2] | nibbles[:, 1::2] << 4,
        "weight_scale": scales,
        "weight_scale_2": np.array(whole),
        "input_scale": np.array(np.float32(0.01)),
    }
    return tensors, codes.astype(np.float32) * spread(scales) * whole


def quantized(tensors, quantize, chosen):
    """Two checkpoints of equal values: with the `chosen` matrices quantised, and in float32."""
    packed, expanded = dict(tensors), dict(tensors)
    for name in (name for name, x in tensors.items() if x.ndim == 2 and chosen(name)):
        own, expanded[name] = quantize(tensors[name].astype(np.float32))
        packed |= {name.removesuffix("weight") + end: x for end, x in own.items()}
    return packed, expanded
