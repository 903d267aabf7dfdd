"""Weights in their released formats: as training sees them, and as the checkpoint holds them."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dsv4_jax.families.tensors.dtypes import DTYPES
from dsv4_jax.families.tensors.naming import layer_of
from dsv4_jax.families.tensors.spec import Form, ParamSpec, Storage, scales_name
from pallas_kernels.formats import numbers
from pallas_kernels.formats.weights import FP4_GROUP, FP8_BLOCK
from scripts.train_nano.network import MTP_PREFIX, Network


def as_stored(description: Network, weights: Network) -> Network:
    """float32 weights, rounded to exactly the values that a checkpoint of them would hold."""

    def round_trip(spec: Any, values: Array) -> Array:
        match spec.released if isinstance(spec, ParamSpec) else None:
            case Storage.BF16:
                return numbers.rounded(values, jnp.bfloat16)
            case Storage.FP8:
                codes, exponents = _quantize_blocks(values)
                exponents = jnp.repeat(exponents, FP8_BLOCK, axis=-2)
                return numbers.dequantize_fp8(codes, exponents, FP8_BLOCK)
            case Storage.FP4:
                return numbers.dequantize_fp4(*numbers.quantize_fp4(values, FP4_GROUP), FP4_GROUP)
        return values

    return jax.tree.map(round_trip, description, weights)


def released(description: Network, weights: Network) -> dict[str, np.ndarray]:
    """The checkpoint's tensors by name, a layer at a time."""
    tensors = {}
    for spec, values in zip(*map(jax.tree.leaves, (description, weights)), strict=True):
        if isinstance(spec, ParamSpec):
            for name, part in _parts(spec, np.asarray(values)):
                stored, scales = _encode(spec.released, part)
                tensors[name] = np.asarray(stored).view(DTYPES[spec.released.value])
                if scales is not None:
                    tensors[scales_name(name)] = np.asarray(scales).view(DTYPES["F8_E8M0"])
    order = sorted(tensors, key=lambda name: (name.startswith(MTP_PREFIX), layer_of(name), name))
    return {name: tensors[name] for name in order}


def _parts(spec: ParamSpec, values: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Undoes the stacking and joining that `spec` describes."""
    experts = spec.count if spec.form is Form.EXPERTS else 1
    joined = values.reshape(len(spec.prefixes), experts, *spec.joined)
    starts = np.cumsum([shape[0] for shape in spec.parts.values()])[:-1]
    for layer, expert in np.ndindex(joined.shape[:2]):
        parts = np.split(joined[layer, expert], starts)
        yield from zip(spec.names(layer, expert), parts, strict=False)


def _encode(storage: Storage, values: np.ndarray) -> tuple[Array | np.ndarray, Array | None]:
    """The bits of the values, and those of any scales."""
    if storage is Storage.FP8:
        return _quantize_blocks(jnp.asarray(values))
    if storage is Storage.FP4:
        return _pack_fp4(values)
    return values.astype(DTYPES[storage.value]), None


@jax.jit
def _pack_fp4(matrix: Array) -> tuple[Array, Array]:
    codes, exponents = numbers.quantize_fp4(matrix, FP4_GROUP)
    return numbers.join_nibbles(codes), exponents


@jax.jit
def _quantize_blocks(matrix: Array) -> tuple[Array, Array]:
    """[..., out, in] -> FP8 codes, and an E8M0 scale for each square block."""
    *stack, rows, columns = matrix.shape
    blocks = matrix.reshape(*stack, rows // FP8_BLOCK, FP8_BLOCK, columns // FP8_BLOCK, FP8_BLOCK)
    amax = jnp.abs(blocks).max((-3, -1), keepdims=True)
    exponents = numbers.scale_exponent(amax, numbers.FP8_SMALLEST_AMAX, numbers.FP8_MAX)
    codes = numbers.encode_fp8(blocks * numbers.power_of_two(254 - exponents))
    return codes.reshape(matrix.shape), exponents.squeeze((-3, -1)).astype(jnp.uint8)
