"""What shards compute apart, and then merge, is what one device computes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.parallel.stripes import Stripe, merge_top_k, own_picks
from pallas_kernels.ops import Ops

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
