"""The engine against the publisher's reference, and then against itself, bit for bit."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.scheduler.sequence import LAST_SAMPLED
from tests.engine.engines import SLOTS, SMALL, WHOLE
from tests.engine.support import (
    OTHER_MODELS,
    all_logprobs,
    all_ones,
    assert_idle,
    assert_same,
    expected,
    fresh_llm,
    generate,
    metric,
    prompt,
    steps,
    traced,
    worker,
)

both_goldens = pytest.mark.parametrize(
    "name", ["mtp", pytest.param("dspark", marks=pytest.mark.slow)]
)
V4_MODELS = [pytest.param(("mtp", dtype), id=dtype) for dtype in ("float32", "auto")]
every_model = pytest.mark.parametrize("model", [*V4_MODELS, *OTHER_MODELS])
PENALIZED = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "top_p": 0.9, "top_k": 50}


def centred(logits):
    """Log-probabilities are logits less a constant for each row, which this takes from both."""
    return logits - logits.mean(1, keepdims=True)


@functools.cache
def golden_run(name, dtype, step_tokens):
    llm, tokens = fresh_llm(name, dtype, step_tokens=step_tokens), expected(name, "tokens")
    (output,) = generate(llm, [tokens], traced(max_tokens=1))
    assert metric(llm, "dsv4:steps") == -(-len(tokens) // step_tokens)
    return output


def alone(model, tokens, params):
    (output,) = generate(fresh_llm(*model), [tokens], params)
    return output


def watch(llm):
    """The chunks of each step that `llm` launches from now on."""
    launches, launch = [], llm.engine.runner.launch
    llm.engine.runner.launch = lambda batch: launches.append(batch.chunks[0]) or launch(batch)
    return launches


@both_goldens
@pytest.mark.parametrize("step_tokens", [WHOLE, 203, 13, 1])
def test_float32_matches_the_reference_in_any_chunking(name, step_tokens):
    output, exact = golden_run(name, "float32", step_tokens), expected(name, "exact.logits")
    logprobs = exact - np.log(np.exp(exact.astype(np.float64)).sum(1, keepdims=True))
    np.testing.assert_allclose(all_logprobs(output), logprobs, rtol=0, atol=1e-4)
    assert_same(output, golden_run(name, "float32", 203 if step_tokens == WHOLE else WHOLE))


@both_goldens
def test_rounding_stays_within_the_reference_s_own_distance(name):
    def rms(a, b):
        return np.sqrt(np.mean((centred(a) - centred(b)) ** 2))

    ours = all_logprobs(golden_run(name, "auto", WHOLE))
    exact, rounded = expected(name, "exact.logits"), expected(name, "rounded.logits")
    assert max(rms(ours, exact), rms(ours, rounded)) <= 1.5 * rms(rounded, exact)


@pytest.mark.parametrize("step_tokens", [203, 13])
def test_chunking_changes_no_bit_of_a_rounded_run(step_tokens):
    assert_same(golden_run("mtp", "auto", step_tokens), golden_run("mtp", "auto", WHOLE))


@every_model
def test_decoding_equals_prefilling_the_same_tokens(model):
    llm = fresh_llm(*model, step_tokens=WHOLE)
    launches = watch(llm)
    (decoded,) = generate(llm, [[7]], traced(max_tokens=259))  # past two windows and two groups
    assert [chunk.tokens for (chunk,) in launches] == [[7]] + [[LAST_SAMPLED]] * 258
    (prefilled,) = generate(llm, [[7, *decoded.outputs[0].token_ids[:-1]]], traced(max_tokens=1))
    assert (steps(llm, SMALL), steps(llm, WHOLE)) == (259, 1)
    np.testing.assert_array_equal(all_logprobs(decoded), all_logprobs(prefilled))


@every_model
def test_batch_mates_change_nothing(model):
    """Short prompts join a decoding request, slots are reused, and the batch drains to one."""
    requests = [
        (prompt(9), traced(max_tokens=30, seed=1, **PENALIZED)),
        (prompt(1, 1), traced(temperature=0)),
        (prompt(SMALL + 1, 2), traced(allowed_token_ids=[3, 4, 5], max_tokens=2)),
        (prompt(129, 3), traced(seed=2**40, min_p=0.2)),
        (prompt(2, 4), traced(max_tokens=9)),
        (prompt(3, 5), traced(logit_bias={9: 3.0}, presence_penalty=1.0)),
        (prompt(1, 6), traced()),
    ]
    plain = [alone(model, *request) for request in requests]
    for step_tokens, order in ((SMALL, slice(None)), (WHOLE, slice(None, None, -1))):
        llm = fresh_llm(*model, step_tokens=step_tokens)
        launches = watch(llm)
        outputs = generate(llm, *zip(*requests[order], strict=True))
        for output, reference in zip(outputs, plain[order], strict=True):
            assert_same(output, reference)
        kinds = [{chunk.tokens == [LAST_SAMPLED] for chunk in chunks} for chunks in launches]
        assert {True, False} in kinds  # a prefill beside a decode
        assert {1, SLOTS} <= {len(chunks) for chunks in launches}
        assert steps(llm, step_tokens) > 0
        assert_idle(llm)


@every_model
def test_a_preempted_request_resumes_as_if_nothing_had_happened(model):
    """Each fits the pool alone, but the two outgrow it together."""
    prompts = [prompt(375), prompt(370, 1)]
    params = [traced(max_tokens=24, seed=seed, **PENALIZED) for seed in (1, 2)]
    llm = fresh_llm(*model, step_tokens=WHOLE, caches_prefixes=False)
    launches = watch(llm)
    outputs = generate(llm, prompts, params)
    assert metric(llm, "vllm:num_preemptions") == 1
    resumed = [chunk for chunks in launches for chunk in chunks if chunk.admitted][-1]
    assert len(resumed.tokens) > 370  # its outputs were recomputed too
    assert metric(llm, "vllm:generation_tokens") == 48
    for output, *request in zip(outputs, prompts, params, strict=True):
        assert_same(output, alone(model, *request))
    assert_idle(llm)


def test_a_prompt_preempted_halfway_is_scored_once():
    """The first needs a second page just when the other's prefill has taken the last one."""
    prompts, params = [prompt(91), prompt(600, 1)], [traced(max_tokens=45), traced()]
    llm = fresh_llm()
    launches = watch(llm)
    outputs = generate(llm, prompts, params)
    assert metric(llm, "vllm:num_preemptions") == 1
    resumed = [chunk for chunks in launches for chunk in chunks if chunk.admitted][-1]
    assert resumed.sequence.prompt_length == 600 > resumed.start
    (plain,) = generate(fresh_llm(step_tokens=WHOLE), prompts[1:], params[1:])
    assert_same(outputs[1], plain)


@pytest.mark.parametrize("length", [3, 4, 5, 8, 127, 128, 129, 256])
def test_no_position_sees_a_later_token(length):
    tokens = expected("mtp", "tokens")[:length].tolist()
    tokens[-1] = (tokens[-1] + 1) % 256
    altered = all_logprobs(alone(("mtp", "float32"), tokens, traced(max_tokens=1)))
    original = all_logprobs(golden_run("mtp", "float32", WHOLE))[:length]
    np.testing.assert_array_equal(altered[:-1], original[:-1])
    assert not np.array_equal(altered[-1], original[-1])


def test_a_prompt_may_be_cut_at_any_offset():
    """A request ahead in the queue takes just enough of the first step to move the cut."""
    tokens = expected("mtp", "tokens")[:259]
    original = all_logprobs(golden_run("mtp", "float32", WHOLE))[:259]
    llm = fresh_llm()
    launches = watch(llm)
    for ahead in range(1, SMALL + 1):
        _, output = generate(llm, [prompt(ahead), tokens], traced(max_tokens=1))
        np.testing.assert_array_equal(all_logprobs(output), original)
    assert {chunk.start for chunks in launches for chunk in chunks} == set(range(259))


@every_model
def test_what_the_device_held_before_does_not_matter(model):
    llm, request = fresh_llm(*model), (prompt(133), traced())
    worker(llm).state = all_ones(worker(llm).state)
    assert_same(*generate(llm, *request), alone(model, *request))


@every_model
def test_a_real_nan_fails_its_own_request_and_no_other(model):
    poison = 255

    def with_nan_embedding(params):
        def spoil(table):
            return table.at[poison].set(0x7FC0 if table.dtype == jnp.uint16 else jnp.nan)

        return params.replace(embedding=jax.tree.map(spoil, params.embedding))

    llm = fresh_llm(*model, edit_params=with_nan_embedding)
    healthy = prompt(20), traced(max_tokens=8, logit_bias={poison: -100})
    requests = [
        ([5, poison, *prompt(40)], traced()),
        healthy,
        (prompt(3), traced(allowed_token_ids=[poison])),
    ]
    in_prompt, beside, in_output = generate(llm, *zip(*requests, strict=True))
    assert (in_prompt.outputs[0].finish_reason, in_prompt.outputs[0].token_ids) == ("error", [])
    assert (in_output.outputs[0].finish_reason, in_output.outputs[0].token_ids) == ("error", [255])
    assert_idle(llm)
    for output in (beside, *generate(llm, *healthy)):
        assert_same(output, alone(model, *healthy))


@every_model
def test_a_step_updates_the_pools_in_place(model):
    llm = fresh_llm(*model)
    before = worker(llm).state.pools
    addresses = {name: pool.unsafe_buffer_pointer() for name, pool in before.items()}
    generate(llm, prompt(5), traced())
    after = worker(llm).state.pools
    assert all(pool.is_deleted() for pool in before.values())
    assert {name: pool.unsafe_buffer_pointer() for name, pool in after.items()} == addresses


def test_choices_differ_but_each_depends_only_on_the_seed():
    def choices(step_tokens, **options):
        params = traced(max_tokens=8, **options)
        (output,) = generate(fresh_llm(step_tokens=step_tokens), [prompt(5)], params)
        return [tuple(each.token_ids) for each in output.outputs]

    many = choices(SMALL, n=SLOTS + 1, seed=5)
    assert len({*many, *choices(SMALL, seed=2**32 + 5)}) == SLOTS + 2
    assert choices(1, n=2, seed=5) == many[:2]


def test_the_longest_prompt_fills_the_pool_and_runs():
    llm = fresh_llm(step_tokens=WHOLE)
    tokens = [*expected("mtp", "tokens"), *prompt(llm.max_model_len - 623)]
    (output,) = generate(llm, [tokens], traced(max_tokens=None))
    assert len(output.outputs[0].token_ids) == 1
    original = all_logprobs(golden_run("mtp", "float32", WHOLE))
    np.testing.assert_array_equal(all_logprobs(output)[:622], original)
