"""Draft heads against the goldens, and drafts, true or false, that change no bit of the output."""

import contextlib
import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.engine.drafting import DraftPolicy
from dsv4_jax.model.drafters import drafter_of
from dsv4_jax.model.drafters.blocks import NO_DRAFT, Cursor
from dsv4_jax.tiers.stores import open_store
from tests.compiling import quick_jit
from tests.engine.engines import DRAFTS, SMALL
from tests.engine.support import (
    LIKE_GLM,
    after_drafting,
    all_ones,
    assert_idle,
    assert_same,
    assert_same_outputs,
    expected,
    fresh_llm,
    generate,
    hitting,
    metric,
    prompt,
    scripted,
    traced,
    worker,
)

ACCEPTED = "vllm:spec_decode_num_accepted_tokens"
both_heads = pytest.mark.parametrize("name", ["mtp", "dspark"])
every_head = pytest.mark.parametrize(
    "name", ["mtp", "dspark", "v41-short", "glm", pytest.param("v32", marks=LIKE_GLM)]
)
pytestmark = pytest.mark.slow


def speculating(name, **changes):
    return fresh_llm(name, speculative=DRAFTS[name], **changes)


@functools.partial(quick_jit, static_argnums=0)
def propose(model, params, state, cursor, forced):
    drafter, pools = drafter_of(model.config.draft), (state.pools, state.tables)
    return drafter.propose(model, params, *pools, cursor, lambda *given: forced[given[2], None])[0]


def follow_the_golden(llm, name, length, outputs):
    """Feeds the golden's tokens with drafts that all fall. Returns the positions checked."""
    tokens, checked = expected(name, "tokens"), []

    def check(own, slot, p):
        anchors = expected(name, "dspark_anchors").tolist() if name == "dspark" else None
        if anchors and p not in anchors:
            return
        forced = (
            expected(name, "exact.dspark_tokens")[anchors.index(p), 1:] if anchors else tokens[:3]
        )
        cursor = Cursor(*np.int32([[slot], [p + 1], [p + 9], [tokens[p + 1]]]))
        _, (logits,), confidences = propose(
            own.model, own.params, own.state, cursor, np.int32(forced)
        )
        if anchors:
            row = anchors.index(p)
            assert np.abs(logits - expected(name, "exact.dspark_logits")[row]).max() < 1e-4
            assert np.abs(confidences - expected(name, "exact.dspark_confidence")[row]).max() < 1e-4
        else:
            assert np.abs(logits[0] - expected(name, "exact.mtp_logits")[p]).max() < 1e-4
        checked.append(p)

    def edit(own, lengths, last):
        for sequence in llm.engine.scheduler.running:
            if length <= (now := lengths[sequence.slot]) < length + outputs:
                check(own, sequence.slot, now - 1)
                last[sequence.slot] = [tokens[now], *[0] * DRAFTS[name]]

    params = hitting(max_tokens=outputs + 8, logit_bias={0: -math.inf})
    with after_drafting(edit):
        (output,) = generate(llm, [tokens[:length].tolist()], params)
    return output.num_cached_tokens, set(checked)


@both_heads
def test_draft_logits_match_after_chunks_rollbacks_and_hits(name):
    llm = speculating(name, stores=[open_store("host:1GiB", 1)])
    for length, outputs, cached, positions in [
        (3, 32, 0, {2, 3, 4, 30, 31, 32, 33}),
        (SMALL + 2, 4, 0, {20}),
        (125, 7, 0, {126, 127, 128, 129, 130}),
    ]:
        hit, checked = follow_the_golden(llm, name, length, outputs)
        assert (hit, checked >= positions) == (cached, True)
    llm.reset_prefix_cache()
    # Here the token after the page is not the golden's, and the page must not depend on it.
    generate(llm, [[*expected(name, "tokens")[:256].tolist(), 7]], hitting())
    for from_tier in (False, True):
        hit, checked = follow_the_golden(llm, name, 257, 7)
        assert (hit, checked >= {256, 262}) == (256, True)
        assert (metric(llm, "vllm:external_prefix_cache_hits") >= 256) == from_tier
        llm.reset_prefix_cache()


@every_head
def test_every_accepted_count_at_every_offset_changes_no_bit(name):
    """Verification starts at each position around the window, both ratios and the page."""
    (plain,) = generate(fresh_llm(name), [prompt(20)], hitting(max_tokens=130))
    truth, rows = plain.prompt_token_ids + plain.outputs[0].token_ids, plain.outputs[0].logprobs
    window, drafts = worker(fresh_llm(name)).model.config.window, DRAFTS[name]
    starts = sorted(
        {end + offset for end in (max(window, 32), 128) for offset in range(-drafts - 1, 2)}
    )
    for accepted in range(drafts + 1):
        llm = speculating(name, caches_prefixes=False)
        with scripted(truth, accepted):
            outputs = generate(llm, [truth[:start] for start in starts], hitting(max_tokens=14))
        for start, output in zip(starts, outputs, strict=True):
            (choice,) = output.outputs
            assert choice.token_ids == truth[start : start + 14]
            for ours, theirs in zip(choice.logprobs, rows[start - 20 :], strict=False):
                np.testing.assert_array_equal(ours.array.view("u4"), theirs.array.view("u4"))
        by_place = [metric(llm, f"{ACCEPTED}_per_pos", position=str(i)) for i in range(drafts)]
        assert [count > 0 for count in by_place] == [i < accepted for i in range(drafts)]
        assert_idle(llm)


@every_head
@pytest.mark.parametrize(
    "options",
    [
        {"allowed_token_ids": [3, 4, 5], "frequency_penalty": 0.7, "presence_penalty": 0.5},
        {"min_p": 0.2, "top_k": 9, "repetition_penalty": 1.8, "logit_bias": {9: 3}},
        {"temperature": 0, "frequency_penalty": 2},
        {"min_tokens": 7, "stop_token_ids": [9], "logit_bias": {9: 30}},
    ],
    ids=["tiny vocabulary", "truncated", "greedy", "min_tokens"],
)
def test_each_draft_is_sampled_with_its_own_history(name, options):
    params = traced(max_tokens=24, logprobs_mode="processed_logprobs", **options)
    (plain,) = generate(fresh_llm(name), [prompt(5)], params)
    truth = plain.prompt_token_ids + plain.outputs[0].token_ids
    for script in (scripted(truth, DRAFTS[name]), scripted(truth, 1), contextlib.nullcontext()):
        with script:
            assert_same(generate(speculating(name), [prompt(5)], params)[0], plain)


@every_head
def test_neighbours_padding_and_stale_memory_change_no_draft(name):
    prompts, params = [prompt(n, n) for n in (1, 2, SMALL + 1)], hitting(max_tokens=20)

    def drafts(llm, prompts):
        seen = {}

        def record(own, lengths, last):
            for each in llm.engine.scheduler.running:
                if lengths[each.slot] >= 0:
                    seen[each.prompt_length, lengths[each.slot]] = last[each.slot].tolist()

        with after_drafting(record):
            return generate(llm, prompts, params), seen

    crowded = speculating(name)
    own = worker(crowded)
    own.state = all_ones(own.state)
    outputs, together = drafts(crowded, prompts)
    for tokens, output in zip(prompts, outputs, strict=True):
        (plain,), alone = drafts(speculating(name), [tokens])
        assert_same_outputs(output, plain)
        common = alone.keys() & together.keys()
        assert len(common) > 3
        assert all(alone[key] == together[key] for key in common)


@both_heads
def test_a_step_without_drafts_runs_no_draft_head_and_later_drafts_are_the_same(name, monkeypatch):
    def drafts_by_length(counts):
        llm, seen, counts = speculating(name), {}, itertools.cycle(counts)

        def record(own, lengths, last):
            seen[lengths.max()] = last[lengths.argmax()].tolist()
            last[:, 1:] = 0

        monkeypatch.setattr(DraftPolicy, "schedule", lambda _, by: (by.schedule(next(counts)), 0))
        with after_drafting(record):
            return generate(llm, [prompt(5)], hitting(max_tokens=14, logit_bias={0: -9e9})), seen

    (always, every), (seldom, some) = drafts_by_length([3]), drafts_by_length([0, 0, 1, 0, 0, 2])
    assert_same_outputs(*seldom, *always)
    assert (len(every), len(some)) == (12, 4)
    assert some.items() <= every.items()


def test_dspark_drops_the_drafts_that_it_doubts_and_no_bit_changes(monkeypatch):
    params, chances = hitting(max_tokens=12, allowed_token_ids=[3]), []
    (plain,) = generate(fresh_llm("dspark"), [prompt(5)], params)  # so every draft would stand

    def count_kept(own, lengths, last):
        (slot,) = np.flatnonzero(lengths >= 0)
        cursor = Cursor(*np.int32([[slot], [lengths[slot]], [own.state.limits[slot]], [3]]))
        (logits,) = propose(own.model, own.params, own.state, cursor, np.int32([3] * 5)).confidences
        chances.append(np.cumprod(jax.nn.sigmoid(logits)))
        assert last[slot, 1:].tolist() == np.where(chances[-1] < least, NO_DRAFT, 3).tolist()

    def accepted_by_place():
        llm = speculating("dspark")
        with after_drafting(count_kept):
            assert_same_outputs(*generate(llm, [prompt(5)], params), plain)
        return [metric(llm, f"{ACCEPTED}_per_pos", position=str(i)) for i in range(5)]

    monkeypatch.setattr(DraftPolicy, "schedule", lambda _, by: (by.schedule(5), least))
    least = 0
    assert min(accepted_by_place()) > 0
    least = chances[0][1:3].mean()
    assert accepted_by_place()[1] > 0
    least = 2
    assert max(accepted_by_place()) == 0


@both_heads
def test_a_draft_head_that_gives_nan_costs_only_speed(name):
    def spoil(params):
        reader = params.draft.blocks.head_connection
        blocks = params.draft.blocks.replace(
            head_connection=reader.replace(gain=reader.gain * jnp.nan)
        )
        return params.replace(draft=params.draft.replace(blocks=blocks))

    (output,) = generate(speculating(name, edit_params=spoil), [prompt(5)], traced(max_tokens=9))
    assert_same(output, generate(fresh_llm(name), [prompt(5)], traced(max_tokens=9))[0])
