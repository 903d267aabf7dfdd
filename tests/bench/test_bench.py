import json
import sys
import time
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from dsv4_jax import LLM
from dsv4_jax.backends.selection import is_hopper
from dsv4_jax.bench import parts, startup, tier, workload
from dsv4_jax.bench.cuts import FLASH_CUTS
from dsv4_jax.bench.results import Result, save
from dsv4_jax.bench.timing import Activity, busy_seconds
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.config.speculation import Speculation
from dsv4_jax.planning.floor import decode_bytes, drafting_bytes
from dsv4_jax.tiers.stores import open_store
from serving.cli import main
from tests.engine.engines import SMALL, WHOLE
from tests.engine.support import fresh_llm, metric

EXPERT_BYTES = 3 * 2048 * 4096 * 17 // 32  # three FP4 matrices, and a scale byte for each 32 values


def test_the_floor_counts_touched_experts_and_attended_rows():
    overrides = FLASH_CUTS["flash-64"]
    config = open_checkpoint(
        "deepseek-v4-flash", load_format="dummy", hf_overrides=overrides
    ).config
    empty = decode_bytes(config, 1, 0)
    assert empty == pytest.approx(11.15e9, rel=0.01)
    assert decode_bytes(config, 10_000, 0) - empty == pytest.approx(43 * (64 - 6) * EXPERT_BYTES)
    rows = (43 * 128 + 21 * 512 + 20 * 64) * 592 + 21 * 2048 * 68
    assert decode_bytes(config, 1, 8192) - empty == pytest.approx(rows)


def test_busy_time_counts_overlaps_once_and_gaps_never():
    spans = [(0, 4, "a"), (1, 6, "b"), (2, 3, "c"), (10, 11, "a")]
    assert busy_seconds(Activity(*span, "") for span in spans) == {"a": 5, "b": 2, "c": 0}


@pytest.mark.parametrize("number", [int, np.float64, np.float32])
def test_the_report_says_which_targets_are_met(number, tmp_path):
    results = [
        Result("a", number(3), "x", at_least=2),
        Result("b", number(3), "x", at_most=2),
        Result("c", number(3), "us"),
    ]
    save(results, tmp_path / "report.json")
    cases = json.loads((tmp_path / "report.json").read_text())["cases"]
    assert cases[0] == {"name": "a", "value": 3, "unit": "x", "target": 2, "met": True}
    assert [(case["target"], case["met"]) for case in cases[1:]] == [(2, False), (None, None)]


@pytest.mark.parametrize("kind", ["kernels", "model", "model --model flash", "drafts", "lora"])
def test_a_benchmark_without_its_gpu_says_so(kind, capsys):
    if is_hopper(jax.devices()[0]):
        pytest.skip("there is a Hopper GPU")
    assert main(["bench", *kind.split()]) == 2
    assert "need a Hopper GPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--batch", "0"], "--batch"),
        (["--json", "no/such/file"], "no/such/file cannot be written"),
        (["--model", "glm-16", "--only", "transformers"], "--only"),
        (["--model", "flash", "--only", "host"], "--only"),
        (["--model", "flash", "--gpu-memory-utilization", "0"], "--gpu-memory-utilization"),
        (["--gpu-memory-utilization", "0.5"], "is for --model flash"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_timed(flags, cause, capsys):
    assert main(["bench", "model", *flags]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(("method", "drafts"), [("mtp", 3), ("dspark", 5)])
def test_a_drafting_step_s_floor_adds_the_head_and_the_drafts_experts(method, drafts):
    options = {"hf_overrides": FLASH_CUTS["flash-64"], "speculation": Speculation(method, drafts)}
    config = open_checkpoint("deepseek-v4-flash", load_format="dummy", **options).config
    expert, head, dense = 3 * 4096 * 2048 * 17 / 32, 129280 * 4096 * 2, 135e6

    def touched(rows):
        return 64 * (1 - (1 - 6 / 64) ** rows) * expert

    passes, blocks, rows = (drafts, 1, 1) if method == "mtp" else (1, 3, drafts)
    more = 43 * (touched(1 + drafts) - touched(1)) + passes * (
        head + blocks * (dense + touched(rows))
    )
    added = drafting_bytes(config, 8192) - decode_bytes(config, 1, 8192)
    assert added == pytest.approx(more, rel=0.03)


def test_a_decode_step_is_timed_once_the_whole_batch_decodes(monkeypatch):
    llm = fresh_llm(step_tokens=WHOLE)
    steps = llm.engine.metrics.steps
    clock = SimpleNamespace(perf_counter=lambda: 3 * steps[SMALL].value + 100 * steps[WHOLE].value)
    monkeypatch.setattr(workload, "time", clock)
    monkeypatch.setattr(workload, "TIMED_STEPS", 5)
    assert workload.Workload(llm, context=140).step_seconds(3) == 3
    assert llm.engine.metrics.device_hits.value == 0


def test_a_batch_that_shrinks_is_not_timed():
    steps = iter([["a", "b"], ["a"]])
    with pytest.raises(RuntimeError, match="the timing is void"):
        workload.Decoding(fresh_llm().engine, steps, 2).step_seconds()


def test_a_part_that_fails_keeps_no_other_from_running():
    def failing():
        yield "before"
        raise MemoryError

    results = []
    with pytest.raises(RuntimeError, match="These parts failed: first"):
        results.extend(parts.run_all({"first": failing(), "second": ["after"]}))
    assert results == ["before", "after"]


def test_a_part_in_a_subprocess_gets_its_arguments_and_sends_its_results():
    assert list(parts.in_subprocess(range, 2, 5)) == [2, 3, 4]


def test_a_start_reports_the_weights_share_or_why_it_failed(tmp_path):
    server = (
        "import prometheus_client as prometheus, time\n"
        "prometheus.Gauge('dsv4:weight_loading_seconds', '').set(0.25)\n"
        "port = prometheus.start_http_server(0, '127.0.0.1')[0].server_port\n"
        "print(f'Ready: HTTP at http://127.0.0.1:{port} and gRPC at there', flush=True)\n"
        "time.sleep(60)"
    )
    with startup.running([sys.executable, "-c", server], str(tmp_path)) as started:
        assert (started.loading, started.address) == (0.25, "there")
    failing = startup.running([sys.executable, "-c", "print('out of memory')"], str(tmp_path))
    with pytest.raises(RuntimeError, match="ended before it was ready:\nout of memory"), failing:
        pass


def test_an_engine_reports_how_long_its_weights_took_to_load():
    start = time.perf_counter()
    with LLM() as llm:
        assert 0 < metric(llm, "dsv4:weight_loading_seconds") < time.perf_counter() - start


def test_the_tier_benchmark_refuses_to_time_a_miss():
    def run(limit):
        llm = fresh_llm(step_tokens=WHOLE, stores=[open_store(f"host:{limit}", 1)])
        return tier.compare(llm, "first token", 256)

    cold, warm, ratio = run("1GiB")
    assert ratio.value == pytest.approx(cold.value / warm.value)
    with pytest.raises(RuntimeError, match="0 tokens were cached, not 128"):
        run("1KiB")
