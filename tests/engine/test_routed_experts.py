"""The experts and picks that `generate` returns."""

import base64
import io
from unittest.mock import patch

import numpy as np
import pytest

from dsv4_jax import LLM, SamplingParams
from dsv4_jax.client import Client
from dsv4_jax.config.settings import Settings
from dsv4_jax.text.formats import FROM_TEMPLATE
from tests.engine.engines import RETURNING, WHOLE, loaded, new_engine
from tests.engine.simulated import hashes, simulated, submit
from tests.engine.support import expected, generate, prompt
from tests.serving.callers import post
from tests.serving.scripted import scripted_server

PROMPT = list(range(300))


def returning(**sizes):
    return simulated(returned=(True, False), **sizes)


def experts_for(tokens, weights=0):
    """What the NumPy device routes to: nothing in its first layer."""
    return [[[0], [state % 2**16]] for state in hashes(tokens[:-1], 0, weights)]


@pytest.mark.parametrize("start", [0, 130, 299, 300])
@pytest.mark.parametrize("sizes", [{}, {"drafts": 3, "lookahead": 2}, {"replicas": 2, "slots": 1}])
def test_each_row_is_its_token_s_through_hits_preemptions_and_drafts(sizes, start):
    engine = returning(**sizes)
    for _ in range(2):
        request = submit(engine, PROMPT, 200, n=3, routed_experts_prompt_start=start)
        list(engine.run([request]))
        for choice in request.output().outputs:
            assert choice.routed_experts.tolist() == experts_for(PROMPT + choice.token_ids)[start:]
    assert engine.metrics.preemptions.value or "replicas" in sizes


def test_choices_share_their_prompt_and_rows_that_are_not_wanted_come_from_the_cache():
    engine = returning(pages=32)
    list(engine.run([submit(engine, PROMPT, n=3)]))
    assert engine.runner.rows == 300 + 2 * (300 - 256)
    list(engine.run([request := submit(engine, PROMPT, routed_experts_prompt_start=130)]))
    assert request.output().num_cached_tokens == 128
    with pytest.raises(ValueError, match="past the prompt"):
        submit(engine, PROMPT, routed_experts_prompt_start=301)


@pytest.mark.parametrize("steps", [2, 9])
def test_across_an_update_a_row_is_that_from_which_the_next_token_was_drawn(steps):
    llm = LLM.from_engine(engine := returning(), Settings(model="nano"), FROM_TEMPLATE, {})
    engine.add(request := submit(engine, PROMPT, 20))
    for _ in range(steps):
        engine.step()
    engine.settle()
    with llm.updating(1, None):
        drawn = request.choices[0].generated
    while not engine.idle:
        engine.step()
    (choice,) = request.output().outputs
    old, new = (experts_for(PROMPT + choice.token_ids, weights) for weights in (0, 1))
    change = drawn and len(PROMPT) + drawn - 1
    assert (bool(drawn), choice.routed_experts.tolist()) == (steps > 2, old[:change] + new[change:])


@pytest.mark.parametrize("stream", [False, True])
def test_the_server_sends_them_at_the_end(stream):
    llm = LLM.from_engine(returning(), Settings(model="nano"), FROM_TEMPLATE, {})
    options = {"max_tokens": 4, "ignore_eos": True, "routed_experts_prompt_start": 2}
    with scripted_server(llm) as server, Client(server.target) as client:
        answer = post(server, "/v1/completions", prompt=PROMPT, stream=stream, **options)
        params = SamplingParams(**options)
        output = [*client.stream(PROMPT, params)][-1] if stream else client.generate(PROMPT, params)
    written = (answer[-1] if stream else answer)["choices"][0]["routed_experts"]
    (choice,) = output.outputs
    assert choice.routed_experts.tolist() == experts_for(PROMPT + choice.token_ids)[2:]
    np.testing.assert_array_equal(
        np.load(io.BytesIO(base64.b64decode(written))), choice.routed_experts
    )


FURTHER = pytest.mark.exhaustive(reason="CI checks the same on one device")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["drafts", *(pytest.param(x, marks=FURTHER) for x in ("mesh", "split"))]
)
def test_they_match_the_golden_and_decoding_gives_those_of_a_prompt(name):
    llm, tokens = loaded(RETURNING[name]), expected("mtp", "tokens")[:150].tolist()
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    (plain,) = generate(llm, [tokens], params)[0].outputs
    assert plain.picks
    for layer in range(plain.routed_experts.shape[1]):
        golden = expected("mtp", f"exact.experts.{layer}")[:150]
        np.testing.assert_array_equal(np.sort(plain.routed_experts[:150, layer]), golden)
    for layer, picks in plain.picks.items():
        np.testing.assert_array_equal(picks[:150], expected("mtp", f"exact.index.{layer}")[:150])

    whole = tokens + plain.token_ids
    _, beside = generate(llm, [[5, 6], whole[:-1]], SamplingParams(max_tokens=1))
    assert_same_choices(beside.outputs[0], plain)


@pytest.mark.slow
@pytest.mark.exhaustive(reason="it compiles two more steps, for one scatter")
def test_rows_that_skip_the_upper_layers_leave_the_others_in_their_places():
    llm, prompts = loaded(RETURNING["upper layers"]), [prompt(530), prompt(3, 1)]
    whole = generate(llm, prompts, SamplingParams(max_tokens=1))
    engine = new_engine(RETURNING["upper layers"], step_tokens=150, buckets=(WHOLE,)).engine
    upper_rows, choose = [], engine.runner._upper_rows
    starts = [525, 0]
    requests = [
        submit(engine, x, routed_experts_prompt_start=at)
        for x, at in zip(prompts, starts, strict=True)
    ]
    with patch.object(
        engine.runner, "_upper_rows", lambda x: upper_rows.append(choose(x)) or choose(x)
    ):
        list(engine.run(requests))
    assert any(upper_rows)
    for request, plain, start in zip(requests, whole, starts, strict=True):
        assert_same_choices(request.output().outputs[0], plain.outputs[0], start)


def assert_same_choices(ours, theirs, start=0):
    np.testing.assert_array_equal(ours.routed_experts, theirs.routed_experts[start:])
    np.testing.assert_equal(ours.picks, {layer: x[start:] for layer, x in theirs.picks.items()})
