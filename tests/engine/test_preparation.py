"""What preparing a call refuses, cuts and shares. The device is simulated."""

import asyncio
import pickle
import threading
import tracemalloc
from collections.abc import Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from dsv4_jax import AsyncLLM, EngineError, SamplingParams, StructuredOutputsParams
from dsv4_jax.engine import compiled_params
from dsv4_jax.engine.errors import ContextOverflow
from dsv4_jax.engine.limits import random_prompts
from dsv4_jax.text.prompts import Joined, Prompt, read_pairs
from tests.engine.simulated import plain_output, simulated, submit
from tests.engine.support import metric, prompt
from tests.serving.scripted import scripted_llm
from tests.text.guided import GLM


@pytest.fixture
def served():
    llm = scripted_llm("glm", GLM)
    llm.engine.runner.lines = [5]
    yield (served := AsyncLLM(llm))
    served.shutdown()


@contextmanager
def peak_memory():
    tracemalloc.start()
    try:
        yield (peak := SimpleNamespace())
        _, peak.bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("sizes", "length", "options", "numbers"),
    [
        ({}, 768, {"max_tokens": 9}, (768, 1, 768)),
        ({}, 760, {"max_tokens": 20, "min_tokens": 9}, (760, 9, 768)),
        ({"limited_by_memory": True}, 760, {"max_tokens": 9}, (760, 9, 768)),
        ({}, 900, {"truncate_prompt_tokens": 800}, (800, 1, 768)),
    ],
)
def test_an_overflow_has_its_numbers(sizes, length, options, numbers):
    with pytest.raises(ContextOverflow, match="exceed max_model_len, 768") as caught:
        submit(simulated(**sizes), prompt(length), **options)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.prompt_tokens, error.output_tokens, error.limit) == numbers


@pytest.mark.parametrize(
    ("asked", "outputs", "kept"), [(5, 3, 5), (-1, 8, 760), (-1, None, 767), (-1, 5000, 767)]
)
def test_truncation_keeps_the_last_tokens(asked, outputs, kept):
    engine, tokens = simulated(), prompt(900)
    list(engine.run([request := submit(engine, tokens, outputs, truncate_prompt_tokens=asked)]))
    assert request.output().prompt_token_ids == tokens[-kept:]
    expected = plain_output(tokens[-kept:], min(outputs or 1, 768 - kept))
    assert request.output().outputs[0].token_ids == expected


def test_the_image_id_of_v41_is_refused_wherever_a_prompt_has_it():
    llm, image = scripted_llm("v41", None), 511
    for call in (
        lambda: llm.generate([5, image, 5]),
        lambda: llm.score([5, image], [5]),
        lambda: llm.score([5], [[5], [image]]),
    ):
        with pytest.raises(ValueError, match="511, which is a placeholder"):
            call()
    drawn = random_prompts(np.random.default_rng(0), llm.engine.config, 20_000)
    assert set(drawn) == set(range(image))


def test_joined_tokens_read_as_the_list_of_both():
    joined, whole = Joined(Joined([0, 1], [2]), [3, 4]), list(range(5))
    assert list(joined) == [joined[at] for at in range(-5, 0)] == whole
    ends = [None, *range(-6, 7)]
    assert all(joined[a:b] == whole[a:b] for a in ends for b in ends)


def test_continuations_and_choices_share_their_prompt():
    engine, context = simulated(pages=400), prompt(40_000)
    with peak_memory() as peak:
        pairs = read_pairs(context, [[5]] * 2048, Mock())
        scored = engine.prepare_all_scoring(pairs, 0, False, [None] * 2048)
        chosen = engine.prepare(Prompt(context), SamplingParams(n=128))
    assert (len(scored), len(chosen.choices)) == (2048, 128)
    assert peak.bytes < 10 << 20  # a copy for each would take 700 MB


class Unreadable(Sequence):
    """Ids of which only the last ten may be read."""

    def __len__(self):
        return 10**9

    def __getitem__(self, index):
        assert index == slice(-10, None)
        return [5] * 10


def test_ids_are_counted_before_they_are_copied(served):
    given = {"prompt_token_ids": Unreadable()}

    async def run():
        with pytest.raises(ContextOverflow, match="context and continuation of 1000000000"):
            await served.score(given, [[5]] * 2048)
        with pytest.raises(ContextOverflow):
            await anext(served.generate(given))
        cut = SamplingParams(max_tokens=1, truncate_prompt_tokens=10)
        return [output async for output in served.generate(given, cut)]

    assert asyncio.run(run())[-1].prompt_token_ids == [5] * 10


def test_a_call_compiles_its_options_once_and_beside_the_loop(served, monkeypatch):
    threads, compile_grammar = [], compiled_params.compile_grammar

    def counted(*args):
        threads.append(threading.current_thread().name)
        return compile_grammar(*args)

    monkeypatch.setattr(compiled_params, "compile_grammar", counted)
    params = SamplingParams(n=2, structured_outputs=StructuredOutputsParams(json_object=True))

    async def run():
        async with served.generating([[5]] * 20, params, None, streams=False) as job:
            return {id(it.inputs.lists) for each in job.requests for it in each.choices}

    assert len(asyncio.run(run())) == 1
    assert threads == ["dsv4-grammar"]


def test_preparation_is_counted_and_ends_with_the_engine(served):
    gate = threading.Event()

    async def run():
        calls = [asyncio.create_task(served.preparing(gate.wait, caller="key")) for _ in range(6)]
        await asyncio.sleep(0)
        counts = [metric(served, f"dsv4:preparations_{state}") for state in ("running", "waiting")]
        assert counts == [4, 2]
        assert await served.preparing(max, 1, 2) == 2
        served.shutdown()
        for call in calls:
            with pytest.raises(EngineError, match="shut down"):
                await call

    try:
        asyncio.run(run())
    finally:
        gate.set()


@pytest.mark.parametrize(("caller", "behind"), [(None, False), ("key", True)])
def test_each_call_is_a_caller_unless_it_names_one(served, caller, behind):
    endless, brief = SamplingParams(n=8, max_tokens=None), SamplingParams(max_tokens=1)

    choices, queued, found_finished = [], threading.Event(), []

    def lines(prompt):
        """Runs on the engine's thread, so it sees the order whatever the event loop is doing."""
        if prompt[0] == 6:
            found_finished.append(any(choice.finish_reason for choice in choices))
        queued.wait(0.01)  # the large request must not end before the small one arrives
        return [5]

    async def run():
        async with served.generating([[5]], endless, "large", streams=True, caller=caller) as large:
            await anext(aiter(large))
            choices.extend(large.requests[0].choices)
            async with served.generating([[6]], brief, None, streams=False, caller=caller) as small:
                queued.set()
                await small.outputs()

    served._llm.engine.runner.lines = lines
    asyncio.run(run())
    assert found_finished == [behind]


def test_the_histograms_of_lengths_count_choices_and_requests():
    engine = simulated()
    list(engine.run([submit(engine, prompt(30), 4, n=2)]))
    found = {each.name: each for each in engine.metrics.snapshot(engine.scheduler, [])}
    expected = {
        "prompt_tokens": (2, 60),
        "generation_tokens": (2, 8),
        "max_num_generation_tokens": (1, 4),
        "params_n": (1, 2),
    }
    for name, count_and_sum in expected.items():
        histogram = found[f"vllm:request_{name}"]
        assert (histogram.count, histogram.sum) == count_and_sum
    buckets = found["vllm:request_prompt_tokens"].buckets
    assert [buckets[bound] for bound in ("20", "50", "1000000", "+Inf")] == [0, 2, 2, 2]
    per_token = found["vllm:request_time_per_output_token_seconds"]
    assert 3 * per_token.sum == pytest.approx(found["vllm:request_decode_time_seconds"].sum)
    assert found["vllm:iteration_tokens_total"].sum == engine.runner.rows
