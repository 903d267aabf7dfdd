"""Grammars and bad words in the engine."""

import re
import threading

import numpy as np
import pytest

from dsv4_jax import LLM, SamplingParams, StructuredOutputsParams
from dsv4_jax.engine import mask_maker, masking
from dsv4_jax.text.grammar import Guide
from tests.engine.support import assert_idle, generate, metric
from tests.text.guided import allowed, guide_for

PATTERN = r"[0-9]{2}-[a-c]{2}"


@pytest.fixture(scope="module")
def llm():
    return LLM("nano")


def guided(regex=PATTERN, **options):
    return SamplingParams(structured_outputs=StructuredOutputsParams(regex=regex), **options)


def test_a_guided_output_is_the_same_alone_in_a_crowd_and_after_preemption(llm):
    free = SamplingParams(seed=1, max_tokens=8, presence_penalty=1, logprobs=0)
    asked = [guided(seed=2, n=18, logprobs=0), free]  # more masks than one transfer takes
    alone = [generate(llm, [[5]], guided(seed=2, logprobs=0))[0], generate(llm, [[5]], free)[0]]
    requests = llm._prepare([[5], [5]], asked)
    (replica,), preempted = llm.engine.scheduler.replicas, requests[0].choices[0].sequence
    for step, _ in enumerate(llm.engine.run(requests)):
        if step == 2:
            replica.preempt(preempted)
    crowd, bystander = (request.output() for request in requests)
    assert metric(llm, "vllm:num_preemptions") == 1
    assert (crowd.outputs[0], bystander.outputs) == (alone[0].outputs[0], alone[1].outputs)
    assert all(
        re.fullmatch(PATTERN, each.text) and each.finish_reason == "stop" for each in crowd.outputs
    )
    assert len({each.text for each in crowd.outputs}) > 1
    assert_idle(llm)


def test_a_guided_request_gets_a_token_in_every_step_of_a_busy_engine(llm, monkeypatch):
    monkeypatch.setattr(mask_maker, "GRACE_SECONDS", 60)  # however busy the machine is
    monkeypatch.setattr(mask_maker, "SLOW_SECONDS", 60)
    free = SamplingParams(max_tokens=9, ignore_eos=True)
    requests = llm._prepare([[5], [5]], [guided("[0-9]{40}", max_tokens=9), free])
    progress = [[x.choices[0].generated for x in requests] for _ in llm.engine.run(requests)]
    assert progress == [[count, count] for count in range(10)]


def test_processed_logprobs_are_finite_for_just_the_tokens_that_the_grammar_allows(llm):
    params = guided(max_tokens=3, logprobs=-1, logprobs_mode="processed_logprobs")
    (choice,), guide = generate(llm, [[5]], params)[0].outputs, guide_for(params.structured_outputs)
    for token, row in zip(choice.token_ids, choice.logprobs, strict=True):
        assert np.flatnonzero(np.isfinite(row.array)).tolist() == allowed(guide).tolist()
        guide.advance(token)


def test_in_thinking_mode_the_grammar_starts_after_the_thought(llm):
    options = {"thinking": True, "reasoning_effort": "low"}
    params = guided("[0-9]", temperature=0, max_tokens=40)
    (output,) = llm.chat(
        [{"role": "user", "content": "Hi"}], params, chat_template_kwargs=options, use_tqdm=False
    )
    assert re.fullmatch(r"I will say what I am\.</think>[0-9]", output.outputs[0].text)


def test_a_grammar_that_fails_midway_ends_only_its_own_request(llm, monkeypatch):
    monkeypatch.setattr(Guide, "advance", lambda guide, token: "It is too complex.")
    outputs = generate(llm, [[5], [5]], [guided(), SamplingParams(max_tokens=3, ignore_eos=True)])
    assert [each.outputs[0].finish_reason for each in outputs] == ["error", "length"]
    assert_idle(llm)


def test_a_mask_that_is_late_delays_only_its_own_request(llm, monkeypatch):
    advance, released, threads = Guide.advance, threading.Event(), set()

    def late(guide, token):
        threads.add(threading.current_thread())
        assert released.wait(60)
        return advance(guide, token)

    (alone,) = generate(llm, [[5]], guided(seed=2))
    monkeypatch.setattr(Guide, "advance", late)
    free = SamplingParams(max_tokens=8, ignore_eos=True)
    slow, other = requests = llm._prepare([[5], [5]], [guided(seed=2), free])
    for _ in llm.engine.run(requests):
        if other.finished and not released.is_set():
            assert slow.choices[0].generated == 1
            released.set()
    assert slow.output().outputs == alone.outputs
    assert threading.current_thread() not in threads


def test_masks_over_their_budget_end_only_their_own_request(llm, monkeypatch):
    monkeypatch.setattr(masking, "BUDGET_SECONDS", 0)
    free = SamplingParams(max_tokens=5, ignore_eos=True)
    outputs = generate(llm, [[5], [5]], [guided("[0-9]{40}"), free])
    assert [each.outputs[0].finish_reason for each in outputs] == ["error", "length"]
    assert_idle(llm)


def greedy(**options):
    return SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, **options)


def banning(llm, length):
    """Returns a prompt, its greedy tokens, and the word of `length` from the second of them."""
    tokenizer, prompt = llm.get_tokenizer(), llm.render_chat([{"role": "user", "content": "Hi"}])
    plain = generate(llm, [prompt], greedy())[0].outputs[0].token_ids
    word = tokenizer.decode(plain[1 : 1 + length])
    assert tokenizer.encode(word) == plain[1 : 1 + length]
    return prompt, plain, word.strip()


@pytest.mark.parametrize("length", [1, 3])
def test_a_bad_word_loses_its_last_token_only_after_its_others(llm, length):
    prompt, plain, word = banning(llm, length)
    params = greedy(bad_words=[word], logprobs=-1, logprobs_mode="processed_logprobs")
    (choice,) = generate(llm, [prompt], params)[0].outputs
    assert choice.token_ids[:length] == plain[:length]
    banned = [row.array[plain[length]] == -np.inf for row in choice.logprobs[: length + 1]]
    assert banned == [length == 1] * length + [True]


@pytest.mark.slow
@pytest.mark.parametrize("length", [1, 3])
def test_bad_words_give_the_same_output_with_drafts(llm, length):
    prompt, plain, word = banning(llm, length)
    asked = {"method": "mtp", "num_speculative_tokens": 2, "enable_adaptive_verification": False}
    drafting = LLM("nano", speculative_config=asked, max_num_batched_tokens=16)
    drafted, undrafted = (
        generate(each, [prompt], greedy(bad_words=[word]))[0].outputs[0].token_ids
        for each in (drafting, llm)
    )
    assert drafted == undrafted != plain
    assert metric(drafting, "vllm:spec_decode_num_drafts") > 0


def test_bad_words_hold_inside_a_grammar(llm):
    params = guided("[0-9]{2}", n=8, seed=0, bad_words=["5"])
    texts = [each.text for each in generate(llm, [[5]], params)[0].outputs]
    assert all(re.fullmatch("[0-46-9]{2}", text) for text in texts), texts
