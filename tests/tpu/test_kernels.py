"""Each kernel under the interpreter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.formats import numbers
from pallas_kernels.formats.rows import Fp4Rows, Fp8Rows, Nvfp4Rows
from pallas_kernels.formats.tpu import Lanewise, LinedRows, arranged
from pallas_kernels.linear.reference import as_input
from pallas_kernels.synthetic import Synthetic
from pallas_kernels.tpu.launch import IN_HBM, launch
from pallas_kernels.tpu.quantize import as_operand
from tests.pallas_kernels.family_cases import ANY_SCALES, FINE, experts, grouped, linear
from tests.tpu.support import CASES, WITHOUT_A_TPU, assert_matches, interpreted, kernel, quick

pytestmark = WITHOUT_A_TPU

# The interpreter takes the products at small sizes, and the ops that read pools at released ones.
SMALL = {
    name: case
    for name, case in CASES.items()
    if name.startswith("tiny")
    or (case.op.startswith(("att", "index", "top")) and "pro" not in name)
} | {
    "fine-linear": linear(24, 72, 384, **FINE),
    "any-scales-linear": linear(300, 320, 512, **ANY_SCALES),
    "fine-grouped": grouped(8, 8, 2, 128, 512, **FINE),
    "narrow-grouped": grouped(16, 24, 3, 64, 192),
    "fine-experts": experts(4, 900, 256, 384, limit=2.0, **FINE),
    "nvfp4-experts": experts(4, 8, 512, 128, **ANY_SCALES),
    "any-scales-experts": experts(8, 8, 256, 128, **ANY_SCALES),
}
IN_CI = [
    "any-scales-linear",
    "fine-grouped",
    "nvfp4-experts",
    "tiny-attention-picked",
    "tiny-index_scores-prefill",
    "tiny-top_k-5002",
]


def operands(case):
    """A copy takes the interpreter milliseconds, so a long chunk keeps one query of its many."""
    args = jax.jit(lambda seed: case.make(Synthetic(seed)))(1)
    if not case.op.startswith("attention") or len(args[0]) < 20:
        return args
    return queries_of(args, np.array([0, 2, 3, 6, 7, -4, -3, -1]))


def queries_of(args, rows):
    queries, slot, lists, *rest = args
    lists = [each.replace(indices=each.indices[rows], count=each.count[rows]) for each in lists]
    return queries[rows], slot[rows], lists, *rest


@pytest.mark.parametrize("name", quick(SMALL, *IN_CI))
def test_kernel_matches_its_reference(name):
    args = operands(SMALL[name])
    with interpreted():
        assert_matches(SMALL[name], args)


@pytest.mark.exhaustive(reason="the interpreter takes 3 ms for each row that attention copies")
def test_a_query_attends_to_the_bit_in_any_batch():
    case = CASES["tiny-attention-all"]
    args, rows, run = arranged(operands(case)), np.array([8, 3, 1]), jax.jit(kernel(case))
    with interpreted():
        np.testing.assert_array_equal(run(*queries_of(args, rows)), run(*args)[rows])


@pytest.mark.parametrize("group", [32, 128])
def test_inputs_round_through_fp8_to_the_bit(group):
    bits = np.random.default_rng(0).permutation(1 << 16).astype(np.uint16)
    x = np.where((bits & 0x7FFF) < 0x7F00, bits, 0).view(jnp.bfloat16)
    # Sorted, neighbours fall on ties; shuffled, most fall below their group's least code.
    x = np.concatenate([x, np.sort(x), x[:1024]]).reshape(-1, 256)
    with interpreted():
        got = np.asarray(jax.jit(as_operand, static_argnums=1)(x, group))
    np.testing.assert_array_equal(got, jax.jit(as_input, static_argnums=1)(x, group))


def test_a_race_fails_a_test():
    def racing(_, x, out, scratch):
        buffer, arrived = scratch
        copy = pltpu.make_async_copy(x, buffer, arrived)
        copy.start()
        out[...] = buffer[...]
        copy.wait()

    x = jnp.ones((8, 128))
    scratch = pltpu.VMEM(x.shape, x.dtype), pltpu.SemaphoreType.DMA(())
    outputs = jax.ShapeDtypeStruct(x.shape, x.dtype), jax.experimental.pallas.BlockSpec()
    with pytest.raises(AssertionError, match="has a race"), interpreted():
        launch(racing, "racing", (1,), (), (x, IN_HBM), outputs, scratch).block_until_ready()


WEIGHTS = {
    "fp8": lambda draw: draw.fp8_weight(2, 72, 192, block=32, power_scales=False),
    "fp4": lambda draw: draw.tiled_weight(4, 2, 2, 72, 192),
    "nvfp4": lambda draw: draw.tiled_weight(4, 2, 2, 72, 192, power_scales=False),
    "tiled fp8": lambda draw: draw.tiled_weight(8, 2, 2, 192, 256, power_scales=False),
    "bf16": lambda draw: draw.tiled_weight(16, 2, 2, 12, 28),
}


@pytest.mark.parametrize("name", quick(WEIGHTS, "fp8"))
def test_a_repacked_weight_expands_to_the_same_matrix(name):
    def both(seed):
        weight = WEIGHTS[name](Synthetic(seed))
        assert Lanewise.of(weight).shape == weight.shape
        return Lanewise.of(weight).expand(1), weight.expand(1)

    np.testing.assert_array_equal(*jax.jit(both)(1))


POOLS = {
    "entries": (Fp8Rows(512, 64), 32),
    "single": (Fp8Rows(512, 64), 1),
    "keys": (Fp4Rows(128), 32),
    "nvfp4": (Nvfp4Rows(512), 64),
    "latent": (Fp8Rows(576, 64), 128),
}


@pytest.mark.parametrize("name", quick(POOLS, "nvfp4"))
def test_rows_in_lines_are_written_and_read_like_plain_ones(name):
    row_format, page_rows = POOLS[name]
    slot, index = np.array([0, 0, 0, 1, 1, 0]), np.array([0, 1, 2, 3 * page_rows - 1, -1, -1])

    def both(seed):
        draw = Synthetic(seed)
        plain = draw.paged_rows(row_format, 2, 3, page_rows, layers=2)
        new = row_format.pack(numbers.widen(draw.normal(len(slot), row_format.width)))
        every = jnp.tile(jnp.arange(plain.capacity), (2, 1))
        plain, lined = (x.replace(pool=x.write(slot, index, new)) for x in (plain, arranged(plain)))
        read = [x.read(jnp.arange(2), every, every >= 0) for x in (plain, lined)]
        return read, (lined.pool, LinedRows.of(plain).pool)

    for pair in jax.jit(both)(1):
        np.testing.assert_array_equal(*pair)
