"""The GPU kernels that add LoRA adapters' terms."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.low_rank import reference
from pallas_kernels.low_rank.reference import LowRank
from pallas_kernels.ops import all_kernels
from tests.pallas_kernels.cases import needs_mosaic


class Matrix(NamedTuple):
    inputs: int  # the width of `a`
    parts: tuple[int, ...]  # the widths of `b`
    x: int
    y: int
    groups: int = 1
    turns: int = 1


MATRICES = {
    "joined": Matrix(4096, (1024, 512), 4096, 1536),
    "wide": Matrix(1024, (32768,), 1024, 32768),
    "groups-share-a": Matrix(4096, (8192,), 8 * 4096, 8192, groups=8),
    "groups-share-b": Matrix(5 * 192, (512,), 5 * 192, 5 * 512, groups=5),
    "interleaved-and-ragged": Matrix(1096, (3 * 200, 3 * 72, 3 * 8), 1096, 3 * 280, turns=3),
}
each_matrix = pytest.mark.parametrize("matrix", MATRICES.values(), ids=MATRICES)


def operands(matrix, tokens, slots=11, rank=32):
    rng = np.random.default_rng(0)

    def normal(*shape, scale=1.0):
        return rng.standard_normal(shape, np.float32) * np.float32(scale)

    a = [normal(2, slots, rank, matrix.inputs, scale=matrix.inputs**-0.5) for _ in matrix.parts]
    b = [normal(2, slots, rank, width) for width in matrix.parts]
    y, x = (normal(tokens, width).astype(jnp.bfloat16) for width in (matrix.y, matrix.x))
    slot = rng.integers(-1, slots, tokens, np.int32)
    slot[:2] = -1, 0
    return y, x, LowRank(tuple(a), tuple(b), matrix.groups, matrix.turns), slot, np.int32(1)


def kernel(*arguments):
    return np.asarray(all_kernels("gpu").add_low_rank(*arguments), np.float32)


def lowered(matrix, tokens, **sizes):
    traced = all_kernels("gpu").add_low_rank.trace(*operands(matrix, tokens, **sizes))
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.lowering
@needs_mosaic
@pytest.mark.parametrize(
    ("name", "tokens"), [("groups-share-b", 300), ("interleaved-and-ragged", 5)]
)
def test_it_lowers_for_cuda(name, tokens):
    assert "mosaic_gpu" in lowered(MATRICES[name], tokens)


@pytest.mark.lowering
@needs_mosaic
def test_a_matrix_of_another_size_runs_the_reference():
    assert "mosaic_gpu" not in lowered(Matrix(128, (100,), 128, 100), 8, slots=1)


@pytest.mark.gpu
@each_matrix
def test_it_matches_the_reference_and_few_rows_have_the_bits_of_many(matrix):
    y, x, factors, slot, layer = arguments = operands(matrix, 300)
    many, expected = kernel(*arguments), np.float32(reference.add_low_rank(*arguments))
    # Factors rounded to one bfloat16 term would be over 3e-3 away.
    assert np.linalg.norm(many - expected) < 5e-4 * np.linalg.norm(expected)
    np.testing.assert_allclose(many, expected, rtol=2**-7, atol=1e-3)
    np.testing.assert_array_equal(many[slot < 0], np.float32(y)[slot < 0])
    for count in (300, 5, 72):  # a race shows as bits that move
        few = kernel(y[-count:], x[-count:], factors, slot[-count:], layer)
        np.testing.assert_array_equal(few, many[-count:], f"{count} rows")


@pytest.mark.gpu
def test_neither_the_room_for_adapters_nor_a_bad_neighbour_changes_a_bit():
    y, x, factors, _, layer = operands(MATRICES["joined"], 16, slots=1, rank=16)
    alone = kernel(y, x, factors, np.zeros(16, np.int32), layer)

    def with_room(stack):
        taller = np.pad(stack, [(0, 0), (0, 0), (0, 48), (0, 0)])
        return np.concatenate([np.full_like(taller, np.nan), taller], axis=1)

    slot = np.arange(16, dtype=np.int32) % 2
    x[slot == 0] = np.inf
    mixed = kernel(y, x, jax.tree.map(with_room, factors), slot, layer)
    np.testing.assert_array_equal(mixed[slot == 1], alone[slot == 1])
