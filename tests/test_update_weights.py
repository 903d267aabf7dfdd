"""`LLM.update_weights`: a fresh load's bits, with no compiling and no stale page."""

import asyncio
import json
import shutil
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax import LLM, AsyncLLM, SamplingParams
from dsv4_jax.checkpoint.files import read_header, read_json
from dsv4_jax.checkpoint.opening import NANO_FOLDER, open_checkpoint
from dsv4_jax.checkpoint.writer import write_checkpoint
from dsv4_jax.client import Client
from dsv4_jax.tiers.stores import open_store
from scripts.soak.process import wait_until
from tests.engine.engines import WHOLE
from tests.engine.support import (
    GOLDENS,
    assert_same_outputs,
    compilations,
    fresh_llm,
    generate,
    hitting,
    metric,
    prompt,
    worker,
)
from tests.goldens import tensors_of
from tests.serving.callers import post
from tests.serving.scripted import scripted_server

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


def test_across_an_update_in_mid_request_each_token_has_the_bits_of_the_version_it_names(llm):
    versions = {"new": {SINKS: NEW_SINKS}, "default": GOLDENS / "mtp"}
    params = SamplingParams(n=2, seed=1, max_tokens=12, ignore_eos=True, logprobs=0)
    step, asked_to_pause = llm.engine.step, threading.Event()

    def step_until_halfway():
        if metric(llm, "vllm:generation_tokens") >= 12:
            asked_to_pause.wait()
        return step()

    async def run():
        async with served.generating([TOKENS], params, None, streams=False) as job:
            await asyncio.to_thread(wait_until, lambda: metric(llm, "vllm:generation_tokens") >= 12)
            pausing = asyncio.create_task(served.pause_generation("keep"))
            await asyncio.sleep(0)
            asked_to_pause.set()
            await pausing
            with pytest.raises(ValueError, match="NaN"):
                await served.update_weights({SINKS: NEW_SINKS * np.nan}, "refused")
            await served.update_weights(versions["new"], "new")
            await served.resume_generation()
            return (await job.outputs())[0].outputs

    llm.engine.step = step_until_halfway
    served = AsyncLLM(llm)
    choices = asyncio.run(run())
    served.shutdown()
    assert [span.version for span in choices[0].weight_versions] == ["default", "new"]
    for version, weights in versions.items():
        llm.update_weights(weights, version)
        scores = llm.score(TOKENS, [choice.token_ids for choice in choices], use_tqdm=False)
        for choice, score in zip(choices, scores, strict=True):
            sampled = [
                at[token].logprob
                for token, at in zip(choice.token_ids, choice.logprobs, strict=True)
            ]
            for span in choice.weight_versions:
                part = slice(span.start, span.end)
                is_equal = sampled[part] == score.logprobs[part].tolist()
                assert is_equal == (span.version == score.weight_version)


def test_a_server_that_has_slept_takes_streamed_tensors_as_the_library_does(llm):
    params = SamplingParams(seed=1, max_tokens=4, logprobs=0)
    with scripted_server(llm, enable_admin=True) as server, Client(server.target) as client:
        old = client.generate(TOKENS, params)
        assert post(server, "/sleep?level=2") == {"status": "sleeping", "level": 2}
        assert post(server, "/wake_up?tags=weights&tags=kv_cache")["status"] == "sleeping"
        with pytest.raises(ValueError, match="NaN"):
            client.update_weights({SINKS: NEW_SINKS * np.nan})
        client.update_weights(tensors_of(GOLDENS / "mtp") | {SINKS: NEW_SINKS})
        assert post(server, "/wake_up")["status"] == "awake"
        new = client.generate(TOKENS, params)
        post(server, "/update_weights", checkpoint=str(GOLDENS / "mtp"))
        assert client.generate(TOKENS, params).outputs == old.outputs != new.outputs
    server.service.llm.shutdown()
    llm.update_weights({SINKS: NEW_SINKS})
    assert generate(llm, [TOKENS], params)[0].outputs == new.outputs
