"""V4.1's tables on the host, from every source."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tokenizers
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e8m0fnu

from dsv4_jax.checkpoint import hub
from dsv4_jax.checkpoint.converted.conversion import convert
from dsv4_jax.checkpoint.converted.manifest import ENGRAM_FILE
from dsv4_jax.checkpoint.engram import TOKEN_MAP, EngramTables, find_token_map
from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.files import INDEX_FILE, StoredTensor, read_index
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.checkpoint.update import stage_tables, stage_update
from dsv4_jax.checkpoint.writer import write_checkpoint
from dsv4_jax.config.speculation import Speculation
from dsv4_jax.families.tensors.deepseek_names import table_tensors
from tests.checkpoint.compare import bits, differing, tensors_in

V41 = Path(__file__).parents[1] / "goldens" / "v41"
CHECKPOINT, TENSORS, EXPECTED = open_checkpoint(V41), tensors_in(V41), np.load(V41 / "expected.npz")
GRAMS = np.stack([np.r_[[-1] * n, EXPECTED["token_ids"]][:401] for n in range(4)], 1).astype("i4")
CODES, SCALES = "layers.3.engram.embed.weight", "layers.3.engram.embed.scale"
ROLLED = {name: np.roll(TENSORS[name], 1, axis=0) for name in (CODES, SCALES)}


@pytest.fixture(scope="module")
def tables():
    return CHECKPOINT.engram_tables()


def expected_rows(tensors=TENSORS):
    def of_layer(index, layer):
        parts = [
            tensors[f"layers.{layer}.engram.embed.{x}"].view("u1") for x in ("weight", "scale")
        ]
        table = np.pad(np.hstack(parts), [(0, 0), (0, 3)]).view("<u4")
        return table[EXPECTED["engram_hash_ids"][:, index]]

    return np.stack([of_layer(0, 1), of_layer(1, 3)], axis=1)


def without_tokenizer(folder, changes=(), **options):
    kept = {name: x for name, x in (TENSORS | dict(changes)).items() if x is not None}
    write_checkpoint(folder, CHECKPOINT.config_json, kept)
    return open_checkpoint(folder, **options)


def test_the_addresses_are_the_references(tables):
    np.testing.assert_array_equal(tables.token_map, EXPECTED["engram_token_map"])
    np.testing.assert_array_equal(tables.addresses.primes, EXPECTED["engram_primes"])
    np.testing.assert_array_equal(tables.addresses.multipliers, EXPECTED["engram_multipliers"])
    np.testing.assert_array_equal(tables.addresses.of(GRAMS), EXPECTED["engram_hash_ids"])


@pytest.mark.parametrize("count", [0, 1, 401, 1500])
def test_a_row_is_its_codes_and_then_its_scales(tables, count):
    tokens = np.arange(count) % 401
    np.testing.assert_array_equal(tables.rows(GRAMS[tokens]), expected_rows()[tokens], strict=True)


def test_tokens_share_an_id_by_the_librarys_unicode(tmp_path):
    sigmas = [["\u03a9\u03a3", "\u03c9\u03c3"], ["\u03c9\u03c2"]]  # `str.lower` makes a final one
    spaces = [[" ", "\n\t"], ["\x1c"], ["\x1ce"]]  # `str.strip` takes the separator for one
    alike = [["é", " E", "\uff45\n"], *sigmas, *spaces, ["\u0301"]]
    vocabulary = {text: token for token, text in enumerate(x for each in alike for x in each)}
    tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [])).save(
        str(tmp_path / "tokenizer.json")
    )
    engram = replace(CHECKPOINT.config.engram, compressed_vocab_size=len(alike))
    token_map = find_token_map(replace(CHECKPOINT.config, engram=engram), tmp_path, None, None)
    assert token_map.tolist() == [0, 0, 0, 1, 1, 2, 3, 3, 4, 5, 6] + [0] * (512 - 11)


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files")
def test_tables_of_the_released_size_are_mapped_and_not_read(tmp_path):
    config = open_checkpoint("deepseek-v4.1-flash", load_format="dummy").config
    file, arrays, end = tmp_path / "sparse", {TOKEN_MAP: np.arange(config.vocab_size) % 99092}, 0
    with file.open("wb") as stream:
        for name, tensor in table_tensors(config).items():
            stream.truncate(end + tensor.nbytes)
            arrays[name] = StoredTensor(tensor.dtype, tensor.shape, name, file, end).mapped()
            end += tensor.nbytes
        tables, grams = EngramTables(config, arrays), np.array([[5, 6, 7, -1]])
        assert tables.addresses.table_rows == [384_006_168, 384_016_682]
        hashed = 5 * 76632096046245 ^ 6 * 4839876093313 ^ 7 * 35959672319349 ^ 2 * 73987337458391
        stream.seek(256 * (384_006_168 - 16_000_463 + hashed % 16_000_463))  # layer 1's last column
        stream.write(b"\1\0\0\0")
    file.unlink()
    rows = tables.rows(grams)
    assert rows.shape == (1, 2, 24, 66)
    assert np.argwhere(rows).tolist() == [[0, 0, 23, 0]]


def test_the_tokenizer_setting_stands_in_for_a_missing_file(tmp_path, tables):
    bare = without_tokenizer(tmp_path)
    with pytest.raises(CheckpointError, match=r"tokenizer\.json is missing, and Engram needs it"):
        bare.engram_tables()
    for name in (V41, V41 / "tokenizer.json"):
        assert bare.engram_tables(str(name)).digest() == tables.digest()
    other = str(V41.with_name("glm"))
    assert CHECKPOINT.engram_tables(other).digest() == tables.digest()
    with pytest.raises(CheckpointError, match=r"glm.*engram_compressed_vocab_size is 302"):
        bare.engram_tables(other)


@pytest.mark.parametrize(
    ("changes", "overrides", "cause"),
    [
        ({SCALES: None}, {}, f"{SCALES} is missing"),
        ({CODES: TENSORS[CODES][:-1]}, {}, rf"{CODES} has shape \[1551, 32\]"),
        ({CODES: TENSORS[CODES].astype(bfloat16)}, {}, f"{CODES} has dtype BF16"),
        ({}, {"engram_vocab_size": 300}, "embed.weight has 1,362 rows, but engram_vocab_size"),
    ],
)
def test_a_bad_table_is_named(tmp_path, changes, overrides, cause):
    with pytest.raises(CheckpointError, match=cause):
        without_tokenizer(tmp_path, changes, hf_overrides=overrides).engram_tables(str(V41))


def test_the_digest_covers_every_array(tables):
    digests = {tables.digest()}
    for name, array in tables.arrays.items():
        changed = array.copy()
        changed.view(np.uint8)[-1:, ...].flat[0] ^= 1
        digests.add(EngramTables(tables.config, {**tables.arrays, name: changed}).digest())
    assert len(digests) == 6


def test_dummy_tables_are_small_and_hold_values_of_unit_spread():
    def dummy(model, seed=0):
        return open_checkpoint(model, load_format="dummy", seed=seed).engram_tables()

    tables = dummy("deepseek-v4.1-flash")
    assert sum({id(x): x.nbytes for x in tables.arrays.values()}.values()) < 256e6
    rows = tables.rows(GRAMS).view(np.uint8)
    codes, scales = rows[..., :256].view(float8_e4m3fn), rows[..., 256:].view(float8_e8m0fnu)
    assert 0.7 < (codes.astype("f4") * scales.astype("f4").repeat(32, -1)).std() < 1.42
    assert dummy(V41).digest() == dummy(V41).digest() != dummy(V41, 1).digest()


def test_a_converted_folder_keeps_the_tables_and_their_map(tmp_path, tables):
    convert(CHECKPOINT, tmp_path, tokenizer=V41.with_name("glm") / "tokenizer.json")
    drafting = {"speculation": Speculation("dspark", None)}
    restored, source = (open_checkpoint(folder, **drafting) for folder in (tmp_path, V41))
    params = source.load(jnp.bfloat16)
    assert not differing(bits(restored.load(jnp.bfloat16)), bits(params))
    assert restored.engram_tables().digest() == tables.digest()
    np.testing.assert_array_equal(restored.engram_tables().rows(GRAMS), expected_rows())
    with pytest.raises(CheckpointError, match="engram has least_prime 200, but"):
        open_checkpoint(tmp_path, hf_overrides={"engram_vocab_size": 100})
    (tmp_path / ENGRAM_FILE).write_bytes((tmp_path / ENGRAM_FILE).read_bytes()[:-1] + b"\xff")
    with pytest.raises(CheckpointError, match=f"{ENGRAM_FILE} is damaged"):
        restored.engram_tables()


def test_the_hub_is_asked_for_the_tokenizer_and_the_tables_own_shards(
    tmp_path, monkeypatch, tables
):
    def download(repo, names, revision=None):
        for name in (name for name in names if (V41 / name).exists()):
            shutil.copyfile(V41 / name, tmp_path / name)
        return tmp_path

    monkeypatch.setattr(hub, "download", download)
    assert open_checkpoint("example/v41").engram_tables().digest() == tables.digest()
    shards = read_index(V41 / INDEX_FILE)
    needed = {shards[name] for name in table_tensors(tables.config)}
    assert {file.name for file in tmp_path.glob("*.safetensors")} == needed < set(shards.values())


def test_a_cut_model_has_the_first_tables(tmp_path):
    cut = open_checkpoint(V41, hf_overrides={"text_config": {"num_hidden_layers": 2}})
    assert "engram.wkv" in cut.storages(jnp.bfloat16)
    np.testing.assert_array_equal(cut.engram_tables().rows(GRAMS), expected_rows()[:, :1])


def test_an_update_gives_new_tables_and_leaves_the_old(tmp_path, tables):
    config, given = CHECKPOINT.config, jax.tree.map(np.copy, ROLLED)
    sources = given, without_tokenizer(tmp_path / "step", ROLLED)
    staged = [stage_tables(source, config, tables) for source in sources]
    given[CODES][:] = 0
    shutil.rmtree(tmp_path / "step")
    for new in staged:
        np.testing.assert_array_equal(new.rows(GRAMS), expected_rows(TENSORS | ROLLED))
    np.testing.assert_array_equal(tables.rows(GRAMS), expected_rows())
    assert stage_tables({"norm.weight": TENSORS["norm.weight"]}, config, tables) is tables
    with pytest.raises(CheckpointError, match=f"{SCALES} is missing; quantised values and scales"):
        stage_tables({CODES: ROLLED[CODES]}, config, tables)


def test_tables_may_come_among_other_named_tensors():
    params, gains = CHECKPOINT.load(jnp.bfloat16), np.full((4, 128), 2, np.float32)
    source = ROLLED | {"layers.3.engram.k_weight": gains}
    params = stage_update(source, CHECKPOINT.config, params, jnp.bfloat16)(params)
    kept = TENSORS["layers.3.engram.q_weight"].astype(np.float32)
    np.testing.assert_array_equal(params.recall.gains[1], np.concatenate([kept, gains]))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_token_map_is_the_same_however_the_tokenizer_was_saved(tmp_path, tables, encoding):
    (tmp_path / "tokenizer.json").write_text((V41 / "tokenizer.json").read_text("utf-8"), encoding)
    token_map = find_token_map(CHECKPOINT.config, tmp_path, None, None)
    np.testing.assert_array_equal(token_map, tables.token_map)
