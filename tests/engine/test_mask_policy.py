"""How the host hands steps their masks, on a simulated device that notices a wrong one."""

import random
from concurrent.futures import Future
from dataclasses import dataclass

import pytest

from dsv4_jax.engine import mask_maker, masking
from dsv4_jax.engine.masking import Constraint
from dsv4_jax.runtime.packing import pack_held
from dsv4_jax.sampling.masks import free_mask, without
from dsv4_jax.step.plan import SCORE_ROWS, UNUSED, unpack_plan
from tests.engine.simulated import VOCABULARY, mask_after, plain_output, simulated, submit
from tests.engine.support import prompt, random_prompts
from tests.engine.test_scheduler import assert_books_balance


@dataclass
class Echo:
    """A guide whose mask tells what it has consumed. It cannot get past the token `fatal`."""

    consumed: tuple = ()
    banned: tuple = ()
    fatal: int | None = None

    @property
    def mask(self):
        return without(mask_after(self.consumed), self.banned)

    def copy(self):
        return Echo(**vars(self))

    def advance(self, token):
        self.consumed += (token,)
        return "Too complex." * (token == self.fatal)


class Delayed:
    """Stands in for the threads. A task ends after `delay()` ticks, or at once for 0."""

    def __init__(self, engine, delay):
        self.delay, self.queued, self.late = delay, [], 0
        engine._masks._quick = engine._masks._slow = self

    def submit(self, function, caller):
        self.queued.append([delay := self.delay(), function, task := Future()])
        self.late += delay > 0
        self.tick(0)
        return task

    def tick(self, ticks=1):
        for entry in self.queued:
            entry[0] -= ticks
        for left, function, task in self.queued:
            if left <= 0 and not task.done():
                task.set_result(function())
        self.queued = [entry for entry in self.queued if not entry[2].done()]


@pytest.fixture(autouse=True)
def no_clocks(monkeypatch):
    monkeypatch.setattr(mask_maker, "GRACE_SECONDS", 0)
    monkeypatch.setattr(masking, "SLOW_SECONDS", float("inf"))


def guided(engine, tokens, outputs, **options):
    request = submit(engine, tokens, outputs, **options)
    for choice in request.choices:
        choice.constraint, choice.sequence.masked = Constraint(None, [Echo()], None), True
        choice.inputs.masks = [choice.constraint.first_mask]
    return request


@pytest.mark.parametrize(("drafts", "steps"), [(0, 25), (3, 9)])
def test_a_guided_request_takes_no_more_steps_than_the_free_one_beside_it(drafts, steps):
    engine = simulated(drafts=drafts, lookahead=drafts)
    engine.runner.devices[0].script = lambda length: 2
    Delayed(engine, lambda: 0)
    requests = [guided(engine, prompt(5), 25), submit(engine, prompt(5), 25)]
    progress = [[x.choices[0].generated for x in requests] for _ in engine.run(requests)]
    assert all(ours == theirs for ours, theirs in progress)
    assert progress[steps] == [25, 25]


@pytest.mark.parametrize("alone", [True, False])
def test_a_step_waits_for_a_slow_grammar_only_if_that_delays_nobody(alone, monkeypatch):
    monkeypatch.setattr(mask_maker, "SLOW_SECONDS", -1)
    threads = Delayed(engine := simulated(), lambda: 1)
    engine._masks._quick = None
    engine.add(slow := guided(engine, prompt(5), 20))
    if not alone:
        engine.add(submit(engine, prompt(5), 20))
    for _ in range(11):
        engine.step()
        engine._launched.is_done = threads.tick  # a mask is made only while the engine waits
    assert slow.choices[0].generated == (10 if alone else 1)


@pytest.mark.parametrize(("step_tokens", "replicas", "drafts"), [(64, 1, 0), (21, 2, 3)])
def test_late_masks_preemptions_and_pauses_change_no_output(step_tokens, replicas, drafts):
    rng, sizes = (
        random.Random(0),
        {"drafts": drafts, "lookahead": drafts, "returned": (True, False)},
    )
    engine = simulated(pages=5, step_tokens=step_tokens, replicas=replicas, **sizes)
    threads = Delayed(engine, lambda: rng.choice([0, 0, 0, 1, 4]))
    arriving, live = random_prompts(rng, 60, longest=300), []
    while arriving or live:
        if arriving and rng.random() < (0.1 if live else 1):
            make, outputs = rng.choice([guided, guided, submit]), rng.choice([1, 2, 3, 40])
            live.append(make(engine, arriving.pop(), outputs, n=rng.choice([1, 2])))
            engine.add(live[-1], caller=rng.randrange(3))
        if live and rng.random() < 0.005:
            engine.abort(live.pop(rng.randrange(len(live))))
        for sequence in engine.scheduler.running:
            if sequence.in_flight and rng.random() < 0.02:
                engine.scheduler.replica_of(sequence).preempt(sequence)
        updated = engine.step()
        if rng.random() < 0.02:
            updated += engine.settle()
            engine.forget()
        threads.tick() if rng.random() < 0.7 else None
        for request in {each for each in updated if each.finished}:
            tokens, count = request.prompt.tokens, request.params.max_tokens
            for choice in request.output().outputs:
                assert choice.token_ids == plain_output(tokens, count)
                assert len(choice.routed_experts) == len(tokens) + count - 1
            live.remove(request)
        for replica in engine.scheduler.replicas:
            assert_books_balance(replica)
    assert threads.late > 50
    assert not engine._masks.pending
    assert not any(replica.entry_pages.ref_counts for replica in engine.scheduler.replicas)


@pytest.mark.parametrize("guide", [Echo(banned=(8,)), Echo(fatal=8)], ids=["banned", "fatal"])
def test_masks_end_at_a_draft_that_the_grammar_cannot_follow(guide):
    constraint = Constraint(None, [guide], None)
    assert len(constraint.next_masks([1], [2, 8, 3])) == 2
    assert len(constraint.next_masks([1, 2, 4], [5, -1, 6])) == 2
    assert [each.consumed for each in constraint.guides] == [(1, 2, 4), (1, 2, 4, 5)]


def test_held_rows_fill_tiles_and_a_chunk_is_never_cut():
    engine = simulated(slots=64, pages=64, step_tokens=256, drafts=4, lookahead=4)
    Delayed(engine, lambda: 0)
    for seed in range(16):
        engine.add(guided(engine, prompt(1, seed), 20))
    engine.step(), engine.step()
    batch = engine._launched.batch
    for index, inputs in enumerate(batch.inputs.values()):  # the first is late, the next is short
        inputs.masks = [free_mask(VOCABULARY) - index] * {0: 0, 1: 2}.get(index, 5)
    tiles = list(pack_held(batch, engine.capacity, VOCABULARY))
    assert [tile.bucket for tile in tiles] == [64, 16]
    wanted = [[5, 6, *range(10, 70)], [*range(70, 80)]]
    for tile, rows in zip(tiles, wanted, strict=True):
        slots = unpack_plan(tile.packed, tile.bucket, 64, 4).rows[:, 0]
        assert tile.rows[:, 0].tolist() == rows + [0] * (SCORE_ROWS - len(rows))
        assert slots[slots != UNUSED].tolist() == [batch.chunks[0][x // 5].slot for x in rows]
        assert (~tile.masks[: len(rows), 0]).tolist() == [row // 5 for row in rows]
