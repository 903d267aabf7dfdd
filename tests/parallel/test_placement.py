"""Which replica a request goes to, and which shard a page. The device is simulated."""

import pytest

from dsv4_jax.runtime.packing import pack_tables
from dsv4_jax.scheduler.allocator import Allocator
from dsv4_jax.scheduler.sequence import Hit, NewPage
from tests.engine.simulated import capacity, first_batch, plain_output, plan_with, simulated, submit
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


def first_shards(engine, *prompts, outputs=1, **options):
    """Runs `prompts` together, and returns each one's first shard and cached tokens."""
    requests = [submit(engine, tokens, outputs, **options) for tokens in prompts]
    list(engine.run(requests))
    return [(each.choices[0].sequence.first_shard, each.cached_tokens) for each in requests]


@pytest.mark.parametrize(("length", "requests"), [(100, 12), (200, 6), (300, 4)])
def test_short_requests_fill_every_shard(length, requests):
    engine = simulated(slots=12, pages=12, shards=4, step_tokens=2048)
    for seed in range(requests):
        engine.add(submit(engine, prompt(length, seed), outputs=5))
    engine.step()
    assert engine.scheduler.counts == (requests, 0)
    assert engine.scheduler.replicas[0].entry_pages.free == 0


def test_requests_that_come_one_at_a_time_leave_cached_pages_on_every_shard():
    engine, prompts = simulated(pages=8, shards=4, snapshots=8), [prompt(129, i) for i in range(3)]
    assert [first_shards(engine, tokens) for tokens in prompts] == [[(0, 0)], [(2, 0)], [(0, 0)]]


def test_a_prompt_starts_on_the_shard_of_its_prefix_whether_or_not_it_can_resume():
    engine, stem = simulated(pages=16, shards=4, snapshots=16), prompt(400)
    assert first_shards(engine, [5], stem, [*stem, 5]) == [(0, 0), (1, 0), (1, 384)]
    assert first_shards(engine, [6], stem[:300], prompt_logprobs=0)[1] == (1, 0)
    assert first_shards(engine, [7], stem)[1] == (1, 384)


def test_a_cached_page_on_another_shard_is_not_shared():
    """Two short prompts decode the same pages on different shards, and one of them goes further."""
    engine, turn = simulated(pages=16, shards=4, snapshots=16), [5, *plain_output([5], 300)]
    assert first_shards(engine, [5], outputs=300) == [(0, 0)]
    assert first_shards(engine, [5], outputs=130) == [(3, 0)]
    assert first_shards(engine, turn) == [(3, 128)]


def test_a_request_that_may_fill_an_uneven_pool_starts_where_it_can_end():
    engine = simulated(pages=6, shards=4, snapshots=4)
    assert first_shards(engine, [5], prompt(129)) == [(0, 0), (1, 0)]
    assert first_shards(engine, prompt(129), outputs=6 * 128 - 129) == [(0, 0)]
    assert engine.metrics.preemptions.value == 0


def test_a_page_on_the_wrong_shard_never_reaches_the_device():
    batch, sizes = first_batch(shards=2), capacity(shards=2)
    with pytest.raises(IndexError, match="another shard"):
        plan_with(batch, sizes, new_pages=[NewPage(0, 1, 0)])
    with pytest.raises(IndexError, match="another shard"):
        pack_tables(Hit([0, 2], {1: 0}, 0), sizes)
