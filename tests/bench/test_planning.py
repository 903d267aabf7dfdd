"""`dsv4 plan`. tests/parallel compares its shapes and bytes with those of real programs."""

import functools
import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

from dsv4_jax.bench.cuts import FLASH_CUTS
from dsv4_jax.checkpoint import hub
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.config.cards import CARDS, COLLECTIVE_SECONDS
from dsv4_jax.config.settings import Settings
from dsv4_jax.families.registry import PRESETS
from dsv4_jax.parallel.layout import Layout
from dsv4_jax.planning.estimate import plan
from dsv4_jax.planning.floor import cache_bytes, decode_bytes
from dsv4_jax.planning.proposal import meshes, propose
from serving.cli import main
from tests.engine.engines import keywords_for
from tests.goldens import golden_folder

FLASH, H200 = "deepseek-v4-flash", CARDS["h200"]
FLASH_64 = {"model": FLASH, "hf_overrides": FLASH_CUTS["flash-64"]}


def test_the_floor_on_one_device_is_the_benchmark_s_and_nothing_is_allocated():
    before = sum(x.nbytes for x in jax.live_arrays())
    found = plan(Settings(**FLASH_64), H200, batch=1, context=8192)
    assert sum(x.nbytes for x in jax.live_arrays()) < before + 2**20
    config = open_checkpoint(load_format="dummy", **FLASH_64).config
    assert found.decode_floor_bytes == pytest.approx(decode_bytes(config, 1, 8192), rel=0.02)
    assert (found.problem, found.decode_collective_bytes) == (None, 0)
    assert 0.9 < sum(found.memory_bytes.values()) / found.usable_bytes <= 1


def test_the_default_context_is_no_longer_than_the_model_s(capsys):
    assert main(["plan", f"--model={golden_folder('llama')}"]) == 0
    assert "Requests of 2,048 tokens" in capsys.readouterr().out


def test_context_shards_hold_short_requests_as_well_as_long_ones(capsys):
    def fitting(context):
        flags = f"--decode-context-parallel-size=2 --num-gpu-blocks-override=20 --context={context}"
        assert main(["plan", "--json", *flags.split()]) == 0
        return json.loads(capsys.readouterr().out)["requests_that_fit"]

    assert [fitting(context) for context in (128, 256, 257, 2560)] == [20, 10, 6, 1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (f"--model={FLASH} --cpu-offload-gb=0", "The weights take 1"),
        (f"--model={FLASH} --host-memory=16GiB", "more than the 16.00 GiB that are usable"),
        ("--gpu-memory-utilization=0.005", "The pools have 0 bytes"),
        ("--kv-cache-memory-bytes=90000000 --max-model-len=8192 --batch=99", "max_num_seqs="),
        ("--num-gpu-blocks-override=128 --batch=3", "The pool of entries leaves room for 2"),
        ("--num-gpu-blocks-override=9000000 --device=H100", "Each device needs"),
        ("--context=8193", "exceeds max_model_len, 8,192"),
    ],
)
def test_it_says_what_does_not_fit(capsys, flags, cause):
    with pytest.raises(SystemExit, match="1"):
        main(["plan", *flags.split()])
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.startswith("It does not fit.")
    assert cause in last


def test_it_shows_the_offloading_and_a_flag_that_repeats_it(capsys):
    def planned(*flags):
        assert main(["plan", f"--model={FLASH}", "--host-memory=120GiB", *flags]) == 0
        return capsys.readouterr().out

    found = json.loads(planned("--json"))
    assert found["usable_host_bytes"] == 120 * 2**30
    assert found["host_memory_bytes"]["offloaded experts"] == found["offloading"]["bytes"] > 0
    assert 0.99 < sum(found["memory_bytes"].values()) / found["usable_bytes"] <= 1
    (flag,) = (row.split() for row in planned().splitlines() if "--cpu-offload-gb" in row)
    assert json.loads(planned("--json", *flag)) == found


def test_a_checkpoint_s_own_formats_count():
    params = open_checkpoint("nano").load(jnp.bfloat16)
    found = plan(Settings(), H200, batch=1, context=1)
    assert found.memory_bytes["weights"] == sum(x.nbytes for x in jax.tree.leaves(params))


def test_a_hub_s_model_is_planned_from_its_config(monkeypatch, tmp_path):
    def weights(**changes):
        values = PRESETS[FLASH] | {"quantization_config": {"quant_method": "fp8"}} | changes
        (tmp_path / "config.json").write_text(json.dumps(values))
        resident = Settings(model="owner/name", cpu_offload_gb=0)
        return plan(resident, H200, 1, 1).memory_bytes["weights"] / 2**30

    fetched = []
    monkeypatch.setattr(hub, "download", lambda _, names, *__: fetched.append(names) or tmp_path)
    fp4, fp8, bf16 = weights(), weights(expert_dtype="fp8"), weights(quantization_config=None)
    assert 140 < fp4 < 150 < 260 < fp8 < 280 < 520 < bf16 < 540
    nvfp4 = weights(quantization_config={"quant_method": "fp8", "moe_quant_algo": "NVFP4"})
    experts = 43 * 256 * 3 * 2048 * 4096 / 2**30
    assert nvfp4 - fp4 == pytest.approx(experts * (1 / 16 - 1 / 32), rel=0.05)
    assert fetched == [hub.SMALL_FILES] * 4


def preset(name):
    return open_checkpoint(name, load_format="dummy").config


def test_v41_keeps_engram_on_the_host(capsys):
    with pytest.raises(SystemExit, match="1"):  # 279 GiB of weights
        main(["plan", "--model=deepseek-v4.1-flash", "--host-memory=256GiB"])
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "Engram's tables, in each host's memory 188.83 GiB" in rows
    assert "Cache for each token 890 B" in rows


@pytest.mark.parametrize(
    ("model", "cut"),
    [
        ("deepseek-v4.1-flash", {"n_routed_experts": 64}),
        ("glm-5.2-nvfp4", {"n_routed_experts": 32}),
    ],
)
def test_the_other_families_floors_agree_with_the_benchmark_s(model, cut):
    found = plan(Settings(model=model, hf_overrides=cut), H200, batch=2, context=32768)
    config = open_checkpoint(model, load_format="dummy", hf_overrides=cut).config
    assert found.problem is None
    assert found.decode_floor_bytes == pytest.approx(decode_bytes(config, 2, 32768), rel=0.02)


def test_a_token_of_glm_reads_its_active_parameters():
    found = plan(Settings(model="glm-5.2"), H200, batch=1, context=1)
    assert (found.cache_bytes_per_token, found.host_bytes) == (53_940, 0)
    unread = 724.8e9 * (1 - 8 / 256) + 154_880 * 6144  # experts, and the embedding
    assert decode_bytes(preset("glm-5.2"), 1, 0) == pytest.approx(2 * (743.4e9 - unread), rel=0.003)


def test_only_layers_that_pick_read_keys_and_only_those_of_their_pool():
    def read(name):
        return cache_bytes(preset(name), 100_000, jnp.bfloat16, shards=1)

    assert read("glm-5.2") == 78 * 2048 * 656 + 21 * 100_000 * 132
    keys = 3 * 50_000 + 100_000 + 4 * 16_384
    assert read("deepseek-v4.1-flash") == 40 * 128 * 528 + 38 * 512 * 288 + keys * 68


def test_a_slice_of_tpus_gets_a_mesh_and_pools_that_are_little_padded(capsys):
    assert main(["plan", "--json", "--topology=v7x:2x2x1"]) == 0
    found, on_a_gpu = json.loads(capsys.readouterr().out), plan(Settings(), H200, 1, 8192)
    assert (found["devices"], found["mesh"]["tensor"], found["mesh"]["data"]) == (8, 4, 2)
    assert 1 < found["cache_bytes_per_token"] / on_a_gpu.cache_bytes_per_token < 1.5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--host-memory=128", "--host-memory is a size such as 128GiB"),
        ("--cards=0", "--cards must be at least 1"),
        ("--cards=4 --topology=v6e:2x2", "--cards is for GPUs"),
        ("--cards=4 --ffn-parallel-size=1", "proposes no FFN split"),
        ("--cards=3 --nnodes=2", "does not divide the 3 cards"),
        ("--cards=3 --tensor-parallel-size=2", "No mesh of 3 cards"),
        ("--compile", "--compile needs --topology"),
        ("--topology=v5e:2x2", "like v6e:4x4 or v7x:2x2x1, not 'v5e:2x2'"),
        ("--topology=v6e:2x2 --tensor-parallel-size=2", "has 2 devices, but v6e:2x2 has 4"),
    ],
)
def test_a_slice_that_cannot_be_planned_is_refused(flags, message, capsys):
    assert main(["plan", *flags.split()]) != 0
    assert message in capsys.readouterr().err


# Flash's widths, but so few layers that a step is traced in a moment.
TWO_LAYERS = Settings(model=FLASH, hf_overrides={"num_hidden_layers": 2})


def test_a_step_is_its_floor_its_bytes_over_nvlink_and_a_latency_for_each_collective():
    found = plan(replace(TWO_LAYERS, tensor_parallel_size=2), H200, 8, 8192, steps=["decode"])
    assert found.decode_collectives > 2 * 2
    sending = found.decode_collective_bytes / 450e9 + found.decode_collectives * COLLECTIVE_SECONDS
    assert found.decode_step_seconds == pytest.approx(found.decode_floor_seconds + sending)


def test_the_meshes_for_some_cards_divide_the_model_and_keep_the_sizes_that_were_given():
    def layouts(cards, hosts=1, **given):
        return {*map(Layout.of, meshes(Settings(**given), preset(FLASH), cards, hosts))}

    assert layouts(1) == {Layout()}
    assert layouts(3) == {Layout(data=3), Layout(context=3)}
    assert len(layouts(8)) == 2 * 9 + 1
    assert {each.context for each in layouts(8, decode_context_parallel_size=4)} == {4}
    assert {each.tensor for each in layouts(16, hosts=4)} == {1, 2, 4}
    assert all(each.expert_parallel for each in layouts(4, enable_expert_parallel=True))


def test_the_proposal_is_the_fastest_mesh_although_not_all_are_traced():
    planner, traced = functools.partial(plan, target=H200, batch=64, context=8192), []

    @functools.cache
    def planned(layout):
        return planner(replace(TWO_LAYERS, **keywords_for(layout)), steps=["decode"])

    def counted(settings, steps=("decode",)):
        traced.extend([Layout.of(settings)] if steps else [])
        return planned(Layout.of(settings)) if steps else planner(settings, steps=())

    proposed = propose(TWO_LAYERS, 2, 1, counted)
    every = [planned(Layout.of(each)) for each in meshes(TWO_LAYERS, preset(FLASH), 2, 1)]
    assert proposed == min(every, key=lambda each: each.decode_step_seconds)
    assert len(set(traced)) < len(every) == 5


@pytest.mark.parametrize(("offload", "fits"), [(None, True), (0, False)])
def test_a_proposal_offloads_as_little_as_it_can_or_says_what_does_not_fit(offload, fits):
    def planner(settings, steps=()):
        return plan(settings, CARDS["h100"], batch=1, context=8192, steps=())

    found = propose(Settings(model=FLASH, cpu_offload_gb=offload), 2, 1, planner)
    assert found.mesh.size(*found.mesh.expert_axes) == 2
    assert (found.problem is None, found.offloading is not None) == (fits, fits)
