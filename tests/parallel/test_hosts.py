"""Two real processes on loopback."""

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from dsv4_jax import LLM
from dsv4_jax.checkpoint.converted.conversion import convert
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.parallel.layout import Layout
from serving.cli import main
from tests.engine.engines import keywords_for
from tests.engine.support import GOLDENS
from tests.goldens import golden_folder
from tests.parallel.host import converse, follow_a_grammar
from tests.parallel.meshes import needs_eight

SINKS = "layers.0.attn.attn_sink"
KEYWORDS = {
    "model": str(golden_folder("sparse")),
    "max_num_seqs": 2,
    "max_num_batched_tokens": 16,
    "num_gpu_blocks_override": 12,
    "kv_tiers": ["host:1GiB"],
}
BY_REPLICA = keywords_for(Layout(data=2, context=2, expert_parallel=True))  # a replica to a host
BY_SHARD = keywords_for(Layout(context=2))  # a context shard to a host
GIVE_UP_SECONDS = 400


def unused_port():
    """It lies below those that the system hands out, one of which a host could take meanwhile."""
    for port in random.Random().sample(range(10_000, 30_000), 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    pytest.fail("no port is free")


class Host(subprocess.Popen):
    def __init__(self, *arguments, cwd):
        environment = {k: v for k, v in os.environ.items() if k != "JAX_NUM_CPU_DEVICES"}
        environment["JAX_PLATFORMS"] = "cpu"
        command = [sys.executable, Path(__file__).with_name("host.py"), *arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        super().__init__(command, env=environment, cwd=cwd, **pipes)

    def ask(self, expression):
        print(expression, file=self.stdin, flush=True)
        return self.answer()

    def answer(self):
        line = next(line for line in self.stdout if line.startswith("answer:"))
        return json.loads(line.removeprefix("answer:"))

    def leave(self):
        self.stdin.close()
        return self.wait()


@pytest.fixture
def start(tmp_path):
    hosts = []

    def start(**keywords):
        port = unused_port()
        settings = json.dumps(KEYWORDS | keywords | {"nnodes": 2, "master_port": port})
        flags = "--nnodes=2", "--node-rank=1", f"--master-port={port}"
        hosts.extend([Host(settings, cwd=GOLDENS), Host("follow", *flags, cwd=tmp_path)])
        return hosts

    def kill():
        for host in hosts:
            host.kill()
            host.wait()

    timer = threading.Timer(GIVE_UP_SECONDS, kill)  # so that a hang fails
    timer.start()
    yield start
    timer.cancel()
    kill()


@needs_eight
@pytest.mark.slow
def test_two_processes_give_the_bits_of_one_and_each_reads_its_own_experts(start):
    leader, follower = start(**BY_REPLICA)
    alone = LLM(**KEYWORDS, **BY_REPLICA)
    first = leader.ask("converse(llm)")
    assert first["cached"] == [0, 0, 0, 128, 256]
    assert first == converse(alone)

    refusal = leader.ask(f"llm.update_weights({{{SINKS!r}: np.ones(3)}})")
    assert refusal.startswith("ValueError: On host 0")
    assert leader.ask(f"llm.update_weights({{{SINKS!r}: np.arange(4.0)}})") is None
    alone.update_weights({SINKS: np.arange(4.0)})
    assert first != leader.ask("converse(llm)") == converse(alone)

    assert (leader.leave(), follower.wait()) == (0, 0)
    experts = {name.split(".")[4] for name in follower.answer() if ".experts." in name}
    assert experts == set("4567")


@pytest.mark.slow
@pytest.mark.exhaustive(reason="CI runs masks and drafts on meshes, and other calls on two hosts")
def test_a_follower_repeats_the_leader_s_drafts_and_masks(start):
    drafts = {"method": "mtp", "num_speculative_tokens": 2}
    replicas = keywords_for(Layout(data=2, expert_parallel=True))
    leader, follower = start(model="nano", speculative_config=drafts, **replicas)
    assert leader.ask("follow_a_grammar(llm)") == follow_a_grammar(LLM("nano"))
    assert leader.ask("llm.engine.metrics.accepted_at[0].value") > 0
    assert (leader.leave(), follower.wait()) == (0, 0)


@needs_eight
@pytest.mark.slow
def test_copies_to_a_tier_and_scores_do_not_mix_their_messages(start, tmp_path):
    """These programs do not depend on each other. The weights come from a converted folder."""
    convert(open_checkpoint(KEYWORDS["model"]), tmp_path / "converted")
    leader, follower = start(model=str(tmp_path / "converted"), **BY_SHARD)
    prompts = [[token] * 130 for token in range(2, 14)]
    scores = leader.ask(f"[x.logprobs.tolist() for x in llm.score({prompts}, [[5]] * 12)]")
    alone = LLM(**KEYWORDS, **BY_SHARD).score(prompts, [[5]] * 12)
    assert scores == [score.logprobs.tolist() for score in alone]
    assert (leader.ask("llm.close()"), follower.wait(), leader.leave()) == (None, 0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_follower_is_an_error_for_this_caller_and_the_next(start, fault):
    leader, follower = start(distributed_timeout_seconds=10, **BY_SHARD)
    assert leader.ask("talk(3)") == 3
    error = leader.ask(f"talk(1000, first=lambda: os.kill({follower.pid}, {int(fault)}))")
    assert error.startswith("ConnectionError")
    assert leader.ask("talk(3)") == error
    assert leader.leave() == 0


@pytest.mark.slow
def test_a_follower_that_cannot_load_says_why_on_both_hosts(start, capfd):
    leader, follower = start(model="dspark", **BY_SHARD)  # a path that only the leader has
    assert (leader.leave(), follower.wait()) == (1, 2)
    assert "Host 1 has failed: 'dspark' is not a folder" in capfd.readouterr().err


@pytest.mark.parametrize(("nnodes", "rank"), [(1, 1), (2, 0), (2, 2)])
def test_a_follower_needs_a_place(capsys, nnodes, rank):
    assert main(["follow", f"--nnodes={nnodes}", f"--node-rank={rank}"]) == 2
    assert "must be" in capsys.readouterr().err
