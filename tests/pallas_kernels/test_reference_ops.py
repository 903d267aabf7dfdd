"""The definitions at the edges that whole models rarely reach."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

from pallas_kernels.attention.reference import RowList, attention
from pallas_kernels.block_scores.reference import block_scores
from pallas_kernels.engram.reference import add_engram
from pallas_kernels.experts.reference import experts
from pallas_kernels.formats.rows import Float32Rows, Fp4Rows, Fp8Rows, Nvfp4Rows, PagedRows
from pallas_kernels.formats.weights import Fp8, Plain, Tiled
from pallas_kernels.grouped_linear.reference import grouped_linear
from pallas_kernels.hyper_connection.reference import (
    Connection,
    read_streams,
    sinkhorn,
    sum_streams,
    weigh_streams,
    write_streams,
)
from pallas_kernels.index_scores.reference import index_scores
from pallas_kernels.linear.reference import linear
from pallas_kernels.norm.reference import layer_norm
from pallas_kernels.router.reference import Routing, route
from pallas_kernels.store.reference import store_rows
from pallas_kernels.swiglu.reference import swiglu
from pallas_kernels.synthetic import Synthetic
from pallas_kernels.top_k.reference import top_k
from tests.model.driver import Driver, Rows, golden, step

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    ("scores", "count", "picks"),
    [
        pytest.param([1, 1, 1, 1, 1], 5, [0, 1, 2], id="equal scores"),
        pytest.param([-0.0, -0.0, 0.0, 0.0, 0.0], 5, [0, 1, 2], id="zeros of both signs"),
        pytest.param([NAN, -9, -NAN, -1, -5], 5, [1, 3, 4], id="NaN comes last"),
        pytest.param([-INF, NAN, -INF, 1, 9], 4, [0, 1, 3], id="NaN ties with -inf"),
        pytest.param([-3e-45, 0, -1e-45, 1e-45, -1], 5, [1, 2, 3], id="subnormals"),
        pytest.param([1, 2, 9, 9, 9], 2, [0, 1, -1], id="too few"),
        pytest.param([9, 9, 9, 9, 9], 0, [-1, -1, -1], id="none"),
    ],
)
def test_top_k_has_one_total_order(scores, count, picks):
    assert top_k(jnp.float32([scores]), jnp.array([count]), k=3).tolist() == [picks]


@pytest.mark.parametrize("unit", [1, 2.0**-149, 2.0**123])
def test_top_k_breaks_ties_by_position_across_its_blocks(unit):
    scores = (np.random.default_rng(0).integers(-20, 20, (4, 1700)) * unit).astype(np.float32)
    counts = np.array([1700, 1537, 513, 101])
    for row, count, picks in zip(scores, counts, top_k(scores, counts, k=100), strict=True):
        np.testing.assert_array_equal(picks, np.sort(np.argsort(-row[:count], stable=True)[:100]))


def test_attention_is_one_softmax_over_its_lists_and_the_sink():
    rng = np.random.default_rng(0)
    rows, queries = rng.normal(size=(128, 8)), rng.normal(size=(3, 2, 8))
    rows[100:] = NAN  # never listed
    sinks = np.float32([[0.5, 60]])
    paged = PagedRows(
        jnp.float32(rows).reshape(1, 4, 32, 8), 0, jnp.arange(4)[None], Float32Rows(8)
    )
    run = RowList(paged, jnp.array([20, 99, 0]), jnp.array([80, 1, 0]))
    picks = RowList(paged, jnp.array([[3, 25], [7, -1], [-1, -1]]), jnp.array([2, 1, 0]))

    heads = attention(jnp.float32(queries), jnp.zeros(3, jnp.int32), [run, picks], sinks, 0)

    seen = [[*range(20, 100), 3, 25], [99, 7], []]
    for query, listed, actual in zip(queries, seen, heads, strict=True):
        shares = np.exp(query @ rows[listed].T / 8**0.5)
        total = shares.sum(-1) + np.exp(sinks[0])
        np.testing.assert_allclose(actual, shares @ rows[listed] / total[:, None], atol=1e-6)


def in_pages(rows, row_format):
    pool = jax.jit(row_format.pack)(jnp.float32(rows)).reshape(1, -1, 8, row_format.words)
    return PagedRows(pool, 0, jnp.arange(pool.shape[1])[None], row_format)


def test_attention_without_a_sink_mixes_leading_channels():
    rng, formats = np.random.default_rng(0), (Fp8Rows(12, group=32), Nvfp4Rows(12))
    rows, queries = rng.choice([-3, 0.5, 1], (2, 8, 12)), np.float32(rng.normal(size=(2, 3, 12)))
    rows[..., 0] = 6  # so that both formats hold them exactly
    slot, options = jnp.zeros(2, jnp.int32), {"scale": 0.1, "values": 8}
    lists = [
        RowList(in_pages(*each), slot, jnp.array([5, 0]))
        for each in zip(rows, formats, strict=True)
    ]

    seen = rows[:, :5].reshape(10, 12)
    shares = np.exp(0.1 * queries[0] @ seen.T)
    expected = shares @ seen[:, :8] / shares.sum(-1, keepdims=True)
    heads = attention(queries, slot, lists, None, 0, **options)
    np.testing.assert_allclose(heads, [expected, 0 * expected], atol=2e-6)


@pytest.mark.parametrize(
    ("row_format", "gains", "stored"),
    [
        (Fp4Rows(4, hadamard=False), None, [2, -2, -4, 3]),
        (Fp8Rows(4, 2), np.float32([[3, 5]]), [3, -5, -4, 3]),
    ],
)
def test_only_channels_with_gains_are_normalised_and_zeros_stay_zeros(row_format, gains, stored):
    x, quarter_turn = jnp.bfloat16([[2, -2, 3, 4], [0, 0, 0, 0]]), jnp.float32([[0, 1]] * 2)
    rows, slot = in_pages(np.ones((8, 4)), row_format), jnp.zeros(2, jnp.int32)
    pool = store_rows(x, gains, quarter_turn, rows, slot, jnp.arange(2), eps=1e-20)
    assert jax.jit(row_format.unpack)(pool)[0, 0, :2].tolist() == [stored, [0] * 4]


def test_listed_blocks_score_to_the_bit_as_they_do_among_all_keys():
    rng, packed = np.random.default_rng(0), Fp8Rows(16, group=128)
    queries = jax.jit(packed.pack)(np.float32(rng.normal(size=(1, 4, 16))))
    keys, weights = in_pages(rng.normal(size=(400, 16)), packed), jnp.float32([[1, -2, 3, 4]])
    asked = queries, weights, keys, jnp.array([0])
    blocks = np.int32([[*range(1, 100, 2), -1]])
    listed = index_scores(*asked, jnp.array([199]), blocks, block_size=4)
    every = index_scores(*asked, jnp.array([400]))
    assert listed.shape == (1, 204)
    np.testing.assert_array_equal(listed[0, :199], every.reshape(100, 4)[1::2].ravel()[:199])


def test_a_block_scores_its_best_counted_place_and_the_newest_beats_all():
    scores = np.float32(np.random.default_rng(0).normal(size=(3, 1400)))
    scores[:, :3] = NAN
    counts, newest = np.int32([1400, 1031, 2]), np.int32([699, -1, 0])
    best = block_scores(scores, counts, newest, size=2)
    scores[:, :3], scores[1, 1031] = -INF, -INF
    expected = scores.reshape(3, 700, 2).max(-1)
    expected[0, 699] = expected[2, 0] = INF
    for row, blocks in enumerate([700, 516, 1]):
        np.testing.assert_array_equal(best[row, :blocks], expected[row, :blocks])


def test_the_router_tells_apart_biases_that_bfloat16_cannot():
    bias = jnp.float32([[8.99, 8.9901, 8.9902, 8.9899]])
    routing = Routing(bias, jnp.zeros((1, 5, 2), jnp.int32), jnp.array([-1]))
    chosen, weights = route(jnp.zeros((2, 4)), jnp.array([3, -1]), routing, 0, scale=1.5)
    assert chosen.tolist() == [[2, 1], [-1, -1]]
    assert weights.tolist() == [[0.75, 0.75], [0, 0]]  # the bias chooses, and does not weigh


def test_a_table_chooses_by_token_but_scores_still_weigh():
    routing = Routing(jnp.zeros((1, 3)), jnp.array([[[0, 1], [2, 0]]]), jnp.array([0]))
    logits = np.float32([[1, 9, -1]])
    chosen, weights = route(logits, jnp.array([1]), routing, 0, scale=2)
    scores = np.sqrt(np.log1p(np.exp(logits[:, [2, 0]])))
    assert chosen.tolist() == [[2, 0]]
    np.testing.assert_allclose(weights, 2 * scores / scores.sum(), rtol=1e-6)


def test_a_group_is_judged_by_its_best_two_experts():
    scores = np.float32([[0.9, 0.1, 0.1, 0.6, 0.5, 0.4, 0.3, 0.2, 0.2]])
    bias = jnp.zeros((1, 9)).at[0, 5].set(0.15) - 2  # below zero, yet above any barred expert
    routing = Routing(bias, jnp.zeros((1, 1, 2), jnp.int32), jnp.array([-1]))
    logits, options = np.log(scores / (1 - scores)), {"scoring": "sigmoid", "groups": (3, 1)}
    chosen, weights = route(logits, jnp.array([7]), routing, 0, scale=2, **options)
    assert chosen.tolist() == [[3, 5]]
    np.testing.assert_allclose(weights, [[1.2, 0.8]], rtol=1e-6)


@pytest.mark.parametrize(("normalize", "expected"), [(False, [0.6, 0.2]), (True, [1.5, 0.5])])
def test_under_a_softmax_a_group_is_judged_by_its_best_expert(normalize, expected):
    logits = np.log(np.float32([[0.25, 0.25, 0.05, 0.05, 0.1, 0.3]])) + 90
    routing = Routing(jnp.zeros((1, 6)), jnp.zeros((1, 1, 2), jnp.int32), jnp.array([-1]))
    options = {"scoring": "softmax", "normalize": normalize, "groups": (3, 1)}
    chosen, weights = route(logits, jnp.array([7]), routing, 0, scale=2, **options)
    assert chosen.tolist() == [[5, 4]]
    np.testing.assert_allclose(weights, [expected], rtol=1e-4)


def test_an_input_shares_its_scales_as_the_weight_says():
    x = jnp.zeros((1, 64), jnp.bfloat16).at[0, 0].set(2.0**20).at[0, 32].set(1.0625)
    codes = jnp.zeros((1, 1, 1, 64), jnp.uint8).at[..., 32].set(0x38)  # picks channel 32

    def seen(group):
        scales = jnp.ones((1, 1, 1, 64 // group))
        tiled = Tiled.pack_fp8(codes, scales, (1, group))
        dense = linear(x, Fp8(codes[0], scales[0], (1, group)), 0)
        return [dense, grouped_linear(x, tiled, 0, quantize=True), grouped_linear(x, tiled, 0)]

    assert np.ravel(jax.jit(lambda: seen(32) + seen(64))()).tolist() == [1, 1, 1.0625, 0, 0, 1.0625]


def test_weighing_and_then_summing_streams_is_reading_them():
    draw, options = Synthetic(0), {"rounds": 3, "eps": 1e-6, "norm_eps": 1e-20}

    @jax.jit
    def both_ways():
        parts = draw.floats(1, 3), draw.floats(1, 8), draw.floats(1, 6)
        connection = Connection(Plain(draw.floats(1, 8, 12)), *parts)
        streams = draw.floats(3, 2, 6).at[1].set(0)
        read, mixing = weigh_streams(streams, connection, 0, **options)
        x = sum_streams(streams, read, connection.gain, 0, eps=1e-20)
        return (x, mixing), read_streams(streams, connection, 0, **options)

    for in_halves, at_once in zip(*both_ways(), strict=True):
        np.testing.assert_allclose(in_halves, at_once, rtol=1e-5, equal_nan=False)


def test_a_stream_recalls_by_the_signed_root_of_its_match():
    streams = jnp.float32([[[3] * 4, [-5] * 4], [[0] * 4] * 2])
    keys_value = jnp.float32([[7] * 8 + [1, 2, 3, 4], [0] * 12])
    gains = jnp.float32([[[2] * 4, [3] * 4, [1] * 4, [1.5] * 4]])  # matches of 4 and -9
    added = add_engram(streams, keys_value, gains, 0, eps=1e-20) - streams
    expected = np.outer(1 / (1 + np.exp([-2, 3])), [1, 2, 3, 4])
    np.testing.assert_allclose(added, [expected, 0 * expected], atol=1e-6)


def test_layer_norm_centres_before_it_scales():
    x, gains, biases = jnp.float32([[1, 5]]), jnp.float32([[2, 3]]), jnp.float32([[10, 20]])
    np.testing.assert_allclose(layer_norm(x, gains, biases, 0, eps=12), [[9, 21.5]], rtol=1e-6)


def silu(x):
    return x / (1 + np.exp(-x))


def test_swiglu_bounds_the_gate_above_and_the_other_branch_on_both_sides():
    hidden = swiglu(jnp.float32([[5, -5, 1, 5, -5, 1]]), limit=2)
    np.testing.assert_allclose(hidden, [[silu(2) * 2, silu(-5) * -2, silu(1)]], rtol=1e-6)


def test_experts_clamp_and_leave_unchosen_weights_unread():
    rng = np.random.default_rng(0)
    x, shared, shares = (rng.normal(size=shape) for shape in [(11, 6), (11, 6), (11, 2)])
    gate_up, down = rng.normal(size=(4, 10, 6)), rng.normal(size=(4, 6, 5))
    gate_up[2] = down[2] = NAN
    chosen = np.array([[3, 0]] * 9 + [[1, 3], [-1, -1]])
    weights = (Plain(jnp.float32(stack[None])) for stack in (gate_up, down))
    inputs = jnp.float32(x), jnp.array(chosen), jnp.float32(shares), jnp.float32(shared)

    actual = experts(*inputs, *weights, 0, limit=1.5)

    expected = shared.copy()
    for token, place in np.argwhere(chosen >= 0):
        gate, up = np.split(gate_up[chosen[token, place]] @ x[token], 2)
        hidden = silu(np.minimum(gate, 1.5)) * up.clip(-1.5, 1.5)
        expected[token] += shares[token, place] * down[chosen[token, place]] @ hidden
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_sinkhorn_ends_on_the_columns_whether_or_not_it_has_converged():
    matrix = sinkhorn(jnp.float32([[9, 0, 0], [9, 0, 0], [0, 1, 2]]), 2, 1e-6)
    np.testing.assert_allclose(matrix.sum(0), 1, atol=1e-5)
    assert np.abs(matrix.sum(1) - 1).max() > 0.1


def test_the_mixing_matrix_is_indexed_by_source_first():
    mixing = jnp.float32([[[100, 0], [0, 1], [0, 0]]])  # y to stream 0, and stream 0 to stream 1
    streams = write_streams(jnp.float32([[[2], [3]]]), jnp.float32([[5]]), mixing)
    assert streams.ravel().tolist() == [500, 2]


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_every_product_in_a_step_asks_for_full_precision(dtype):
    """A CPU gives it anyway, but a GPU would use TF32 and a TPU bfloat16."""
    driver, rows = Driver(*golden("dspark", dtype)), Rows(*np.zeros((3, 1), np.int32))
    traced = step.trace(driver.model, driver.params, driver.pools, driver.tables, rows)
    products = [
        each for each in equations(traced.jaxpr.jaxpr) if each.primitive.name == "dot_general"
    ]
    assert {each.params["precision"] for each in products} == {(jax.lax.Precision.HIGHEST,) * 2}
