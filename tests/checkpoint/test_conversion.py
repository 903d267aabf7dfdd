"""A converted folder loads as its source does, or says why it cannot."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.checkpoint import hub
from dsv4_jax.checkpoint.converted import conversion
from dsv4_jax.checkpoint.converted.conversion import convert
from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.files import MANIFEST_FILE
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.checkpoint.writer import write_checkpoint
from tests.checkpoint.compare import bits, differing, fingerprint, tensors_in

VERSION1 = Path(__file__).with_name("version1")
SOURCE, CONVERTED = VERSION1 / "source", VERSION1 / "converted"
GOLDENS = Path(__file__).parents[1] / "goldens" / "deepseek-v4"
DATA = max(CONVERTED.rglob("d/*"), key=lambda file: file.stat().st_size).relative_to(CONVERTED)


def drafts(checkpoint):
    return bits({tensor.name: tensor.read() for tensor in checkpoint.draft_tensors()})


def assert_same_model(folder, source):
    converted = open_checkpoint(folder)
    assert converted.config == source.config
    assert not differing(drafts(converted), drafts(source))
    for dtype in (jnp.bfloat16, jnp.float32):
        assert not differing(bits(converted.load(dtype)), bits(source.load(dtype)))


def refusal(folder, **options):
    with pytest.raises(CheckpointError) as error:
        open_checkpoint(folder, **options).load(jnp.float32)
    return str(error.value)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(CONVERTED, tmp_path / "copy")


def test_a_folder_of_version_1_still_opens():
    assert_same_model(CONVERTED, open_checkpoint(SOURCE))
    restored, loaded = (open_checkpoint(each).load(jnp.bfloat16) for each in (CONVERTED, SOURCE))
    assert fingerprint(restored) == fingerprint(loaded)
    assert all(x.committed and x.devices() == {jax.devices()[0]} for x in jax.tree.leaves(restored))


def test_a_folder_of_version_2_still_opens(folder):
    """It differs from version 1 only in what else it may hold."""
    manifest = json.loads((folder / MANIFEST_FILE).read_text())
    (folder / MANIFEST_FILE).write_text(json.dumps(manifest | {"format_version": 2}))
    assert_same_model(folder, open_checkpoint(SOURCE))


def test_an_old_folder_converts_to_the_present_version(tmp_path):
    convert(open_checkpoint(CONVERTED), tmp_path)
    assert_same_model(tmp_path, open_checkpoint(SOURCE))
    new, old = (json.loads((each / MANIFEST_FILE).read_text()) for each in (tmp_path, CONVERTED))
    assert (new["format_version"], new["parameters"]) == (3, old["parameters"])


def test_a_release_converts_with_its_draft_heads(tmp_path):
    convert(open_checkpoint(GOLDENS / "dspark"), tmp_path)
    assert_same_model(tmp_path, open_checkpoint(GOLDENS / "dspark"))
    released = {n: x for n, x in tensors_in(GOLDENS / "dspark").items() if n.startswith("mtp.")}
    assert released
    assert not differing(drafts(open_checkpoint(tmp_path)), bits(released))


def test_wide_weights_serve_both_dtypes(tmp_path):
    rng, tensors = np.random.default_rng(0), tensors_in(SOURCE)
    for name in [name for name in tensors if name.endswith(".weight")]:
        rows, *rest = tensors[name].shape
        shape = rows, *(size * (2 if tensors[name].dtype == np.int8 else 1) for size in rest)
        tensors[name] = rng.normal(0, 1, shape)
        tensors[name].flat[0] = 1 + 2**-8 + 2**-40  # which rounds up only if it is rounded once
        tensors.pop(name.removesuffix("weight") + "scale", None)
    write_checkpoint(tmp_path / "source", open_checkpoint(SOURCE).config_json, tensors)
    convert(open_checkpoint(tmp_path / "source"), tmp_path / "converted")
    assert_same_model(tmp_path / "converted", open_checkpoint(tmp_path / "source"))


def test_overrides_are_stored(tmp_path):
    source = open_checkpoint(SOURCE, hf_overrides={"num_hidden_layers": 2, "index_topk": 7})
    convert(source, tmp_path)
    assert_same_model(tmp_path, source)


def test_overrides_that_keep_the_shapes_apply():
    checkpoint = open_checkpoint(CONVERTED, hf_overrides={"max_position_embeddings": 99})
    assert checkpoint.config.max_positions == 99
    assert len(checkpoint.load(jnp.float32).attention.sinks) == 3


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"n_routed_experts": 3}, "ffn.gate.weight has shape [3, 2, 32], but"),
        ({"num_hidden_layers": 2}, "call for [2, 24, 128]"),
        ({"compress_ratios": [4, 0, 128]}, "ratio4.compressor.wkv_wgate has layers [1], but"),
        ({"compress_ratios": [0, 4, 0]}, "ratio128.compressor.wkv_wgate has shape [1, 32, 32]"),
    ],
)
def test_overrides_that_do_not_fit_are_refused(overrides, cause):
    message = refusal(CONVERTED, hf_overrides=overrides)
    assert message.startswith(str(CONVERTED / MANIFEST_FILE))
    assert cause in message


def flip(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


def swap(old, new):
    return lambda content: content.replace(old, new, 1)


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        (DATA, lambda content: content[:-1], "is truncated"),
        (DATA, flip, "its checksum has changed"),
        (DATA, lambda content: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("params/_METADATA", lambda content: content + b"x", "is damaged"),
        ("draft.safetensors", flip, "its checksum has changed"),
        (MANIFEST_FILE, lambda content: content[:-9], "not valid JSON"),
        (MANIFEST_FILE, swap(b'"format_version": 1', b'"format_version": 4'), "Upgrade dsv4-jax"),
        (MANIFEST_FILE, swap(b'"format_version"', b'"version"'), "is damaged"),
        (MANIFEST_FILE, swap(b'"FP8"', b'"FP9"'), "is damaged"),
        (MANIFEST_FILE, swap(b'"bytes"', b'"size"'), "is damaged"),
        (MANIFEST_FILE, swap(b'"params/', b'"../params/'), "is damaged"),
    ],
)
def test_a_bad_file_is_named(folder, file, damage, cause):
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    message = refusal(folder)
    assert message.startswith(str(folder / file))
    assert cause in message


def test_every_missing_file_is_named(folder):
    for file in [file for file in folder.rglob("*") if file.is_file()]:
        moved = file.rename(folder.parent / "moved")
        assert refusal(folder) == f"{file} is missing."
        moved.rename(file)


def test_orbax_failing_is_our_error(folder):
    manifest = folder / MANIFEST_FILE
    manifest.write_text(manifest.read_text().replace('"FP8"', '"BF16"', 1))
    assert refusal(folder).startswith(f"{folder / 'params'} cannot be restored")


def test_a_load_format_is_held_to():
    assert "holds neither" in refusal(CONVERTED, load_format="safetensors")
    assert f"{MANIFEST_FILE} is missing" in refusal(SOURCE, load_format="orbax")


def test_a_converted_folder_is_fetched_from_the_hub(tmp_path, monkeypatch):
    def download(repo, names, revision=None):
        for name in (name for name in names if (CONVERTED / name).exists()):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(CONVERTED / name, tmp_path / name)
        return tmp_path

    monkeypatch.setattr(hub, "download", download)
    remote = open_checkpoint("example/converted")
    assert remote.expected_storages(jnp.bfloat16) == open_checkpoint(SOURCE).storages(jnp.bfloat16)
    assert remote.files_to_fetch() == list(remote.manifest.files)
    assert_same_model("example/converted", open_checkpoint(SOURCE))
    assert remote.files_to_fetch() == open_checkpoint(CONVERTED).files_to_fetch() == []


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "notes").write_text("mine")
    for output in (tmp_path, tmp_path / "notes"):
        with pytest.raises(CheckpointError, match="exists and is not an empty folder"):
            convert(open_checkpoint(SOURCE), output)
    with pytest.raises(CheckpointError, match="cannot be written"):
        convert(open_checkpoint(SOURCE), tmp_path / "notes" / "inside")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_an_interrupted_conversion_leaves_nothing(tmp_path, monkeypatch):
    def interrupt(folder, *_):
        assert (folder / "config.json").exists()
        assert not (tmp_path / "output").exists()
        raise KeyboardInterrupt

    monkeypatch.setattr(conversion, "save_params", interrupt)
    with pytest.raises(KeyboardInterrupt):
        convert(open_checkpoint(SOURCE), tmp_path / "output")
    assert not list(tmp_path.iterdir())


def test_a_source_that_has_lost_its_draft_heads_is_refused(tmp_path):
    write_checkpoint(tmp_path, open_checkpoint(SOURCE).config_json, tensors_in(SOURCE))
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    (tmp_path / (shard := index["weight_map"]["mtp.0.norm.weight"])).unlink()
    with pytest.raises(CheckpointError, match=f"{shard} is missing"):
        convert(open_checkpoint(tmp_path), tmp_path / "output")
