"""One caller against another, counted in steps of a simulated device that checks every row."""

import random

import pytest

from dsv4_jax.scheduler.fairness import PATIENCE
from tests.engine.simulated import plain_output, simulated, submit
from tests.engine.support import prompt
from tests.engine.test_scheduler import assert_books_balance


def add(engine, caller, tokens, outputs=1, **options):
    engine.add(request := submit(engine, tokens, outputs, **options), caller)
    return request


def advance(engine, steps):
    for _ in range(steps):
        engine.step()


def steps_until(engine, *requests, each_step=lambda: None):
    steps = 0
    while not all(request.finished for request in requests):
        each_step()
        engine.step()
        steps += 1
        assert steps < 5000
    for request in requests:
        plain = plain_output(request.prompt.tokens, request.params.max_tokens)
        assert all(choice.token_ids == plain for choice in request.output().outputs)
    return steps


@pytest.mark.parametrize("head_start", [0, 3, 12])
@pytest.mark.parametrize(
    ("sizes", "prompts", "length", "outputs", "n"),
    [
        pytest.param({}, 1, 5, 30, 16, id="many choices"),
        pytest.param({}, 1, 1500, 3, 16, id="choices that wait for their prefix"),
        pytest.param({}, 40, 200, 2, 1, id="many prompts"),
        pytest.param({"pages": 20}, 1, 20 * 128 - 1, 1, 1, id="a prompt as long as the pool"),
        pytest.param({"pages": 6, "slots": 8}, 8, 100, 150, 1, id="every page"),
        pytest.param({"pages": 20}, 3, 1500, 2, 1, id="prompts that wait for pages"),
        pytest.param({"drafts": 3, "step_tokens": 8}, 1, 2, 90, 4, id="drafts that fill a step"),
        pytest.param({"replicas": 2}, 1, 5, 30, 16, id="every replica"),
    ],
)
def test_a_large_call_keeps_no_small_one_waiting(sizes, prompts, length, outputs, n, head_start):
    engine = simulated(**{"pages": 60} | sizes)
    large = [add(engine, "large", prompt(length, i), outputs, n=n) for i in range(prompts)]
    advance(engine, head_start)
    assert steps_until(engine, add(engine, "small", prompt(5, 99))) <= 4
    assert not all(request.finished for request in large)
    steps_until(engine, *large)


def test_two_large_calls_get_equal_slots_and_then_leave_each_other_alone():
    engine = simulated(slots=8, pages=60)
    first = [add(engine, "first", prompt(5, i), 9 + i % 7) for i in range(40)]
    advance(engine, 3)
    second = [add(engine, "second", prompt(5, i), 9 + i % 5) for i in range(40)]
    advance(engine, 2)
    callers = [sequence.caller for sequence in engine.scheduler.running]
    assert callers.count("first") == callers.count("second") == 4
    steps_until(engine, *first, *second)
    assert engine.metrics.preemptions.value == 4


def test_long_prompts_of_two_callers_take_turns_and_no_row_is_wasted():
    engine = simulated(pages=60)
    first, second = (add(engine, seed, prompt(64 * 10, seed)) for seed in (0, 1))
    advance(engine, 10)
    assert [each.choices[0].sequence.planned for each in (first, second)] == [64 * 5] * 2
    assert steps_until(engine, first, second) == 11


def test_a_decode_has_a_row_in_every_step_of_an_older_prompt():
    engine = simulated(pages=60)
    add(engine, "long", prompt(5000))
    assert steps_until(engine, add(engine, "short", prompt(5, 1), 20)) <= 22


@pytest.mark.parametrize(("length", "n"), [(2, 30), (2000, 1)], ids=["decodes", "a prompt"])
def test_steps_are_short_only_while_another_caller_decodes_and_it_misses_none(length, n):
    engine = simulated(slots=32, pages=80, buckets=(16, 64), short_shared_steps=True)
    steps = engine.metrics.steps
    small = add(engine, "small", prompt(5, 1), 20)
    advance(engine, 1)
    large = add(engine, "large", prompt(length), 60, n=n)
    assert steps_until(engine, small) == 20
    assert steps[64].value <= 2  # once the last of its tokens has been planned
    before = steps[64].value
    advance(engine, 5)
    assert steps[64].value == before + 5
    steps_until(engine, large)


@pytest.mark.parametrize("callers", ["aaaa", "abcd"])
def test_a_lower_priority_runs_sooner(callers):
    engine, finished = simulated(slots=1), []
    for caller, priority in zip(callers, (2000, -1, 1000, 0), strict=True):
        add(engine, caller, prompt(5), 3, priority=priority)
    while not engine.idle:
        finished += [each.params.priority for each in engine.step() if each.finished]
    assert finished == [-1, 0, 1000, 2000]


def test_urgent_calls_without_end_starve_nobody():
    engine = simulated(slots=1)
    patient = add(engine, "patient", prompt(5), priority=9)
    steps = steps_until(engine, patient, each_step=lambda: add(engine, object(), [5], priority=-9))
    assert steps == PATIENCE + 2


def test_small_calls_without_end_do_not_keep_a_large_one_from_its_pages():
    engine, small = simulated(slots=8, pages=6, step_tokens=512), []

    def arrive():
        if engine.scheduler.counts[1] < 3:
            small.append(add(engine, object(), prompt(5, len(small)), 5 + len(small) % 4))

    for _ in range(4):
        arrive()
        engine.step()
    assert steps_until(engine, add(engine, "large", prompt(700)), each_step=arrive) < 40


@pytest.mark.parametrize("seed", range(12))
def test_random_callers_all_finish_with_the_right_tokens(seed):
    rng, requests = random.Random(seed), []
    drafts, shards = rng.choice([0, 2]), rng.choice([1, 2])
    sizes = {"drafts": drafts, "lookahead": drafts, "shards": shards, "replicas": shards}
    sizes |= {"step_tokens": rng.choice([12, 64, 300]), "caches_prefixes": seed % 3 > 0}
    engine = simulated(pages=6, **sizes)
    for _ in range(25):
        tokens = prompt(rng.choice([1, 120, 250, 600]), rng.randrange(3))
        options = {"n": rng.choice([1, 1, 3]), "priority": rng.randrange(3)}
        requests.append(add(engine, rng.randrange(5), tokens, rng.choice([1, 20]), **options))
        if rng.random() < 0.15:
            engine.abort(requests.pop(rng.randrange(len(requests))))
        advance(engine, rng.randrange(4))
        for replica in engine.scheduler.replicas:
            assert_books_balance(replica)
    steps_until(engine, *requests)
    assert engine.scheduler.counts == (0, 0)
    assert not engine.scheduler._unplaced.claims
    assert not any(replica._blocked for replica in engine.scheduler.replicas)
