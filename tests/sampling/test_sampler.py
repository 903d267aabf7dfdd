import math

import jax
import numpy as np
import pytest

from dsv4_jax import SamplingParams
from dsv4_jax.sampling import sums
from dsv4_jax.sampling.controls import pack_controls, token_lists, token_rules, unpack_controls
from dsv4_jax.sampling.logprobs import TOP_TOKENS, log_softmax, rank_tokens
from dsv4_jax.sampling.noise import exponential_noise, noise_key
from dsv4_jax.sampling.sampler import FAILED, sample
from pallas_kernels.ops import Ops

VOCABULARY, RELEASED_VOCABULARY = 24, 129_280
DRAWS = 20_000
LOGITS = np.random.default_rng(0).normal(size=VOCABULARY).astype(np.float32)
PROMPT, OUTPUT, STOP_IDS = [2, 6, 6, 12], [6, 7, 7, 7, 19], [1, 21]
EARLIER = SamplingParams(allowed_token_ids=[0], repetition_penalty=2)


@jax.jit
def sample_packed(logits, words, rules, position):
    return sample(Ops(), logits, unpack_controls(words), rules, position)


def inputs(params, vocab_size, choice=0):
    words = pack_controls(params, noise_key(params.seed or 0, choice), len(PROMPT))
    # Without rules of its own, a slot keeps an earlier request's, which must be ignored.
    lists = token_lists(params, STOP_IDS) or token_lists(EARLIER, STOP_IDS)
    return words, token_rules(lists, PROMPT, OUTPUT, vocab_size)


def draw(params, logits=LOGITS, choice=0):
    """A token at each of DRAWS positions."""
    row = logits, *inputs(params, len(logits), choice)
    rows = jax.tree.map(lambda x: np.repeat(x[None], DRAWS, axis=0), row)
    return np.asarray(sample_packed(*rows, len(PROMPT) + np.arange(DRAWS, dtype=np.int32)))


def expected_probabilities(params):
    """vLLM's steps, in float64 and by sorting."""
    scores = LOGITS.astype(np.float64)
    for token in range(VOCABULARY):
        if params.allowed_token_ids and token not in params.allowed_token_ids:
            scores[token] = -np.inf
        scores[token] += (params.logit_bias or {}).get(token, 0)
        if params.min_tokens and token in STOP_IDS:
            scores[token] = -np.inf
        if token in PROMPT + OUTPUT:
            scores[token] *= params.repetition_penalty ** (-1 if scores[token] > 0 else 1)
        scores[token] -= params.frequency_penalty * OUTPUT.count(token)
        scores[token] -= params.presence_penalty * (token in OUTPUT)
    mass = np.exp((scores - scores.max()) / params.temperature)
    mass[mass < params.min_p] = 0
    order = np.argsort(-scores)
    if params.top_k > 0:
        mass[order[params.top_k :]] = 0
    ahead = np.cumsum(mass[order]) - mass[order]
    mass[order[ahead >= params.top_p * mass.sum()]] = 0
    return mass / mass.sum()


OPTIONS = [
    {},
    {"temperature": 2.5},
    {"top_k": 1},
    {"top_k": 5},
    {"top_k": 3, "temperature": 1e30},
    {"top_p": 0.6},
    {"top_p": 1e-9},
    {"min_p": 0.3},
    {"top_k": 8, "top_p": 0.7, "min_p": 0.1, "temperature": 0.8},
    {"presence_penalty": 1.5},
    {"frequency_penalty": -0.4},
    {"repetition_penalty": 3.0},
    {"logit_bias": {3: 2.0, 6: -math.inf}, "repetition_penalty": 1.5, "frequency_penalty": 0.3},
    {"allowed_token_ids": [0, 9, 23], "top_k": 7},
    {"min_tokens": DRAWS, "max_tokens": None},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_tokens_follow_the_distribution_that_the_options_describe(options):
    params = SamplingParams(**options)
    expected = expected_probabilities(params)
    shares = np.bincount(draw(params), minlength=VOCABULARY) / DRAWS
    np.testing.assert_array_equal(shares > 0, expected > 0)
    assert np.all(np.abs(shares - expected) <= 4.5 * np.sqrt(expected * (1 - expected) / DRAWS))


@pytest.mark.parametrize("top_k", [-1, VOCABULARY, VOCABULARY + 1, 2**40])
def test_a_top_k_that_excludes_nothing_is_off(top_k):
    np.testing.assert_array_equal(draw(SamplingParams(top_k=top_k)), draw(SamplingParams()))


def test_greedy_takes_the_lowest_id_among_equals():
    logits = np.full(VOCABULARY, -1, np.float32)
    logits[[4, 9, 17]] = -0.0, 0.0, 0.0
    assert set(draw(SamplingParams(temperature=0), logits)) == {4}
    assert set(draw(SamplingParams(top_k=2), logits)) == {4, 9, 17}


def test_stop_tokens_are_forbidden_for_exactly_min_tokens():
    tokens = draw(SamplingParams(min_tokens=5, logit_bias={STOP_IDS[1]: 100}))
    assert not set(tokens[:5]) & set(STOP_IDS)
    assert set(tokens[5:]) == {STOP_IDS[1]}


def test_every_bit_of_the_seed_and_the_choice_count():
    keys = [(5, 0), (5, 1), (6, 0), (2**32 + 5, 0), (2**63 + 5, 0), (-5, 0)]
    streams = {draw(SamplingParams(seed=seed), choice=choice).tobytes() for seed, choice in keys}
    assert len(streams) == len(keys)


def test_noise_depends_on_the_token_id_and_not_on_the_size_of_the_vocabulary():
    key, position = noise_key(1, 0)[None], np.array([7], np.int32)
    wide = np.asarray(exponential_noise(key, position, RELEASED_VOCABULARY))
    np.testing.assert_array_equal(wide[:, :100], exponential_noise(key, position, 100))
    assert wide.min() > 0
    assert wide.mean() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_fail_even_at_a_masked_token(bad):
    logits = LOGITS.copy()
    logits[3] = bad
    assert set(draw(SamplingParams(allowed_token_ids=[0, 1]), logits)) == {FAILED}


def test_a_row_draws_the_same_token_in_any_batch():
    rng = np.random.default_rng(1)
    mixed = [SamplingParams(**each, seed=i) for i, each in enumerate(OPTIONS)]
    mixed.append(SamplingParams(temperature=0))
    logits = rng.normal(size=(len(mixed), RELEASED_VOCABULARY)).astype(np.float32) * 3
    rows = [inputs(params, RELEASED_VOCABULARY) for params in mixed]
    batch = logits, *jax.tree.map(lambda *x: np.stack(x), *rows), np.arange(16, dtype=np.int32)
    together = np.asarray(sample_packed(*batch))
    assert together[-1] == logits[-1].argmax()
    for picked in [*np.arange(16)[:, None], *rng.permutation(16).reshape(2, 8)]:
        apart = sample_packed(*jax.tree.map(lambda x, picked=picked: x[picked], batch))
        np.testing.assert_array_equal(apart, together[picked])


def test_a_sum_is_accurate_and_does_not_depend_on_order():
    rng = np.random.default_rng(2)
    mass = np.exp(-rng.random((2, RELEASED_VOCABULARY)) * [[40], [0]]).astype(np.float32)
    total = jax.jit(sums.total)
    np.testing.assert_allclose(total(mass), mass.sum(1, dtype=np.float64), rtol=2e-7)
    np.testing.assert_array_equal(total(mass), total(rng.permutation(mass, axis=1)))


def test_the_cutoff_is_the_one_that_sorting_finds():
    rng = np.random.default_rng(3)
    keys = rng.integers(2**32, size=(64, 500), dtype=np.uint32) >> np.arange(64)[:, None] % 32
    keys, weights = keys.astype(np.uint32), rng.integers(1, 99, size=keys.shape, dtype=np.int32)
    goal = rng.integers(1, weights.sum(1) + 1).astype(np.int32)
    expected = [
        np.sort(row)[np.searchsorted(np.cumsum(weight[np.argsort(row)]), wanted)]
        for row, weight, wanted in zip(keys, weights, goal, strict=True)
    ]
    np.testing.assert_array_equal(Ops().cutoff(keys, weights, goal), expected)


def test_log_probabilities_match_float64_at_the_released_vocabulary():
    logits = np.random.default_rng(4).normal(size=(2, RELEASED_VOCABULARY)).astype(np.float32) * 4
    expected = logits - np.log(np.exp(logits.astype(np.float64)).sum(1, keepdims=True))
    np.testing.assert_allclose(jax.jit(log_softmax)(logits), expected, rtol=2e-7, atol=3e-7)


def test_tied_tokens_are_ranked_by_id():
    logprobs = -np.random.default_rng(5).integers(6, size=(8, 50)).astype(np.float32)
    logprobs[:, ::2] += 0.0  # some zeros are now +0, and the others -0
    tokens = np.arange(8, dtype=np.int32) * 7
    order = np.argsort(-logprobs, axis=1, kind="stable")
    ranking = jax.jit(rank_tokens)(logprobs, tokens)
    np.testing.assert_array_equal(ranking.top_tokens, order[:, :TOP_TOKENS])
    np.testing.assert_array_equal(ranking.top_logprobs, -np.sort(-logprobs)[:, :TOP_TOKENS])
    np.testing.assert_array_equal(ranking.rank, np.argwhere(order == tokens[:, None])[:, 1] + 1)
