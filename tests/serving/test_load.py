"""Small runs of the two load tools."""

import json
import os
import subprocess
import sys

import pytest

from scripts.soak.process import ROOT
from serving.cli import main
from tests.serving.callers import ONE_BUCKET


@pytest.mark.slow
def test_the_soak_passes_on_a_server_that_speculates():
    drafts = json.dumps({"method": "mtp", "num_speculative_tokens": 2})
    command = sys.executable, "-m", "scripts.soak", "--only", "mix", "--requests", "150"
    command += "--speculative-config", drafts, *ONE_BUCKET
    # So short a run never reaches malloc's high-water mark, so glibc is told to keep no big blocks.
    environment = os.environ | {"LD_PRELOAD": "", "MALLOC_MMAP_THRESHOLD_": "65536"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_the_benchmark_sets_each_front_beside_the_engine_alone(tmp_path):
    flags = "--model nano --streams 32 --input-len 4 --output-len 5 --json"
    assert main(["bench", "serve", *flags.split(), str(tmp_path / "out.json")]) == 0
    cases = json.loads((tmp_path / "out.json").read_text())["cases"]
    values = {case["name"].removeprefix("nano, 32 streams, "): case["value"] for case in cases}
    for front in ("gRPC, VllmEngine", "gRPC, dsv4.v1", "HTTP"):
        share = values[f"{front}: throughput"] / values["in process: throughput"]
        assert values[front] == pytest.approx(100 * share)
        first, each = values[f"{front}: first token"], values[f"{front}: each token"]
        assert 0 < first + 4 * each <= 1e3 * 32 * 5 / values[f"{front}: throughput"]


def test_the_benchmark_refuses_an_output_that_has_no_second_token(capsys):
    assert main(["bench", "serve", "--output-len", "1"]) == 2
    assert "--output-len" in capsys.readouterr().err
