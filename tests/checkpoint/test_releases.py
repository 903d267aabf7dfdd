"""What is fetched from the hub, from which commit, and what is refused before any shard is."""

import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.checkpoint import hub
from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.files import INDEX_FILE, read_json
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.checkpoint.writer import write_checkpoint
from dsv4_jax.config.settings import Settings
from dsv4_jax.runtime.startup import open_model
from tests.checkpoint.compare import bits, differing
from tests.checkpoint.test_update import GOLDENS, TENSORS, TINY

REPO = "example/model"


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Commits a folder to a stand-in for the hub, and returns the commit's own copy of it."""
    refs = {}

    def snapshot_download(repo, revision, allow_patterns):
        commit = refs[revision or "main"]
        (snapshot := tmp_path / "cache" / commit.name).mkdir(parents=True, exist_ok=True)
        for name in (name for name in allow_patterns if (commit / name).exists()):
            (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(commit / name, snapshot / name)
        return snapshot

    def publish(folder, tag="latest"):
        commit = shutil.copytree(folder, tmp_path / f"{len(refs):040x}")
        refs.update(dict.fromkeys(["main", tag, commit.name], commit))
        return commit

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    return publish


def test_every_file_comes_from_one_commit_while_the_branch_moves(publish):
    first = publish(TINY, "v1")
    (first / "generation_config.json").write_text('{"eos_token_id": 7}')
    opened_before = open_model(Settings(model=REPO))
    second = publish(GOLDENS / "mtp")
    pinned = Settings(model=REPO, revision="v1", tokenizer=REPO)
    assert pinned.tokenizer is None  # and so the checkpoint's
    expected = bits(open_checkpoint(TINY).load(jnp.bfloat16))
    for checkpoint in opened_before, open_model(pinned):
        assert (checkpoint.commit, checkpoint.config.eos_token_ids) == (first.name, (1, 7))
        assert not differing(bits(checkpoint.load(jnp.bfloat16)), expected)
    assert open_model(Settings(model=REPO)).commit == second.name
    with pytest.raises(CheckpointError, match="hub at revision v9"):
        hub.download(REPO, hub.SMALL_FILES, "v9")


def test_the_text_model_of_a_release_with_vision_loads(publish, tmp_path):
    ones = np.ones(2, np.float32)
    images = [f"image_{name}" for name in ("start", "end", "newline", "pad")]
    biases = ["layers.0.ffn.gate.bias", *(f"layers.{x}.ffn.gate.bias_vl" for x in range(3))]
    further = dict.fromkeys([*images, *biases, "vision.norm.weight", "aligner.w1.weight"], ones)
    assert not further.keys() & TENSORS.keys()
    config = read_json(TINY / "config.json") | {"vision_n_layers": 1}
    write_checkpoint(tmp_path / "vision", config, TENSORS | further)
    publish(tmp_path / "vision")
    loaded, text = (bits(open_checkpoint(x).load(jnp.bfloat16)) for x in (REPO, TINY))
    assert not differing(loaded, text)


def refusal(**keywords):
    checkpoint = open_model(Settings(model=REPO, **keywords))
    with pytest.raises(CheckpointError) as error:
        checkpoint.storages(jnp.bfloat16)
    assert not list(checkpoint.folder.rglob("*.safetensors"))
    return str(error.value)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("norm.weight", None, "tensor norm.weight is missing"),
        (None, "layers.1.attn.q_bias", "tensor layers.1.attn.q_bias is extra"),
        (None, "model.layers.0.self_attn.kv_proj.weight", "has transformers' internal name"),
        ("mtp.0.norm.weight", None, "needs a checkpoint with that draft head"),
    ],
)
def test_an_index_that_does_not_fit_is_refused_before_any_shard_is_fetched(
    publish, old, new, cause
):
    file = publish(GOLDENS / "mtp") / INDEX_FILE
    shards = read_json(file)["weight_map"]
    shards |= {new: shards["embed.weight"]} if new else {}
    shards.pop(old, None)
    file.write_text(json.dumps({"weight_map": shards}))
    assert cause in refusal(speculative_config={"method": "mtp"})


def test_so_is_a_tokenizer_that_does_not_fit_the_engram_tables(publish):
    commit = publish(GOLDENS.parent / "v41")
    shutil.copyfile(GOLDENS.parent / "glm" / "tokenizer.json", commit / "tokenizer.json")
    assert "is not the tokenizer of these Engram tables" in refusal()
