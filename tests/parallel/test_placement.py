"""Which replica a request goes to, and which shard a page. The device is simulated."""

import pytest

from dsv4_jax.runtime.packing import pack_tables
from dsv4_jax.scheduler.allocator import Allocator
from dsv4_jax.scheduler.sequence import Hit, NewPage
from tests.engine.simulated import capacity, first_batch, plan_with, simulated, submit
from tests.engine.support import prompt


def placed(engine, *prompts, outputs=1):
    """Each prompt's replica and cached tokens, when they arrive together."""
    requests = [submit(engine, tokens, outputs) for tokens in prompts]
    list(engine.run(requests))
    return [(each.choices[0].sequence.replica, each.cached_tokens) for each in requests]


def test_new_prompts_go_to_the_least_loaded_replica():
    lengths = [500, 100, 100, 50, 90]
    found = placed(simulated(replicas=3), *(prompt(n, seed) for seed, n in enumerate(lengths)))
    assert [replica for replica, _ in found] == [0, 1, 2, 1, 2]


def test_a_prompt_goes_to_its_longest_prefix_whatever_the_load():
    engine, stem = simulated(replicas=2, pages=16, snapshots=16), prompt(400)
    assert placed(engine, stem[:130], stem) == [(0, 0), (1, 0)]
    assert placed(engine, stem, [*stem, 5], prompt(9, 1)) == [(1, 384), (1, 384), (0, 0)]


def test_a_popular_prefix_leaves_no_replica_idle():
    engine, stem = simulated(replicas=2, slots=2, pages=16, snapshots=16), prompt(200)
    placed(engine, stem)
    found = placed(engine, *([*stem, token] for token in range(8)), outputs=20)
    assert found[:4] == [(0, 128), (0, 128), (1, 0), (1, 128)]


def test_every_replica_gets_a_plan_for_one_bucket():
    engine, seen = simulated(replicas=3, buckets=(8, 64)), []
    launch = engine.runner.launch
    engine.runner.launch = lambda batch: (
        seen.append(([len(own) for own in batch.chunks], batch.bucket)) or launch(batch)
    )
    placed(engine, prompt(1), prompt(70, 1))
    assert seen == [([1, 1, 0], 64), ([0, 1, 0], 8)]


def test_each_shard_has_its_own_free_pages():
    pages = Allocator(5, shards=2)
    assert pages.has_room(range(5))
    assert [pages.allocate(index) % 2 for index in (0, 2, 4, 7)] == [0, 0, 0, 1]
    assert (pages.free, pages.has_room([0]), pages.has_room([1])) == (1, False, True)


def test_a_page_on_the_wrong_shard_never_reaches_the_device():
    batch, sizes = first_batch(shards=2), capacity(shards=2)
    with pytest.raises(IndexError, match="another shard"):
        plan_with(batch, sizes, new_pages=[NewPage(0, 1, 0)])
    with pytest.raises(IndexError, match="another shard"):
        pack_tables(Hit([0, 2], {1: 0}, 0), sizes)
