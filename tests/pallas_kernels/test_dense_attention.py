"""Attention over whole contexts, and the ops that prepare its heads: references and kernels."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.dense_attention.reference import Heads
from pallas_kernels.formats.rows import Bf16Rows, Float32Rows
from pallas_kernels.formats.tpu import LinedRows
from pallas_kernels.ops import Ops, all_kernels
from pallas_kernels.synthetic import Synthetic
from tests.pallas_kernels.cases import needs_mosaic, ragged
from tests.pallas_kernels.family_cases import FAMILY_CASES

SMALL = {"grouped": Heads(6, 2, 16), "latent": Heads(10, 1, 32, rank=24)}
RELEASED = {
    "qwen": Heads(32, 4, 128),
    "smollm": Heads(9, 3, 64),
    "ungrouped": Heads(2, 2, 128),
    "v2-lite": Heads(16, 1, 576, rank=512),
    "v2-lite-shard": Heads(2, 1, 576, rank=512),
}
SHORT = (2, 0, 3), (0, 120, 11), (1, 255, 1), (3, 300, 2)  # slot, first position and tokens
LONG = (2, 0, 70), (0, 1000, 100), (1, 9215, 1), (3, 4090, 130)


def each(table, *names):
    return pytest.mark.parametrize("heads", [table[n] for n in names or table], ids=names or table)


def operands(heads, requests, seed, dtype=jnp.bfloat16):
    """Returns queries, slots, counts and cached rows. Every row that is not written holds NaN."""
    draw, (slot, position) = Synthetic(seed), ragged(*requests, padding=3)
    row_format = (Bf16Rows if dtype == jnp.bfloat16 else Float32Rows)(heads.kv * heads.cached_size)
    lengths = np.array([first + tokens for _, first, tokens in sorted(requests)])
    rows = draw.paged_rows(row_format, len(lengths), lengths.max() // 128 + 1, 128, layers=2)
    unwritten = np.arange(rows.capacity).reshape(-1, 128, 1) >= lengths[:, None, None, None]
    nan = row_format.pack(jnp.full(row_format.width, jnp.nan))
    pool = rows.pool.at[1, rows.table].set(jnp.where(unwritten, nan, rows.pool[1, rows.table]))
    queries = draw.normal(len(slot), heads.count, heads.size, dtype=dtype, scale=2)
    return queries, jnp.where(position < 0, -1, slot), position + 1, rows.replace(pool=pool)


def drawn(heads, requests, dtype=jnp.bfloat16):
    return jax.jit(partial(operands, heads, requests, dtype=dtype))(1)


@partial(jax.jit, static_argnums=(0, 1))
def attend(ops, heads, queries, slot, count, rows):
    plan = ops.plan_attention(slot, count, heads=heads)
    return ops.dense_attention(queries, plan, rows, scale=heads.size**-0.5)


def in_float64(heads, queries, slot, count, rows):
    cached = np.float64(rows.format.unpack(rows.pool[rows.layer]))[np.asarray(rows.table)]
    cached = cached.reshape(len(cached), rows.capacity, heads.kv, -1)
    out = np.zeros((len(queries), heads.count, heads.value_size))
    for token, (query, at, n) in enumerate(zip(np.float64(queries), slot, count, strict=True)):
        for head in range(heads.count if n else 0):
            seen = cached[at, :n, head // heads.group]
            logits = seen[:, : heads.size] @ query[head] * heads.size**-0.5
            weights = np.exp(logits - logits.max())
            values = seen[:, : heads.rank] if heads.rank else seen[:, heads.size :]
            out[token, head] = weights @ values / weights.sum()
    return out


def same_bits(got, expected):
    assert np.isfinite(np.float32(expected)).all()
    assert np.asarray(got).tobytes() == np.asarray(expected).tobytes()


def some_alone(ops, heads, tokens, queries, slot, count, rows):
    return attend(ops, heads, queries[tokens], slot[tokens], count[tokens], rows)


@each(SMALL)
def test_the_reference_is_a_softmax_over_the_context_whatever_the_batch_or_the_heads(heads):
    queries, slot, count, rows = args = drawn(heads, SHORT, jnp.float32)
    together = np.asarray(attend(Ops(), heads, *args))
    np.testing.assert_allclose(together, in_float64(heads, *args), atol=2e-5)
    for tokens in np.array([[12], [2], [16]]):
        same_bits(some_alone(Ops(), heads, tokens, *args), together[tokens])
    shard = replace(heads, count=heads.count // 2, kv=1)
    last = rows.pool[..., -shard.cached_size :]
    rows = rows.replace(pool=last, format=Float32Rows(shard.cached_size))
    of_shard = attend(Ops(), shard, queries[:, shard.count :], slot, count, rows)
    same_bits(of_shard, together[:, shard.count :])


def test_the_reference_reads_bfloat16_rows_as_a_gpu_and_as_a_tpu_holds_them():
    heads = SMALL["grouped"]
    *rest, rows = args = drawn(heads, SHORT)
    result = attend(Ops(), heads, *args)
    np.testing.assert_allclose(np.float64(result), in_float64(heads, *args), atol=0.03)
    same_bits(attend(Ops(), heads, *rest, jax.jit(LinedRows.of)(rows)), result)


def test_rows_of_other_heads_than_the_plan_is_for_are_refused():
    args = jax.eval_shape(partial(operands, SMALL["grouped"], SHORT), 0)
    with pytest.raises(ValueError, match="cached rows of 64"):
        attend.trace(Ops(), Heads(6, 3, 16), *args)


def test_a_head_is_normalised_then_rotated_by_halves_and_its_value_is_left_alone():
    qkv = jnp.float32([[[[3, 0, 4, 0], [0, 6, 0, 8], [1, 2, 3, 4]]]])
    gains = jnp.float32([[[1, 1, 1, 1], [1, 2, 1, 3]]]) * 2.5
    quarter_and_half_turns = jnp.float32([[0, 1, -1, 0]])
    queries, rows = Ops.prepare_heads(qkv, gains, quarter_and_half_turns, 0, eps=0.0)
    np.testing.assert_allclose(queries, [[[-4, 0, 3, 0]]], atol=1e-5)
    np.testing.assert_allclose(rows, [[0, -6, 0, -12, 1, 2, 3, 4]], atol=1e-5)


@pytest.mark.lowering
@needs_mosaic
@pytest.mark.parametrize("tokens", [256, 300], ids=["split", "whole"])
@each(RELEASED, "smollm")
def test_the_kernels_plan_gives_each_query_its_rows_once_in_order_and_no_others(heads, tokens):
    """The kernels follow the plan unchecked. The last context has more segments than parts."""
    from pallas_kernels.dense_attention.gpu_plan import SEGMENT

    requests = (2, 0, 70), (0, 1000, 100), (3, 511, 1), (2, 70, 1), (1, 199_999, 1)
    slot, position = np.asarray(ragged(*requests, padding=tokens - 173))
    slot, count = np.where(position < 0, -1, slot), position + 1
    plan = jax.device_get(all_kernels("gpu").plan_attention(slot, count, heads=heads))
    reached, parts = np.zeros((2, tokens * heads.group), int)
    for first, size, at, start, end, part, *_ in plan.items[: plan.used[0]]:
        queries = np.arange(first, first + size)
        own = queries // heads.group
        assert start % SEGMENT == 0
        assert end <= count[own].max()
        assert (slot[own] == at).all() or not end
        assert (reached[queries] == start).all()
        assert (parts[queries] == part).all()
        reached[queries], parts[queries] = end, part + 1
    assert (reached >= count.repeat(heads.group)).all()
    assert (parts >= plan.tokens[:, 1].repeat(heads.group)).all()
    assert plan.tokens[:, 1].max() == parts.max() == plan.shape.parts


@pytest.mark.lowering
@needs_mosaic
@pytest.mark.parametrize(("requests", "kernels"), [(SHORT, 2), (LONG, 1)], ids=["few", "many"])
@each(RELEASED, "qwen", "v2-lite")
def test_the_kernels_lower_for_cuda(heads, requests, kernels):
    args = jax.eval_shape(partial(operands, heads, requests), 0)
    traced = attend.trace(all_kernels("gpu"), heads, *args)
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu") == kernels
    assert traced.out_info == attend.trace(Ops(), heads, *args).out_info


@pytest.mark.gpu
@each(RELEASED)
def test_the_kernels_match_the_reference_with_the_same_bits_in_any_batch(heads):
    kernels, args = all_kernels("gpu"), drawn(heads, LONG)
    many, expected = (np.asarray(attend(ops, heads, *args)) for ops in (kernels, Ops()))
    pair = np.float32(many) - np.float32(expected), np.float32(expected)
    error, size = (np.linalg.norm(x.reshape(len(x), -1), axis=1) for x in pair)
    # Both sides round their weights and their results to bfloat16, and from different maxima.
    assert (error <= 2**-7 * size).all()
    decoding = np.array([-1, 0, 69, 93, 94, 170, 176, 300])
    chunked = np.arange(45, 301)  # too many for V2-Lite to have a part for each segment
    crowded = np.tile(np.arange(len(many)), 8)  # several whole tiles for each block
    for _ in range(6):  # a race shows as bits that move
        same_bits(attend(kernels, heads, *args), many)
        for tokens in decoding, chunked, crowded:
            same_bits(some_alone(kernels, heads, tokens, *args), many[tokens])


def heads_to_store(name, seed):
    draw, (slot, index) = Synthetic(seed), ragged((2, 0, 3), (0, 126, 5), (1, 7, 1), padding=2)
    qkv, *rest = FAMILY_CASES[name].make(draw)
    rows = draw.paged_rows(Bf16Rows(qkv.shape[1] * 2 * qkv.shape[3]), 3, 2, 128, layers=2)
    return qkv, *rest, rows, slot, index


@jax.jit
def composed_and_fused(*args):
    ops = all_kernels("gpu")
    return Ops.store_heads(ops, *args, eps=1e-6), ops.store_heads(ops, *args, eps=1e-6)


STORED = [name for name, case in FAMILY_CASES.items() if case.op == "prepare_heads"]


@pytest.mark.lowering
@needs_mosaic
def test_store_heads_lowers_for_cuda():
    traced = composed_and_fused.trace(*jax.eval_shape(partial(heads_to_store, STORED[0]), 0))
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu") == 3
    assert traced.out_info[0] == traced.out_info[1]


@pytest.mark.gpu
@pytest.mark.parametrize("name", STORED)
def test_store_heads_gives_the_bits_of_its_small_kernels(name):
    args = jax.jit(partial(heads_to_store, name))(1)
    composed, fused = composed_and_fused(*args)
    assert (composed[1] != args[4].pool).any(axis=-1).sum() == 9
    for got, expected in zip(fused, composed, strict=True):
        same_bits(got, expected)
