"""`nano`'s trained MTP head, through the public interface."""

import itertools

import pytest

from dsv4_jax import LLM, SamplingParams, StructuredOutputsParams
from dsv4_jax.engine import mask_maker
from dsv4_jax.engine.mask_maker import MaskMaker
from dsv4_jax.engine.warmup import warm_up
from dsv4_jax.research import tasks
from scripts.train_nano.evaluate import tokens_a_step
from tests.engine.support import assert_idle, assert_same_outputs, compilations, metric

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "What is 47 + 38?"}]


@pytest.fixture(scope="module")
def llm():
    asked = {"method": "mtp", "num_speculative_tokens": 2, "enable_adaptive_verification": False}
    llm = LLM("nano", speculative_config=asked, max_num_batched_tokens=16)
    warm_up(llm.engine)
    return llm


def test_the_warm_up_leaves_no_trace_and_nothing_to_compile(llm):
    assert metric(llm, "vllm:spec_decode_num_drafts") == 0
    with compilations() as compiled:
        for cached in (0, 128):
            params = SamplingParams(logprobs=1, max_tokens=9, ignore_eos=True)
            assert llm.generate([0] * 129, params, use_tqdm=False)[0].num_cached_tokens == cached
    assert (compiled, metric(llm, "vllm:spec_decode_num_drafts") > 0) == ([], True)


@pytest.mark.parametrize("temperature", [0, 1])
def test_two_drafts_yield_1_6_tokens_a_step(llm, temperature):
    assert tokens_a_step(llm, tasks.held_out_sums()[:20], temperature) >= 1.6


def test_stops_and_grammars_end_as_they_do_without_drafts(llm):
    digits = StructuredOutputsParams(regex=r"Ones: [0-9]{3}")
    options = [{}, {"stop": "Tens"}, {"max_tokens": 2}, {"structured_outputs": digits}]
    params = [SamplingParams(**{"seed": 1, "max_tokens": 64, "logprobs": 3} | x) for x in options]
    drafted, plain = (
        [x.outputs for x in each.chat([QUESTION] * len(params), params, use_tqdm=False)]
        for each in (llm, LLM("nano"))
    )
    assert drafted == plain
    assert [choice.finish_reason for (choice,) in plain] == ["stop", "stop", "length", "stop"]
    assert_idle(llm)


def test_a_grammar_drafts_with_a_mask_for_each_draft_even_if_some_come_late(llm, monkeypatch):
    sums = StructuredOutputsParams(regex=r"Ones: [0-9] \+ [0-9] = [0-9]{1,2}[a-z ,.0-9]{12}")
    scored = {"logprobs": -1, "logprobs_mode": "processed_logprobs", "presence_penalty": 0.1}
    params = SamplingParams(structured_outputs=sums, seed=1, n=2, max_tokens=24, **scored)

    def run(each):
        before = metric(each, "vllm:spec_decode_num_accepted_tokens")
        (output,) = each.chat(QUESTION, params, use_tqdm=False)
        return output, metric(each, "vllm:spec_decode_num_accepted_tokens") - before

    monkeypatch.setattr(mask_maker, "GRACE_SECONDS", 60)  # however busy the machine is
    plain, _ = run(LLM("nano"))
    with compilations() as compiled:
        drafted, accepted = run(llm)
    assert_same_outputs(drafted, plain)
    assert (compiled, accepted >= 8) == ([], True)

    collect, on_time = MaskMaker.collect, itertools.cycle([True, True, False])
    monkeypatch.setattr(MaskMaker, "collect", lambda *a: collect(*a) if next(on_time) else [])
    delayed, accepted = run(llm)
    assert_same_outputs(delayed, plain)
    assert accepted > 0
    assert_idle(llm)
