import asyncio
import math
import threading
from contextlib import aclosing
from unittest.mock import Mock

import pytest

from dsv4_jax import LLM, AsyncLLM, EngineError, SamplingParams
from tests.engine.support import metric

SEEDED = SamplingParams(n=2, seed=1, max_tokens=4, logprobs=1, prompt_logprobs=0)
ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)


@pytest.fixture
def llm():
    return LLM("nano")


@pytest.fixture
def served(llm):
    served = AsyncLLM(llm)
    yield served
    served.shutdown()


async def collect(outputs):
    return [output async for output in outputs]


def test_outputs_grow_to_those_of_llm_and_deltas_join_to_them(llm, served):
    async def run():
        return await asyncio.gather(
            collect(served.generate("The otter", SEEDED, "mine")),
            collect(served.generate("The otter", SEEDED, deltas=True)),
            served.score("The", " otter"),
        )

    growing, deltas, (score,) = asyncio.run(run())
    served.shutdown()
    (plain,) = llm.generate("The otter", SEEDED, use_tqdm=False)
    assert (growing[-1].outputs, growing[-1].request_id) == (plain.outputs, "mine")
    assert growing[-1].prompt_logprobs == deltas[0].prompt_logprobs == plain.prompt_logprobs
    assert [each.finished for each in growing] == [False] * (len(growing) - 1) + [True]
    lengths = [sum(len(choice.token_ids) for choice in each.outputs) for each in growing]
    assert lengths == sorted(set(lengths))  # a later step leaves an earlier output alone
    for choice in plain.outputs:
        pieces = [it for each in deltas for it in each.outputs if it.index == choice.index]
        assert "".join(piece.text for piece in pieces) == choice.text
    assert score.logprobs[0] == plain.prompt_logprobs[1][plain.prompt_token_ids[1]].logprob


def test_the_times_of_a_request_s_stages_add_up(served):
    asyncio.run(collect(served.generate([5], SEEDED)))
    sums = {each.name: each.sum for each in served.get_metrics() if getattr(each, "count", 0)}
    queue, prefill, decode = (
        sums[f"vllm:request_{stage}_time_seconds"] for stage in ("queue", "prefill", "decode")
    )
    assert queue + prefill == pytest.approx(sums["vllm:time_to_first_token_seconds"])
    assert decode == pytest.approx(sums["vllm:inter_token_latency_seconds"])


def test_closing_an_iterator_stops_its_work_within_a_step(served):
    async def run():
        async with aclosing(served.generate([5], ENDLESS)) as outputs:
            await anext(outputs)
        steps = metric(served, "dsv4:steps")
        await served.reset_prefix_cache()  # which waits until the engine is idle
        return metric(served, "dsv4:steps") - steps

    assert asyncio.run(run()) <= 1
    assert metric(served, "vllm:kv_cache_usage_perc") == 0


def test_an_admin_call_waits_for_earlier_requests_and_later_ones_wait_for_it(llm, served):
    order = []
    llm.engine.runner.stage_update = lambda weights: order.append((weights, llm.engine.idle))

    async def run():
        earlier = served.generate([5], ENDLESS, "earlier")
        await anext(earlier)
        update = asyncio.create_task(served.update_weights("new"))
        await asyncio.sleep(0)
        async with served.generating([[6]], SEEDED, None, streams=False) as later:
            for _ in range(3):
                await anext(earlier)
            assert (order, metric(served, "vllm:num_requests_running")) == ([], 1)
            assert metric(served, "vllm:num_requests_waiting") == SEEDED.n
            await served.abort("earlier")
            assert (await collect(earlier))[-1].outputs[0].finish_reason == "abort"
            await later.outputs()
            assert order == [("new", True)]
        await update
        assert metric(served, "vllm:num_requests_waiting") == 0

    asyncio.run(run())


def test_bad_input_raises_value_error_and_the_engine_goes_on(served):
    async def run():
        with pytest.raises(ValueError, match="empty"):
            await collect(served.generate(""))
        with pytest.raises(ValueError, match="nowhere"):
            await served.update_weights("./nowhere")
        return await collect(served.generate([5], SamplingParams(max_tokens=1)))

    assert asyncio.run(run())[-1].finished


@pytest.mark.parametrize("fault", ["device is gone", "stuck", "host is lost", "shut down"])
def test_when_the_engine_stops_every_caller_gets_an_error(llm, served, fault):
    released = threading.Event()

    def faulty_step():
        if fault == "stuck":
            released.wait()
        raise RuntimeError("The device is gone.")

    async def run():
        outputs = served.generate([5], ENDLESS)
        await anext(outputs)
        waiting = [collect(outputs), asyncio.create_task(served.reset_prefix_cache())]
        await asyncio.sleep(0)
        if fault == "shut down":
            served.shutdown()
        elif fault == "host is lost":
            llm.engine.runner.hosts.check = Mock(side_effect=ConnectionError(fault))
        else:
            llm.engine.step = faulty_step
        if fault in ("stuck", "host is lost"):
            served.thread.watch(0.2 if fault == "stuck" else math.inf)
        for call in [*waiting, collect(served.generate([5])), served.check_health()]:
            with pytest.raises(EngineError, match=fault):
                await call

    try:
        asyncio.run(run())
    finally:
        released.set()
