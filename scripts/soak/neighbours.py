"""Callers who ask for far too much. Each is made for a size, and raises if wrongly answered."""

import http.client
import json
import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import grpc
from smg_grpc_proto import vllm_engine_pb2 as vllm

from dsv4_jax.client import dsv4_pb2 as pb
from scripts.soak.callers import expect
from scripts.soak.process import PATIENCE_SECONDS

Visit = Callable[[Any], None]  # takes the server
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
SCORE, GENERATE = "/dsv4.v1.Inference/Score", "/vllm.grpc.engine.VllmEngine/Generate"
LEAVERS, LEAVER_SECONDS = 6, 0.5
FRESH = "FRESH"  # is replaced in each request, so that no cache can answer for it
# A chat of "loop" keeps this template busy until it is stopped.
TEMPLATE = (
    "{% for _ in range(99999 if messages[0].content == 'loop' else 0) %}"
    "{% for _ in range(99999) %}{% endfor %}{% endfor %}{{ messages[0].content }}"
)


def _connect(server: Any, path: str, body: bytes) -> http.client.HTTPConnection:
    host = server.url.removeprefix("http://")
    connection = http.client.HTTPConnection(host, timeout=PATIENCE_SECONDS)
    connection.request("POST", path, body.replace(FRESH.encode(), secrets.token_hex(4).encode()))
    return connection


def posts(status: int, path: str = COMPLETIONS, **fields: Any) -> Visit:
    """The body is written beforehand and the answer is not parsed, to spare the timing thread."""
    body = json.dumps(fields).encode()

    def visit(server: Any) -> None:
        with closing(_connect(server, path, body)) as connection:
            response = connection.getresponse()
            while response.read(1 << 20):
                pass
        expect(response.status, status)

    return visit


def leave(path: str = COMPLETIONS, **fields: Any) -> Visit:
    body = json.dumps(fields).encode()

    def visit(server: Any) -> None:
        with ExitStack() as connections:
            for _ in range(LEAVERS):
                connections.enter_context(closing(_connect(server, path, body)))
            time.sleep(LEAVER_SECONDS)

    return visit


def is_refused(method: str, request: Any) -> Visit:
    data = request.SerializeToString()

    def visit(server: Any) -> None:
        with grpc.insecure_channel(server.target) as channel:
            call = channel.unary_stream(method)(data, timeout=PATIENCE_SECONDS)
            expect(call.code(), grpc.StatusCode.INVALID_ARGUMENT)

    return visit


def _long_context(ids: int) -> Visit:
    context, tail = {"token_ids": {"values": [9] * ids}}, {"token_ids": {"values": [9]}}
    return is_refused(SCORE, pb.ScoreRequest(contexts=[context], continuations=[tail] * 2048))


def _choice(count: int) -> dict[str, Any]:
    return {"choice": [FRESH, *(f"word {index}" for index in range(count))]}


def _slow_grammar(choices: int) -> Visit:
    """Grows in choices, since parsing an ambiguous grammar takes time cubic in the length."""
    slow = {"grammar": "start: e\ne: e e | /[a-z ]/"}
    # A stream's status is 200 even if the grammar is then given up.
    return posts(200, prompt="The", n=choices, max_tokens=100, structured_outputs=slow, stream=True)


def _stop_ids(count: int) -> Any:
    return vllm.GenerateRequest(text="The", sampling_params={"stop_token_ids": [9] * count})


class Neighbour(NamedTuple):
    name: str  # with a place for the size
    size: int  # it is also tried at ten times this
    make: Callable[[int], Visit]


NEIGHBOURS = [
    Neighbour("Scores 2,048 continuations of {} ids", 40_000, _long_context),
    Neighbour(
        "Six leave a choice of {} strings",
        5000,
        lambda size: leave(prompt="The", structured_outputs=_choice(size)),
    ),
    Neighbour(
        "Six leave a template that loops, with {} more messages",
        100,
        lambda size: leave(CHAT, messages=[{"role": "user", "content": "loop"}] * (1 + size)),
    ),
    Neighbour(
        "100 prompts share a choice of {} strings",
        2000,
        lambda size: posts(200, prompt=["A"] * 100, max_tokens=2, structured_outputs=_choice(size)),
    ),
    Neighbour(
        "64 choices of {} ids, with prompt_logprobs=20",
        52,
        lambda size: posts(200, prompt=[9] * size, n=64, max_tokens=1, prompt_logprobs=20),
    ),
    Neighbour(
        "{} stop_token_ids over HTTP",
        300_000,
        lambda size: posts(400, prompt="The", stop_token_ids=[9] * size),
    ),
    Neighbour(
        "{} stop_token_ids over gRPC", 300_000, lambda size: is_refused(GENERATE, _stop_ids(size))
    ),
    Neighbour("{} empty messages", 300_000, lambda size: posts(400, CHAT, messages=[{}] * size)),
    Neighbour(
        "Tokenises {} words", 50_000, lambda size: posts(200, "/tokenize", prompt="otter " * size)
    ),
    Neighbour("{} choices of 100 tokens in a slow grammar", 2, _slow_grammar),
    Neighbour(
        "128 choices of {} tokens",
        4,
        lambda size: posts(200, prompt="The", n=128, max_tokens=size, ignore_eos=True),
    ),
]
