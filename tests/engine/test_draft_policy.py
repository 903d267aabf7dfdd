"""How the host plans for drafts, on a simulated device that notices any page used wrongly."""

import itertools
import random
from collections import Counter

import pytest

from dsv4_jax.engine.drafting import DraftPolicy
from tests.engine.simulated import STOP, cached, plain_output, simulated, submit
from tests.engine.support import prompt


def drafting(drafts, accepted, **sizes):
    engine = simulated(drafts=drafts, lookahead=drafts, **{"snapshots": 8} | sizes)
    engine.runner.devices[0].script = lambda length: accepted
    return engine


@pytest.mark.parametrize("drafts", [1, 5])
def test_every_accepted_count_at_every_offset_around_a_page(drafts):
    for accepted, length in itertools.product(range(drafts + 1), range(112, 131)):
        engine, tokens = drafting(drafts, accepted), prompt(length)
        cached(engine, tokens, outputs=24)
        assert engine.metrics.accepted_at[0].value >= 3 * (accepted > 0)
        assert not any(each.value for each in engine.metrics.accepted_at[accepted:])
        assert cached(engine, tokens + plain_output(tokens, 24)) == [128]


def test_accepted_drafts_save_steps_and_are_counted():
    engine = drafting(3, 2)
    cached(engine, prompt(5), outputs=31)
    verifications, verified, accepted = (each.value for each in engine.metrics.drafting)
    assert (verifications, accepted) == (10, 20)
    assert 27 <= verified <= 30  # the last may be cut short
    assert engine.metrics.steps[64].value <= 1 + 10 + 1


@pytest.mark.parametrize("outputs", range(1, 8))
def test_drafts_stop_at_max_tokens_and_at_the_end_of_the_pool(outputs):
    engine = drafting(3, 3, pages=2)
    cached(engine, prompt(256 - outputs), outputs=outputs)
    assert engine.metrics.generation_tokens.value == outputs


def test_output_and_cache_end_at_a_stop_among_accepted_drafts():
    """The stop is the page's last token. Plain decoding never computes it, so nor is it cached."""
    prompts = (prompt(125, seed) for seed in itertools.count())
    tokens = next(x for x in prompts if plain_output(x, 3, ignore_eos=False)[2:] == [STOP])
    engine = drafting(4, 4)
    request = submit(engine, tokens, 20, ignore_eos=False)
    list(engine.run([request]))
    assert request.output().outputs[0].token_ids == plain_output(tokens, 3)
    assert engine.metrics.accepted_at[3].value == 1
    assert cached(engine, tokens + plain_output(tokens, 9)) == [0]


@pytest.mark.parametrize("step_tokens", [1, 2, 4, 64])
def test_short_prompts_and_last_chunks_are_never_taken_for_drafts(step_tokens):
    engine = drafting(3, 3, step_tokens=step_tokens)
    cached(engine, *(prompt(n, n) for n in (1, 2, 3, 4, step_tokens + 1)), outputs=9)
    assert (engine.metrics.drafting[0].value > 0) == (step_tokens > 1)


class Timed:
    """An engine that adapts, whose clock runs only by `cost(sequences, drafts)` for each step."""

    def __init__(self, cost, rate, **sizes):
        sizes = {"drafts": 3, "lookahead": 3, "slots": 8, "pages": 40, "step_tokens": 32} | sizes
        self.engine = engine = simulated(adaptive_drafts=True, **sizes)
        self.cost, self.rate, self.now, rng = cost, rate, 0.0, random.Random(0)
        engine._drafting = DraftPolicy(engine.capacity, lambda: self.now)
        engine.runner.devices[0].script = lambda length: next(
            count for count in range(4) if count == 3 or rng.random() >= self.rate
        )
        launch = engine.runner.launch

        def timed_launch(batch):
            (chunks,) = batch.chunks
            self.steps[drafts := max(chunk.drafts for chunk in chunks)] += 1
            self.now += self.cost(len(chunks), drafts)
            self.least_chance = batch.least_chance or self.least_chance
            return launch(batch)

        engine.runner.launch = timed_launch

    def time_per_token(self, batch=1, outputs=600):
        """Also counts the `steps` with each number of drafts."""
        self.steps, self.least_chance, start = Counter(), 0, self.now
        cached(self.engine, *(prompt(2, seed) for seed in range(batch)), outputs=outputs)
        return (self.now - start) / outputs


def as_on_an_h200(sequences, drafts):
    """At batch 1, for MTP: the head always proposes three, and each row adds its experts."""
    return 5.8 + (drafts > 0) * 1.7 + drafts * 1.0


@pytest.mark.parametrize("rate", [0, 0.3, 0.5, 0.7, 0.9])
def test_drafts_never_cost_more_than_3_percent_and_gain_nearly_all_that_they_can(rate):
    fixed = [as_on_an_h200(1, n) / sum(rate**i for i in range(n + 1)) for n in range(4)]
    taken = Timed(as_on_an_h200, rate).time_per_token(outputs=2000)
    assert taken < min(1.03 * fixed[0], 1.08 * min(fixed))


def test_drafts_are_shortened_where_further_rows_cost_much_more():
    timed = Timed(lambda sequences, drafts: [10, 11, 25, 26][drafts], 0.8)
    timed.time_per_token()
    assert timed.steps[1] > 0.9 * timed.steps.total()


def test_a_large_batch_stops_the_drafts_that_a_small_one_goes_on_with():
    timed = Timed(lambda sequences, drafts: max(4, sequences * (1 + drafts)), 0.7)
    for batch, best in (1, 3), (8, 0), (1, 3):
        timed.time_per_token(batch, outputs=300)
        assert timed.steps[best] > 0.85 * timed.steps.total()


def test_drafts_take_no_rows_that_other_sequences_need_for_their_tokens():
    timed = Timed(lambda sequences, drafts: 1, 1, step_tokens=16)
    assert timed.time_per_token(8, outputs=300) < 0.52
    assert timed.steps[1] > 0.9 * timed.steps.total()


@pytest.mark.parametrize("change", [{"rate": 0.6}, {"cost": lambda sequences, drafts: 1}])
def test_drafts_that_were_stopped_resume_once_they_would_pay(change):
    timed = Timed(lambda sequences, drafts: 1 + 0.35 * drafts, 0.15)
    timed.time_per_token()
    assert timed.steps[0] > 0.8 * timed.steps.total()
    vars(timed).update(change)
    timed.time_per_token(outputs=1000)
    timed.time_per_token()
    assert timed.steps[0] < 0.2 * timed.steps.total()


def test_a_stall_or_an_idle_spell_is_not_taken_for_the_cost_of_drafts():
    stalls = itertools.cycle([0] * 6 + [1000])
    timed = Timed(lambda *step: as_on_an_h200(*step) + next(stalls), 1)
    timed.time_per_token(outputs=100)
    timed.cost = as_on_an_h200
    for _ in range(9):
        timed.engine.add(request := submit(timed.engine, prompt(2), 99))
        while request.choices[0].generated < 5:
            timed.engine.step()
        timed.engine.abort(request)
        timed.now += 1000
    timed.time_per_token(outputs=100)
    assert timed.steps[3] >= 24


def test_a_draft_must_be_likelier_where_its_row_costs_more():
    cheap, dear = (Timed(lambda _, drafts, x=x: 10 + x * drafts, 0.9) for x in (0.1, 2))
    assert cheap.time_per_token() < dear.time_per_token()
    assert 0 < cheap.least_chance < 0.03 < 0.1 < dear.least_chance < 0.3
