"""What shards compute apart, and then merge, is what one device computes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.parallel.layout import ONE_DEVICE
from dsv4_jax.parallel.stripes import Stripe, merge_top_k, own_picks
from pallas_kernels.attention.reference import RowList
from pallas_kernels.formats.rows import Fp4Rows, Fp8Rows
from pallas_kernels.ops import Ops, all_kernels
from pallas_kernels.synthetic import Synthetic
from tests.pallas_kernels.cases import MODELS, needs_mosaic

OPS = Ops()


@pytest.mark.parametrize("page_rows", [1, 32, 128])
@pytest.mark.parametrize("shards", [1, 2, 3])
def test_each_position_has_one_place_and_counts_agree_at_every_length(shards, page_rows):
    position = np.arange(2 * shards * page_rows + 2)
    for shard in range(shards):
        stripe, own = Stripe(shard, shards, page_rows), position // page_rows % shards == shard
        before = np.cumsum(own) - own
        np.testing.assert_array_equal(stripe.count(position), before)
        np.testing.assert_array_equal(stripe.local(position), np.where(own, before, -1))
        np.testing.assert_array_equal(stripe.position(before[own]), position[own])
        assert stripe.local(np.int32(-1)) == stripe.position(np.int32(-1)) == -1


def best_by_sorting(scores, count, k):
    ranks = np.where(np.isnan(scores[:count]), -np.inf, scores[:count])
    kept = sorted(sorted(range(count), key=lambda at: (-ranks[at], at))[:k])
    return kept + [-1] * (k - len(kept))


@partial(jax.jit, static_argnums=(2, 3))
def best_by_shards(scores, count, shards, k):
    stripes, offers = [Stripe(shard, shards, 4) for shard in range(shards)], []
    for stripe in stripes:
        own = scores[:, stripe.position(jnp.arange(scores.shape[1] // shards))]
        picks = OPS.top_k(own, stripe.count(count), k=k)
        offers.append((jnp.take_along_axis(own, picks, 1), stripe.position(picks)))
    picks = merge_top_k(OPS.top_k, *map(jnp.stack, zip(*offers, strict=True)))
    owned = [own_picks(picks, stripe) for stripe in stripes]
    return picks, [(s.position(own), n) for s, (own, n) in zip(stripes, owned, strict=True)]


@pytest.mark.parametrize(("shards", "k"), [(2, 8), (3, 1), (8, 20)])
def test_the_merged_top_k_is_the_whole_one_with_ties_and_empty_shards(shards, k):
    rng, width = np.random.default_rng(shards), 96
    shape, on_first = (width + 1, width), np.arange(width) // 4 % shards == 0
    odd = [0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan]
    kinds = [
        rng.normal(size=shape),
        rng.integers(3, size=shape),
        np.ones(shape),
        rng.choice(odd, shape),
        rng.normal(size=shape) + 100 * on_first,
    ]
    scores, count = np.concatenate(kinds).astype(np.float32), np.tile(np.arange(width + 1), 5)
    picks, owned = jax.device_get(best_by_shards(scores, count, shards, k))
    assert picks.tolist() == [best_by_sorting(*row, k) for row in zip(scores, count, strict=True)]
    for shard, (positions, counts) in enumerate(owned):
        for row, own, n in zip(picks.tolist(), positions.tolist(), counts, strict=True):
            assert own[:n] == [at for at in row if at >= 0 and at // 4 % shards == shard]
            assert set(own[n:]) <= {-1}


def whole_and_in_turn(ops, size, pages, seed, shards=4):
    """Picks and attention of one device, then of shards that are computed one after another."""
    draw, keys_format, kv = Synthetic(seed), Fp4Rows(128), Fp8Rows(size.head_dim, 64)
    seen = jnp.array([1, 4, 128, 133, 515, pages * 64 + 7, pages * 128 - 1, pages * 128])
    slot, k = 0 * seen, size.top_k
    keys, entries = (draw.paged_rows(each, 1, pages, 32) for each in (keys_format, kv))
    window = RowList(draw.paged_rows(kv, 1, 1, 128), slot, jnp.minimum(seen, 128))
    asked = draw.floats(8, size.index_heads, 128), draw.normal(8, size.index_heads)
    queries = draw.normal(8, size.heads, size.head_dim, scale=2)
    sinks = draw.floats(1, size.heads, scale=4).at[0, 0].set(12)  # one outweighs all the rows

    def offer(keys, count):
        scores = ops.index_scores(keys_format.pack(asked[0]), asked[1], keys, slot, count)
        picks = ops.top_k(scores, count, k=k)
        return jnp.take_along_axis(scores, picks, 1), picks

    _, picks = offer(keys, seen // 4)
    lists = [window, RowList(entries, picks, jnp.minimum(seen // 4, k))]
    whole = picks, ops.attention(queries, slot, lists, sinks, 0)

    def own(rows, stripe):
        return rows.replace(table=rows.table[:, stripe.shard :: shards])

    stripes, offers, parts = [Stripe(shard, shards, 32) for shard in range(shards)], [], []
    for stripe in stripes:
        scores, picks = offer(own(keys, stripe), stripe.count(seen // 4))
        offers.append((scores, stripe.position(picks)))
    picks = merge_top_k(ops.top_k, *map(jnp.stack, zip(*offers, strict=True)))
    for stripe in stripes:
        once = window.replace(count=window.count * (stripe.shard == 0))
        lists = [once, RowList(own(entries, stripe), *own_picks(picks, stripe))]
        parts.append(ops.attention_part(queries, slot, lists))
    return whole, (picks, ops.merge_attention(*map(jnp.stack, zip(*parts, strict=True)), sinks, 0))


def in_shard_map(ops, size, pages):
    mesh, function = (
        ONE_DEVICE.mesh(jax.devices()[:1]),
        partial(whole_and_in_turn, ops, size, pages),
    )
    specs = {"in_specs": jax.P(), "out_specs": jax.P(), "check_vma": False}
    return jax.jit(jax.shard_map(function, mesh=mesh, **specs))


def assert_shards_agree(program):
    (picks, heads), (merged_picks, merged) = jax.device_get(program(1))
    np.testing.assert_array_equal(merged_picks, picks)
    heads, merged = heads.astype(np.float32), merged.astype(np.float32)
    error, size = (np.linalg.norm(x, axis=-1) for x in (merged - heads, heads))
    assert size.min() > 0
    assert (error <= 2**-7 * size).all()  # a bfloat16 step: parts are rounded, and then their sum


def test_shards_in_turn_attend_as_one_device_does():
    assert_shards_agree(in_shard_map(OPS, MODELS["tiny"], pages=12))


def at_a_million_tokens():
    return in_shard_map(all_kernels("gpu"), MODELS["flash"], pages=2**20 // 128)


@pytest.mark.lowering
@needs_mosaic
def test_shards_in_turn_lower_on_the_kernels():
    assert (
        "mosaic_gpu" in at_a_million_tokens().trace(1).lower(lowering_platforms=("cuda",)).as_text()
    )


@pytest.mark.gpu
def test_shards_in_turn_attend_as_one_device_does_on_the_kernels_at_a_million_tokens():
    assert_shards_agree(at_a_million_tokens())
