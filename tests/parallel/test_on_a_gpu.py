"""Full-width cuts of each family give one device's bits on meshes, with the GPU's kernels.

A mesh runs as several processes on one GPU, with real NCCL over loopback. They take turns on the
card, so this checks results and says nothing of speed.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.parallel.layout import ONE_DEVICE, Layout
from pallas_kernels.formats.rows import Fp4Rows, Fp8Rows
from pallas_kernels.send_rows.reference import Stored
from pallas_kernels.synthetic import Synthetic
from tests.engine.engines import keywords_for
from tests.engine.test_hopper_families import GLM, SMALL, V41
from tests.goldens import golden_folder
from tests.pallas_kernels.cases import needs_mosaic
from tests.parallel.meshes import label
from tests.parallel.test_hosts import unused_port

ENDS = {"bos_token_id": 0, "eos_token_id": 1}
QWEN = ENDS | {"num_hidden_layers": 2, "num_experts": 16, "vocab_size": 2048}
DENSE = ENDS | {"num_hidden_layers": 2, "vocab_size": 2048, "max_position_embeddings": 4096}
DENSE |= {"hidden_size": 2048, "intermediate_size": 8192}
DENSE |= {"num_attention_heads": 32, "num_key_value_heads": 8}
CUTS = {
    "v4": ("deepseek-v4-flash", SMALL | {"num_hidden_layers": 4}),
    "v41": ("deepseek-v4.1-flash", V41),
    "glm": ("glm-5.2-fp8", GLM),
    "v32": ("deepseek-v3.2", SMALL | {"num_hidden_layers": 2, "first_k_dense_replace": 1}),
    "v2": ("deepseek-v2-lite", SMALL | {"num_hidden_layers": 2} | ENDS),
    "qwen3_moe": ("qwen3-30b-a3b", QWEN),
    "qwen3": (golden_folder("qwen3"), DENSE | {"head_dim": 128}),
    "llama": (golden_folder("llama"), DENSE | {"head_dim": 64}),
}
SIZES = {
    "load_format": "dummy",
    "max_model_len": 4096,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 1024,
    "num_gpu_blocks_override": 64,
    "gpu_memory_utilization": 0.2,  # a limit: a process takes only what it needs
}
OPTIONS = {
    "plain": {},
    "drafts": {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}},
    "offloaded": {"cpu_offload_gb": 0.1},
}
MESHES_AT_ONCE = 10  # most of their time goes on compiling
GIVE_UP_SECONDS = 600
ENVIRONMENT = {
    "PYTHONFAULTHANDLER": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NVLS_ENABLE": "0",
    **{f"NCCL_{way}_DISABLE": "1" for way in ("IB", "P2P", "SHM")},
}


class Case(NamedTuple):
    family: str
    layout: Layout = ONE_DEVICE
    option: str = "plain"
    buckets: tuple[int, ...] = (1024,)  # each takes a process up to a minute to compile

    def __str__(self):
        return f"{self.family}-{label(self.layout)}-{self.option}"


spread = partial(Layout, expert_parallel=True)
CASES = [
    Case("v4", spread(context=2), buckets=(8, 1024)),
    Case("v4", Layout(tensor=2), "offloaded"),
    Case("v4", spread(data=2, context=2)),
    Case("v4", Layout(ffn=1)),
    Case("v4", Layout(data=2, ffn=2), "offloaded"),
    Case("v41", spread(data=2)),
    Case("v41", spread(context=2, tensor=2)),
    Case("glm", Layout(tensor=2)),
    Case("glm", spread(context=4), "drafts"),
    Case("v32", Layout(context=2)),
    Case("v32", spread(data=2, tensor=2)),
    Case("v2", spread(data=2)),
    Case("v2", spread(context=2, tensor=2)),
    Case("qwen3_moe", spread(context=2)),
    Case("qwen3_moe", Layout(tensor=4)),
    Case("qwen3", Layout(tensor=2)),
    Case("qwen3", Layout(data=2, context=2)),
    Case("llama", Layout(context=2)),
    Case("llama", Layout(context=2, tensor=2)),
]


def on_one_card(keywords, buckets, processes, file):
    """Returns the results of an engine with those keywords, which has a device in each process."""
    port, python = unused_port(), [sys.executable, "-m"]
    if processes > 1:
        hosts = {"nnodes": processes, "master_port": port}
        keywords = keywords | hosts | {"distributed_timeout_seconds": GIVE_UP_SECONDS}
    follow = [*python, "serving.cli", "follow", f"--nnodes={processes}", f"--master-port={port}"]
    commands = [[*python, "tests.parallel.one_card", json.dumps([keywords, buckets, str(file)])]]
    commands += [[*follow, f"--node-rank={rank}"] for rank in range(1, processes)]
    card = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    environment, root = os.environ | ENVIRONMENT | card, Path(__file__).parents[2]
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


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    """Starts the selected cases side by side, each after one device's run of its family."""
    folder = tmp_path_factory.mktemp("meshes")
    tests = (item for item in request.session.items if "results" in item.fixturenames)
    cases = [item.callspec.params["case"] for item in tests if item.module is request.module]

    def run(case):
        (model, overrides), layout = CUTS[case.family], case.layout
        keywords = {"model": str(model), "hf_overrides": overrides, **SIZES, **keywords_for(layout)}
        processes, file = layout.devices + layout.ffn, folder / f"{case}.npz"
        return on_one_card(keywords | OPTIONS[case.option], case.buckets, processes, file)

    with ThreadPoolExecutor(MESHES_AT_ONCE) as pool:
        needed = dict.fromkeys(each for case in cases for each in (Case(case.family), case))
        yield {case: pool.submit(run, case) for case in needed}


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=str)
def test_processes_on_one_card_give_one_device_s_bits(case, results):
    ours, plain = results[case].result(), results[Case(case.family)].result()
    assert ours["cached"] == plain["cached"] == 2176
    for name in ("cold", "hit"):
        assert np.isfinite(plain[name]).all()
        assert plain[name].std() > 0.1
        np.testing.assert_array_equal(ours[name].view(np.uint32), plain[name].view(np.uint32))


SOURCES = {
    "activations": lambda draw: draw.normal(40, 4096),
    "entries": lambda draw: Stored(draw.paged_rows(Fp8Rows(512, 64), 2, 3, 32, layers=2)),
    "odd rows": lambda draw: Stored(draw.paged_rows(Fp4Rows(128), 2, 3, 32, layers=2)),
    "pages": lambda draw: Stored(draw.paged_rows(Fp8Rows(576, 64), 2, 3, 128, layers=2), True),
}


@partial(jax.jit, static_argnames="kind")
def taken_and_wanted(seed, kind):
    from pallas_kernels.send_rows.gpu import take_rows

    draw, counts = Synthetic(seed), jnp.array([50, 0, 7])
    source = SOURCES[kind](draw)
    lists, is_used = draw.integers(0, len(source), 3, 50), jnp.arange(50) < counts[:, None]
    both = take_rows(source, lists, counts, usual=2), source[lists]
    return [jnp.where(is_used[..., None], x.reshape(3, 50, -1), 0) for x in both]


@pytest.mark.lowering
@needs_mosaic
@pytest.mark.parametrize("kind", SOURCES)
def test_taking_rows_lowers_for_cuda(kind):
    lowered = taken_and_wanted.trace(0, kind).lower(lowering_platforms=("cuda",))
    assert "mosaic_gpu" in lowered.as_text()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", SOURCES)
def test_the_listed_rows_are_taken_however_many_are_usual(kind):
    np.testing.assert_array_equal(*taken_and_wanted(0, kind))
