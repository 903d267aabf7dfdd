"""Fitting a model to its machine. It is all arithmetic, so the sizes are the real ones."""

import functools
import json
from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from dsv4_jax.backends.hopper import HOPPER
from dsv4_jax.bench.cuts import CUTS
from dsv4_jax.checkpoint import hub
from dsv4_jax.config.settings import Settings
from dsv4_jax.families.registry import PRESETS
from dsv4_jax.parallel.layout import Layout
from dsv4_jax.runtime.compile.abstract import abstract_state
from dsv4_jax.runtime.fit import (
    Room,
    can_offload,
    fit,
    measure_room,
    offloading_notice,
    slow_device_warning,
)
from dsv4_jax.runtime.fit.capacity import plan_capacity, pool_bytes
from dsv4_jax.runtime.fit.remedies import find_remedies
from dsv4_jax.runtime.fit.room import cgroup_headrooms
from dsv4_jax.runtime.fit.scratch import scratch_bytes
from dsv4_jax.runtime.fit.weights import Weights, device_bytes
from dsv4_jax.runtime.startup import open_model
from pallas_kernels.ops import Ops

GIB, FLASH = 2**30, "deepseek-v4-flash"
EXPERT = 3 * 2048 * 4096 * 17 // 32
H100, H200 = (Room(int(0.9 * memory * GIB), 120 * GIB, 0) for memory in (78, 139))
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}
CPU = SimpleNamespace(platform="cpu", device_kind="cpu")
H200_DEVICE = SimpleNamespace(platform="gpu", device_kind="NVIDIA H200", compute_capability="9.0")
AMPERE = SimpleNamespace(platform="gpu", device_kind="NVIDIA A100", compute_capability="8.0")


class Case:
    def __init__(self, model=FLASH, **keywords):
        self.settings = settings = Settings(model=model, **keywords)
        opened = replace(settings, load_format="dummy") if model in PRESETS else settings
        self.checkpoint = open_model(opened)
        config = self.checkpoint.config
        self.model = HOPPER.model(config, Layout.of(settings))
        self.storages = self.checkpoint.expected_storages(jnp.bfloat16)

    @functools.cached_property
    def weights(self):
        return Weights.of(self.model, self.storages)

    def fit(self, room, offloads=True):
        known = self.settings, self.checkpoint, self.model, room, self.storages
        return fit(*known, offloads=offloads)


def test_a_model_that_fits_stays_resident_and_needs_nothing_of_the_host():
    case = Case(hf_overrides=CUTS["flash-64"][1])
    resident = plan_capacity(case.settings, case.model, H100.device - case.weights.mesh)
    assert case.fit(H100._replace(host=0)) == resident
    assert offloading_notice(case.model, case.storages, resident) is None


@pytest.mark.parametrize("keywords", [{}, MTP], ids=["plain", "mtp"])
@pytest.mark.parametrize(("room", "chunk"), [(H200, 16_384), (H100, 32_768)], ids=["h200", "h100"])
def test_flash_fits_one_card_with_no_flags_and_experts_take_the_rest(room, chunk, keywords):
    case = Case(**keywords)
    capacity = case.fit(room)
    assert (capacity.step_tokens, capacity.slots, capacity.max_model_len) == (chunk, 32, 2**20)
    assert capacity.buckets[:2] == (8, 32)
    pools = device_bytes(abstract_state(case.model, replace(capacity, offloaded=0)).pools)
    assert pools == sum(pool_bytes(case.model, capacity).values()) < 8 * GIB
    weights = case.weights.mesh - (43 - 2) * capacity.offloaded * EXPERT
    assert 0 < room.device - weights - pools - scratch_bytes(case.model, chunk, 32) < GIB
    assert 43 * capacity.offloaded * EXPERT < 110 * GIB


def test_the_chunk_steps_down_for_a_host_that_is_short():
    chunks = [Case().fit(H100._replace(host=gib * GIB)).step_tokens for gib in (110, 105, 100)]
    assert chunks == [32_768, 16_384, 8192]


def test_what_the_user_sets_is_kept():
    sizes = {"max_num_batched_tokens": 4096, "max_num_seqs": 8, "max_model_len": 16_384}
    capacity = Case(**sizes, num_gpu_blocks_override=1024).fit(H100)
    kept = capacity.step_tokens, capacity.slots, capacity.max_model_len, capacity.entry_pages
    assert kept == (4096, 8, 16_384, 1024)
    assert capacity.offloaded < Case().fit(H100).offloaded


@pytest.mark.parametrize(
    ("gib", "offloaded"), [(60, 113), (113 * 43 * EXPERT / GIB, 113), (1e9, 256)]
)
def test_an_asked_size_is_rounded_up_to_whole_experts_and_the_pools_take_the_rest(gib, offloaded):
    case = Case(cpu_offload_gb=gib)
    capacity = case.fit(H200._replace(host=200 * GIB))
    assert capacity.offloaded == offloaded
    assert sum(pool_bytes(case.model, capacity).values()) > 20 * GIB


@pytest.mark.parametrize("axis", ["tensor_parallel_size", "ffn_parallel_size"])
def test_each_device_offloads_from_its_own_shard_and_the_host_holds_them_all(axis):
    case = Case(**{axis: 2}, data_parallel_size=2 if axis == "ffn_parallel_size" else 1)
    capacity = case.fit(H100)
    assert (case.weights.experts, case.weights.expert) == (128, EXPERT)
    assert 0 < capacity.offloaded < 64
    with pytest.raises(ValueError, match="The host needs"):
        case.fit(H100._replace(host=43 * capacity.offloaded * EXPERT))


def test_a_cpu_offloads_only_when_asked_and_counts_its_weights_against_the_host():
    busy = Room(None, 200 << 20, 0)
    nano, asked = Case("nano"), Case("nano", cpu_offload_gb=1e-9)
    assert nano.fit(busy) == plan_capacity(nano.settings, nano.model, None)
    assert asked.fit(busy) == replace(nano.fit(busy), offloaded=1)
    with pytest.raises(ValueError, match=r"The host needs .*145\.38 GiB for weights"):
        Case().fit(Room(None, 120 * GIB, 0))


@pytest.mark.parametrize("keywords", [{}, {"cpu_offload_gb": 40}])
def test_other_devices_say_that_they_cannot_offload(keywords):
    assert [can_offload(device) for device in (CPU, H200_DEVICE, AMPERE)] == [True, True, False]
    with pytest.raises(ValueError, match="Only a Hopper GPU can keep experts in host memory"):
        Case(**keywords).fit(H200, offloads=False)


def test_engram_s_tables_count_unless_they_are_dummies():
    preset, overrides = CUTS["v4.1-64"]
    assert not Case(preset, hf_overrides=overrides, load_format="dummy").fit(H200).offloaded
    with pytest.raises(ValueError, match=r"188\.83 GiB for Engram's tables.* 78\.83 GiB more"):
        Case(preset, hf_overrides=overrides).fit(H200)


@pytest.mark.parametrize(
    ("keywords", "room", "expected"),
    [
        ({"cpu_offload_gb": 0}, H200, "no --cpu-offload-gb"),
        ({"cpu_offload_gb": 10}, H200, "--cpu-offload-gb 2"),
        ({}, H200._replace(host=38 * GIB), "--max-num-batched-tokens"),
        ({}, H100._replace(host=95 * GIB), "--gpu-memory-utilization 0.95"),
        ({"max_model_len": 2**20}, H100._replace(host=96 * GIB), "--max-model-len"),
        ({}, H100._replace(host=64 * GIB), "--tensor-parallel-size 2"),
        ({"kv_tiers": ["host:100GiB"]}, H200, "no --kv-tiers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_flag_that_a_refusal_suggests_does_fit(keywords, room, expected):
    case = Case(**keywords)
    with pytest.raises(
        ValueError, match=f"GiB more than .* It would fit with .*{expected}"
    ) as said:
        case.fit(room)
    for remedy in find_remedies(case.settings, case.model, case.storages, room, offloads=True):
        assert str(remedy) in str(said.value)
        changed = Case(**keywords | {remedy.setting: remedy.value})
        usable = int(room.device * (changed.settings.gpu_memory_utilization / 0.9))
        assert changed.fit(room._replace(device=usable)) == remedy.capacity


def test_the_disk_must_hold_the_shards_that_are_not_yet_cached(monkeypatch, tmp_path):
    values = PRESETS[FLASH] | {"quantization_config": {"quant_method": "fp8"}}
    shards = {"embed.weight": "a.safetensors", "head.weight": "b.safetensors"}
    (tmp_path / "config.json").write_text(json.dumps(values))
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    fetched = []
    monkeypatch.setattr(hub, "download", lambda _, names, *__: fetched.append(names) or tmp_path)
    case, room = Case("owner/name"), H200._replace(disk=100 * GIB)
    with pytest.raises(ValueError, match=r"145\.\d+ GiB of owner/name .* 100\.00 GiB free"):
        case.fit(room)
    with (tmp_path / "a.safetensors").open("wb") as sparse:
        sparse.truncate(50 * GIB)
    assert case.fit(room).offloaded
    assert fetched == [hub.SMALL_FILES]
    assert measure_room(case.settings, case.checkpoint, jax.devices()[:1]).disk > 0


@pytest.mark.parametrize(
    ("cut", "measured"), [("flash-64", 3.1e9), ("v4.1-64", 3.94e9), ("glm-16", 2.95e9)]
)
def test_the_kernels_scratch_is_estimated_a_little_above_the_measured_peaks(cut, measured):
    assert 1.1 < scratch_bytes(Case(CUTS[cut][0]).model, 8192, 1) / measured < 1.4


def test_hosts_take_the_least_of_each_room():
    assert Room.least([[None, 5, 1], [None, 3, 2]]) == Room(None, 3, 1)
    assert Room.least([Room(7, 1, 1), Room(6, 2, 2)]) == Room(6, 1, 1)


def test_every_limit_above_a_process_counts_and_the_page_cache_does_not(tmp_path):
    assert list(cgroup_headrooms(tmp_path)) == []
    files = {
        "proc/self/cgroup": "5:cpu,cpuacct:/other\n4:memory:/docker/hidden\n0::/pod/box\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "500\n",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "400\n",
        "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 30\n",
        "sys/fs/cgroup/pod/box/memory.max": "max\n",
        "sys/fs/cgroup/pod/memory.max": "1000\n",
        "sys/fs/cgroup/pod/memory.current": "900\n",
        "sys/fs/cgroup/pod/memory.stat": "anon 200\nactive_file 300\ninactive_file 400\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cgroup_headrooms(tmp_path)) == [130, 800]


def test_the_notice_gives_the_split_in_one_line():
    case = Case(cpu_offload_gb=34.26)
    notice = offloading_notice(case.model, case.storages, case.fit(H200))
    assert "\n" not in notice
    assert "34.27 GiB in host memory and 102.80 GiB on the device (75% resident)" in notice
    assert "chunks of 16,384 tokens" in notice


@pytest.mark.parametrize(
    ("keywords", "device", "expected"),
    [
        ({}, CPU, "on the CPU, very slowly"),
        ({"tensor_parallel_size": 4, "kernels": "xla"}, CPU, "on 4 virtual CPU devices"),
        ({}, H200_DEVICE, "install dsv4-jax[cuda]"),
        ({}, AMPERE, "This is NVIDIA A100"),
        ({"kernels": "xla"}, AMPERE, None),
        ({"model": "nano"}, CPU, None),
    ],
)
def test_a_released_model_does_not_land_on_a_slow_path_unannounced(keywords, device, expected):
    case = Case(**keywords)
    warning = slow_device_warning(
        case.settings, replace(case.model, ops=Ops()), case.storages, device
    )
    assert expected in warning if expected else warning is None
    assert slow_device_warning(case.settings, case.model, case.storages, H200_DEVICE) is None
