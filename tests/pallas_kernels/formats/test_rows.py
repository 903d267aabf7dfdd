"""Rows byte by byte, as docs/internals/model.md gives them."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn

from pallas_kernels.formats.rows import Float32Rows, Fp4Rows, Fp8Rows, Nvfp4Rows, PagedRows


def test_an_fp8_row_is_codes_then_the_tail_then_scales():
    rng, row_format = np.random.default_rng(0), Fp8Rows(512, 64)
    codes = rng.normal(0, 50, (7, 64)).astype(float8_e4m3fn)
    codes[:, 0] = 448  # fixes each group's scale
    exponents, tail = np.arange(120, 127, dtype=np.uint8), rng.normal(size=64).astype(bfloat16)
    head = np.ldexp(codes.astype(np.float32), exponents[:, None].astype(int) - 127)
    x = np.concatenate([head.ravel(), tail.astype(np.float32)])

    packed = jax.jit(row_format.pack)(x)

    assert packed.tobytes() == codes.tobytes() + tail.tobytes() + exponents.tobytes() + bytes(9)
    np.testing.assert_array_equal(jax.jit(row_format.unpack)(packed), x)


def test_an_fp4_row_is_nibbles_then_scales():
    row_format = Fp4Rows(128)
    codes = np.random.default_rng(0).choice([*range(8), *range(9, 16)], (4, 32)).astype(np.uint8)
    codes[:, 0] = 7  # fixes each group's scale
    exponents = np.uint8([120, 127, 140, 126])
    values = codes.view(float4_e2m1fn).astype(np.float32)
    x = np.ldexp(values, exponents[:, None].astype(int) - 127).ravel()

    packed = jax.jit(row_format.pack)(x)

    nibbles = codes[:, 0::2] + 16 * codes[:, 1::2]
    assert packed.tobytes() == nibbles.tobytes() + exponents.tobytes()
    np.testing.assert_array_equal(jax.jit(row_format.unpack)(packed), x)


@pytest.mark.parametrize(
    ("row_format", "size"),
    [
        (Fp8Rows(512, group=32), 528),
        (Nvfp4Rows(512), 288),
        (Fp4Rows(128, hadamard=False), 68),
        (Fp8Rows(576, 64), 656),
        (Fp8Rows(128, group=128), 132),
    ],
)
def test_rows_take_the_bytes_that_their_publishers_give(row_format, size):
    assert 4 * row_format.words == size


@pytest.mark.parametrize(
    ("row_format", "name"),
    [(Fp8Rows(64, group=32), "fp8_32"), (Fp4Rows(64), "fp4_32"), (Nvfp4Rows(64), "fp4_16")],
)
def test_rows_round_as_v41_does(row_format, name):
    with np.load(Path(__file__).parents[2] / "goldens/v41/expected.npz") as golden:
        packed = jax.jit(row_format.pack)(golden["quant_input"])
        np.testing.assert_array_equal(jax.jit(row_format.unpack)(packed), golden[f"quant_{name}"])


@pytest.mark.parametrize(
    "row_format",
    [Fp8Rows(24, 6), Fp8Rows(131, 2), Fp8Rows(18, group=128), Fp4Rows(16), Nvfp4Rows(22)],
)
def test_widths_that_fill_no_group_or_word_round_trip(row_format):
    x = np.random.default_rng(0).choice(np.float32([-3, 0, 0.5, 1, 6]), (3, row_format.width))
    x[:, ::16] = 6  # fixes an e4m3 scale
    packed = jax.jit(row_format.pack)(x)
    assert packed.shape == (3, row_format.words)
    np.testing.assert_array_equal(jax.jit(row_format.unpack)(packed), x)


def test_a_negative_index_writes_nothing_and_an_invalid_one_reads_zeros():
    rows = PagedRows(jnp.full((2, 3, 4, 1), jnp.nan), 1, jnp.array([[2, 0]]), Float32Rows(1))
    slot = jnp.zeros(2, jnp.int32)
    pool = rows.write(slot, jnp.array([5, -1]), jnp.array([[7.0], [8.0]]))
    assert np.argwhere(~np.isnan(pool)).tolist() == [[1, 0, 1, 0]]
    index = jnp.array([[5, -1, 99]])
    assert rows.replace(pool=pool).read(slot[:1], index, index == 5).ravel().tolist() == [7, 0, 0]
