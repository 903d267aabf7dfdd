"""`LLM.update_weights`: a fresh load's bits, with no compiling and no stale page."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax import LLM
from dsv4_jax.checkpoint.files import read_header, read_json
from dsv4_jax.checkpoint.opening import NANO_FOLDER, open_checkpoint
from dsv4_jax.checkpoint.writer import write_checkpoint
from dsv4_jax.tiers.stores import open_store
from tests.engine.engines import WHOLE
from tests.engine.support import (
    GOLDENS,
    assert_same_outputs,
    compilations,
    fresh_llm,
    generate,
    hitting,
    prompt,
    worker,
)

SINKS, TOKENS = "layers.0.attn.attn_sink", prompt(130)
NEW_SINKS = np.array([3, -1, 2, 5], np.float32)


@pytest.fixture(scope="module")
def changed(tmp_path_factory):
    """The golden checkpoint, with other sinks in its first layer."""
    folder, source = tmp_path_factory.mktemp("changed"), GOLDENS / "mtp"
    stored = (tensor for file in source.glob("*.safetensors") for tensor in read_header(file))
    tensors = {tensor.name: tensor.read() for tensor in stored} | {SINKS: NEW_SINKS}
    write_checkpoint(folder, read_json(source / "config.json"), tensors.items())
    return folder


@pytest.fixture
def llm():
    """With weights of its own, since an update consumes the old ones."""
    return fresh_llm(
        dtype="auto",
        step_tokens=WHOLE,
        edit_params=lambda params: jax.tree.map(jnp.copy, params),
        stores=[open_store("host:1GiB", 1)],
    )


def ask(llm):
    return generate(llm, [TOKENS], hitting())[0]


@pytest.mark.parametrize("by_name", [False, True])
def test_an_update_equals_a_fresh_load(llm, changed, by_name):
    old, _ = ask(llm), ask(llm)
    llm.update_weights({SINKS: NEW_SINKS} if by_name else changed)
    with compilations() as compiled:
        new, again = ask(llm), ask(llm)
    assert compiled == []
    assert (new.num_cached_tokens, again.num_cached_tokens) == (0, 128)
    loaded = open_checkpoint(changed).load(jnp.bfloat16)
    fresh = ask(fresh_llm(dtype="auto", step_tokens=WHOLE, edit_params=lambda _: loaded))
    assert_same_outputs(new, fresh)
    assert_same_outputs(again, fresh)
    assert new.outputs[0].cumulative_logprob != old.outputs[0].cumulative_logprob

    llm.update_weights(GOLDENS / "mtp")  # whose pages the tier still holds
    back = ask(llm)
    assert back.num_cached_tokens == 128
    assert_same_outputs(back, old)


@pytest.mark.parametrize(
    "bad",
    [
        {SINKS: NEW_SINKS, "norm.weight": np.ones(3, np.float32)},
        {"no.such": NEW_SINKS},
        "nano",
        5,
        {SINKS: NEW_SINKS * np.nan},
    ],
    ids=["misshapen", "unknown", "another model", "neither", "NaN"],
)
def test_after_a_failed_update_the_old_weights_and_their_cache_serve(llm, bad):
    old = ask(llm)
    with pytest.raises(ValueError):  # noqa: PT011  (the messages are tested with the checkpoints)
        llm.update_weights(bad)
    after = ask(llm)
    assert after.num_cached_tokens == 128
    assert_same_outputs(after, old)


def test_a_checkpoint_with_another_tokenizer_is_refused_even_in_the_loaded_folder(tmp_path):
    folder = shutil.copytree(NANO_FOLDER, tmp_path / "model")
    llm = LLM(folder, hf_overrides={"num_hidden_layers": 1}, num_gpu_blocks_override=2)
    content = read_json(file := folder / "tokenizer.json")
    file.write_text(json.dumps(content, indent=1), "utf-8")  # as if it were saved again
    (folder / "generation_config.json").write_text('{"eos_token_id": [1, 7]}')
    llm.update_weights(folder)
    assert llm.engine.config.eos_token_ids == (1,)

    vocab = content["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    file.write_text(json.dumps(content))
    old = worker(llm).params
    with pytest.raises(ValueError, match="has another tokenizer"):
        llm.update_weights(folder)
    assert worker(llm).params is old
    assert not any(array.is_deleted() for array in jax.tree.leaves(old))


def test_weights_do_not_change_under_an_open_stream(llm):
    stream = llm.stream([5], hitting())
    next(stream)
    with pytest.raises(ValueError, match="open streams"):
        llm.update_weights({SINKS: NEW_SINKS})
    assert list(stream)[-1].outputs[0].finish_reason == "length"
