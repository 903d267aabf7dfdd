"""generation_config.json: its end tokens, and its defaults for sampling."""

import json
import shutil
from pathlib import Path

import pytest

from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.opening import NANO_FOLDER
from dsv4_jax.config.settings import Settings
from dsv4_jax.runtime.startup import open_model
from dsv4_jax.text.tokenizer import Tokenizer

FILE = "generation_config.json"
VALUES = {"eos_token_id": [7, 1], "top_k": 1, "max_new_tokens": 9, "top_p": None, "do_sample": True}
CONVERTED = Path(__file__).parent / "version1" / "converted"


def opened(folder, values=VALUES, encoding="utf-8", **keywords):
    if not (folder / "config.json").exists():
        shutil.copy(NANO_FOLDER / "config.json", folder)
    (folder / FILE).write_text(json.dumps(values), encoding)
    return open_model(Settings(model=folder, **keywords))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_end_tokens_join_those_of_the_config_and_sampling_values_become_defaults(
    tmp_path, encoding
):
    checkpoint = opened(tmp_path, encoding=encoding)
    assert checkpoint.config.eos_token_ids == (1, 7)
    assert checkpoint.default_sampling == {"top_k": 1, "max_tokens": 9}


@pytest.mark.parametrize("eos_token", ["</think>", {"content": "</think>"}])
def test_the_tokenizers_end_token_counts_too(tmp_path, eos_token):
    tokenizer = Tokenizer(shutil.copy(NANO_FOLDER / "tokenizer.json", tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": eos_token}))
    checkpoint = opened(tmp_path, {})
    assert checkpoint.config.eos_token_ids == (1, tokenizer.token_id("</think>"))


def test_a_model_without_the_file_has_no_defaults():
    for settings in Settings(), Settings(model="deepseek-v4-flash", load_format="dummy"):
        checkpoint = open_model(settings)
        assert (checkpoint.config.eos_token_ids, checkpoint.default_sampling) == ((1,), {})


def test_a_converted_folder_of_the_first_version_reads_the_file(tmp_path):
    shutil.copytree(CONVERTED, tmp_path, dirs_exist_ok=True)
    checkpoint = opened(tmp_path, {"eos_token_id": 7, "top_k": 20.0})
    assert checkpoint.manifest
    assert checkpoint.config.eos_token_ids[-1] == 7
    assert repr(checkpoint.default_sampling) == "{'top_k': 20}"


def test_vllm_drops_the_sampling_values_but_keeps_the_end_tokens(tmp_path):
    checkpoint = opened(tmp_path, generation_config="vllm")
    assert (checkpoint.config.eos_token_ids, checkpoint.default_sampling) == ((1, 7), {})


def test_another_folder_replaces_the_file_and_overrides_come_last(tmp_path):
    (other := tmp_path / "other").mkdir()
    (other / FILE).write_text('{"eos_token_id": [8, 999999999], "min_p": 0.1, "top_p": 0.5}')
    overrides = {"top_p": 0.9}
    checkpoint = opened(tmp_path, generation_config=other, override_generation_config=overrides)
    assert checkpoint.config.eos_token_ids == (1, 8)
    assert checkpoint.default_sampling == {"top_p": 0.9, "min_p": 0.1}


@pytest.mark.parametrize(
    ("values", "keywords", "message"),
    [
        ({"eos_token_id": "</s>"}, {}, f'{FILE}: "eos_token_id" is'),
        ({"top_p": 2}, {}, f"{FILE}: top_p must be"),
        ([], {}, f"{FILE} is not a JSON object"),
        ({}, {"generation_config": "absent"}, 'expected "auto", "vllm" or a folder'),
        ({}, {"override_generation_config": {"top_p": 2}}, "^override_generation_config: top_p"),
        ({}, {"override_generation_config": {"beams": 2}}, "'beams', which has no effect"),
    ],
)
def test_a_bad_value_is_named(tmp_path, values, keywords, message):
    with pytest.raises(CheckpointError, match=message):
        opened(tmp_path, values, **keywords)
