"""`kv_transfer_params` in each protocol, between two scripted servers that share a directory."""

import json
import shutil

import grpc
import pytest
from smg_grpc_proto import vllm_engine_pb2 as vllm
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from dsv4_jax import SamplingParams
from dsv4_jax.client import Client
from tests.engine.support import prompt
from tests.serving.callers import fetch, post
from tests.serving.two_servers import handoffs, scripted

# As vLLM's own proxies send it.
PREFILL = {"do_remote_decode": True, "do_remote_prefill": False, "remote_engine_id": None}
TOKENS = prompt(300)


def by_http(path, stream, **body):
    def send(server, params):
        counted = {"stream_options": {"continuous_usage_stats": True}} if stream else {}
        options = {"max_tokens": 2, "stream": stream, "kv_transfer_params": params} | counted
        reply = post(server, path, **body, **options)
        last = reply[-1] if stream else reply
        usage = last["usage"]
        computed = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
        return last.get("kv_transfer_params"), computed

    return send


def by_vllm_engine(server, params):
    options = {"sampling_params": {"max_tokens": 2}, "kv_transfer_params_json": json.dumps(params)}
    with grpc.insecure_channel(server.target, [("grpc.enable_http_proxy", 0)]) as channel:
        request = vllm.GenerateRequest(tokenized={"input_ids": TOKENS}, **options)
        (end,) = (reply.complete for reply in VllmEngineStub(channel).Generate(request))
    return json.loads(end.kv_transfer_params_json or "null"), end.prompt_tokens - end.cached_tokens


def by_client(server, params):
    params = SamplingParams(max_tokens=2, extra_args={"kv_transfer_params": params})
    with Client(server.target) as client:
        *_, last = client.stream(TOKENS, params)
    return last.kv_transfer_params, len(TOKENS) - last.num_cached_tokens


MESSAGES = [{"role": "user", "content": "The otter sings. " * 80}]
PROTOCOLS = {
    "completions": by_http("/v1/completions", False, prompt=TOKENS),
    "streamed completions": by_http("/v1/completions", True, prompt=TOKENS),
    "chat": by_http("/v1/chat/completions", False, messages=MESSAGES),
    "streamed chat": by_http("/v1/chat/completions", True, messages=MESSAGES),
    "VllmEngine": by_vllm_engine,
    "Inference": by_client,
}


@pytest.fixture
def servers(tmp_path):
    with scripted(tmp_path / "kv", None) as first, scripted(tmp_path / "kv", None) as second:
        yield first, second


@pytest.mark.parametrize("send", PROTOCOLS.values(), ids=PROTOCOLS)
def test_what_one_server_answers_lets_the_other_resume(servers, send):
    answer, computed = send(servers[0], PREFILL)
    assert answer["do_remote_prefill"]
    assert computed > 256
    assert send(servers[1], answer) == (None, (computed - 1) % 128 + 1)
    assert [*map(handoffs, servers)] == [{"stored": 1}, {"received": 1}]


def test_a_batch_reports_the_one_prompt_that_failed(servers, tmp_path):
    shutil.rmtree(tmp_path / "kv")
    (tmp_path / "kv").touch()
    answer, _ = by_http("/v1/completions", False, prompt=[[5], TOKENS, [6]])(servers[0], PREFILL)
    assert (answer["do_remote_prefill"], "A tier failed" in answer["error"]) == (False, True)
    assert handoffs(servers[0]) == {"stored": 2, "failed": 1}


def test_a_route_that_could_not_return_the_answer_refuses_to_be_asked(servers):
    body = {"input": "Hello", "kv_transfer_params": PREFILL}
    status, text = fetch(servers[0], "/v1/responses", body)
    assert (status, json.loads(text)["error"]["param"]) == (400, "kv_transfer_params")
