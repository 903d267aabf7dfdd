"""Traces hold what DeepSeek's program chose, replay obeys, and neither touches other requests."""

import dataclasses
import functools

import numpy as np
import pytest

from dsv4_jax import Trace, research
from dsv4_jax.research.samples import Sample
from dsv4_jax.text.prompts import Prompt
from tests.engine.engines import SMALL, WHOLE
from tests.engine.support import (
    assert_idle,
    assert_same_outputs,
    expected,
    fresh_llm,
    generate,
    hitting,
    prompt,
    steps,
    traced,
    worker,
)

LENGTH = 200
TOKENS = expected("mtp", "tokens")[:LENGTH].tolist()


def tracing(**changes):
    return fresh_llm(traces=True, **changes)


def score(llm, tokens=TOKENS, **options):
    return llm.score([tokens[:1]], [tokens[1:]], use_tqdm=False, **options)[0]


@functools.cache
def own():
    return score(tracing(), trace=True)


def assert_same_bits(ours, theirs):
    np.testing.assert_array_equal(ours.logprobs.view(np.uint32), theirs.logprobs.view(np.uint32))


def assert_same_trace(ours, theirs):
    np.testing.assert_equal(dataclasses.asdict(ours), dataclasses.asdict(theirs))


def oldest_picks():
    """Each row picks the first entries that it sees, and one fewer than it may."""
    picks = own().trace.picks.items()
    return {layer: np.where(x >= 0, np.arange(x.shape[1]), -1)[:, :-1] for layer, x in picks}


def test_a_trace_matches_the_golden():
    trace, layers = own().trace, range(len(tracing().engine.config.layers))
    assert list(trace.experts) == list(trace.hidden_states) == list(layers)
    assert trace.picks
    for layer, experts in trace.experts.items():
        golden = expected("mtp", f"exact.experts.{layer}")[: LENGTH - 1]
        np.testing.assert_array_equal(np.sort(experts), golden)
    for layer, picks in trace.picks.items():
        golden = expected("mtp", f"exact.index.{layer}")[: LENGTH - 1]
        np.testing.assert_array_equal(picks, golden)


def test_hidden_states_match_the_golden():
    tokens = expected("mtp", "tokens").tolist()
    trace = score(tracing(), [*tokens, 0], trace=True).trace
    for layer, hidden in trace.hidden_states.items():
        golden = expected("mtp", f"exact.streams.{layer}")
        np.testing.assert_allclose(hidden[expected("mtp", "probe_positions")], golden, atol=1e-4)


def test_tracing_changes_no_bit_and_neither_does_replaying_one_s_own_trace():
    assert_same_bits(own(), score(fresh_llm()))
    again = score(tracing(step_tokens=7), trace=True, replay=own().trace)
    assert_same_bits(again, own())
    assert_same_trace(again.trace, own().trace)


def test_choices_alone_come_without_hidden_states_and_a_replay_without_a_trace():
    trace = score(tracing(), TOKENS[:9], trace="choices").trace
    assert trace.experts
    assert not trace.hidden_states
    assert score(tracing(), TOKENS[:9], replay=trace).trace is None


def test_replayed_experts_act_from_their_own_row_and_layer_on():
    count = tracing().engine.config.layers[2].ffn.experts
    experts = np.full_like(own().trace.experts[2], -1)
    experts[50] = (own().trace.experts[2][50] + 1) % count
    replayed = score(tracing(), trace=True, replay=Trace(experts={2: experts}))
    np.testing.assert_array_equal(replayed.trace.experts[2][50], experts[50])
    hidden = replayed.trace.hidden_states, own().trace.hidden_states
    moved = [np.flatnonzero((hidden[0][i] != hidden[1][i]).any((1, 2))).tolist() for i in (1, 2)]
    assert moved == [[], [50]]
    assert np.flatnonzero(replayed.logprobs != own().logprobs)[0] == 50


def test_replayed_picks_may_be_fewer_and_come_in_any_order():
    picks = oldest_picks()
    ascending = score(tracing(), trace="choices", replay=Trace(picks=picks))
    descending = score(tracing(), replay=Trace(picks={i: x[:, ::-1] for i, x in picks.items()}))
    assert_same_bits(ascending, descending)
    assert np.abs(ascending.logprobs - own().logprobs).max() > 1e-3
    for layer, forced in picks.items():
        np.testing.assert_array_equal(ascending.trace.picks[layer][:, :-1], forced)


def test_a_replay_leaves_nothing_in_the_cache_and_a_trace_takes_nothing_from_it():
    llm = tracing()
    score(llm, replay=Trace(picks=oldest_picks()))
    (cold,), (warm,) = (generate(llm, [TOKENS], hitting()) for _ in range(2))
    assert (cold.num_cached_tokens, warm.num_cached_tokens) == (0, 128)
    assert_same_outputs(cold, *generate(fresh_llm(), [TOKENS], hitting()))
    (recorded,) = llm.score([TOKENS[:150]], [TOKENS[150:]], trace=True, use_tqdm=False)
    assert recorded.num_cached_tokens == 0
    assert_same_trace(recorded.trace, own().trace)


def test_a_trace_survives_a_crowd_and_a_preemption():
    llm = tracing(step_tokens=WHOLE)
    engine, (replica,) = llm.engine, llm.engine.scheduler.replicas
    other = engine.prepare(Prompt(prompt(5)), hitting(max_tokens=30))
    recorded = engine.prepare_scoring(Prompt(TOKENS), trace=True)
    for count, _ in enumerate(engine.run([other, recorded])):
        if count == 5:
            replica.preempt(recorded.choices[0].sequence)
    assert_same_bits(recorded.score(), own())
    assert_same_trace(recorded.score().trace, own().trace)
    assert_same_outputs(other.output(), *generate(fresh_llm(), [prompt(5)], hitting(max_tokens=30)))
    assert steps(llm, SMALL) > 0 == steps(llm, WHOLE)
    assert_idle(llm)


def test_the_traced_step_runs_only_for_a_request_that_asks():
    llm, traced_steps = tracing(), []
    programs = worker(llm).programs

    def step(params, state, inputs, **static):
        traced_steps.append(inputs.forced is not None)
        return programs.step(params, state, inputs, **static)

    worker(llm).programs = programs._replace(step=step)
    assert score(llm, TOKENS[:9]).trace is None
    score(llm, TOKENS[:9], trace=True)
    assert traced_steps == [False, True]


@pytest.mark.parametrize("count", [3, 25, -1])
def test_a_score_lists_the_best_tokens(count):
    scored = score(fresh_llm(), TOKENS[:9], top_logprobs=count)
    (output,) = generate(fresh_llm(), [TOKENS[:9]], traced(max_tokens=1))
    whole = np.stack([row.array for row in output.prompt_logprobs[1:]])
    best = np.argsort(-whole, kind="stable")[:, : count if count > 0 else None]
    np.testing.assert_array_equal(scored.top_token_ids, best)
    np.testing.assert_array_equal(scored.top_logprobs, np.take_along_axis(whole, best, 1))


def with_fault(kind, layer):
    """One layer's sinks are a little off, or its router or its indexer leans another way."""

    def edit(params):
        attention, moe, ((name, indexer),) = params.attention, params.moe, params.indexers.items()
        if kind == "sinks":
            sinks = attention.sinks.at[layer].add(0.02)
            return params.replace(attention=attention.replace(sinks=sinks))
        if kind == "experts":
            routing = moe.routing.replace(bias=moe.routing.bias.at[layer, 0].add(0.05))
            return params.replace(moe=moe.replace(routing=routing))
        keys = indexer.compressor.replace(gain=indexer.compressor.gain.at[layer // 2, 0].mul(3))
        return params.replace(indexers={name: indexer.replace(compressor=keys)})

    return tracing(edit_params=edit)


@pytest.mark.parametrize(
    ("kind", "layer"), [*(("sinks", layer) for layer in range(4)), ("experts", 2), ("picks", 3)]
)
def test_a_planted_fault_is_traced_to_its_layer(kind, layer):
    sound = research.Run("sound", [Sample((TOKENS[0],), tuple(TOKENS[1:]))], [[own()]])
    chooses = kind != "sinks"
    found = research.compare(sound, with_fault(kind, layer), trace=True, replay=chooses, repeats=1)
    assert found.first_layer == layer
    assert f"First layer that differs: {layer}." in str(found)
    if chooses:  # the fault only chooses, so replay takes all of it away
        assert found.first_choice[:2] == (layer, kind)
        assert (found.verdict, found.replayed.max) == ("different", 0)


@pytest.mark.exhaustive(reason="CI runs the notebook on rounding, which asserts this of nano")
def test_replaying_float32_s_choices_brings_the_rounded_mode_nearer():
    tokens = expected("mtp", "tokens").tolist()
    found = research.compare(tracing(), tracing(dtype="auto"), [tokens], replay=True, repeats=1)
    assert found.replayed.kl < found.gap.kl / 2
    assert found.replayed.mean < found.gap.mean * 0.8


ROWS = np.zeros((8, 1), int)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trace": "all"}, 'True, False or "choices"'),
        ({"top_logprobs": -2}, "top_logprobs must be at least -1"),
        ({"replay": [Trace(), Trace()]}, "1 continuations but 2 traces"),
        ({"replay": {"experts": {}}}, "must be a Trace"),
        ({"replay": Trace(experts=np.zeros((8, 5, 2), int))}, "a dict of arrays"),
        ({"replay": Trace(experts={99: ROWS})}, "Layer 99 has no experts"),
        ({"replay": Trace(picks={0: ROWS})}, "Layer 0 has no picks"),
        ({"replay": Trace(experts={3: np.zeros((9, 3), int)})}, r"there are 8.*\(9, 3\)"),
        ({"replay": Trace(experts={3: ROWS + np.array([0.0, 1.0, 2.0])})}, "must be integers"),
        ({"replay": Trace(experts={3: ROWS})}, "1 to a row, not 3"),
        ({"replay": Trace(experts={3: ROWS + np.array([0, 1, 99])})}, "99 is not one of"),
        ({"replay": Trace(experts={3: ROWS + np.array([0, 1, -1])})}, "-1 is not one of"),
        ({"replay": Trace(experts={3: ROWS + np.array([1, 0, 1])})}, "1 comes twice"),
        ({"replay": Trace(picks={1: ROWS})}, "row 0 of the picks of layer 1, 0 is no entry"),
        ({"replay": Trace(picks={1: np.full((8, 99), -1)})}, "99 to a row"),
    ],
)
def test_a_bad_request_is_refused(options, message):
    llm = tracing()
    with pytest.raises(ValueError, match=message):
        score(llm, TOKENS[:9], **options)
    assert_idle(llm)


@pytest.mark.parametrize("options", [{"trace": True}, {"replay": Trace()}])
def test_traces_must_have_been_enabled(options):
    with pytest.raises(ValueError, match="enable_traces"):
        score(fresh_llm(), **options)
