import json
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import jax.numpy as jnp
import pytest

from dsv4_jax.checkpoint.opening import NANO_FOLDER, open_checkpoint
from serving.cli import main
from tests.checkpoint.compare import bits, differing

ROOT = Path(__file__).parents[2]
TINY = str(ROOT / "tests" / "checkpoint" / "version1" / "source")


def test_nano_converts_quietly_without_an_accelerator(tmp_path):
    output = tmp_path / "new" / "nano"
    done = subprocess.run(
        [sys.executable, "-m", "serving.cli", "convert", "--verbose", output],
        cwd=ROOT,
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, f"Wrote {output}\n", "")
    assert list(output.parent.iterdir()) == [output]
    assert (output / "tokenizer.json").read_bytes() == (NANO_FOLDER / "tokenizer.json").read_bytes()
    restored, loaded = (open_checkpoint(each).load(jnp.bfloat16) for each in (output, "nano"))
    assert not differing(bits(restored), bits(loaded))


def test_every_flag_reaches_the_folder(tmp_path):
    overrides = {"num_hidden_layers": 1, "n_routed_experts": 3}
    flags = ["--output", str(tmp_path), "--model", TINY, "--tokenizer", str(NANO_FOLDER)]
    flags += ["--load-format", "dummy", "--seed", "5", "--hf-overrides", json.dumps(overrides)]
    assert main(["convert", *flags]) == 0
    assert (tmp_path / "tokenizer.json").exists()
    dummy = open_checkpoint(TINY, load_format="dummy", hf_overrides=overrides, seed=5)
    restored, made = (each.load(jnp.bfloat16) for each in (open_checkpoint(tmp_path), dummy))
    assert not differing(bits(restored), bits(made))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model", "deepseek-v4-flash"], "is a preset"),
        (["--tokenizer", "./absent.json"], "does not exist"),
        (["--seed", "-1"], "seed must be at least 0"),
    ],
)
def test_bad_input_is_one_line_and_writes_nothing(tmp_path, capsys, flags, cause):
    assert main(["convert", str(tmp_path / "output"), *flags]) == 2
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_revision_reaches_the_hub(tmp_path, monkeypatch, capsys):
    def download(model, files, revision):
        raise ValueError(f"asked for {model} at {revision}")

    monkeypatch.setattr("dsv4_jax.checkpoint.hub.download", download)
    assert main(["convert", str(tmp_path), "--model=some/model", "--revision=v2"]) == 2
    assert "asked for some/model at v2" in capsys.readouterr().err


def test_a_tokenizer_that_is_named_as_the_model_comes_from_its_revision(tmp_path, monkeypatch):
    monkeypatch.setattr("dsv4_jax.checkpoint.converted.conversion.convert", Mock())
    download = Mock(return_value=NANO_FOLDER)
    monkeypatch.setattr("dsv4_jax.checkpoint.hub.download", download)
    assert main(["convert", str(tmp_path), "--model=a/b", "--tokenizer=a/b", "--revision=v2"]) == 0
    assert [call.args[2:] for call in download.call_args_list] == [("v2",)]


@pytest.mark.parametrize("flags", [[], ["one", "--output", "two"]])
def test_the_output_is_named_exactly_once(flags):
    with pytest.raises(SystemExit, match="2"):
        main(["convert", *flags])
