from dataclasses import fields
from functools import partial
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.families.registry import PRESETS
from dsv4_jax.model.model import Model
from dsv4_jax.runtime.compile.abstract import abstract_params
from pallas_kernels.formats.activations import Quantized, Rounded, plain
from pallas_kernels.formats.rows import Fp4Rows
from pallas_kernels.formats.weights import Dense, Tiled
from pallas_kernels.linear.reference import project
from pallas_kernels.ops import Ops, all_kernels
from pallas_kernels.rotary_attention.reference import Rope
from pallas_kernels.synthetic import Synthetic
from tests.pallas_kernels import cases
from tests.pallas_kernels.cases import needs_mosaic
from tests.pallas_kernels.family_cases import FAMILY_CASES, experts, grouped, linear

CASES = cases.CASES | FAMILY_CASES
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def hopper_op(name):
    return getattr(all_kernels("gpu"), name)


def kernel(case):
    def run(*args, **options):
        results = hopper_op(case.op)(*args, **case.options, **options)
        return jax.tree.map(plain, results, is_leaf=lambda x: isinstance(x, Quantized | Rounded))

    return run


def defined_parts(case, op):
    def run(*args):
        parts = jax.tree.leaves(case.defined(op(*args), *args))
        return [part.astype(jnp.float32).reshape(len(part), -1) for part in parts]

    return jax.jit(run)


def test_every_op_has_cases():
    # Each of these is held to its small kernels, below.
    fused = {"rotary_attention", "add_and_norm", "write_and_sum_streams"}
    dense = {"plan_attention", "dense_attention", "store_heads"}  # in test_dense_attention.py
    on_meshes = {"send_rows"}  # in tests/parallel
    adapters = {"add_low_rank"}  # in test_low_rank.py
    covered = {case.op for case in CASES.values()} | fused | dense | on_meshes | adapters
    assert covered == {field.name for field in fields(Ops)}


@pytest.mark.lowering
@needs_mosaic
@each_case
def test_kernel_lowers_for_cuda(case):
    args = jax.eval_shape(lambda: case.make(Synthetic(0)))
    traced = jax.jit(kernel(case)).trace(*args)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
    ours = traced.out_info
    expected = jax.eval_shape(partial(getattr(Ops(), case.op), **case.options), *args)
    if case.op == "expert_outputs":  # each version lays its rows out in its own way
        ours, expected = (jax.eval_shape(case.defined, x) for x in (ours, expected))
    assert jax.tree.leaves(ours) == jax.tree.leaves(expected)


@pytest.mark.gpu
@each_case
def test_kernel_matches_its_reference_every_time(case):
    args = jax.jit(lambda seed: case.make(Synthetic(seed)))(1)
    reference = defined_parts(case, partial(getattr(Ops(), case.op), **case.options))
    run = defined_parts(case, kernel(case))
    first = jax.device_get(run(*args))
    for got, expected in zip(first, jax.device_get(reference(*args)), strict=True):
        assert np.abs(expected).max() > 0
        error, size = (np.linalg.norm(x, axis=1) for x in (got - expected, expected))
        worst = np.argmax(np.nan_to_num(error - case.tolerance * size, nan=np.inf))
        assert error[worst] <= case.tolerance * size[worst], f"row {worst}"
    for _ in range(5):  # a race shows as bits that move
        for again, got in zip(jax.device_get(run(*args)), first, strict=True):
            np.testing.assert_array_equal(again, got)


@pytest.mark.gpu
def test_experts_with_any_scales_are_as_near_to_float32_as_their_reference():
    case = experts(8, 8, 6144, 2048, scales=lambda weight: weight, power_scales=False)
    args = jax.jit(lambda seed: case.make(Synthetic(seed)))(1)
    reference = jax.jit(partial(Ops().experts, **case.options))
    exact = reference(args[0].astype(jnp.float32), *args[1:])
    ours, theirs = (np.linalg.norm(op(*args) - exact) for op in (kernel(case), reference))
    assert ours <= 1.05 * theirs < 0.1 * np.linalg.norm(exact)


def w4a8_product(x, weight, tokens):
    from pallas_kernels.hopper.matmul import Tiles, matmul
    from pallas_kernels.hopper.matmul_fp4 import Fp4Weights
    from pallas_kernels.linear.gpu import quantize

    codes, scales = quantize(x)
    tiles = Tiles(tokens, depth=2)
    return matmul("product", codes, Fp4Weights(weight, scales), 0, tiles, jnp.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [8, 64, 128])
def test_fp4_becomes_fp8_exactly_whatever_its_scales(tokens):
    """Each token picks out one column. Only a group 2 ** 27 below its neighbour is dropped."""
    rng = np.random.default_rng(0)
    largest = np.r_[np.arange(32, 161), rng.integers(115, 132, 127)]  # of each row
    exponents = largest[:, None] - rng.integers(0, 27, (256, 16)) * rng.integers(0, 2, (256, 1))
    exponents[-1, :4] = 130, 104, 103, 0
    packed = rng.integers(0, 256, (1, 1, 256, 256), np.uint8)
    weight = Tiled.pack_fp4(packed, exponents.astype(np.uint8)[None, None])
    expected = np.array(weight.expand(0, 0))
    expected[-1, 64:128] = 0
    product = jax.jit(w4a8_product, static_argnums=2)
    got = product(jnp.eye(512, dtype=jnp.bfloat16), weight, tokens)
    np.testing.assert_array_equal(got.T, expected)


@pytest.mark.gpu
def test_w4a8_sums_keep_more_bits_than_their_results_and_the_same_in_any_tile():
    draw = Synthetic(0)
    x = draw.normal(256, 4096) * 2.0 ** draw.integers(-6, 6, 256, 32).repeat(128, 1)
    x, weight = x.astype(jnp.bfloat16), draw.tiled_weight(4, 1, 1, 256, 4096)
    first, *others = (jax.jit(w4a8_product, static_argnums=2)(x, weight, n) for n in (8, 16, 64))
    exact = project(x, weight.expand(0, 0), weight.input_group)
    error, size = (np.linalg.norm(each, axis=1) for each in (first - exact, exact))
    assert (error < 2.0**-11 * size).all()  # a quarter of what rounding to bfloat16 may take
    for other in others:
        np.testing.assert_array_equal(other, first)


@pytest.mark.gpu
def test_every_bfloat16_rounds_to_the_fp4_of_the_reference():
    magnitudes = np.arange(0x40C0 + 1, dtype=np.uint16).view(jnp.bfloat16)  # from 0 to 6
    x = np.full((2 * len(magnitudes), 1, 128), 6, jnp.bfloat16)  # so every scale is 1
    x[:, 0, 0] = np.r_[magnitudes, -magnitudes]
    rows = Fp4Rows(128, hadamard=False)
    operands = x, np.tile(np.float32([1, 0]), (len(x), 32))
    got, expected = (
        rows.unpack(ops.pack_queries(*operands, row_format=rows))
        for ops in (all_kernels("gpu"), Ops())
    )
    assert len(np.unique(expected)) == 15
    np.testing.assert_array_equal(got, expected)


MANY_ROWS = [
    name
    for name, case in CASES.items()
    if case.op in ("linear", "grouped_linear", "experts")
    and (name in FAMILY_CASES or name.startswith("flash"))
    and "-8x" not in name
]


@pytest.mark.gpu
@pytest.mark.parametrize("name", MANY_ROWS)
def test_few_rows_are_multiplied_to_the_bit_as_many_are(name):
    case = CASES[name]
    args = jax.jit(lambda seed: case.make(Synthetic(seed)))(1)
    many = kernel(case)(*args)
    for count in (count for count in (5, 13, 40) if count < len(many)):
        few = [x[-count:] if getattr(x, "ndim", 0) == 2 else x for x in args]
        np.testing.assert_array_equal(kernel(case)(*few), many[-count:], f"{count} rows")


# Cases whose rows get the widest tiles once they are repeated to this many.
WIDEST = [("flash-experts-4bit-400", 800), ("flash-grouped_linear-8bit-520", 1536)]


def on_repeated_rows(case, count, *args):
    rows = np.arange(count) % len(args[0])
    return kernel(case)(*(x[rows] if getattr(x, "ndim", 0) == 2 else x for x in args))


@pytest.mark.lowering
@needs_mosaic
@pytest.mark.parametrize(("name", "count"), WIDEST)
def test_the_widest_tiles_lower_for_cuda(name, count, monkeypatch):
    from pallas_kernels.hopper import matmul

    monkeypatch.setattr(matmul, "stage_count", spy := Mock(wraps=matmul.stage_count))
    args = jax.eval_shape(lambda: CASES[name].make(Synthetic(0)))
    traced = jax.jit(partial(on_repeated_rows, CASES[name], count)).trace(*args)
    assert min(call.args[0].tokens for call in spy.call_args_list) > matmul.MOST_TOKENS
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "count"), WIDEST)
def test_the_widest_tiles_give_the_bits_of_the_usual_ones_every_time(name, count):
    case = CASES[name]
    args = jax.jit(lambda seed: case.make(Synthetic(seed)))(1)
    usual, run = np.asarray(kernel(case)(*args)), jax.jit(partial(on_repeated_rows, case, count))
    for _ in range(6):
        np.testing.assert_array_equal(run(*args), usual[np.arange(count) % len(usual)])


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [4, 8, 16])
def test_a_warp_sums_to_the_bit_as_a_warpgroup_does(bits):
    """In float32, from sums that are subnormal to sums that overflow, with cancellation."""
    from pallas_kernels.hopper.matmul import Tiles, matmul
    from pallas_kernels.hopper.matmul_widening import BY_WARP, TiledWeights

    @jax.jit
    def sums(seed):
        draw = Synthetic(seed)
        spread = draw.integers(-24, 1, 256, 1024) * (jnp.arange(256)[:, None] % 2)
        x = jnp.ldexp(draw.floats(256, 1024), jnp.arange(-128, 128)[:, None] + spread)
        weight = draw.tiled_weight(bits, 1, 1, 1024, 1024, block=32 if bits == 4 else 128)
        operands = x.astype(jnp.bfloat16), TiledWeights(weight)
        return [matmul("sums", *operands, 0, Tiles(n), jnp.float32) for n in (BY_WARP, 64)]

    by_warp, by_group = jax.device_get(sums(1))
    assert (np.isfinite(by_group) & (by_group != 0)).mean() > 0.8
    np.testing.assert_array_equal(by_warp, by_group)


@pytest.mark.gpu
@pytest.mark.parametrize("model", cases.MODELS)
def test_passing_many_streams_gives_the_bits_of_writing_and_reading_a_few(model):
    case = CASES[f"{model}-pass_streams-1100"]
    *rows, connection, layer = jax.jit(lambda seed: case.make(Synthetic(seed)))(1)
    written = hopper_op("write_streams")(*(x[-5:] for x in rows))
    read = hopper_op("read_streams")(written, connection, layer, **case.options)
    for alone, passed in zip((written, *read), kernel(case)(*rows, connection, layer), strict=True):
        np.testing.assert_array_equal(alone, passed[-5:])


@pytest.mark.gpu
@pytest.mark.parametrize("model", cases.MODELS)
@pytest.mark.parametrize("name", ["pass_streams-1100", "norm_for_linears-9", "swiglu-clamped"])
def test_an_op_quantizes_its_result_as_a_linear_would(model, name):
    from pallas_kernels.linear.gpu import quantize

    case = CASES[f"{model}-{name}"]
    args = jax.jit(lambda seed: case.make(Synthetic(seed)))(1)
    op = partial(hopper_op(case.op), *args, **case.options)
    x = op()[1] if case.op == "pass_streams" else op(group=128)
    codes, scales = quantize(x.values)
    np.testing.assert_array_equal(x.codes.view(np.uint8), codes.view(np.uint8))
    np.testing.assert_array_equal(x.scales[:, : len(codes)], scales[:, : len(codes)])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["flash-norm_for_linears-9", "flash-swiglu-clamped"])
def test_an_op_rounds_its_result_as_a_linear_with_blocks_of_32_would(name):
    from pallas_kernels.linear.gpu import as_rounded

    case = CASES[name]
    args = jax.jit(lambda seed: case.make(Synthetic(seed)))(1)
    x = hopper_op(case.op)(*args, **case.options, group=32)
    np.testing.assert_array_equal(x.values, kernel(case)(*args))
    np.testing.assert_array_equal(x.permuted, as_rounded(x.values))


@pytest.mark.lowering
@needs_mosaic
@pytest.mark.parametrize(
    "case",
    [linear(8, 64, 128, block=64), grouped(8, 8, 2, 64, 128, block=16), experts(16, 8, 128, 96)],
    ids=str,
)
def test_a_weight_that_no_kernel_takes_gets_the_reference(case, caplog):
    args = jax.eval_shape(lambda: case.make(Synthetic(0)))
    lowered = jax.jit(kernel(case)).trace(*args).lower(lowering_platforms=("cuda",))
    assert "mosaic_gpu" not in lowered.as_text()
    assert f"{case.op} runs its XLA reference for" in caplog.text


@pytest.mark.lowering
@needs_mosaic
@pytest.mark.parametrize("name", PRESETS)
def test_the_kernels_take_every_matrix_of_a_release(name):
    from pallas_kernels.hopper.matmul_widening import TiledWeights
    from pallas_kernels.linear.gpu import takes

    config = open_checkpoint(name, load_format="dummy").config
    params = abstract_params(Model(config, jnp.bfloat16, Ops()))
    for path, weight in jax.tree.leaves_with_path(params, lambda node: hasattr(node, "expand")):
        if isinstance(weight, Dense | Tiled):
            assert (TiledWeights.takes if isinstance(weight, Tiled) else takes)(weight), path


MANY_QUERIES = [name for name in CASES if name.endswith(("-picked", "-long", "no-window"))]


def among_many_and_alone(case, queries, slot, lists, *sinks):
    rows = np.array([-1, 0, 2, 5, 6, 7, 40, -3])  # padding, and lists of every kind of length
    few = [each.replace(indices=each.indices[rows], count=each.count[rows]) for each in lists]
    many = jax.tree.map(lambda x: x[rows], kernel(case)(queries, slot, lists, *sinks))
    return many, kernel(case)(queries[rows], slot[rows], few, *sinks)


@pytest.mark.lowering
@needs_mosaic
@pytest.mark.parametrize("name", MANY_QUERIES)
def test_few_queries_have_kernels_of_their_own(name):
    case = CASES[name]
    args = jax.eval_shape(lambda: case.make(Synthetic(0)))
    lowered = jax.jit(partial(among_many_and_alone, case)).trace(*args)
    is_long = sum(each.longest for each in args[2]) > 1536
    text = lowered.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@mosaic_gpu") == (4 if is_long else 3)


@pytest.mark.gpu
@pytest.mark.parametrize("name", MANY_QUERIES)
def test_few_queries_attend_to_the_bit_as_many_do(name):
    case = CASES[name]
    args = jax.jit(lambda seed: case.make(Synthetic(seed)))(1)
    both = jax.jit(partial(among_many_and_alone, case))(*args)
    for among_many, alone in zip(*map(jax.tree.leaves, both), strict=True):
        np.testing.assert_array_equal(alone, among_many)


@jax.jit(static_argnums=0)
def added_and_normed(width):
    """Returns the results of the small ops, and those of the fused kernel."""
    ops, draw = all_kernels("gpu"), Synthetic(1)
    args = draw.normal(9, width), draw.normal(9, width), draw.floats(2, width), 1
    return [op(ops, *args, eps=1e-6) for op in (Ops.add_and_norm, ops.add_and_norm)]


@pytest.mark.lowering
@needs_mosaic
def test_add_and_norm_lowers_for_cuda():
    traced = added_and_normed.trace(2048)
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu") == 2
    assert traced.out_info[0] == traced.out_info[1]


@pytest.mark.gpu
@pytest.mark.parametrize("width", [576, 2048, 6144])
def test_add_and_norm_gives_the_bits_of_its_small_ops(width):
    composed, fused = np.float32(added_and_normed(width))
    assert np.abs(composed).mean() > 0.5
    np.testing.assert_array_equal(fused, composed)


@jax.jit(static_argnums=0)
def written_and_summed(width):
    """Returns the results of the small ops, and those of the fused kernel, for a V4.1 linear."""
    from pallas_kernels.linear.gpu import as_rounded

    ops, draw = all_kernels("gpu"), Synthetic(1)
    written = draw.normal(9, 4, width), draw.normal(9, width), draw.floats(9, 5, 4)
    args = ops, *written, draw.floats(9, 4), draw.floats(2, width), 1
    forms = Ops.write_and_sum_streams, ops.write_and_sum_streams
    both = (op(*args, eps=1e-20, group=32) for op in forms)
    return [jnp.hstack([streams.reshape(9, -1), plain(x), as_rounded(x)]) for streams, x in both]


@pytest.mark.lowering
@needs_mosaic
def test_write_and_sum_streams_lowers_for_cuda():
    traced = written_and_summed.trace(5120)
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu") == 3 + 1
    assert traced.out_info[0] == traced.out_info[1]


@pytest.mark.gpu
@pytest.mark.parametrize("width", [384, 5120])
def test_write_and_sum_streams_gives_the_bits_of_its_small_ops(width):
    composed, fused = np.float32(written_and_summed(width))
    assert np.abs(composed).mean() > 0.5
    np.testing.assert_array_equal(fused, composed)


ROTATED = [  # a case of `attention`, whether its results are rotated back, and a norm of queries
    ("flash-attention-picked", True, 1e-6),
    ("flash-attention-long", True, 1e-6),
    ("pro-attention-picked", True, 1e-6),
    ("tiny-attention-picked", True, 1e-6),
    ("v41-attention-picked", True, None),
    ("glm-attention-picked", False, None),
]


def rotated_operands(name, rotates_back, norm_eps, seed):
    draw = Synthetic(seed)
    queries, *rest = CASES[name].make(draw)
    inverse = draw.cos_sin(len(queries)) if rotates_back else None
    return Rope(draw.cos_sin(len(queries)), inverse, norm_eps), queries, *rest


def composed_and_fused(name, rope, queries, slot, lists, *sinks):
    """Returns the small kernels' result, and the fused one for all queries and for 8 of them."""
    ops, options = all_kernels("gpu"), CASES[name].options
    rows = np.arange(-1, -9, -1)  # XLA would pass a slice in place, too little aligned for a kernel
    few = [each.replace(indices=each.indices[rows], count=each.count[rows]) for each in lists]
    last = jax.tree.map(lambda x: x[rows], (rope, queries, slot))
    return (
        Ops.rotary_attention(ops, rope, queries, slot, lists, *sinks, **options),
        ops.rotary_attention(ops, rope, queries, slot, lists, *sinks, **options),
        ops.rotary_attention(ops, *last, few, *sinks, **options),
    )


@pytest.mark.lowering
@needs_mosaic
@pytest.mark.parametrize("case", ROTATED, ids=lambda case: case[0])
def test_rotary_attention_lowers_for_cuda(case):
    args = jax.eval_shape(partial(rotated_operands, *case), 0)
    traced = jax.jit(partial(composed_and_fused, case[0])).trace(*args)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
    assert traced.out_info[0] == traced.out_info[1]


@pytest.mark.gpu
@pytest.mark.parametrize("case", ROTATED, ids=lambda case: case[0])
def test_rotary_attention_gives_the_bits_of_its_small_kernels_every_time(case):
    args = jax.jit(partial(rotated_operands, *case))(1)
    run = jax.jit(partial(composed_and_fused, case[0]))
    for _ in range(6):
        composed, many, few = (x.astype(np.float32) for x in jax.device_get(run(*args)))
        assert 0 < np.abs(composed[-8:]).max() < np.inf
        np.testing.assert_array_equal(many, composed)
        np.testing.assert_array_equal(few, composed[:-9:-1])


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["flash", "v41", "glm"])
def test_a_key_scores_the_same_bits_in_a_run_alone_and_in_a_listed_block(model):
    case = CASES[f"{model}-index_scores-prefill"]
    queries, weights, keys, slot, count = jax.jit(lambda seed: case.make(Synthetic(seed)))(1)
    rows = np.array([0, 13, 14, 15, 40, 83])
    few = queries[rows], weights[rows], keys, slot[rows], count[rows]
    blocks = np.tile(np.arange(keys.capacity // 8, dtype=np.int32), (len(rows), 1))
    in_runs = kernel(case)(queries, weights, keys, slot, count)[rows]
    for scores in (kernel(case)(*few), kernel(case)(*few, blocks, block_size=8)):
        np.testing.assert_array_equal(case.defined(scores, *few), case.defined(in_runs, *few))
