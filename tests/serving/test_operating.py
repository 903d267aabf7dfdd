"""What an operator sets up and sees: tenants, names, CORS, request ids and the log."""

import asyncio
import http.client
import json
import logging
import os
import threading
from contextlib import closing
from unittest.mock import patch

import grpc
import pytest
from smg_grpc_proto import vllm_engine_pb2 as vllm
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from dsv4_jax import AsyncLLM
from dsv4_jax.client import Client
from dsv4_jax.engine.metrics import Counter, Gauge
from scripts.soak.process import wait_until
from serving import logs
from tests.serving.callers import failure, vllm_request
from tests.serving.scripted import scripted_llm, scripted_server
from tests.serving.test_protocols import CHAT, COMPLETIONS, END, HI, PLAIN
from tests.text.guided import NANO

KEYS, PAGE = ["first", "second"], "https://page.example"


def serve(**options):
    return scripted_server(scripted_llm("deepseek-v4/dspark", NANO, vocab_size=1024), **options)


@pytest.fixture(scope="module")
def server():
    names = {"served_model_name": "main", "aliases": ["other"]}
    logged = {"enable_log_requests": True, "disable_access_log_for_endpoints": ["/health"]}
    cors = {"allowed_origins": [PAGE], "allowed_methods": ["POST"]}
    with serve(api_key=KEYS, enable_admin=True, **names, **logged, **cors) as server:
        server.say("Yes" + END)
        yield server


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, logs.log.name)
    return lambda: [it.getMessage() for it in caplog.records if it.name == logs.log.name]


def ask(server, path, body=None, key="first", method=None, **headers):
    """The response, with its `text`."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    with closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection:
        verb = method or ("POST" if body else "GET")
        connection.request(verb, path, body and json.dumps(body), {"x-api-key": key, **headers})
        response = connection.getresponse()
        response.text = response.read().decode()
    return response


def vllm_generate(server, key):
    with grpc.insecure_channel(server.target) as channel:
        request = vllm_request([9], max_tokens=1)
        return list(VllmEngineStub(channel).Generate(request, metadata=[("x-api-key", key)]))


def submitted(server, key):
    """The salt and the caller that reach the engine, from each route and call."""
    thread, seen = server.service.llm.thread, []

    def submit(job):
        seen.append((job.requests[0].prompt.salt, job.caller))
        raise ValueError("It goes no further.")

    with patch.object(thread, "submit", submit), Client(server.target, api_key=key) as client:
        for route, body in PLAIN.items():
            ask(server, route, body, key)
        failure(lambda: vllm_generate(server, key))
        for call in (
            lambda: client.generate([9]),
            lambda: client.chat(HI),
            lambda: client.score([9], [9]),
        ):
            with pytest.raises(ValueError, match="no further"):
                call()
    assert len(seen) == 8
    salts, callers = map(set, zip(*seen, strict=True))
    return salts, callers


def test_each_key_is_one_caller_with_one_cache_on_every_route(server):
    ((first_salt,), (first,)), ((second_salt,), (second,)) = (submitted(server, it) for it in KEYS)
    assert None not in (first_salt, second_salt)
    assert (first_salt != second_salt, first != second) == (True, True)


def test_a_prompt_is_cached_only_for_its_own_key_and_salt(server):
    def cached(key, **salt):
        answer = ask(server, COMPLETIONS, {"prompt": [9] * 300, **salt}, key)
        return json.loads(answer.text)["usage"]["prompt_cache_hit_tokens"]

    assert [cached("first"), cached("first"), cached("second")] == [0, 256, 0]
    assert [cached("first", cache_salt="a"), cached("second", cache_salt="a")] == [0, 0]
    assert cached("first", cache_salt="a") == 256


def test_keys_may_share_a_cache_and_the_calls_of_an_only_key_share_the_slots():
    with serve(api_key=KEYS, share_prefix_cache=True) as server:
        assert submitted(server, "first")[0] == {None}
    with serve(api_key="first") as server:
        assert len(submitted(server, "first")[1]) == 8


def test_abort_reaches_only_the_requests_of_its_own_key(server):
    llm, held = server.service.llm, threading.Event()
    llm.thread._inbox.put(held.wait)  # so that the request cannot finish
    with grpc.insecure_channel(server.target) as channel:
        engine, request = VllmEngineStub(channel), vllm_request([9], request_id="mine")
        try:
            call = engine.Generate(request, metadata=[("x-api-key", "first")])
            wait_until(lambda: llm._jobs)
            (job,), aborted = llm._jobs, []
            for key in ("second", "first"):
                engine.Abort(vllm.AbortRequest(request_ids=["mine"]), metadata=[("x-api-key", key)])
                aborted.append(job.aborted)
        finally:
            held.set()
        assert aborted == [False, True]
        assert list(call)[-1].complete.finish_reason == "abort"


def test_async_llm_without_params_follows_the_checkpoint_s_defaults():
    llm = scripted_llm("deepseek-v4/dspark", NANO, vocab_size=1024, sampling={"max_tokens": 3})
    llm.engine.runner.lines, front = [9], AsyncLLM(llm)

    async def tokens():
        return [output async for output in front.generate([9])][-1].outputs[0].token_ids

    try:
        assert asyncio.run(tokens()) == [9] * 3
    finally:
        front.shutdown()


def test_every_served_name_is_taken_and_replies_carry_the_first(server):
    listed = json.loads(ask(server, "/v1/models").text)["data"]
    assert [card["id"] for card in listed] == ["main", "other"]
    assert json.loads(ask(server, "/v1/models/other").text)["id"] == "other"
    for route, body in PLAIN.items():
        assert json.loads(ask(server, route, body | {"model": "other"}).text)["model"] == "main"
        assert ask(server, route, body | {"model": "third"}).status == 404
    assert json.loads(ask(server, "/version").text)["version"][0].isdigit()


def test_only_an_allowed_origin_gets_cors_headers(server):
    def preflight(origin=PAGE, method="POST"):
        asked = {"Access_Control_Request_Method": method, "Access_Control_Request_Headers": "X-A"}
        return ask(server, CHAT, key="", method="OPTIONS", Origin=origin, **asked)

    allows = "Access-Control-Allow-"
    granted = [preflight().headers[allows + it] for it in ("Origin", "Methods", "Headers")]
    assert (preflight().status, granted) == (200, [PAGE, "POST", "x-a"])
    assert preflight("https://else.example").status == preflight(method="PUT").status == 400
    for origin, expected in (PAGE, PAGE), ("https://else.example", None):
        for key, stream in ("first", False), ("first", True), ("wrong", False):
            answer = ask(server, CHAT, PLAIN[CHAT] | {"stream": stream}, key, Origin=origin)
            assert answer.headers[allows + "Origin"] == expected
    with serve() as plain:
        assert ask(plain, "/health", Origin=PAGE).headers[allows + "Origin"] is None


def test_a_request_id_comes_back_unless_it_is_not_plain(server):
    for body in (PLAIN[CHAT], PLAIN[CHAT] | {"stream": True}, {"messages": 5}):
        assert ask(server, CHAT, body, X_Request_Id="a-1").headers["X-Request-Id"] == "a-1"
    for offered in ({}, {"X_Request_Id": "a status=200"}, {"X_Request_Id": "a" * 129}):
        assert len(ask(server, "/none", **offered).headers["X-Request-Id"]) == 32
    with grpc.insecure_channel(server.target) as channel:
        for key in ("first", "wrong"):
            metadata = [("x-api-key", key), ("x-request-id", "a-2")]
            call = VllmEngineStub(channel).Generate(vllm_request([9]), metadata=metadata)
            assert list(call) if key == "first" else call.code() is grpc.StatusCode.UNAUTHENTICATED
            assert ("x-request-id", "a-2") in call.trailing_metadata()


def test_each_call_gets_a_line_without_its_text(server, lines):
    body = {"prompt": "A secret", "stop": "secret", "seed": 5}
    ask(server, "/health")
    ask(server, COMPLETIONS, body, X_Request_Id="a-3")
    wait_until(lambda: len(lines()) == 2)
    vllm_generate(server, "second")
    asked, answered, _, called = lines()
    assert asked == "Request id=a-3 prompts=1 seed=5 stop=..."
    assert answered.startswith('POST "/v1/completions" 200 ')
    prompt, output = len(NANO.encode("A secret")), len(NANO.encode("Yes" + END))
    assert answered.endswith(f"prompt_tokens={prompt} cached_tokens=0 output_tokens={output}")
    assert called.startswith('gRPC "/vllm.grpc.engine.VllmEngine/Generate" OK ')
    assert not any(word in "".join(lines()) for word in ("secret", *KEYS))


def test_a_refusal_is_logged_with_its_cause_and_a_caller_cannot_forge_a_line(server, lines):
    ask(server, COMPLETIONS, {"prompt": "a", "n": 999})
    ask(server, "/a%0Ab%1B%E2%80%A8")
    failure(lambda: vllm_generate(server, "wrong"))
    limit, path, key = lines()
    assert (" 400 " in limit, 'cause="n is 999' in limit) == (True, True)
    assert path.startswith(r'GET "/a\nb\u001b\u2028" 404 ')
    assert path.isprintable()
    assert " UNAUTHENTICATED " in key


def test_a_weight_update_is_logged(server, lines):
    llm = server.service.llm._llm
    with patch.object(llm, "updating"), Client(server.target, api_key="first") as client:
        client.update_weights("new")
    assert lines()[1].startswith('Updating the weights from "new": done after')


def test_the_access_log_can_be_turned_off(lines):
    with serve(disable_uvicorn_access_log=True) as server:
        ask(server, "/none")
    assert all(line.startswith("Compiling") for line in lines())


def test_throughput_is_that_since_the_last_line_and_an_idle_engine_has_none():
    def line(generated, running):
        metrics = [Counter("vllm:generation_tokens", value=generated)]
        return throughput.line([*metrics, Gauge("vllm:num_requests_running", value=running)], 10)

    throughput = logs.Throughput()
    assert "generation: 10.0 tokens/s, running: 2," in line(100, 2)
    assert "generation: 5.0 tokens/s, running: 0," in line(150, 0)
    assert line(150, 0) is None


def test_a_log_that_nobody_reads_blocks_nothing(monkeypatch):
    reading, writing = os.pipe()
    monkeypatch.setattr(logs, "STANDARD_ERROR", writing)
    monkeypatch.setattr(logs, "FLUSH_SECONDS", 0)
    with logs.writing():
        for _ in range(3):
            logs.log.info("%s", "a" * 100_000)  # more than a pipe holds
    with open(reading, "rb") as pipe:
        assert all(pipe.readline().endswith(b"a\n") for _ in range(3))
    os.close(writing)
