"""The scheduler, on a simulated device that notices any page used wrongly."""

import random
from collections import Counter

import numpy as np
import pytest

from dsv4_jax.cache.pages import PAGE_TOKENS, pages_for
from dsv4_jax.runtime.packing import pack_tables
from dsv4_jax.scheduler.allocator import Allocator
from dsv4_jax.scheduler.sequence import Hit, NewPage
from dsv4_jax.tiers.stores import open_store
from tests.engine.simulated import (
    VOCABULARY,
    capacity,
    first_batch,
    hashes,
    plain_output,
    plan_with,
    simulated,
    submit,
)
from tests.engine.support import prompt, random_prompts


def assert_books_balance(replica):
    holding = [*replica.running, *replica.finishing]
    assert replica.slots.ref_counts == Counter(each.slot for each in replica.running)
    for pool, pages in (
        (replica.entry_pages, [page for each in holding for page in each.entry_pages]),
        (replica.window_pages, [page for each in holding for page in each.window_pages.values()]),
    ):
        assert pool.ref_counts == Counter(pages)
        idle = [page for shard in pool._idle for queue in shard for page in queue]
        assert sorted([*idle, *pool.ref_counts]) == list(range(pool.size))
        assert len(set(pool.cached.values())) == len(pool.cached)


MODES, WINDOWS = ["uncached", "cached", "tiered"], [32, 128, 200]
# The tokens in a step, the replicas, the context shards and the drafts.
SHAPES = [(7, 1, 1, 0), (64, 1, 1, 0), (500, 1, 1, 0), (64, 2, 3, 0), (21, 1, 1, 3), (128, 2, 2, 5)]
TRIPLES = pytest.mark.exhaustive(reason="CI runs every pair of a mode, a window and a shape")


@pytest.mark.parametrize(
    ("mode", "window", "step_tokens", "replicas", "shards", "drafts"),
    [
        pytest.param(mode, window, *shape, marks=[TRIPLES] * ((i + j + k) % 3 > 0))
        for i, mode in enumerate(MODES)
        for j, window in enumerate(WINDOWS)
        for k, shape in enumerate(SHAPES)
    ],
)
def test_random_arrivals_aborts_and_evictions_change_no_output(
    mode, window, step_tokens, replicas, shards, drafts
):
    rng = random.Random(window + step_tokens)
    stores = [open_store("host:16KB", 1)] * (mode == "tiered")  # small enough to evict too
    sizes = {"window": window, "step_tokens": step_tokens, "caches_prefixes": mode != "uncached"}
    sizes |= {"drafts": drafts, "lookahead": drafts, "adaptive_drafts": window == 200}
    engine = simulated(*stores, pages=7, replicas=replicas, shards=shards, **sizes)
    callers = random.Random(0)
    arriving, live, completed = random_prompts(rng, 120, longest=560), [], 0
    spare = random_prompts(random.Random(0), 360, longest=560) * 10  # slow threads have needed 300
    while arriving or live:
        if spare and not arriving and not engine.metrics.preemptions.value:
            arriving.append(spare.pop())  # a tier's threads make each run take its own course
        if arriving and rng.random() < (0.1 if live else 1):
            options = {"prompt_logprobs": rng.choice([None] * 4 + [0]), "n": rng.choice([1, 1, 2])}
            outputs = rng.choice([1, 2, rng.randint(1, 200)])
            live.append(submit(engine, arriving.pop(), outputs, ignore_eos=False, **options))
            engine.add(live[-1], caller=callers.randrange(3 if window == 128 else 1))
        if live and rng.random() < 0.004 * (1 + drafts):  # drafts make for fewer steps
            engine.abort(live.pop(rng.randrange(len(live))))
        for sequence in engine.scheduler.running if drafts else ():  # also with drafts in flight
            if sequence.in_flight and rng.random() < 0.02:
                engine.scheduler.replica_of(sequence).preempt(sequence)
        for request in engine.step():
            if request.finished:
                output, tokens = request.output(), request.prompt.tokens
                plain = plain_output(tokens, request.params.max_tokens, ignore_eos=False)
                assert all(choice.token_ids == plain for choice in output.outputs)
                if output.prompt_logprobs:
                    scored = zip(output.prompt_logprobs[1:], tokens[1:], strict=True)
                    assert [row[token].logprob for row, token in scored] == hashes(tokens[:-1])
                live.remove(request)
                completed += 1
        for replica in engine.scheduler.replicas:
            assert_books_balance(replica)
    metrics = engine.metrics
    assert completed >= 50
    assert metrics.preemptions.value > 0
    assert metrics.finished["abort"].value > 0
    assert (metrics.device_hits.value > 0) == (mode != "uncached")
    assert (metrics.tier_hits.value > 0) == (mode == "tiered")
    assert not any(replica.entry_pages.ref_counts for replica in engine.scheduler.replicas)


def launches(engine, requests):
    """The chunks of each step."""
    seen, launch = [], engine.runner.launch
    engine.runner.launch = lambda batch: seen.append(batch.chunks[0]) or launch(batch)
    list(engine.run(requests))
    return seen


def test_window_pages_are_released_behind_a_long_prompt():
    engine = simulated(slots=1, pages=100, step_tokens=300)
    request = submit(engine, prompt(12_000), 5)
    sequence = request.choices[0].sequence
    held = [(len(sequence.window_pages), len(sequence.entry_pages)) for _ in engine.run([request])]
    assert np.max(held, axis=0).tolist() == [5, pages_for(12_000)]


def test_decodes_come_first_and_prompts_fill_the_rest_of_a_step():
    engine = simulated(step_tokens=10)
    steps = launches(engine, [submit(engine, prompt(length), 9) for length in (3, 20, 50)])
    counts = [[len(chunk.tokens) for chunk in chunks] for chunks in steps[:4]]
    assert counts == [[3, 7], [1, 9], [1, 4, 5], [1, 1, 8]]


def test_two_prompts_that_fit_only_one_at_a_time_take_turns():
    engine = simulated(pages=3, step_tokens=512)
    steps = launches(engine, [submit(engine, prompt(250, seed), 2) for seed in (0, 1)])
    firsts = [prompt(1, seed)[0] for seed in (0, 0, 1, 1)]
    assert [chunk.sequence.tokens[0] for (chunk,) in steps] == firsts
    assert engine.metrics.preemptions.value == 0


def test_a_sequence_waits_for_a_finishing_one_s_pages_and_is_not_preempted():
    engine = simulated(pages=2, step_tokens=512)
    launches(engine, [submit(engine, prompt(128), 3), submit(engine, prompt(5, 1), 1)])
    assert engine.metrics.preemptions.value == 0


def test_a_page_cannot_be_given_back_twice():
    allocator = Allocator(2)
    page = allocator.allocate()
    with pytest.raises(KeyError):
        allocator.release([page, page])


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        ({"slot": 4}, "slot"),
        ({"slot": -1}, "slot"),
        ({"tokens": [VOCABULARY]}, "token"),
        ({"tokens": [2**32 + 5]}, "token"),
        ({"start": 6 * PAGE_TOKENS - 4}, "position"),
        ({"new_pages": [NewPage(6, 0, 0)]}, "page index"),
        ({"new_pages": [NewPage(0, 6, 0)]}, "entries page"),
        ({"new_pages": [NewPage(0, 0, -1)]}, "window page"),
    ],
)
def test_a_plan_with_a_bad_index_never_reaches_the_device(damage, named):
    with pytest.raises(IndexError, match=named):
        plan_with(first_batch(), capacity(), **damage)


@pytest.mark.parametrize("hit", [Hit([6], {0: 0}, 0), Hit([0], {0: -1}, 0)])
def test_a_hit_with_a_bad_page_never_reaches_the_device(hit):
    with pytest.raises(IndexError, match="page"):
        pack_tables(hit, capacity())


def test_a_plan_that_was_handed_over_is_never_written_again():
    batch = first_batch()
    first = plan_with(batch, capacity())
    kept = first.copy()
    second = plan_with(batch, capacity(), slot=1)
    np.testing.assert_array_equal(first, kept)
    assert not np.shares_memory(first, second)
