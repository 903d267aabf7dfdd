"""What one caller may cost: limits come first, large work is off the event loop, and is dropped."""

import gc
import http.client
import json
import threading
import tracemalloc
from contextlib import closing
from unittest.mock import patch

import grpc
import psutil
import pytest
from smg_grpc_proto import vllm_engine_pb2 as vllm

from dsv4_jax import Logprob, SamplingParams
from dsv4_jax.client import Client, wire
from dsv4_jax.client import dsv4_pb2 as pb
from dsv4_jax.engine.request import Request
from dsv4_jax.text.chat.template import Renderer
from scripts.soak import neighbours
from scripts.soak.process import wait_until
from serving import limits
from serving.rest import logprobs
from serving.rest.encoding import Array, Text, encode
from serving.rpc import parsing, vllm_wire
from tests.serving.callers import begin, failure, fetch, post, vllm_request
from tests.serving.scripted import scripted_llm, scripted_server
from tests.serving.test_protocols import CHAT, COMPLETIONS, END, HI, MESSAGES, PLAIN, RESPONSES
from tests.text.guided import NANO


@pytest.fixture(scope="module")
def server():
    llm = scripted_llm("deepseek-v4/dspark", NANO, vocab_size=1024, template=neighbours.TEMPLATE)
    with scripted_server(llm) as server:
        server.say("Yes" + END)
        yield server
        wait_until(lambda: not server.service.calls.held_bytes)


def call(server, method, request):
    data = request if isinstance(request, bytes) else request.SerializeToString()
    with grpc.insecure_channel(server.target) as channel:
        return list(channel.unary_stream(method)(data))


def keys(count):
    return {str(key): 0 for key in range(count)}


# The items are of the wrong type, so the limit is named only if it is checked first.
TOO_LONG = {
    "stop_token_ids": [""] * (limits.STOP_TOKENS + 1),
    "bad_words": [0] * (limits.BAD_WORDS + 1),
    "stop_sequences": [0] * (limits.STOP_STRINGS + 1),
    "tools": [0] * (limits.TOOLS + 1),
    "messages": [0] * (limits.MESSAGES + 1),
    "input": [0] * (limits.MESSAGES + 1),
    "chat_template_kwargs": keys(limits.KEYS + 1),
    "structured_outputs": keys(limits.KEYS + 1),
    "cache_salt": "a" * (limits.LABEL_CHARACTERS + 1),
}


@pytest.mark.parametrize("route", PLAIN)
def test_every_list_has_a_limit_that_is_checked_first(server, route):
    for fields in (*({name: it} for name, it in TOO_LONG.items()), keys(limits.KEYS + 1)):
        status, text = fetch(server, route, PLAIN[route] | fields)
        assert (status, "but the limit is" in text) == (400, True), text


def test_the_lists_of_both_services_have_limits(server):
    params, long = {"stop_token_ids": [-1 % 2**31] * 1025}, "a" * (limits.LABEL_CHARACTERS + 1)
    for method, request in [
        ("Generate", pb.GenerateRequest(sampling_params=params)),
        ("Generate", pb.GenerateRequest(prompt={"text": "a", "cache_salt": long})),
        ("Chat", pb.ChatRequest(sampling_params=params)),
        ("Chat", pb.ChatRequest(tools=[{}] * (limits.TOOLS + 1))),
        ("Score", pb.ScoreRequest(replay=[{}] * (limits.SEQUENCES + 1))),
        ("Detokenize", pb.DetokenizeRequest(token_ids=[0] * (limits.DETOKENIZE_TOKENS + 1))),
        (None, vllm_request([9], **params)),
        (None, vllm_request([9], request_id=long)),
    ]:
        path = f"/dsv4.v1.Inference/{method}" if method else neighbours.GENERATE
        code, details = failure(lambda: call(server, path, request))  # noqa: B023
        assert (code.name, "but the limit is" in details) == ("INVALID_ARGUMENT", True), details


def test_a_message_is_counted_before_it_is_parsed(monkeypatch):
    monkeypatch.setattr(limits, "SMALL_BODY_BYTES", 0)
    params = {"temperature": 0.5, "seed": -1, "logit_bias": {1: 2}, "stop": ["a"]}
    request = pb.GenerateRequest(prompt={"token_ids": {"values": [1, 999]}}, sampling_params=params)
    data = request.SerializeToString()
    for limit, count in ("FIELDS", 10), ("NUMBERS", 2):
        monkeypatch.setattr(limits, limit, count - 1)
        with pytest.raises(ValueError, match="limit"):
            parsing.parse(request.DESCRIPTOR, data)
        monkeypatch.setattr(limits, limit, count)
        assert parsing.parse(request.DESCRIPTOR, data) == request
    for broken in (data[:-1], b"\xff" * 20, b"\x0a"):
        with pytest.raises(ValueError, match="not a valid GenerateRequest"):
            parsing.parse(request.DESCRIPTOR, broken)


def test_log_probabilities_of_given_tokens_are_limited(server, monkeypatch):
    monkeypatch.setattr(limits, "PROMPT_LOGPROBS", 29)
    status, text = fetch(server, COMPLETIONS, {"prompt": [[9] * 5] * 2, "prompt_logprobs": 2})
    assert (status, "is 30, but" in text) == (400, True)
    with Client(server.target) as client, pytest.raises(ValueError, match="is 30, but"):
        client.score([9], [[9] * 5] * 2, top_logprobs=2)


def test_a_refusal_keeps_no_memory_even_without_the_collector(server):
    visits = [
        neighbours.NEIGHBOURS[0].make(40_000),
        neighbours.posts(400, prompt="a" * 2_000_000),
        neighbours.posts(400, CHAT, messages=HI, user="a" * 2_000_000, top_p="no"),
        neighbours.is_refused(neighbours.GENERATE, vllm.GenerateRequest(text="a" * 2_000_000)),
    ]
    for visit in visits:
        visit(server)  # whatever is made once
    gc.disable()
    tracemalloc.start()
    try:
        for visit in visits:
            visit(server)
        wait_until(lambda: tracemalloc.get_traced_memory()[0] < 1 << 20)
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()
        gc.enable()


def unfinished_post(server, sent):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)
    connection.request("POST", COMPLETIONS, b" " * sent, {"Content-Length": str(sent + 1)})
    return closing(connection)


def test_bodies_count_while_they_arrive_and_large_ones_leave_room_for_small(server, monkeypatch):
    monkeypatch.setattr(limits, "HELD_BYTES", 400_000)
    calls, large = server.service.calls, PLAIN[CHAT] | {"user": "a" * 100_000}
    with unfinished_post(server, 150_000):
        wait_until(lambda: calls.held_bytes == 150_000)
        assert (fetch(server, CHAT, large)[0], fetch(server, CHAT, PLAIN[CHAT])[0]) == (429, 200)
        with Client(server.target) as client:
            assert failure(lambda: client.tokenize("a" * 100_000))[0].name == "RESOURCE_EXHAUSTED"
    wait_until(lambda: not calls.held_bytes)
    assert fetch(server, CHAT, large)[0] == 200


def test_a_body_that_never_ends_is_refused(server, monkeypatch):
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.01)
    with unfinished_post(server, 5) as connection:
        assert connection.getresponse().status == 408


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES, "/tokenize", "gRPC"])
def test_a_template_is_killed_when_its_caller_leaves(server, route):
    loop = [{"role": "user", "content": "loop"}]
    taken, take = [], Renderer._take
    with (
        patch.object(Renderer, "_take", lambda it: taken.append(take(it)) or taken[-1]),
        grpc.insecure_channel(server.target) as channel,
    ):
        if route == "gRPC":
            request = pb.ChatRequest(messages=loop).SerializeToString()
            leave = channel.unary_stream("/dsv4.v1.Inference/Chat")(request).cancel
        else:
            body = {"input": loop} if route == RESPONSES else {"messages": loop, "max_tokens": 1}
            leave = begin(server, route, **body).close
        wait_until(lambda: taken)
        leave()
        wait_until(lambda: not psutil.pid_exists(taken[0].pid))
    assert taken[0].returncode == -9  # and not by its own timer


@pytest.fixture
def scored_prompts():
    """The scripted device scores nothing, so each prompt token is given a value here."""

    def scores(request):
        tokens = request.prompt.tokens[1:]
        return [{token: Logprob(-at / 4, 1, None)} for at, token in enumerate(tokens)]

    with patch.object(Request, "_prompt_logprobs", property(scores, lambda *_: None), create=True):
        yield


def spy(module, name):
    """Patches a function so that it lists the thread of each call."""
    real, threads = getattr(module, name), []

    def listed(*args):
        threads.append(threading.current_thread().name)
        return real(*args)

    return patch.object(module, name, listed), threads


@pytest.mark.usefixtures("scored_prompts")
@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_s_scores_are_written_once_for_all_choices_and_off_the_loop(server, stream):
    asked, expected = (
        {"n": 3, "prompt_logprobs": 0, "max_tokens": 1},
        [-at / 4 for at in range(299)],
    )
    patched, threads = spy(logprobs, "prompt_logprobs")
    with patched:
        answer = post(server, COMPLETIONS, prompt=[9] * 300, stream=stream, **asked)
    choices = [it for each in (answer if stream else [answer]) for it in each["choices"]]
    values = [[it["9"]["logprob"] for it in each["prompt_logprobs"][1:]] for each in choices]
    assert (values, threads) == ([expected] * 3, ["dsv4-reply"])

    patched, threads = spy(vllm_wire, "_input_logprobs")
    with patched:
        sent = call(server, neighbours.GENERATE, vllm_request([9] * 300, stream=stream, **asked))
    messages = [
        getattr(it, it.WhichOneof("response")) for it in map(vllm.GenerateResponse.FromString, sent)
    ]
    values = [[it.value for it in each.input_logprobs.token_logprobs[1:]] for each in messages]
    assert (values, threads) == ([expected] * (6 if stream else 3), ["dsv4-reply"])

    patched, threads = spy(wire, "pack_opening")
    with patched, Client(server.target) as client:
        output = client.generate([9] * 300, SamplingParams(**asked))
    assert ([it[9].logprob for it in output.prompt_logprobs[1:]], threads) == (
        expected,
        ["dsv4-reply"],
    )


def test_long_texts_and_lists_of_ids_cross_whole(server):
    text = 'é "otter"\n' * 20_000
    tokens = post(server, "/tokenize", prompt=text)["tokens"]
    assert tokens == NANO.encode(text)
    assert post(server, "/detokenize", tokens=tokens)["prompt"] == text
    with Client(server.target) as client:
        assert (client.tokenize(text), client.detokenize(tokens)) == (tokens, text)


@pytest.mark.parametrize("count", [0, 1, 128, 300])
def test_json_in_pieces_is_the_json_of_the_whole(count):
    numbers, text = list(range(count)), '"😀' * count * 300
    nested = Array({"a": Array(numbers), "b": Text(text).followed_by("!")} for _ in range(2))
    value = [Array.joining([Array(), Array(numbers), nested, Array()]), Array([Array()])]
    expected = [[*numbers, *[{"a": numbers, "b": text + "!"}] * 2], [[]]]
    assert json.loads(b"".join(encode(value))) == expected
