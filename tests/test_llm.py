"""The public interface, on `nano`."""

import dataclasses
import itertools
import math

import jax
import numpy as np
import pytest

from dsv4_jax import LLM, SamplingParams
from dsv4_jax.research import tasks
from scripts.train_nano.evaluate import right_sums
from tests.engine.support import GOLDENS, assert_idle, generate, metric, worker

QUESTION = [{"role": "user", "content": "What is 47 + 38?"}]
GREEDY = SamplingParams(temperature=0, max_tokens=64)
EOS = 1


@pytest.fixture(scope="module")
def llm():
    return LLM("nano")


@pytest.fixture(scope="module")
def answer(llm):
    return reply(llm)


def reply(llm, **options):
    params = SamplingParams(**{"temperature": 0, "max_tokens": 64} | options)
    return llm.chat(QUESTION, params, use_tqdm=False)[0].outputs[0]


def test_chat_answers_and_ends_by_itself(answer):
    assert answer.text.endswith("#### 85")
    assert (answer.finish_reason, answer.stop_reason, answer.token_ids[-1]) == ("stop", None, EOS)
    assert (answer.logprobs, answer.cumulative_logprob) == (None, None)


@pytest.mark.slow
def test_nano_answers_95_percent_of_unseen_sums(llm):
    assert right_sums(llm, tasks.held_out_sums()[:200]) >= 190


def test_chat_takes_several_conversations(llm, answer):
    other = [{"role": "user", "content": "What is 20 + 13?"}]
    first, second = llm.chat([other, QUESTION], GREEDY, use_tqdm=False)
    assert first.outputs[0].text.endswith("#### 33")
    assert second.outputs == [answer]
    assert second.prompt.endswith("What is 47 + 38?<｜Assistant｜></think>")


def test_every_form_of_a_prompt_means_the_same(llm, answer):
    rendered = llm.render_chat(QUESTION)
    text, ids = rendered["prompt"], rendered["prompt_token_ids"]
    forms = [text, {"prompt": text}, ids, np.array(ids), {"prompt_token_ids": ids}]
    outputs = generate(llm, forms, GREEDY) + generate(llm, ids, GREEDY)
    assert [(each.prompt_token_ids, each.outputs) for each in outputs] == [(ids, [answer])] * 6
    assert [each.prompt for each in outputs] == [text, text, None, None, None, None]
    assert generate(llm, [], GREEDY) == []


def test_a_stream_grows_into_the_whole_reply(llm, answer):
    outputs = list(llm.stream(llm.render_chat(QUESTION), GREEDY))
    assert [each.finished for each in outputs] == [False] * (len(answer.token_ids) - 1) + [True]
    assert all(answer.text.startswith(each.outputs[0].text) for each in outputs)
    assert outputs[-1].outputs == [answer]


def test_a_stop_string_cuts_the_text_inside_or_across_tokens(llm, answer):
    stop, before = "## 8", answer.text[: answer.text.index("## 8")]
    cut = reply(llm, stop=["never", stop])
    assert (cut.text, cut.finish_reason, cut.stop_reason) == (before, "stop", stop)
    assert cut.token_ids == answer.token_ids[:-2]
    assert reply(llm, stop=stop, include_stop_str_in_output=True).text == before + stop
    assert reply(llm, stop=stop, min_tokens=len(cut.token_ids)).text == answer.text
    assert_idle(llm)


def test_a_stop_token_ends_the_ids_but_stays_out_of_the_text(llm, answer):
    token = answer.token_ids[3]
    kept = answer.token_ids[: answer.token_ids.index(token) + 1]
    cut = reply(llm, stop_token_ids=[token], ignore_eos=True)
    assert (cut.token_ids, cut.finish_reason, cut.stop_reason) == (kept, "stop", token)
    assert cut.text == llm.get_tokenizer().decode(kept[:-1])


def test_ignore_eos_passes_the_end_and_min_tokens_forbids_it(llm, answer):
    length = len(answer.token_ids)
    passed = reply(llm, ignore_eos=True, max_tokens=length, skip_special_tokens=False)
    assert (passed.token_ids, passed.finish_reason) == (answer.token_ids, "length")
    assert passed.text == answer.text + "<｜end▁of▁sentence｜>"
    assert reply(llm, min_tokens=length - 1) == answer
    assert EOS not in reply(llm, min_tokens=length).token_ids[:length]


def test_without_detokenizing_there_is_no_text(llm, answer):
    bare = reply(llm, detokenize=False, logprobs=0)
    assert (bare.text, bare.token_ids) == ("", answer.token_ids)
    assert bare.logprobs[0][bare.token_ids[0]].decoded_token is None


def test_penalties_count_the_output_and_only_repetition_counts_the_prompt(llm):
    """Replays greedy decoding on the host, from the log-probabilities that it reported."""
    tokens, bias = [300, 301, 302], dict.fromkeys([300, 301, 400, 401], 40.0)
    options = {"frequency_penalty": 2, "presence_penalty": 1.5, "logit_bias": bias}
    params = SamplingParams(temperature=0, max_tokens=24, logprobs=-1, **options)
    (output,) = generate(llm, tokens, params)[0].outputs
    counts = np.zeros(len(output.logprobs[0]))
    for token, row in zip(output.token_ids, output.logprobs, strict=True):
        scores = row.array - 2 * counts - 1.5 * (counts > 0)
        scores[list(bias)] += 40
        assert token == scores.argmax()
        counts[token] += 1
    assert counts.max() > 1

    damped = SamplingParams(temperature=0, max_tokens=2, repetition_penalty=1e3, logit_bias=bias)
    assert set(generate(llm, tokens, damped)[0].outputs[0].token_ids) == {400, 401}


@pytest.mark.parametrize("count", [0, 3, 20, 21])
def test_logprobs_hold_the_token_itself_and_then_the_best(llm, count):
    def rows(count):
        options = {"logprobs": count, "prompt_logprobs": count, "allowed_token_ids": [500, 600]}
        params = SamplingParams(max_tokens=3, seed=1, **options)
        (output,) = generate(llm, [0, 700, 800, 9], params)
        assert output.prompt_logprobs[0] is None
        return output.outputs[0], output.prompt_logprobs[1:] + output.outputs[0].logprobs

    (output, some), (_, every) = rows(count), rows(-1)
    for token, row, whole in zip([700, 800, 9, *output.token_ids], some, every, strict=True):
        assert math.fsum(math.exp(each.logprob) for each in whole.values()) == pytest.approx(1)
        best = dict(itertools.islice(whole.items(), count))
        assert [each.rank for each in best.values()] == list(range(1, count + 1))
        assert list(row.items()) == list(({token: whole[token]} | best).items())
        assert row[token].decoded_token == llm.get_tokenizer().decode([token])
    chosen = zip(output.logprobs, output.token_ids, strict=True)
    assert output.cumulative_logprob == pytest.approx(sum(row[t].logprob for row, t in chosen))


def test_requests_without_a_seed_differ_but_repeat_from_run_to_run():
    def run(seed):
        params = SamplingParams(temperature=5, max_tokens=6)
        outputs = generate(LLM("nano", seed=seed), [[0], [0]], params)
        return [tuple(output.outputs[0].token_ids) for output in outputs]

    first = run(3)
    assert first == run(3)
    assert len({*first, *run(4)}) == 4


def test_options_and_lengths_are_data_and_compile_nothing(llm):
    def compilations(prompt, **options):
        events = []

        def listener(event, *_, **__):
            events.append(event)

        jax.monitoring.register_event_duration_secs_listener(listener)
        generate(llm, prompt, SamplingParams(max_tokens=3, **options))
        jax.monitoring.unregister_event_duration_listener(listener)
        return [event for event in events if event.endswith("jaxpr_to_mlir_module_duration")]

    compilations([5], logprobs=0, min_tokens=1)
    assert not compilations([5] * 7, temperature=0, prompt_logprobs=-1)
    assert not compilations([[6, 7], [8]], n=3, top_k=9, top_p=0.5, logit_bias={4: 1}, logprobs=7)


def test_metrics_count_what_happened():
    llm = LLM("nano")
    generate(llm, [[5, 6, 7], [8]], SamplingParams(max_tokens=5, ignore_eos=True))
    assert metric(llm, "vllm:prompt_tokens") == 4
    assert metric(llm, "vllm:generation_tokens") == 10
    assert metric(llm, "vllm:request_success", finished_reason="length") == 2
    assert metric(llm, "dsv4:steps") == 5  # none is planned past the last token
    assert metric(llm, "vllm:kv_cache_usage_perc") == 0
    (waits,) = [m for m in llm.get_metrics() if m.name == "vllm:inter_token_latency_seconds"]
    assert waits.count == waits.buckets["+Inf"] == 8


def test_progress_is_shown_on_standard_error_and_only_if_wanted(llm, capsys):
    llm.generate([[5], [6]], SamplingParams(max_tokens=1))
    shown = capsys.readouterr()
    assert ("2/2" in shown.err, shown.out) == (True, "")
    llm.generate([[5], [6]], SamplingParams(max_tokens=1), use_tqdm=False)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("moment", ["before", "after"])
def test_an_interrupted_call_leaves_the_llm_usable(llm, answer, monkeypatch, moment):
    """Just after a step, the state has been donated and its successor is lost."""
    own, calls = worker(llm), itertools.count()
    step = own.programs.step

    def interrupted_step(*args, **keywords):
        due = next(calls) == 3
        result = None if due and moment == "before" else step(*args, **keywords)
        if due:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(own, "programs", own.programs._replace(step=interrupted_step))
    with pytest.raises(KeyboardInterrupt):
        generate(llm, [[5], [6, 7]], SamplingParams(ignore_eos=True))
    assert_idle(llm)
    assert reply(llm) == answer


def test_an_open_stream_shares_the_engine_and_closing_it_frees_its_pages(llm, answer):
    aborted = metric(llm, "vllm:request_success", finished_reason="abort")
    stream = llm.stream([5], SamplingParams(max_tokens=None, ignore_eos=True))
    next(stream)
    assert reply(llm) == answer
    assert metric(llm, "vllm:num_requests_running") == 1
    stream.close()
    assert metric(llm, "vllm:request_success", finished_reason="abort") == aborted + 1
    assert_idle(llm)


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("", {}, "empty"),
        ({"prompt_token_ids": []}, {}, "empty"),
        ([5, -1], {}, "token id -1"),
        ([1024], {}, "token id 1024"),
        ([2**32 + 5], {}, "token id 4294967301"),
        ([1.5], {}, "integer ids"),
        (None, {}, "integer ids"),
        ({"prompt": "a", "cache_salt": 5}, {}, "cache_salt"),
        ([5] * 8192, {}, "exceed max_model_len, 8192"),
        ([5] * 8190, {"min_tokens": 3}, "exceed max_model_len, 8192"),
        ([5], {"stop_token_ids": [1024]}, "stop_token_ids holds"),
        ([5], {"logit_bias": {1024: 1}}, "logit_bias holds"),
        ([5], {"allowed_token_ids": [1024]}, "allowed_token_ids holds"),
        ([5], {"allowed_token_ids": [EOS], "min_tokens": 1}, "no token to choose"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_refused_before_any_of_its_batch_is_queued(llm, prompt, options, cause):
    steps = metric(llm, "dsv4:steps")
    with pytest.raises(ValueError, match=cause):
        generate(llm, [[5], prompt], [SamplingParams(), SamplingParams(**options)])
    assert metric(llm, "dsv4:steps") == steps
    assert_idle(llm)


def test_sampling_params_are_checked_as_they_are_when_sent(llm):
    params = SamplingParams()
    with pytest.raises(ValueError, match="2 prompts but 1 sampling_params"):
        generate(llm, ["a", "b"], [params])
    params.top_p = 7
    with pytest.raises(ValueError, match="top_p"):
        generate(llm, "a", params)


def test_a_request_that_the_pool_could_never_finish_is_refused():
    llm = LLM("nano", num_gpu_blocks_override=2)
    assert llm.max_model_len == 256
    llm.stream([5] * 200, SamplingParams(max_tokens=56))
    with pytest.raises(ValueError, match="256, which is all that the pool holds"):
        llm.stream([5] * 200, SamplingParams(max_tokens=57))


def test_the_end_of_the_context_cuts_an_output_short(llm, monkeypatch):
    capacity = dataclasses.replace(llm.engine.capacity, max_model_len=6)
    monkeypatch.setattr(llm.engine, "capacity", capacity)
    (output,) = generate(llm, [5] * 4, SamplingParams(ignore_eos=True))[0].outputs
    assert (len(output.token_ids), output.finish_reason) == (2, "length")


def test_a_checkpoint_without_a_tokenizer_refuses_text():
    llm = LLM(GOLDENS / "dspark", max_model_len=128)
    with pytest.raises(ValueError, match="token ids only"):
        generate(llm, "text", GREEDY)
    with pytest.raises(ValueError, match="token ids only"):
        llm.chat(QUESTION)
    with pytest.raises(ValueError, match="need a tokenizer"):
        generate(llm, [5], SamplingParams(stop="x"))


@pytest.mark.parametrize(
    "keywords",
    [
        {"enable_prefix_caching": "no"},
        {"kv_tiers": "host:1GiB"},
        {"kv_tiers": ["host:1GiB"], "enable_prefix_caching": False},
        {"speculative_config": {"method": "eagle"}},
        {"speculative_config": {"method": "mtp", "enable_adaptive_verification": "no"}},
        {"tensor_parallel_size": 3},
        {"ffn_parallel_size": 2},
        {"dtype": "float16"},
        {"kernels": "triton"},
        {"max_num_seqs": 0},
        {"max_num_batched_tokens": 1.5},
        {"max_model_len": 8193},
        {"gpu_memory_utilization": 0},
        {"cpu_offload_gb": -1},
        {"kv_cache_memory_bytes": 1000},
        {"kv_cache_memory_bytes": 2**30, "num_gpu_blocks_override": 4},
    ],
    ids=str,
)
def test_a_keyword_that_cannot_be_honoured_is_refused_by_name(keywords):
    with pytest.raises(ValueError, match=next(iter(keywords))):
        LLM("nano", **keywords)
