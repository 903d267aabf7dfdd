"""Packing loses nothing, also where a matrix does not fill its tiles."""

from functools import partial

import jax
import numpy as np
import pytest
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn

from pallas_kernels.formats.weights import Fp8, Split, Tiled
from tests.compiling import bitcasts_between_widths

shapes = pytest.mark.parametrize(("rows", "columns"), [(256, 256), (130, 160)])


def round_trip(pack, *arrays):
    """Of the last matrix in a stack."""
    traced = jax.jit(lambda *arrays: pack(*arrays).expand(-1)).trace(*arrays)
    assert not bitcasts_between_widths(traced.jaxpr.jaxpr)
    return traced.lower().compile()(*arrays)


@shapes
@pytest.mark.parametrize("input_group", [128, 32])  # which decides their order
def test_fp4_tiles_hold_every_code_under_every_scale(rows, columns, input_group):
    rng = np.random.default_rng(0)
    codes = rng.integers(16, size=(2, rows, columns), dtype=np.uint8)
    exponents = rng.choice(np.uint8([120, 127, 140]), (2, rows, columns // 32))
    packed = codes[..., 0::2] + 16 * codes[..., 1::2]
    values = codes.view(float4_e2m1fn).astype(np.float32)
    expected = np.ldexp(values, exponents.repeat(32, axis=-1).astype(int) - 127)
    pack = partial(Tiled.pack_fp4, input_group=input_group)
    np.testing.assert_array_equal(round_trip(pack, packed, exponents), expected[-1])


def test_nvfp4_tiles_apply_both_scales():
    rng, rows, columns = np.random.default_rng(0), 130, 176
    codes = rng.integers(16, size=(2, rows, columns), dtype=np.uint8)
    scales = rng.integers(127, size=(2, rows, columns // 16), dtype=np.uint8)
    row_scales = rng.uniform(0.1, 10, (2, rows)).astype(np.float32)
    packed = codes[..., 0::2] + 16 * codes[..., 1::2]
    expected = codes.view(float4_e2m1fn).astype(np.float32)
    expected *= scales.view(float8_e4m3fn).astype(np.float32).repeat(16, axis=-1)
    expanded = round_trip(Tiled.pack_nvfp4, packed, scales, row_scales)
    np.testing.assert_array_equal(expanded, expected[-1] * row_scales[-1, :, None])


@pytest.mark.parametrize(
    ("rows", "columns", "block"),
    [(256, 256, (128, 128)), (130, 160, (128, 128)), (130, 160, (32, 32)), (70, 200, (3, 48))],
)
@pytest.mark.parametrize("pack", [Fp8, Tiled.pack_fp8])
def test_fp8_blocks_keep_their_own_scales(pack, rows, columns, block):
    rng, (down, across) = np.random.default_rng(0), block
    codes = rng.normal(0, 50, (2, rows, columns)).astype(float8_e4m3fn)
    scales = rng.uniform(0.1, 10, (2, -(-rows // down), -(-columns // across))).astype(np.float32)
    spread = scales.repeat(down, axis=1).repeat(across, axis=2)[:, :rows, :columns]
    expanded = round_trip(partial(pack, block=block), codes.view(np.uint8), scales)
    np.testing.assert_array_equal(expanded, (codes.astype(np.float32) * spread)[-1])


@shapes
def test_bfloat16_tiles_round_trip(rows, columns):
    values = np.random.default_rng(0).normal(size=(2, rows, columns)).astype(bfloat16)
    expanded = round_trip(Tiled.pack_bf16, values.view(np.uint16))
    np.testing.assert_array_equal(expanded, values[-1].astype(np.float32))


@pytest.mark.parametrize(("rows", "columns"), [(24, 16384), (4, 512), (15, 120)])
def test_three_bfloat16_terms_add_up_to_float32(rows, columns):
    matrix = np.random.default_rng(0).normal(size=(2, rows, columns)).astype(np.float32)
    np.testing.assert_array_equal(round_trip(Split.pack, matrix), matrix[-1])
