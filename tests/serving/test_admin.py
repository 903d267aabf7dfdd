"""Pauses and updates over HTTP and gRPC, around a scripted device."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from queue import Queue

import grpc
import ml_dtypes
import numpy as np
import pytest

from dsv4_jax import SamplingParams
from dsv4_jax.client import Client, tensors
from dsv4_jax.client import dsv4_pb2 as pb
from dsv4_jax.client.client import inference_stub
from scripts.soak.process import wait_until
from serving import limits
from serving.rest.admin import ROUTES
from tests.engine.support import metric
from tests.serving.callers import failure, fetch, post
from tests.serving.scripted import scripted_llm, scripted_server
from tests.serving.test_families import CHAT, HI, MESSAGES, RESPONSES
from tests.text.guided import GLM

LONG = {"max_tokens": 200_000, "ignore_eos": True}


@pytest.fixture
def server():
    """`updates` lists what its device was given and has swapped in."""
    llm = scripted_llm("glm", GLM, pages=2000)
    device, staged, updates = llm.engine.runner, [], []
    device.stage_update, device.apply_update = staged.append, lambda: updates.append(staged.pop())
    with scripted_server(llm, enable_admin=True) as server, Client(server.target) as server.client:
        server.updates = updates
        server.say("Hm.</think>So.<|user|>")
        yield server


def get(server, path):
    return json.loads(fetch(server, path)[1])


def await_more_tokens(server):
    def count():
        return metric(server.service.llm, "vllm:generation_tokens")

    before = count()
    wait_until(lambda: count() > before)


@pytest.mark.parametrize("stream", [False, True])
def test_over_http_a_request_outlives_an_update_and_names_both_versions(server, stream):
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(
            post, server, CHAT, messages=HI, stream=stream, return_token_ids=True, **LONG
        )
        await_more_tokens(server)
        assert post(server, "/pause?mode=keep") == {"status": "paused"}
        assert get(server, "/is_paused") == {"is_paused": True}
        post(server, "/update_weights", checkpoint="new", weight_version="step-7")
        assert (server.updates, get(server, "/weight_info")) == (
            ["new"],
            {"weight_version": "step-7"},
        )
        assert post(server, "/resume") == {"status": "resumed"}
        await_more_tokens(server)
        post(server, "/pause")
        choices = [it["choices"][0] for it in (asked.result() if stream else [asked.result()])]
    old, new = choices[-1]["weight_versions"]
    assert (old["version"], new["version"], choices[-1]["finish_reason"]) == (
        "default",
        "step-7",
        "abort",
    )
    assert (old["start"], old["end"]) == (0, new["start"])
    assert new["end"] == sum(len(choice.get("token_ids", ())) for choice in choices)


def test_requests_that_wait_for_a_wake_up_cannot_keep_it_out(server, monkeypatch):
    monkeypatch.setattr(limits, "HELD_BYTES", limits.LEAST_HELD_BYTES)
    hello = {"messages": HI, "max_tokens": 2}
    post(server, "/sleep")
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(post, server, CHAT, **hello)
        try:
            wait_until(lambda: server.service.in_flight)
            assert fetch(server, CHAT, hello)[0] == 429
            post(server, "/update_weights", checkpoint="new")
            assert post(server, "/wake_up")["status"] == "awake"
        except BaseException:
            server.service.llm.shutdown()  # or the pool would wait for its request
            raise
        assert asked.result()["choices"][0]["weight_versions"][0]["version"] == "1"


def test_over_grpc_too(server):
    client = server.client
    outputs = client.stream([5], SamplingParams(**LONG))
    assert next(outputs).outputs[0].weight_versions[0].version == "default"
    client.pause_generation("keep")
    client.update_weights("new")
    assert (client.is_paused(), client.get_weight_version()) == (True, "1")
    client.resume_generation()
    await_more_tokens(server)
    client.update_weights("newer", "two", mode="abort")
    (choice,) = list(outputs)[-1].outputs
    assert [span.version for span in choice.weight_versions] == ["default", "1"]
    assert (choice.finish_reason, choice.weight_versions[-1].end) == (
        "abort",
        len(choice.token_ids),
    )
    assert client.generate([5]).outputs[0].weight_versions[0].version == "two"


@pytest.mark.parametrize("stream", [False, True])
def test_every_route_that_generates_names_the_version(server, stream):
    spans = [{"version": "default", "start": 0, "end": 2}]
    for route, body in {
        "/v1/completions": {"prompt": "Hi", "max_tokens": 2},
        RESPONSES: {"input": HI, "max_output_tokens": 2},
        MESSAGES: {"messages": HI, "max_tokens": 2},
    }.items():
        answer = post(server, route, stream=stream, **body)
        last = answer[-1] if stream else answer
        assert last.get("choices", [last])[0]["weight_versions"] == spans


def test_tensors_are_streamed_in_pieces_and_arrive_as_they_were(server, monkeypatch):
    monkeypatch.setattr(tensors, "PIECE_BYTES", 100_001)
    values = np.random.default_rng(0).normal(size=(300, 500))
    sent = {
        "transposed": values.astype(ml_dtypes.bfloat16).T,
        "fp8": values.astype(ml_dtypes.float8_e4m3fn),
        "scalar": np.array(3, np.float32),
        "empty": np.zeros((0, 2), np.int8),
    }
    server.client.update_weights(sent)
    (received,) = server.updates
    described = [
        {k: (x.dtype, x.shape, x.tobytes()) for k, x in it.items()} for it in (sent, received)
    ]
    assert described[0] == described[1]


HEADER, DATA = {"header": {"name": "a", "dtype": "F32", "shape": [2]}}, {"data": bytes(8)}
COMMIT = {"commit": {}}


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([HEADER, DATA], "without a commit"),
        ([HEADER, {"data": bytes(5)}, COMMIT], "lacks 3 bytes"),
        ([HEADER, DATA, DATA, COMMIT], "more data"),
        ([HEADER, DATA, HEADER, DATA, COMMIT], "twice"),
        ([{"header": {"name": "a", "dtype": "float32"}}], "dtype"),
        ([{"header": {"name": "a", "dtype": "F32", "shape": [-1]}}], "negative"),
        ([{"header": {"name": "a", "dtype": "F32", "shape": [1 << 50]}}], "can spare"),
        ([HEADER, DATA, {"commit": {"mode": "hurry"}}], "mode"),
    ],
)
def test_a_stream_that_is_broken_or_unfinished_changes_nothing(server, parts, cause):
    with grpc.insecure_channel(server.target) as channel:
        messages = (pb.UpdateTensorsRequest(**part) for part in parts)
        code, details = failure(lambda: inference_stub(channel).UpdateTensors(messages))
    assert (code, cause in details) == (grpc.StatusCode.INVALID_ARGUMENT, True)
    assert (server.updates, server.client.get_weight_version()) == ([], "default")


def test_open_streams_share_the_host_s_memory(server, monkeypatch):
    monkeypatch.setattr("serving.rpc.inference.available_host_bytes", lambda: 2 * 12_000)
    header = pb.UpdateTensorsRequest(header={"name": "a", "dtype": "F32", "shape": [2000]})
    with grpc.insecure_channel(server.target) as channel:
        send, queues = inference_stub(channel).UpdateTensors.future, [Queue(), Queue()]
        calls = [send(itertools.chain([header], iter(parts.get, None))) for parts in queues]
        wait_until(lambda: any(call.done() for call in calls))
        for parts in queues:
            parts.put(None)
        assert sorted("can spare" in call.exception().details() for call in calls) == [False, True]
    server.client.update_weights({"a": np.zeros(2000, np.float32)})
    assert len(server.updates) == 1


@pytest.mark.parametrize(
    ("path", "body", "headers", "status"),
    [
        ("/pause?mode=hurry", b"", {}, 400),
        ("/pause?mdoe=keep", b"", {}, 400),
        ("/pause", {"mode": "keep"}, {}, 400),
        ("/update_weights", {"update_info": {}}, {}, 400),
        ("/pause", b"", {"Origin": "https://example.com"}, 403),
    ],
)
def test_a_call_that_may_not_mean_what_it_would_do_is_refused(server, path, body, headers, status):
    assert fetch(server, path, body, headers)[0] == status
    assert (server.client.is_paused(), server.updates) == (False, [])


def test_every_admin_call_needs_the_flag():
    with scripted_server(scripted_llm("glm", GLM)) as server, Client(server.target) as client:
        for route, path, _ in ROUTES:
            assert fetch(server, path, {} if route.__name__ == "post" else None)[0] == 403
        calls = [client.pause_generation, client.resume_generation, client.is_paused]
        for call in [*calls, lambda: client.update_weights({"a": np.zeros(1)})]:
            assert failure(call)[0] is grpc.StatusCode.PERMISSION_DENIED
