"""Runs a mesh as several processes on one GPU, with real kernels and real NCCL over loopback.

The processes take turns on the card, so this checks results and says nothing of speed. As a program
it is process 0: it takes the keywords of `LLM` as JSON, and saves its results in the named file.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from dsv4_jax import LLM
from dsv4_jax.bench.workload import compile_for
from tests.engine.support import all_logprobs, generate, hitting, prompt, traced
from tests.parallel.test_hosts import unused_port

GIVE_UP_SECONDS = 600
ON_LOOPBACK = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NVLS_ENABLE": "0",
    **{f"NCCL_{way}_DISABLE": "1" for way in ("IB", "P2P", "SHM")},
}


def run(keywords, processes, file):
    """Returns the results of an engine with those keywords, which has a device in each process."""
    port, python = unused_port(), [sys.executable, "-m"]
    if processes > 1:
        hosts = {"nnodes": processes, "master_port": port}
        keywords = keywords | hosts | {"distributed_timeout_seconds": GIVE_UP_SECONDS}
    follow = [*python, "serving.cli", "follow", f"--nnodes={processes}", f"--master-port={port}"]
    commands = [[*python, __name__, json.dumps(keywords), file]]
    commands += [[*follow, f"--node-rank={rank}"] for rank in range(1, processes)]
    card = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    environment, root = os.environ | ON_LOOPBACK | card, Path(__file__).parents[2]
    # NCCL refuses two ranks on one card, unless their host ids differ.
    started = [
        subprocess.Popen(command, env=environment | {"NCCL_HOSTID": f"rank{rank}"}, cwd=root)
        for rank, command in enumerate(commands)
    ]
    try:
        assert started[0].wait(GIVE_UP_SECONDS) == 0
    finally:
        for each in started:
            each.kill()
            each.wait()
    return dict(np.load(file))


def lead(keywords, file):
    llm = LLM(**keywords, precompile=False)
    compile_for(llm, [1])
    prompts = [prompt(2300), prompt(300, seed=1)]  # past 2,051, where top-k starts to drop entries
    cold = generate(llm, prompts, traced(max_tokens=8))
    (hit,) = generate(llm, prompts[:1], hitting(max_tokens=8))
    np.savez(
        file,
        cold=np.concatenate([all_logprobs(each) for each in cold]),
        hit=np.stack([row.array for row in hit.outputs[0].logprobs]),
        cached=hit.num_cached_tokens,
    )


if __name__ == "__main__":
    lead(json.loads(sys.argv[1]), sys.argv[2])
