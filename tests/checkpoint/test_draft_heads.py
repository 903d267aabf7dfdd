"""A draft head is read only when it is used, from any source."""

import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax import LLM
from dsv4_jax.checkpoint import files
from dsv4_jax.checkpoint.converted.conversion import convert
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.checkpoint.update import stage_update
from dsv4_jax.config.settings import Settings
from dsv4_jax.config.speculation import Speculation
from dsv4_jax.runtime.startup import open_model
from tests.checkpoint.compare import bits, differing
from tests.engine.support import GOLDENS

WITHOUT_HEAD = GOLDENS.parents[1] / "checkpoint" / "saved_by_transformers"


def with_head(model, method, **options):
    return open_checkpoint(model, speculation=Speculation(method, None), **options)


@pytest.mark.parametrize("method", ["mtp", "dspark"])
def test_a_head_is_read_only_when_used_and_survives_conversion(method, monkeypatch, tmp_path):
    read, read_into = set(), files.StoredTensor.read_into
    monkeypatch.setattr(
        files.StoredTensor, "read_into", lambda x, *to: read.add(x.name) or read_into(x, *to)
    )
    plain = open_checkpoint(GOLDENS / method).load(jnp.bfloat16)
    assert not any(name.startswith("mtp.") for name in read)
    loaded = with_head(GOLDENS / method, method).load(jnp.bfloat16)
    assert read >= {tensor.name for tensor in open_checkpoint(GOLDENS / method).draft_tensors()}
    assert not differing(bits(loaded.replace(draft=None)), bits(plain))
    convert(open_checkpoint(GOLDENS / method), tmp_path)
    assert not differing(bits(with_head(tmp_path, method).load(jnp.bfloat16)), bits(loaded))


def test_a_head_is_updated_by_name_or_with_its_checkpoint():
    checkpoint, sinks = with_head(GOLDENS / "dspark", "dspark"), np.arange(4, dtype=np.float32)

    def updated(source, params):
        return stage_update(source, checkpoint.config, params, jnp.bfloat16)(params)

    params = updated({"mtp.1.attn.attn_sink": sinks}, checkpoint.load(jnp.bfloat16))
    np.testing.assert_array_equal(params.draft.blocks.attention.sinks[1], sinks)
    assert not differing(bits(updated(checkpoint, params)), bits(checkpoint.load(jnp.bfloat16)))


def test_a_dummy_head_leaves_the_backbone_as_it_was():
    options = {"load_format": "dummy", "hf_overrides": {"num_hidden_layers": 1}}
    plain = open_checkpoint("nano", **options).load(jnp.bfloat16)
    headed = with_head("nano", "mtp", **options).load(jnp.bfloat16)
    assert not differing(bits(headed.replace(draft=None)), bits(plain))


@pytest.mark.parametrize(
    ("model", "config", "cause"),
    [
        ("nano", "mtp", "must be a dict"),
        ("nano", {}, "method must be mtp or dspark"),
        ("nano", {"method": "mtp", "model": "x"}, "not 'model'"),
        ("nano", {"method": "mtp", "num_speculative_tokens": 0}, "at least 1"),
        ("nano", {"method": "dspark"}, 'Try "mtp"'),
        (GOLDENS / "dspark", {"method": "mtp"}, "has a DSpark head"),
        (WITHOUT_HEAD, {"method": "mtp"}, "with that draft head"),
    ],
)
def test_what_cannot_be_drafted_is_refused(model, config, cause):
    with pytest.raises(ValueError, match=cause):
        LLM(model, speculative_config=config)


@pytest.mark.parametrize(
    ("model", "method", "asked", "most"),
    [("nano", "mtp", 5, 4), (GOLDENS / "dspark", "dspark", 6, 5)],
)
def test_more_drafts_than_a_head_can_make_are_lowered_aloud(model, method, asked, most, caplog):
    config = {"method": method, "num_speculative_tokens": asked}
    assert open_model(Settings(model=model, speculative_config=config)).config.drafts == most
    assert f"at most {most} tokens, not {asked}" in caplog.text
