"""Attention in one real process and the FFNs in another, on loopback."""

import contextlib
import json
import signal
import socket

import grpc
import numpy as np
import pytest

from dsv4_jax import LLM
from dsv4_jax.config.settings import Settings
from scripts.soak.process import PATIENCE_SECONDS, ROOT, ServerProcess, wait_until
from tests.goldens import golden_folder
from tests.parallel.host import converse
from tests.parallel.meshes import needs_eight
from tests.parallel.test_hosts import KEYWORDS, Host, start, unused_port  # noqa: F401 (a fixture)
from tests.serving.callers import begin_everywhere
from tests.serving.test_lifecycle import assert_all_get_errors, health, under_load

pytestmark = pytest.mark.slow
# One hash-routed layer, since what is tested here does not depend on depth.
ONE_LAYER = {"num_hidden_layers": 1}
OFFLOADED_GIB = 2e-4  # so that the follower's bank is counted on the leader
SPLIT = 40  # tokens in a step: prompts are cut into microbatches, and decodes are not
# These are the settings of the servers below, whose programs they share.
ONE_TO_ONE = {
    "model": "nano",
    "ffn_parallel_size": 1,
    "hf_overrides": ONE_LAYER,
    "cpu_offload_gb": OFFLOADED_GIB,
    "max_num_batched_tokens": SPLIT,
    "max_num_seqs": Settings.max_num_seqs,
    "num_gpu_blocks_override": None,
}
TWO_TO_TWO = {
    "model": str(golden_folder("dspark")),
    "data_parallel_size": 2,
    "ffn_parallel_size": 2,
    "hf_overrides": ONE_LAYER,
    "cpu_offload_gb": 5e-5,
    "max_num_batched_tokens": SPLIT,
}
LANES = pytest.mark.exhaustive(reason="CI runs 1:1 across hosts, and 4:2 in one process")


@needs_eight
@pytest.mark.parametrize("sides", [ONE_TO_ONE, pytest.param(TWO_TO_TWO, marks=LANES)])
def test_two_processes_give_the_bits_of_one_and_each_reads_its_own_side(start, sides):  # noqa: F811
    leader, follower = start(**sides)
    alone = LLM(**KEYWORDS | sides)
    first = leader.ask("converse(llm)")
    assert first["cached"] == [0, 0, 0, 128, 256]
    assert first == converse(alone)
    misses = leader.ask("llm.engine.metrics.expert_misses.value")
    assert misses == alone.engine.metrics.expert_misses.value > 0

    near, bias = leader.ask("bytes_read"), "layers.0.ffn.gate.weight"
    shape = alone.engine.config.layers[0].ffn.experts, alone.engine.config.hidden_size
    ones = f"np.ones({shape}, 'bfloat16')"
    assert leader.ask(f"llm.update_weights({{{bias!r}: {ones}}})") is None
    alone.update_weights({bias: np.ones(shape, "bfloat16")})
    assert leader.ask("llm.sleep(), llm.is_sleeping(), llm.wake_up()") == [None, True, None]
    assert first != leader.ask("converse(llm)") == converse(alone)

    assert (leader.leave(), follower.wait()) == (0, 0)
    assert {".ffn." in name for name in near} == {False}
    assert {".ffn." in name for name in follower.answer()} == {True}


@contextlib.contextmanager
def serving(*flags):
    """A server of one attention device, its FFN host, and a channel to it."""
    hosts = "--nnodes=2", f"--master-port={unused_port()}"
    model = "--ffn-parallel-size=1", f"--hf-overrides={json.dumps(ONE_LAYER)}"
    model += f"--cpu-offload-gb={OFFLOADED_GIB}", f"--max-num-batched-tokens={SPLIT}"
    with Host("follow", *hosts, "--node-rank=1", cwd=ROOT) as follower:
        try:
            with (
                ServerProcess(*model, *hosts, *flags) as server,
                grpc.insecure_channel(server.target) as channel,
            ):
                yield server, follower, channel
        finally:
            follower.kill()


@pytest.fixture
def one_device_each(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES", raising=False)


@pytest.mark.usefixtures("one_device_each")
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_ffn_host_fails_the_callers_and_the_health_check(fault):
    with serving("--distributed-timeout-seconds=10") as (server, follower, channel):
        begun = under_load(server, channel, 8000)
        assert health(server, channel) == {True}
        follower.send_signal(fault)
        assert_all_get_errors(*begun, "Restart every host")
        wait_until(lambda: health(server, channel) == {False})
        server.process.terminate()
        assert server.process.wait(PATIENCE_SECONDS) == 1


@pytest.mark.usefixtures("one_device_each")
def test_sigterm_under_load_finishes_the_requests_and_ends_both_hosts():
    with serving("--shutdown-timeout=inf") as (server, follower, channel):
        connections, calls = begin_everywhere(server, channel, [6], 200)
        wait_until(lambda: server.metric("dsv4:requests_in_flight") == 6)
        server.process.terminate()
        for connection in connections:
            assert b'"finish_reason":"length"' in connection.getresponse().read()
        for call in calls:
            assert "length" in str(list(call)[-1])
        assert [each.wait(PATIENCE_SECONDS) for each in (server.process, follower)] == [0, 0]


def test_a_port_that_is_taken_is_refused_before_anything_is_loaded():
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as owner:
        port = owner.getsockname()[1]
        with pytest.raises(ValueError, match=f"master_port={port}: Address already in use"):
            LLM(ffn_parallel_size=1, nnodes=2, master_port=port)
