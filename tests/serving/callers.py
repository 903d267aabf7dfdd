"""Plain callers of a server that a test has started."""

import http.client
import json
import socket
import urllib.error
import urllib.request
from urllib.parse import urlsplit

import grpc
import pytest
from smg_grpc_proto import vllm_engine_pb2 as vllm
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from dsv4_jax.client import dsv4_pb2 as pb
from dsv4_jax.client.client import inference_stub
from scripts.soak.process import PATIENCE_SECONDS

ONE_BUCKET = "--max-num-batched-tokens", "16"  # for a quick start
SUM = [{"role": "user", "content": "What is 47 + 38?"}]
WORKING, ANSWER = "Ones: 7 + 8 = 15. Tens: 4 + 3 + 1 = 8.", "#### 85"
WEATHER = [{"role": "user", "content": "What is the weather in Vilgun?"}]


def fetch(server, path, body=None, headers=None):
    """The status and the text."""
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    request = urllib.request.Request(server.url + path, data, headers or {})
    try:
        response = server.opener.open(request, timeout=PATIENCE_SECONDS)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode()


def post(server, path, **body):
    """The answer, or a stream's events."""
    status, text = fetch(server, path, body)
    assert status == 200, text
    return events(text) if body.get("stream") else strict_json(text)


def events(text):
    lines = [line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: ")]
    return [strict_json(line) for line in lines if line != "[DONE]"]


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def begin(server, path, **body):
    """A connection whose request has been sent, and which takes in little until it is read."""
    address = urlsplit(server.url)
    connection = http.client.HTTPConnection(address.hostname, address.port)
    connection.sock = socket.socket()
    connection.sock.settimeout(PATIENCE_SECONDS)
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    connection.sock.connect((address.hostname, address.port))
    connection.request("POST", path, json.dumps(body))
    return connection


def vllm_request(tokens, *, stream=False, request_id=None, **params):
    return vllm.GenerateRequest(
        request_id=request_id,
        tokenized=vllm.TokenizedInput(input_ids=tokens),
        sampling_params=params,
        stream=stream,
    )


def begin_everywhere(server, channel, tokens, max_tokens):
    """One request on each front, streamed and not: the HTTP connections, and the gRPC calls."""
    params = {"max_tokens": max_tokens, "ignore_eos": True}
    connections, calls = [], []
    for stream in (True, False):
        connections.append(begin(server, "/v1/completions", prompt=tokens, stream=stream, **params))
        own = pb.GenerateRequest(
            prompt={"token_ids": {"values": tokens}}, sampling_params=params, stream=stream
        )
        calls.append(inference_stub(channel).Generate(own))
        calls.append(
            VllmEngineStub(channel).Generate(vllm_request(tokens, stream=stream, **params))
        )
    return connections, calls


def failure(call):
    """The code and details with which `call` fails."""
    with pytest.raises(grpc.RpcError) as caught:
        call()
    return caught.value.code(), caught.value.details()
