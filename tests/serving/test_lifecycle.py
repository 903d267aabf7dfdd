"""Servers that start with other options, fail, or are told to stop. Each test has its own."""

import json
import shutil
import signal
import ssl
import subprocess
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from smg_grpc_proto import vllm_engine_pb2 as vllm
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

import dsv4_jax
from dsv4_jax import LLM, SamplingParams
from dsv4_jax.client import Client
from scripts.soak.neighbours import TEMPLATE
from scripts.soak.process import PATIENCE_SECONDS, ServerProcess, wait_until
from tests.serving.callers import (
    ONE_BUCKET,
    SUM,
    begin,
    begin_everywhere,
    events,
    failure,
    fetch,
    vllm_request,
)

pytestmark = pytest.mark.slow
NANO = Path(dsv4_jax.__file__).with_name("nano")
# Nothing here depends on depth, and each server traces its step afresh.
SMALLEST = *ONE_BUCKET, '--hf-overrides={"num_hidden_layers": 1}'
MESH = "--data-parallel-size=2", "--decode-context-parallel-size=2"


def health(server, channel):
    """What each of the three checks says."""
    standard = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    own = VllmEngineStub(channel).HealthCheck(vllm.HealthCheckRequest())
    return {fetch(server, "/health")[0] == 200, standard.status == standard.SERVING, own.healthy}


def assert_all_get_errors(connections, calls, cause):
    streamed, whole = (connection.getresponse() for connection in connections)
    assert cause in events(streamed.read().decode())[-1]["error"]["message"]
    assert whole.status == 503
    assert cause in json.load(whole)["error"]["message"]
    for call in calls:
        code, details = failure(lambda call=call: list(call))
        assert (code, cause in details) == (StatusCode.UNAVAILABLE, True), details


def under_load(server, channel, max_tokens):
    begun = begin_everywhere(server, channel, [5], max_tokens)
    wait_until(lambda: server.metric("vllm:num_requests_running") == 6)
    return begun


@pytest.mark.parametrize(("fault", "cause"), [("raise", "device is gone"), ("hang", "stuck")])
def test_a_broken_engine_fails_its_callers_and_its_health(fault, cause):
    launcher = "-m", "tests.serving.faulty", fault
    with (
        ServerProcess(*SMALLEST, "--step-timeout", "5", launcher=launcher) as server,
        grpc.insecure_channel(server.target) as channel,
    ):
        begun = under_load(server, channel, 8000)
        assert health(server, channel) == {True}
        server.process.send_signal(signal.SIGUSR1)
        assert_all_get_errors(*begun, cause)
        wait_until(lambda: health(server, channel) == {False})
        assert fetch(server, "/v1/completions", {"prompt": "a"})[0] == 503
        server.process.terminate()
        assert server.process.wait(PATIENCE_SECONDS) == 1


def test_sigterm_ends_a_server_whose_template_loops_and_leaves_no_child():
    with ServerProcess(*SMALLEST, "--chat-template", TEMPLATE) as server:
        looping = begin(
            server, "/v1/chat/completions", messages=[{"role": "user", "content": "loop"}]
        )
        wait_until(children := psutil.Process(server.process.pid).children)
        (child,) = children()
        server.process.terminate()
        assert server.process.wait(PATIENCE_SECONDS) == 0
        assert looping.getresponse().status == 503
        wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
        stages = "Loading nano ...", "Compiling and warming up: done", "Draining"
        assert all(stage in server.log for stage in stages)


def test_sigterm_lets_requests_finish_and_a_second_signal_ends_the_rest():
    with (
        ServerProcess(*SMALLEST, "--shutdown-timeout", "inf") as server,
        grpc.insecure_channel(server.target) as channel,
    ):
        endless = under_load(server, channel, 8000)
        connections, calls = begin_everywhere(server, channel, [6], 80)
        wait_until(lambda: server.metric("dsv4:requests_in_flight") == 12)
        server.process.terminate()
        wait_until(lambda: health(server, channel) == {False})
        assert fetch(server, "/v1/completions", {"prompt": "a"})[0] == 503
        refused = VllmEngineStub(channel).Generate(vllm_request([5]))
        assert failure(lambda: list(refused))[0] is StatusCode.UNAVAILABLE
        for connection in connections:
            assert b'"finish_reason":"length"' in connection.getresponse().read()
        for call in calls:
            assert "length" in str(list(call)[-1])
        assert server.process.poll() is None
        server.process.send_signal(signal.SIGINT)
        assert_all_get_errors(*endless, "shut down")
        assert server.process.wait(PATIENCE_SECONDS) == 0
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl on PATH, to make a certificate")
    folder = tmp_path_factory.mktemp("tls")
    making = (
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test"
    )
    naming = "-addext", "subjectAltName=IP:127.0.0.1"
    subprocess.run([*making.split(), *naming], cwd=folder, check=True, capture_output=True)
    return folder / "cert.pem", folder / "key.pem"


@pytest.fixture(scope="module")
def without_tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model") / "nano"
    return shutil.copytree(NANO, folder, ignore=shutil.ignore_patterns("tokenizer.json"))


# Of any two of these options, every combination is in some row. Uncached rows are on a mesh.
@pytest.mark.parametrize(
    ("cache", "tls", "key", "admin", "tokenizer"),
    [
        ("--enable-prefix-caching", True, True, True, True),
        ("--enable-prefix-caching", False, False, False, False),
        ("--no-enable-prefix-caching", True, True, False, False),
        ("--no-enable-prefix-caching", False, False, True, True),
        ("--kv-tiers=host:64MiB", True, False, True, False),
        ("--kv-tiers=host:64MiB", False, True, False, True),
    ],
)
def test_every_front_serves_with_every_pair_of_options(
    certificate, without_tokenizer, tmp_path, cache, tls, key, admin, tokenizer
):
    (tmp_path / "key").write_text("secret\n")
    flags = ["nano" if tokenizer else str(without_tokenizer), cache, *SMALLEST]
    flags += ["--ssl-certfile", str(certificate[0]), "--ssl-keyfile", str(certificate[1])] * tls
    flags += ["--api-key-file", str(tmp_path / "key")] * key + ["--enable-admin"] * admin
    flags += ["--shutdown-timeout", "0", *MESH * ("--no-" in cache)]
    credentials = grpc.ssl_channel_credentials(certificate[0].read_bytes()) if tls else None
    with (
        ServerProcess(*flags, trust=ssl.create_default_context(cafile=certificate[0])) as server,
        Client(server.target, api_key="secret", credentials=credentials) as client,
        grpc.secure_channel(server.target, credentials)
        if tls
        else grpc.insecure_channel(server.target) as channel,
    ):
        prompt, options = [7] * 129, {"max_tokens": 2, "temperature": 0, "logprobs": 0}
        body, headers = (
            {"prompt": prompt, "return_token_ids": True, **options},
            {"x-api-key": "secret"},
        )
        (over_http,) = json.loads(fetch(server, "/v1/completions", body, headers)[1])["choices"]
        generate, request = VllmEngineStub(channel).Generate, vllm_request(prompt, **options)
        (over_vllm,) = generate(request, metadata=[*headers.items()])
        output = client.generate(prompt, SamplingParams(**options))
        assert (
            over_http["token_ids"] == over_vllm.complete.output_ids == output.outputs[0].token_ids
        )
        assert output.num_cached_tokens == (0 if "--no-" in cache else 128)
        assert bool(over_http["text"]) == tokenizer
        guided = {"messages": SUM, "n": 2, "structured_outputs": {"choice": ["yes"]}}
        status, text = fetch(server, "/v1/chat/completions", guided, headers)
        assert (status, text.count('"content":"yes"')) == ((200, 2) if tokenizer else (400, 0))

        assert server.url.startswith("https" if tls else "http:")
        assert health(server, channel) == {True}  # with no key
        for wrong in ({}, {"authorization": "Bearer secre"}) * key:
            assert fetch(server, "/v1/models", headers=wrong)[0] == 401
            assert generate(request, metadata=[*wrong.items()]).code() is StatusCode.UNAUTHENTICATED
        if admin:
            client.reset_prefix_cache()
            cached = client.generate(prompt, SamplingParams(**options)).num_cached_tokens
            assert cached == (128 if "tiers" in cache else 0)
        else:
            for call in (client.reset_prefix_cache, lambda: client.update_weights("nano")):
                assert failure(call)[0] is StatusCode.PERMISSION_DENIED
        assert server.metric("dsv4:compilations_total") == 0

        endless = client.stream([5], SamplingParams(max_tokens=None, ignore_eos=True))
        next(endless)
        server.process.terminate()  # which has no time to drain
        assert failure(lambda: list(endless))[0] is StatusCode.UNAVAILABLE
        assert server.process.wait(PATIENCE_SECONDS) == 0


def test_updated_weights_serve_as_if_they_had_been_loaded():
    prompt = [7] * 129
    (loaded,) = LLM("nano", max_num_batched_tokens=16).score(prompt, [8, 9], use_tqdm=False)
    with (
        ServerProcess("nano", "--load-format", "dummy", "--enable-admin", *ONE_BUCKET) as server,
        Client(server.target) as client,
    ):
        (before,) = client.score(prompt, [8, 9])
        for bad in ("", "./nowhere", "./" + "x" * 5000):
            with pytest.raises(ValueError, match=r"checkpoint|nowhere"):
                client.update_weights(bad)
        np.testing.assert_array_equal(client.score(prompt, [8, 9])[0].logprobs, before.logprobs)
        client.update_weights(NANO)
        compiled = server.metric("dsv4:compilations_total")  # those that pack a checkpoint
        (after,) = client.score(prompt, [8, 9])
        assert (after.num_cached_tokens, server.metric("dsv4:compilations_total")) == (0, compiled)
        assert after.logprobs.tobytes() == loaded.logprobs.tobytes() != before.logprobs.tobytes()
