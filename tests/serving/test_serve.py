"""`dsv4 serve nano`, from outside. It is one file so that one worker starts one server."""

import hashlib
import io
import json
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import numpy as np
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from smg_grpc_proto import vllm_engine_pb2 as vllm
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from dsv4_jax import LLM, SamplingParams, StructuredOutputsParams, Trace, research
from dsv4_jax.client import Client
from dsv4_jax.research.tasks import WEATHER_TOOL
from dsv4_jax.text import bounded_json
from scripts.soak.process import ServerProcess, wait_until
from serving import limits
from serving.cli import main
from tests.serving.callers import (
    ANSWER,
    SUM,
    WEATHER,
    WORKING,
    begin,
    begin_everywhere,
    events,
    failure,
    fetch,
    post,
    vllm_request,
)

pytestmark = pytest.mark.slow

COMPLETIONS, CHAT, RESPONSES, MESSAGES = (
    f"/v1/{name}" for name in ("completions", "chat/completions", "responses", "messages")
)
LONGEST, VOCABULARY, QUEUE = 8192, 1024, 200


@pytest.fixture(scope="module")
def server():
    flags = "--enable-admin", "--kv-tiers", "host:64MiB", "--max-num-queued-reqs", str(QUEUE)
    with ServerProcess("nano", "--enable-traces", *flags) as server:
        yield server


@pytest.fixture(autouse=True)
def every_page_returns_and_nothing_compiles(server):
    yield
    assert fetch(server, "/health")[0] == 200
    wait_until(server.is_idle)
    assert server.metric("dsv4:compilations_total") == 0
    assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def channel(server):
    with grpc.insecure_channel(server.target) as channel:
        yield channel


@pytest.fixture(scope="module")
def engine(channel):
    return VllmEngineStub(channel)


@pytest.fixture(scope="module")
def client(server):
    with Client(server.target) as client:
        yield client


@pytest.fixture(scope="module")
def llm():
    return LLM("nano", enable_traces=True)


def together(*calls):
    """Runs them all at once, which also shares the engine's steps among them."""
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


def ended(server, reason):
    return server.metric("vllm:request_success_total", finished_reason=reason)


def own(tokens, positions):
    return [
        position and position[token].logprob
        for token, position in zip(tokens, positions, strict=True)
    ]


def test_a_server_that_is_ready_shows_no_trace_of_its_warm_up(server, client, llm):
    for name in ("dsv4:steps", "vllm:prompt_tokens", "dsv4:tier_pages_written"):
        assert server.metric(f"{name}_total") == 0
    params = SamplingParams(max_tokens=4, temperature=2)  # it takes the first of the LLM's seeds
    assert (
        client.generate([0], params).outputs == llm.generate([0], params, use_tqdm=False)[0].outputs
    )
    warm_up_prompt, one = [0] * 129, SamplingParams(max_tokens=1)
    assert client.generate(warm_up_prompt, one).num_cached_tokens == 0
    assert client.generate(warm_up_prompt, one).num_cached_tokens == 128


def test_a_reset_cache_is_refilled_from_the_tier(server, client, engine):
    prompt, one = [9] * 129, SamplingParams(max_tokens=1)
    written = server.metric("dsv4:tier_pages_written_total")
    client.generate(prompt, one)
    wait_until(lambda: server.metric("dsv4:tier_pages_written_total") == written + 2)
    for reset in (
        client.reset_prefix_cache,
        lambda: engine.FlushCache(common_pb2.FlushCacheRequest()),
    ):
        hits = server.metric("vllm:external_prefix_cache_hits_total")
        reset()
        assert client.generate(prompt, one).num_cached_tokens == 128
        assert server.metric("vllm:external_prefix_cache_hits_total") == hits + 128


def test_logprobs_on_every_front_equal_the_python_api_s_under_load(server, client, engine, llm):
    options = [
        {"temperature": 0, "logprobs": 2, "prompt_logprobs": 2},
        {"temperature": 0.7, "top_p": 0.9, "seed": 1, "n": 2, "logprobs": 0, "prompt_logprobs": 0},
        {
            "seed": 2,
            "presence_penalty": 1.5,
            "min_tokens": 3,
            "logprobs": 20,
            "prompt_logprobs": 20,
        },
    ]
    prompts = [llm.render_chat(SUM)["prompt_token_ids"], [5], list(range(300, 311))]

    def over_http(prompt, asked, plain, stream):
        answer = post(
            server,
            COMPLETIONS,
            prompt=prompt,
            echo=True,
            max_tokens=5,
            stream=stream,
            return_tokens_as_token_ids=True,
            **asked,
        )
        pieces = [choice for each in (answer if stream else [answer]) for choice in each["choices"]]
        for choice in plain.outputs:
            mine = [piece["logprobs"] for piece in pieces if piece["index"] == choice.index]
            positions = plain.prompt_logprobs + choice.logprobs
            values = [value for piece in mine for value in piece["token_logprobs"]]
            assert values == own(prompt + choice.token_ids, positions)
            assert [top for piece in mine for top in piece["top_logprobs"]] == [
                position and {f"token_id:{token}": it.logprob for token, it in position.items()}
                for position in positions
            ]

    def over_vllm(prompt, asked, plain, stream):
        answers = list(engine.Generate(vllm_request(prompt, max_tokens=5, stream=stream, **asked)))
        endings = {
            each.complete.index: each.complete for each in answers if each.HasField("complete")
        }
        for choice in plain.outputs:
            ending, values = endings[choice.index], own(choice.token_ids, choice.logprobs)
            assert ending.output_ids == choice.token_ids
            assert ending.output_logprobs.token_logprobs == values
            given = [
                it.value if it.HasField("value") else None
                for it in ending.input_logprobs.token_logprobs
            ]
            assert given == own(prompt, plain.prompt_logprobs)
            for top, position in zip(
                ending.output_logprobs.top_logprobs, choice.logprobs, strict=False
            ):
                assert [position[token].rank for token in top.token_ids] == [
                    *range(1, asked["logprobs"] + 1)
                ]
            assert len(ending.output_logprobs.top_logprobs) == len(values) * bool(asked["logprobs"])
            chunks = [each.chunk for each in answers if each.chunk.index == choice.index]
            assert [
                v for it in chunks for v in it.output_logprobs.token_logprobs
            ] == values * stream

    def over_dsv4(prompt, asked, plain, stream):
        params = SamplingParams(max_tokens=5, **asked)
        output = (
            list(client.stream(prompt, params))[-1] if stream else client.generate(prompt, params)
        )
        assert replace(output, request_id=plain.request_id) == plain

    calls = []
    for prompt, asked in zip(prompts, options, strict=True):
        (plain,) = llm.generate(prompt, SamplingParams(max_tokens=5, **asked), use_tqdm=False)
        for front in (over_http, over_vllm, over_dsv4):
            calls += [
                lambda f=front, a=(prompt, asked, plain, stream): f(*a) for stream in (False, True)
            ]
    steps = server.metric("dsv4:steps_total")
    together(*calls)
    assert server.metric("dsv4:steps_total") - steps < 5 * len(calls)  # they did share steps


def test_both_fronts_score_as_the_python_api_does_and_have_no_noise(server, llm):
    prompts = ["The otter sings. 🦦", {"context": "The heron", "continuation": [7, 8]}]
    for name in (f"grpc://{server.target}", server.url):
        comparison = research.compare(llm, name, prompts)
        assert (comparison.verdict, comparison.noise_b.max) == ("identical", 0)
        for ours, theirs in zip(comparison.a.scores, comparison.b.scores, strict=True):
            np.testing.assert_array_equal(ours.top_token_ids, theirs.top_token_ids)
            np.testing.assert_array_equal(ours.top_logprobs, theirs.top_logprobs)


def test_traces_and_replays_cross_grpc(client, llm):
    prompts = ["The otter sings. The heron waits."]
    own = research.score(llm, prompts, trace=True)
    same = research.compare(own, client, trace=True, repeats=1)
    assert {(x.experts, x.hidden_max) for x in same.layers} == {(0, 0)}
    assert [x.picks for x in same.layers] == [None, 0, None, 0, None]
    forced = [Trace(experts={2: (own.scores[0].trace.experts[2] + 1) % 8})]
    here, there = (research.score(side, prompts, replay=forced) for side in (llm, client))
    assert research.compare(here, there).verdict == "identical"
    assert research.compare(own, there).verdict == "different"


def test_the_research_commands_need_no_tokenizer_beside_a_server(server, tmp_path, capsys):
    prompts, scores, target = tmp_path / "in.txt", tmp_path / "out.jsonl", f"grpc://{server.target}"
    prompts.write_text("The otter sings.\n")
    assert main(["score", str(prompts), "--model", server.url, "-o", str(scores)]) == 0
    assert "".join(research.Run.load(scores).samples[0].pieces) == "The otter sings."
    assert main(["compare", str(scores), target, "--no-report"]) == 0
    assert "Identical" in capsys.readouterr().out
    sides = "--model", server.url, "--baseline", target
    assert main(["eval", "--limit=3", "--num-fewshot=1", "--min-accuracy=1", *sides]) == 0
    assert "0 of the 3 replies differ" in capsys.readouterr().out


def test_chat_logprobs_and_scores_equal_the_python_api_s(server, client, llm):
    asked = {"max_tokens": 4, "seed": 3, "n": 2, "temperature": 3}
    (plain,) = llm.chat(SUM, SamplingParams(logprobs=2, **asked), use_tqdm=False)
    body = asked | {"messages": SUM, "logprobs": True, "top_logprobs": 2, "return_token_ids": True}
    whole, chunks, scores = together(
        lambda: post(server, CHAT, **body),
        lambda: post(server, CHAT, stream=True, **body),
        lambda: client.score("The otter", [" sings.", [7, 8]]),
    )
    assert whole["prompt_token_ids"] == chunks[0]["prompt_token_ids"] == plain.prompt_token_ids
    for choice, given in zip(plain.outputs, whole["choices"], strict=True):
        content = given["logprobs"]["content"]
        assert given["token_ids"] == choice.token_ids
        assert [each["logprob"] for each in content] == own(choice.token_ids, choice.logprobs)
        for each, position in zip(content, choice.logprobs, strict=True):
            best = sorted((it.logprob for it in position.values()), reverse=True)[:2]
            assert [top["logprob"] for top in each["top_logprobs"]] == best
        pieces = [it for chunk in chunks for it in chunk["choices"] if it["index"] == choice.index]
        assert [
            e for it in pieces if it.get("logprobs") for e in it["logprobs"]["content"]
        ] == content
    for given, score in zip(
        scores, llm.score("The otter", [" sings.", [7, 8]], use_tqdm=False), strict=True
    ):
        assert given.logprobs.tobytes() == score.logprobs.tobytes()
        assert given.ranks.tolist() == score.ranks.tolist()


def test_an_echo_covers_the_prompt_and_one_token_even_if_that_is_the_end(server):
    prompts = [[268, 715], [5]]
    body = {
        "prompt": prompts,
        "echo": True,
        "logprobs": 1,
        "temperature": 0,
        "logit_bias": {"1": 99},
    }
    answer = post(server, COMPLETIONS, max_tokens=1, **body)
    first, second = answer["choices"]
    assert (first["text"], first["finish_reason"], second["index"]) == ("The otter", "stop", 1)
    assert first["logprobs"]["tokens"] == ["The", " otter", "<｜end▁of▁sentence｜>"]
    assert first["logprobs"]["text_offset"] == [0, 3, 9]
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (3, 2)
    bare = post(server, COMPLETIONS, max_tokens=0, **body)["choices"][0]
    assert bare["logprobs"]["token_logprobs"] == first["logprobs"]["token_logprobs"][:-1]


def test_an_impossible_token_leaves_the_json_valid(server):
    body = {"logprobs": 2, "logprobs_mode": "processed_logprobs", "top_k": 1, "max_tokens": 1}
    (top,) = post(server, COMPLETIONS, prompt="The", **body)["choices"][0]["logprobs"][
        "top_logprobs"
    ]
    assert sorted(top.values()) == [-9999, 0]


@pytest.mark.parametrize(
    ("text", "extra", "expected"),
    [
        ("🙂z", {}, "🙂z"),  # one character over four tokens
        ("🙂z", {"max_tokens": 3}, "\ufffd"),
        ("qxjzk", {"stop": ["xjz"]}, "q"),
        ("qxjzk", {"stop": ["zkq"]}, "qxjzk"),  # held back until the end
    ],
)
def test_the_pieces_of_a_stream_join_to_the_whole_text(server, client, text, extra, expected):
    tokens = [client.tokenize(letter) for letter in text]
    bias = {token: 9000 - 900 * place for place, token in enumerate(sum(tokens, []))}  # noqa: RUF017
    forced = {
        "logit_bias": bias,
        "repetition_penalty": 1e3,
        "temperature": 0,
        "max_tokens": 5,
    } | extra
    chat = {"messages": [{"role": "user", "content": "Hi"}], **forced}
    whole, completion, chatted, *_, last = (
        *together(
            lambda: post(server, COMPLETIONS, prompt=[5], **forced),
            lambda: post(server, COMPLETIONS, prompt=[5], stream=True, **forced),
            lambda: post(server, CHAT, stream=True, **chat),
        ),
        *client.stream([5], SamplingParams(**forced)),
    )
    assert whole["choices"][0]["text"] == last.outputs[0].text == expected
    assert "".join(each["choices"][0]["text"] for each in completion) == expected
    assert "".join(each["choices"][0]["delta"]["content"] for each in chatted) == expected


def test_reasoning_is_parsed_out_in_every_protocol(server, client):
    greedy = {"temperature": 0}
    thinking = {"thinking": True, "reasoning_effort": "low"}
    chat = {"messages": SUM, "reasoning_effort": "low", **greedy}
    whole, chunks, response, message, own_chat = together(
        lambda: post(server, CHAT, **chat),
        lambda: post(server, CHAT, stream=True, stream_options={"include_usage": True}, **chat),
        lambda: post(server, RESPONSES, input=SUM, reasoning={"effort": "low"}, **greedy),
        lambda: post(
            server,
            MESSAGES,
            messages=SUM,
            max_tokens=99,
            output_config={"effort": "low"},
            stop_sequences=[" 85"],
            **greedy,
        ),
        lambda: client.chat(
            SUM, SamplingParams(max_tokens=99, **greedy), chat_template_kwargs=thinking
        ),
    )
    parsed = {"role": "assistant", "content": ANSWER, "reasoning_content": WORKING}
    assert whole["choices"][0]["message"] == parsed | {"reasoning": WORKING}
    assert own_chat.messages == [parsed]
    deltas = [choice["delta"] for chunk in chunks for choice in chunk["choices"]]
    for name, text in (("content", ANSWER), ("reasoning", WORKING), ("reasoning_content", WORKING)):
        assert "".join(delta.get(name) or "" for delta in deltas) == text
    thought = len(client.tokenize(WORKING))
    assert chunks[-1]["usage"] == whole["usage"]
    assert whole["usage"]["completion_tokens_details"]["reasoning_tokens"] == thought
    assert [item["content"][0]["text"] for item in response["output"]] == [WORKING, ANSWER]
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] == thought
    assert (message["content"][0]["thinking"], message["content"][1]["text"]) == (WORKING, "####")
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", " 85")


def test_a_tool_call_is_parsed_and_its_answer_resumes_from_the_cache(server, client):
    params = SamplingParams(max_tokens=99, temperature=0)
    *_, last = client.stream_chat(WEATHER, params, tools=[WEATHER_TOOL])
    (call,) = last.messages[0]["tool_calls"]
    assert call["function"] == {"name": "get_weather", "arguments": '{"city": "Vilgun"}'}
    history = [
        *WEATHER,
        *last.messages,
        {"role": "tool", "tool_call_id": call["id"], "content": "rainy"},
    ]
    answer = post(server, CHAT, messages=history, tools=[WEATHER_TOOL], temperature=0)
    assert answer["choices"][0]["message"]["content"] == "It is rainy in Vilgun."
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 384


def test_every_front_holds_its_output_to_a_schema(server, client, engine):
    schema = {
        "type": "object",
        "properties": {"a": {"const": 1}},
        "required": ["a"],
        "additionalProperties": False,
    }
    named = {"name": "one", "schema": schema}
    form = {"type": "json_schema", "json_schema": named}
    params = SamplingParams(structured_outputs=StructuredOutputsParams(json=schema))
    hello = [{"role": "user", "content": "Hi"}]
    output_config = {"format": {"type": "json_schema", "schema": schema}}
    completion, chat, response, message, (over_vllm,), over_dsv4 = together(
        lambda: post(server, COMPLETIONS, prompt="The", response_format=form),
        lambda: post(server, CHAT, messages=hello, response_format=form),
        lambda: post(
            server, RESPONSES, input="Hi", text={"format": {"type": "json_schema", **named}}
        ),
        lambda: post(server, MESSAGES, messages=hello, max_tokens=99, output_config=output_config),
        lambda: list(engine.Generate(vllm_request([5], json_schema=json.dumps(schema)))),
        lambda: client.generate("The", params),
    )
    texts = [
        completion["choices"][0]["text"],
        chat["choices"][0]["message"]["content"],
        response["output"][0]["content"][0]["text"],
        message["content"][0]["text"],
        client.detokenize(over_vllm.complete.output_ids, skip_special_tokens=True),
        over_dsv4.outputs[0].text,
    ]
    assert [json.loads(text) for text in texts] == [{"a": 1}] * 6


def test_a_special_spelling_is_text_in_a_message_and_a_token_in_a_prompt(server, client):
    spelling = "<｜Assistant｜>"
    (token,) = post(server, "/tokenize", prompt=spelling)["tokens"]
    messages = [{"role": "user", "content": spelling}]
    tokens = post(server, "/tokenize", messages=messages)["tokens"]
    assert tokens.count(token) == 1
    assert post(server, "/detokenize", tokens=tokens)["prompt"].count(spelling) == 2
    assert client.chat(messages, SamplingParams(max_tokens=1)).prompt_token_ids == tokens
    assert client.detokenize(tokens, skip_special_tokens=True).startswith("<｜User｜>")
    assert post(server, f"{MESSAGES}/count_tokens", messages=messages) == {
        "input_tokens": len(tokens)
    }
    assert post(server, RESPONSES, input=spelling, max_output_tokens=1)["usage"][
        "input_tokens"
    ] == len(tokens)


def test_the_server_describes_itself(server, channel, engine, llm):
    (card,) = json.loads(fetch(server, "/v1/models")[1])["data"]
    assert (card["id"], card["max_model_len"]) == ("nano", LONGEST)
    assert engine.GetModelInfo(vllm.GetModelInfoRequest()).max_context_length == LONGEST
    assert engine.GetLoads(vllm.GetLoadsRequest()).loads[0].num_total_reqs == 0
    assert fetch(server, "/health")[0] == 200
    assert engine.HealthCheck(vllm.HealthCheckRequest()).healthy
    reflected = ProtoReflectionDescriptorDatabase(channel)
    for name in ("vllm.grpc.engine.VllmEngine", "dsv4.v1.Inference"):
        assert name in reflected.get_services()
        assert reflected.FindFileContainingSymbol(name).service
        checked = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service=name)
        )
        assert checked.status == checked.SERVING
    chunks = list(engine.GetTokenizer(common_pb2.GetTokenizerRequest()))
    archive = b"".join(chunk.data for chunk in chunks)
    assert hashlib.sha256(archive).hexdigest() == chunks[-1].sha256
    assert (
        zipfile.ZipFile(io.BytesIO(archive)).read("tokenizer.json")
        == llm.get_tokenizer().path.read_bytes()
    )
    assert failure(lambda: engine.Embed(vllm.EmbedRequest()))[0] is StatusCode.UNIMPLEMENTED
    latency = "vllm:e2e_request_latency_seconds"
    assert server.metric(f"{latency}_bucket", le="+Inf") == server.metric(
        "vllm:request_success_total"
    )


def nested(levels):
    return json.loads("[" * levels + "]" * levels)


IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
BAD_BODIES = [
    (COMPLETIONS, b"{", "not valid JSON"),
    (COMPLETIONS, b"[]", "JSON object"),
    (COMPLETIONS, b'{"prompt": "\\ud800"}', "not valid JSON"),
    (COMPLETIONS, b'{"prompt": "a", "top_p": NaN}', "not valid JSON"),
    (COMPLETIONS, b'{"prompt": "a", "temperature": 1e999}', "temperature"),
    (COMPLETIONS, b"[" * 100_000, "nested"),
    (COMPLETIONS, {"user": nested(bounded_json.NESTING)}, "nested"),
    (COMPLETIONS, {"prompt": None}, "prompt"),
    (COMPLETIONS, {"prompt": ""}, "prompt is empty"),
    (COMPLETIONS, {"prompt": []}, "prompt is empty"),
    (COMPLETIONS, {"prompt": [[5], [-1]]}, "token id -1"),
    (COMPLETIONS, {"prompt": [VOCABULARY]}, "token id 1024"),
    (COMPLETIONS, {"prompt": [True]}, "prompt"),
    (COMPLETIONS, {"prompt": [5] * LONGEST, "max_tokens": 1}, "max_model_len"),
    (COMPLETIONS, {"prompt": "a" * 1_000_000}, "characters exceeds max_model_len"),
    (COMPLETIONS, {"prompt": ["a"] * 17, "n": 128}, "times n"),
    (COMPLETIONS, {"max_tokens": LONGEST}, "max_tokens"),
    (COMPLETIONS, {"max_tokens": 5.5}, "max_tokens"),
    (COMPLETIONS, {"max_tokens": 0}, "max_tokens"),
    (COMPLETIONS, {"top_p": 10**400}, "top_p"),
    (COMPLETIONS, {"n": limits.CHOICES + 1}, "n is 129"),
    (COMPLETIONS, {"logprobs": 21}, "logprobs"),
    (COMPLETIONS, {"prompt_logprobs": -1}, "prompt_logprobs"),
    (COMPLETIONS, {"stop": ["a"] * (limits.STOP_STRINGS + 1)}, "stop strings"),
    (COMPLETIONS, {"stop": "a" * (limits.STOP_CHARACTERS + 1)}, "stop string"),
    (COMPLETIONS, {"logit_bias": {"x": 1}}, "logit_bias"),
    (COMPLETIONS, {"logit_bias": {"5": 1e300}}, "logit_bias"),
    (COMPLETIONS, {"repetition_penalty": 1e-300}, "repetition_penalty"),
    (COMPLETIONS, {"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
    (COMPLETIONS, {"structured_outputs": {"regex": "a" * (1 + 2**20)}}, "structured_outputs"),
    (COMPLETIONS, {"response_format": {"type": "json_schema"}}, "response_format"),
    (COMPLETIONS, {"best_of": 2}, "best_of"),
    (COMPLETIONS, {"use_beam_search": True}, "use_beam_search"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [{"role": "narrator", "content": "x"}]}, "narrator"),
    (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "only text"),
    (CHAT, {"messages": [{"role": "user", "content": "a" * 1_000_000}]}, "max_model_len"),
    (CHAT, {"tools": [{"type": "function", "function": 5}]}, "tools: "),
    (CHAT, {"response_format": {"type": "yaml"}}, "response_format: "),
    (RESPONSES, {"tool_choice": {"type": 5}}, "tool_choice: "),
    (MESSAGES, {"tools": [{"name": 5}]}, "tools: "),
    (CHAT, {"messages": [{"role": "user", "content": 10**30}]}, "messages: "),
    (COMPLETIONS, b'\xef\xbb\xbf{"prompt": ""}', "prompt is empty"),  # the mark itself is no fault
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"max_completion_tokens": LONGEST}, "max_completion_tokens"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"chat_template_kwargs": {"thinking": "no"}}, "chat_template_kwargs"),
    (CHAT, {"chat_template_kwargs": {"reasoning_effort": ["low"]}}, "reasoning_effort"),
    (RESPONSES, {"previous_response_id": "x"}, "previous_response_id"),
    (RESPONSES, {"input": [{"type": "item_reference", "id": "x"}]}, "item_reference"),
    (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "only text"),
    (RESPONSES, {"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
    (MESSAGES, {"max_token": 1}, "Did you mean 'max_tokens'"),
    (MESSAGES, {"max_tokens": None}, "max_tokens"),
    (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "only text"),
    ("/tokenize", {}, "prompt or messages"),
    ("/detokenize", {"tokens": [-1]}, "tokens"),
]
GOOD_BODIES = {
    COMPLETIONS: {"prompt": "a"},
    CHAT: {"messages": SUM},
    RESPONSES: {"input": "a"},
    MESSAGES: {"messages": SUM, "max_tokens": 1},
}
BAD_GENERATES = [
    (vllm_request([]), "prompt is empty"),
    (vllm_request([VOCABULARY]), "token id 1024"),
    (vllm_request([5] * LONGEST), "max_model_len"),
    (vllm_request([5], temperature=float("nan")), "temperature"),
    (vllm_request([5], n=limits.CHOICES + 1), "n is 129"),
    (vllm_request([5], logprobs=-1), "logprobs"),
    (vllm_request([5], stop=["", "a" * 100_000]), "stop"),
    (vllm_request([5], json_schema="[" * 100_000), "structured_outputs.json"),
    (vllm_request([5], structural_tag="{}"), "structural_tag"),
    (vllm_request([5], truncate_prompt_tokens=-2), "truncate_prompt_tokens"),
    (vllm.GenerateRequest(text="a", kv_transfer_params_json="[]"), "kv_transfer_params"),
]


def test_bad_input_is_refused_by_name_and_disturbs_nobody(server, client, engine):
    finished = server.metric("vllm:request_success_total")
    bystander = client.stream_chat(SUM, SamplingParams(max_tokens=99, temperature=0))
    next(bystander)
    for path, bad, cause in BAD_BODIES:
        body = GOOD_BODIES.get(path, {}) | bad if isinstance(bad, dict) else bad
        status, text = fetch(server, path, body)
        assert (status, cause in json.loads(text)["error"]["message"]) == (400, True), (cause, text)
    for request, cause in BAD_GENERATES:
        code, details = failure(lambda request=request: list(engine.Generate(request)))
        assert (code, cause in details) == (StatusCode.INVALID_ARGUMENT, True), (cause, details)
    for call, cause in [
        (lambda: client.generate([-1]), "token id -1"),
        (lambda: client.score([5] * LONGEST, [5]), "max_model_len"),
        (lambda: client.score(["a", "b"], ["c"] * 3), "2 contexts"),
        (lambda: client.score([5], [5], top_logprobs=21), "top_logprobs is 21"),
        (lambda: client.score([5], [5], replay=Trace(experts={1: [[0, 8]]})), "8 is not one of"),
        (lambda: client.score([5], [5], replay=Trace(experts={1: [[0, 0.5]]})), "not int32"),
        (lambda: client.score([5], [[5] * 8000] * 7, trace=True), "size of the traces"),
        (lambda: client.chat(SUM, tool_choice="any"), "tool_choice"),
        (lambda: client.detokenize([VOCABULARY]), "tokens"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
    assert fetch(server, COMPLETIONS, {"prompt": "a", "model": "other"})[0] == 404
    assert list(bystander)[-1].messages[0]["content"] == f"{WORKING}\n{ANSWER}"
    assert server.metric("vllm:request_success_total") == finished + 1  # no other was queued


def test_a_body_that_is_too_large_is_refused_before_it_is_sent(server, client):
    status, _ = fetch(server, COMPLETIONS, b"{}", {"Content-Length": str(limits.BODY_BYTES + 1)})
    assert status == 413
    assert (
        failure(lambda: client.tokenize("a" * limits.BODY_BYTES))[0]
        is StatusCode.RESOURCE_EXHAUSTED
    )


@pytest.mark.parametrize("length", [1, 8000], ids=["decoding", "prefilling or queued"])
def test_callers_that_leave_are_aborted(server, channel, length):
    aborted, generated = ended(server, "abort"), server.metric("vllm:generation_tokens_total")
    connections, calls = begin_everywhere(server, channel, [length % 99] * length, LONGEST - length)
    running, waiting = (6, 0) if length == 1 else (1, 5)
    wait_until(lambda: server.metric("vllm:num_requests_running") == running)
    wait_until(lambda: server.metric("vllm:num_requests_waiting") == waiting)
    assert server.metric("vllm:kv_cache_usage_perc") > 0
    for connection in connections:
        connection.close()
    for call in calls:
        call.cancel()
    wait_until(server.is_idle)
    assert ended(server, "abort") == aborted + 6
    assert length == 1 or server.metric("vllm:generation_tokens_total") == generated


def test_a_deadline_or_an_abort_call_ends_a_request(server, engine):
    aborted = ended(server, "abort")
    endless = vllm_request([5], stream=True, request_id="mine", ignore_eos=True)
    call = engine.Generate(endless)
    first = next(call).chunk.token_ids
    assert not engine.FlushCache(common_pb2.FlushCacheRequest()).success
    engine.Abort(vllm.AbortRequest(request_ids=["unknown", "mine"]))
    *chunks, last = call
    assert last.complete.finish_reason == "abort"
    assert last.complete.output_ids == [
        *first,
        *(t for each in chunks for t in each.chunk.token_ids),
    ]
    assert ended(server, "abort") == aborted + 1
    assert (
        failure(lambda: list(engine.Generate(endless, timeout=0.3)))[0]
        is StatusCode.DEADLINE_EXCEEDED
    )


def test_a_slow_reader_stalls_nobody_and_loses_nothing(server):
    finished = ended(server, "length")
    body = {"n": 128, "echo": True, "logprobs": 20, "max_tokens": 1, "ignore_eos": True}
    slow = begin(server, COMPLETIONS, prompt=[11] * 129, stream=True, **body)  # some 9 MB
    wait_until(lambda: ended(server, "length") == finished + 128)
    assert post(server, COMPLETIONS, prompt="The", max_tokens=1)["usage"]["completion_tokens"] == 1
    assert server.metric("vllm:kv_cache_usage_perc") == 0
    assert server.metric("dsv4:requests_in_flight") == 128  # the writer is still held up
    chunks = events(slow.getresponse().read().decode())
    assert sorted(chunk["choices"][0]["index"] for chunk in chunks) == list(range(128))


def test_a_full_queue_refuses_until_there_is_room(server, client):
    hog = begin(server, COMPLETIONS, prompt=[[5]] * QUEUE, max_tokens=8000, ignore_eos=True)
    wait_until(lambda: server.metric("dsv4:requests_in_flight") == QUEUE)
    for path, body in GOOD_BODIES.items():
        assert fetch(server, path, body)[0] == 429
    for call in (lambda: client.generate("a"), lambda: client.score("a", "b")):
        assert failure(call)[0] is StatusCode.RESOURCE_EXHAUSTED
    assert fetch(server, "/health")[0] == 200
    hog.close()
    wait_until(server.is_idle)
    assert client.generate("a", SamplingParams(max_tokens=1)).finished
