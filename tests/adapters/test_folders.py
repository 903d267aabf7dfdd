"""Adapters on the host: their folders, their refusals, and their turns at the slots."""

import json

import jax
import numpy as np
import pytest

from dsv4_jax import LoRARequest
from dsv4_jax.checkpoint.adapters.adapter import new_adapter
from dsv4_jax.checkpoint.adapters.peft import CONFIG_FILE, TENSORS_FILE, read_adapter, write_adapter
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.checkpoint.writer import write_safetensors
from dsv4_jax.config.lora import AdapterRoom
from dsv4_jax.engine.adapters import AdapterLibrary
from dsv4_jax.scheduler.adapters import AdapterQueue
from dsv4_jax.scheduler.sequence import Sequence
from tests.adapters.support import random_adapter
from tests.goldens import golden_folder, tensors_of

CONFIG = open_checkpoint(golden_folder("mtp")).config
MODULE = "model.layers.1.self_attn.q_b_proj"
A, B = (f"base_model.model.{MODULE}.lora_{letter}.weight" for letter in "AB")


@pytest.fixture
def folder(tmp_path):
    write_adapter(random_adapter(CONFIG, 0, targets=["q_b_proj"]), tmp_path)
    return tmp_path


def assert_refused(folder, cause):
    with pytest.raises(ValueError, match=f"The adapter 'mine' cannot be loaded.*{cause}"):
        AdapterLibrary(CONFIG, AdapterRoom(1, 8)).get(LoRARequest("mine", 1, folder))


def test_an_adapter_that_the_host_has_no_room_for_is_refused(folder, monkeypatch):
    monkeypatch.setattr("dsv4_jax.engine.adapters.available_host_bytes", lambda: 1000)
    assert_refused(folder, "of host memory")


def test_a_folder_keeps_each_module_s_rank_and_alpha(tmp_path):
    usual = random_adapter(CONFIG, 0, use_rslora=True)
    other = random_adapter(CONFIG, 1, r=9, targets=[MODULE])
    alphas = tuple((dict(usual.alphas) | {MODULE: 1.5}).items())
    adapter = usual.replace(factors=usual.factors | other.factors, alphas=alphas)
    write_adapter(adapter, tmp_path)
    found = read_adapter(CONFIG, tmp_path)
    jax.tree.map(np.testing.assert_array_equal, found, adapter)
    assert found.scales == dict.fromkeys(usual.factors, 3.0) | {MODULE: 0.5}
    with pytest.raises(ValueError, match="not an empty folder"):
        write_adapter(adapter, tmp_path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"bias": "lora_only"}, "sets bias"),
        ({"lora_bias": True}, "lora_bias"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa_niter_4"}, "unchanged base weights"),
        ({"peft_type": "IA3"}, "only LORA"),
        ({"r": 8}, "has rank 4, but adapter_config.json says 8"),
        ({"lora_alpha": "big"}, "lora_alpha must be a number"),
        ({"lora_alpha": 1e300}, "NaN or infinity"),
        ({"alpha_pattern": {"(": 1}}, "bad regular expression"),
        ({"rank_pattern": [1]}, "rank_pattern must be"),
    ],
)
def test_a_bad_config_is_refused_by_name(folder, options, cause):
    file = folder / CONFIG_FILE
    file.write_text(json.dumps(json.loads(file.read_text()) | options))
    assert_refused(folder, cause)


def moved(module):
    return lambda t: t | {name.replace(MODULE, module): t[name] for name in (A, B)}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (moved("lm_head"), "lm_head cannot be adapted"),
        (moved("model.layers.1.mlp.experts.0.up_proj"), "experts.0.up_proj cannot be adapted"),
        (moved("model.layers.2.self_attn.compressor.kv_proj"), "kv_proj cannot be adapted"),
        (moved("model.layers.99.self_attn.q_b_proj"), "99.self_attn.q_b_proj cannot be adapted"),
        (lambda t: t | {"lm_head.weight": t[A]}, "lm_head.weight cannot be adapted"),
        (lambda t: {name: x for name, x in t.items() if name != B}, "has no lora_B"),
        (lambda t: t | {B: t[B][1:]}, "made for another model"),
        (lambda t: t | {A: t[A][0]}, "made for another model"),
        (lambda t: t | {A: t[A].astype(np.int32)}, "is I32"),
        (lambda t: t | {A: t[A] * np.nan}, "NaN or infinity"),
        (lambda t: t | {A: np.tile(t[A], (3, 1)), B: np.tile(t[B], 3)}, "max_lora_rank is 8"),
        (lambda t: {}, "changes no module"),
    ],
)
def test_bad_tensors_are_refused_by_name(folder, change, cause):
    write_safetensors(folder / TENSORS_FILE, change(tensors_of(folder)))
    assert_refused(folder, cause)


@pytest.mark.parametrize("name", [CONFIG_FILE, TENSORS_FILE])
def test_a_file_that_is_cut_short_or_missing_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-9])
    assert_refused(folder, name)
    (folder / name).unlink()
    assert_refused(folder, f"has no {name}")


def test_a_new_adapter_s_targets_must_exist():
    with pytest.raises(ValueError, match=r"q_proj cannot be adapted.*self_attn\.q_a_proj"):
        new_adapter(CONFIG, 8, 8, ["q_proj"], False, 0)


def test_a_busy_adapter_cannot_keep_a_slot_from_one_that_waits():
    queue = AdapterQueue(slots=1)
    first, second, other, late, leaving = sequences = [
        Sequence([], [], 0, 1, range(0), adapter=name) for name in (b"a", b"a", b"b", b"a", b"c")
    ]
    for sequence in sequences:
        queue.add(sequence)
    assert queue.remove(leaving)
    for ending, starting in [
        (None, [first, second]),
        (first, []),
        (second, [other]),
        (other, [late]),
    ]:
        assert not (ending and queue.remove(ending))
        assert [*queue.take_ready()] == starting
