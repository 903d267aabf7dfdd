"""`LLM.score`, and log-probabilities from before and after the sampler's processing."""

import jax
import numpy as np
import pytest

from dsv4_jax import SamplingParams
from dsv4_jax.step.plan import SCORE_ROWS
from tests.engine.engines import WHOLE
from tests.engine.support import (
    all_logprobs,
    assert_idle,
    expected,
    fresh_llm,
    generate,
    hitting,
    metric,
    prompt,
    traced,
    worker,
)

TOKENS = expected("mtp", "tokens")


def log_softmax(logits):
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def score(llm, contexts, continuations):
    return llm.score(contexts, continuations, use_tqdm=False)


def test_scores_match_the_reference_and_the_prompt_s_own_to_the_bit():
    llm, cuts = fresh_llm(step_tokens=WHOLE), [1, 128, 129, 257, len(TOKENS) - 1]
    scores = score(llm, [TOKENS[:cut] for cut in cuts], [TOKENS[cut:] for cut in cuts])
    assert [each.num_cached_tokens for each in scores] == [0, 0, 128, 256, 512]
    assert metric(llm, "vllm:generation_tokens") == 0
    assert_idle(llm)
    (whole,) = generate(fresh_llm(step_tokens=WHOLE), [TOKENS], traced(max_tokens=1))
    ours, theirs = all_logprobs(whole)[:-1], log_softmax(expected("mtp", "exact.logits"))[:-1]
    following = np.arange(len(TOKENS) - 1), TOKENS[1:]
    ranks = 1 + (ours > ours[following][:, None]).sum(1)
    for cut, each in zip(cuts, scores, strict=True):
        assert (each.token_ids.dtype, each.logprobs.dtype) == (np.int32, np.float32)
        np.testing.assert_array_equal(each.token_ids, TOKENS[cut:])
        np.testing.assert_array_equal(each.logprobs, ours[following][cut - 1 :])
        np.testing.assert_array_equal(each.ranks, ranks[cut - 1 :])
        np.testing.assert_allclose(each.logprobs, theirs[following][cut - 1 :], rtol=0, atol=1e-4)


def test_one_context_serves_many_continuations_and_is_computed_once():
    scores = score(fresh_llm(step_tokens=WHOLE), prompt(260), [[5], [6, 7], [5, 9]])
    assert [each.num_cached_tokens for each in scores] == [0, 256, 256]
    assert [len(each.logprobs) for each in scores] == [1, 2, 2]
    assert scores[0].logprobs[0] == scores[2].logprobs[0]


def test_a_scored_sequence_may_fill_the_context():
    llm = fresh_llm(step_tokens=WHOLE)
    (scored,) = score(llm, [[5]], [prompt(llm.max_model_len - 1)])
    assert np.isfinite(scored.logprobs).sum() == llm.max_model_len - 1


def test_logits_exist_only_a_tile_at_a_time():
    llm, shapes = fresh_llm(step_tokens=WHOLE), []
    own = worker(llm)

    def watched(*arguments, program=own.programs.score):
        shapes.extend(each.shape for each in jax.live_arrays() if each.shape == (SCORE_ROWS, 256))
        return program(*arguments)

    before = sum(each.shape == (SCORE_ROWS, 256) for each in jax.live_arrays())
    own.programs = own.programs._replace(score=watched)
    score(llm, [[5]], [prompt(10 * SCORE_ROWS)])
    assert len(shapes) == 10 * before


@pytest.mark.parametrize(
    ("contexts", "continuations", "named"),
    [
        ([[5], [6]], [[7]], "2 contexts but 1 continuations"),
        ([[5], []], [[7], [8]], "Context 1 is empty"),
        ([[5]], [[7], []], "Continuation 1 is empty"),
        ([[5]], [[256]], "token id 256"),
        ([[5]], [[1.5]], "integer ids"),
        ([[5]], [[7] * 768], "769 tokens exceed max_model_len"),
        ([[5]], [{"prompt_token_ids": [7], "cache_salt": "a"}], "cache_salt"),
    ],
)
def test_a_bad_pair_is_refused_before_any_is_queued(contexts, continuations, named):
    llm = fresh_llm()
    with pytest.raises(ValueError, match=named):
        score(llm, contexts, continuations)
    assert_idle(llm)


def test_a_nan_raises_and_is_not_returned_as_a_score():
    def spoil(params):
        return params.replace(head=jax.tree.map(lambda x: x.at[0, 9].set(0x7FC0), params.head))

    with pytest.raises(FloatingPointError, match="NaN"):
        score(fresh_llm(edit_params=spoil), [[5]], [[6, 7]])


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_processed_logprobs_are_the_distribution_that_was_sampled(temperature):
    options = {"temperature": temperature, "top_k": 6, "frequency_penalty": 0.5, "max_tokens": 12}
    options |= {"logit_bias": {9: 6.0, 10: -np.inf}}
    modes = [traced(logprobs_mode=f"{mode}_logprobs", **options) for mode in ("raw", "processed")]
    raw, processed = generate(fresh_llm(), [prompt(5)] * 2, modes)
    tokens = raw.outputs[0].token_ids
    assert tokens == processed.outputs[0].token_ids
    assert tokens.count(9) > 1
    np.testing.assert_array_equal(all_logprobs(raw)[:4], all_logprobs(processed)[:4])
    for step, (before, after) in enumerate(
        zip(*(all_logprobs(each)[4:] for each in (raw, processed)), strict=True)
    ):
        logits = before - 0.5 * np.bincount(np.array(tokens[:step], int), minlength=256)
        logits[[9, 10]] += 6, -np.inf
        if temperature:
            logits = np.where(logits >= np.sort(logits)[-6], logits / temperature, -np.inf)
        np.testing.assert_allclose(after, log_softmax(logits), rtol=0, atol=1e-5)


def test_tokens_that_were_ruled_out_still_rank_by_id():
    params = hitting(logprobs=4, logprobs_mode="processed_logprobs", allowed_token_ids=[77])
    (output,) = generate(fresh_llm(), [[5]], params)
    row = {
        token: (each.rank, each.logprob) for token, each in output.outputs[0].logprobs[0].items()
    }
    assert row == {77: (1, 0), 0: (2, -np.inf), 1: (3, -np.inf), 2: (4, -np.inf)}


def test_an_unknown_mode_is_refused():
    with pytest.raises(ValueError, match="logprobs_mode"):
        SamplingParams(logprobs_mode="raw_logits")
