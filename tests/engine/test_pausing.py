"""Pauses, and updates of the weights in mid-request, on the NumPy device."""

import asyncio
import threading
from unittest.mock import patch

import pytest

from dsv4_jax import LLM, AsyncLLM, EngineError, SamplingParams, WeightVersionSpan
from dsv4_jax.config.settings import Settings
from dsv4_jax.text.formats import FROM_TEMPLATE
from dsv4_jax.text.prompts import Prompt
from dsv4_jax.tiers.stores import open_store
from tests.engine.simulated import hashes, plain_output, simulated, submit
from tests.engine.support import metric

PROMPT = list(range(300))


def wrapped(engine):
    return LLM.from_engine(engine, Settings(model="nano"), FROM_TEMPLATE, {})


def assert_each_token_is_its_version_s(prompt, choice):
    tokens, spans = choice.token_ids, choice.weight_versions
    assert [span.start for span in spans] == [0, *(span.end for span in spans[:-1])]
    assert spans[-1].end == len(tokens)
    for span in spans:
        weights = 0 if span.version == "default" else int(span.version)
        expected = plain_output(
            prompt + tokens[: span.start], span.end - span.start, weights=weights
        )
        assert tokens[span.start : span.end] == expected


@pytest.mark.parametrize("sizes", [{}, {"drafts": 3, "lookahead": 2}, {"replicas": 2, "slots": 1}])
@pytest.mark.parametrize("every", [7, 23])
def test_whenever_the_weights_change_no_old_page_is_read_and_no_scoring_is_mixed(sizes, every):
    llm = wrapped(engine := simulated(**sizes))
    prompts = [PROMPT, PROMPT[:200], [5]]
    generating = [submit(engine, tokens, 90, n=2) for tokens in prompts]
    requests = [*generating, scoring := engine.prepare_scoring(Prompt(PROMPT))]
    for request in requests:
        engine.add(request)
    for version in range(1, 6):
        for _ in range(every):
            engine.step()
        engine.settle()
        with llm.updating(version, None):
            pass
    while not engine.idle:
        engine.step()
    choices = [
        (tokens, it)
        for tokens, r in zip(prompts, generating, strict=True)
        for it in r.output().outputs
    ]
    for tokens, choice in choices:
        assert_each_token_is_its_version_s(tokens, choice)
    assert max(len(choice.weight_versions) for _, choice in choices) > 1
    assert_scored_by_one_version(scoring.score())


def assert_scored_by_one_version(score):
    """This device's log-probabilities are its hashes."""
    expected = hashes(PROMPT[:-1], 0, int(score.weight_version.replace("default", "0")))
    assert score.logprobs.tolist() == pytest.approx(expected, rel=1e-6)


def test_a_scoring_that_is_under_way_starts_again():
    llm = wrapped(engine := simulated())
    engine.add(request := engine.prepare_scoring(Prompt(PROMPT)))
    engine.step(), engine.step(), engine.settle()
    with llm.updating(7, "7"):
        pass
    while not engine.idle:
        engine.step()
    assert request.score().weight_version == "7"
    assert_scored_by_one_version(request.score())


@pytest.fixture
def served():
    served = AsyncLLM(wrapped(engine := simulated(pages=512)))
    served.device = engine.runner
    yield served
    served.shutdown()


LONG, SHORT = (SamplingParams(max_tokens=count, ignore_eos=True) for count in (60_000, 5))


async def last(outputs):
    return [output async for output in outputs][-1].outputs[0]


async def begun(served, name="long"):
    outputs = served.generate(PROMPT, LONG, name)
    await anext(outputs)
    return outputs


async def some_tokens_more(served, outputs):
    """Ends the long request, once the latest weights have given it a token."""
    latest = await served.get_weight_version()
    while (await anext(outputs)).outputs[0].weight_versions[-1].version != latest:
        pass
    await served.abort("long")
    return await last(outputs)


def test_kept_requests_stand_still_and_go_on_under_the_new_weights(served):
    async def run():
        earlier = await begun(served)
        await served.pause_generation("keep")
        steps = metric(served, "dsv4:steps")
        async with served.generating([[6]], SHORT, None, streams=False) as later:
            await served.update_weights(1)
            await served.reset_prefix_cache()
            await served.update_weights(5, "5")
            assert (await served.is_paused(), metric(served, "dsv4:steps")) == (True, steps)
            assert metric(served, "vllm:num_requests_waiting") == 2
            await served.resume_generation()
            (output,) = await later.outputs()
        assert output.outputs[0].weight_versions == [WeightVersionSpan("5", 0, 5)]
        choice = await some_tokens_more(served, earlier)
        assert [span.version for span in choice.weight_versions] == ["default", "5"]
        assert_each_token_is_its_version_s(PROMPT, choice)

    asyncio.run(run())


def test_an_update_that_keeps_requests_needs_no_pause_and_a_refused_one_changes_nothing(served):
    async def run():
        earlier = await begun(served)
        for mode in ("keep", "abort"):
            with pytest.raises(ValueError, match="no number"):
                await served.update_weights("no number", mode=mode)
        with pytest.raises(ValueError, match="wait, abort, keep"):
            await served.update_weights(1, mode="hurry")
        assert await served.get_weight_version() == "default"
        await served.update_weights(1, mode="keep")
        choice = await some_tokens_more(served, earlier)
        assert [span.version for span in choice.weight_versions] == ["default", "1"]
        assert_each_token_is_its_version_s(PROMPT, choice)

    asyncio.run(run())


def test_an_update_that_aborts_requests_gives_them_no_token_of_the_new_weights(served):
    async def run():
        earlier = await begun(served)
        await served.update_weights(1, mode="abort")
        assert metric(served, "vllm:num_requests_running") == 0
        return await last(earlier)

    choice = asyncio.run(run())
    assert choice.finish_reason == "abort"
    assert [span.version for span in choice.weight_versions] == ["default"]


def test_weights_without_a_name_never_get_one_that_other_weights_have_had():
    llm, names = wrapped(simulated()), []
    for weights, name in enumerate(["2", None, None, "last", None]):
        llm.update_weights(weights, name)
        names.append(llm.get_weight_version())
    assert names == ["2", "3", "4", "last", "5"]


@pytest.mark.parametrize(("mode", "reason"), [("abort", "abort"), ("wait", "length")])
def test_the_other_pauses_return_once_no_request_is_left(served, mode, reason):
    async def run():
        params = LONG if mode == "abort" else SamplingParams(max_tokens=300, ignore_eos=True)
        async with served.generating([[5]], params, None, streams=False) as job:
            await served.pause_generation(mode)
            assert metric(served, "vllm:num_requests_running") == 0
            assert (await job.outputs())[0].outputs[0].finish_reason == reason

    asyncio.run(run())


def test_a_paused_request_can_be_aborted_and_an_aborted_scoring_says_so(served):
    async def run():
        earlier = await begun(served)
        await served.pause_generation("keep")
        await served.abort("long")
        assert (await last(earlier)).finish_reason == "abort"
        scoring = asyncio.create_task(served.score(PROMPT, [5]))
        while not metric(served, "vllm:num_requests_waiting"):
            await asyncio.sleep(0.001)
        await served.abort([job.name for job in served._jobs])
        with pytest.raises(EngineError, match="aborted"):
            await scoring
        await served.check_health()

    asyncio.run(run())


def test_an_update_that_is_cancelled_while_it_is_staged_leaves_the_old_weights(served):
    staging, released, stage = threading.Event(), threading.Event(), served.device.stage_update
    served.device.stage_update = lambda weights: (staging.set(), released.wait(), stage(weights))

    async def run():
        update = asyncio.create_task(served.update_weights(1))
        await asyncio.to_thread(staging.wait)
        update.cancel()
        await asyncio.wait([update])
        released.set()
        return await last(served.generate([5], SHORT))

    choice = asyncio.run(run())
    assert (choice.token_ids, choice.weight_versions[0].version) == (
        plain_output([5], 5),
        "default",
    )
    assert not hasattr(served.device, "staged")


def test_requests_that_are_kept_or_new_wait_through_a_sleep_and_a_wake_that_fails():
    served = AsyncLLM(wrapped(engine := simulated(open_store("host:64MiB", 1), pages=512)))
    engine.runner.numerics = lambda: b"%d" % engine.runner.devices[0].weights

    async def run():
        earlier = await begun(served)
        with pytest.raises(ValueError, match="level"):
            await served.sleep(3)
        await served.sleep(mode="keep")
        async with served.generating([[6]], SHORT, None, streams=False) as later:
            no_room = patch.object(engine.runner, "wake_up", side_effect=MemoryError)
            with no_room, pytest.raises(MemoryError):
                await served.update_weights(9)
            await served.update_weights(1)
            assert await served.is_sleeping()
            await served.wake_up()
            assert (await later.outputs())[0].outputs[0].token_ids == plain_output(
                [6], 5, weights=1
            )
        assert_each_token_is_its_version_s(PROMPT, await some_tokens_more(served, earlier))

    asyncio.run(run())
    served.shutdown()
