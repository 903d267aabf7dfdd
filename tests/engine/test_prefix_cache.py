"""Hits on the real model, from the device and from each tier, against cold runs, bit for bit."""

import dataclasses
import functools
import random
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from dsv4_jax import LLM
from dsv4_jax.parallel.layout import Layout
from dsv4_jax.runtime import numerics
from dsv4_jax.text.prompts import Prompt
from dsv4_jax.tiers.stores import open_store
from tests.engine.engines import WHOLE
from tests.engine.support import (
    GOLDENS,
    OTHER_MODELS,
    assert_idle,
    assert_same,
    assert_same_outputs,
    compilations,
    fresh_llm,
    generate,
    hitting,
    metric,
    prompt,
    random_prompts,
    traced,
    worker,
)

EXACT = "mtp", "float32"
V4_MODELS = [
    pytest.param(EXACT, id="float32"),
    pytest.param(("mtp", "auto"), id="auto", marks=pytest.mark.slow),
]
every_model = pytest.mark.parametrize("model", [*V4_MODELS, *OTHER_MODELS])
FLOAT32_IS_KEENER = pytest.mark.exhaustive(reason="CI runs float32, where no rounding hides a bit")
PENALIZED = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "top_k": 50}
X = prompt(259)


def cold(tokens, params, model=EXACT):
    llm = fresh_llm(*model, step_tokens=WHOLE, caches_prefixes=False)
    return generate(llm, [tokens], params)[0]


@functools.cache
def cold_x(model=EXACT):
    return cold(X, hitting(), model)


def assert_hit(llm, tokens, cached, params=None):
    params = params or hitting()
    (output,) = generate(llm, [tokens], params)
    assert output.num_cached_tokens == cached
    model = Path(llm.settings.model).name, llm.settings.dtype
    usual = (tokens, params) == (X, hitting())
    assert_same_outputs(output, cold_x(model) if usual else cold(tokens, params, model))
    return output


@every_model
def test_a_hit_restores_entries_windows_and_tails(model):
    llm = fresh_llm(*model, step_tokens=WHOLE)
    assert_hit(llm, X, 0)
    generate(llm, [prompt(131, 1)], hitting())  # takes over the slot and its tails
    assert_hit(llm, X, 256)
    assert_hit(llm, X[:257], 256)
    assert_hit(llm, X[:128] + prompt(9, 2), 128, hitting(**PENALIZED))
    assert metric(llm, "vllm:prefix_cache_hits") == 256 + 256 + 128
    assert metric(llm, "vllm:prefix_cache_queries") == 259 + 131 + 259 + 257 + 137
    assert_idle(llm)


def test_a_hit_never_covers_a_row_whose_logits_are_needed():
    llm, tokens = fresh_llm(step_tokens=WHOLE), X[:256]
    assert_hit(llm, tokens, 0)
    assert_hit(llm, tokens, 128)
    assert_same(assert_hit(llm, tokens, 0, traced()), cold(tokens, traced()))
    assert_hit(llm, X, 256)


def test_the_next_turn_starts_from_pages_that_decoding_made():
    llm = fresh_llm(step_tokens=WHOLE)
    (turn,) = generate(llm, [prompt(120)], hitting(max_tokens=12))
    assert_hit(llm, [*prompt(120), *turn.outputs[0].token_ids, 5, 6], 128)


def test_a_preempted_request_resumes_from_its_own_pages():
    prompts, params = [prompt(250, 1), prompt(3)], hitting(max_tokens=264, **PENALIZED)
    llm = fresh_llm(step_tokens=WHOLE, entry_pages=6)
    starts, launch = [], llm.engine.runner.launch

    def watched(batch):
        starts.extend(chunk.start for chunk in batch.chunks[0] if chunk.admitted)
        return launch(batch)

    llm.engine.runner.launch = watched
    _, resumed = generate(llm, prompts, [hitting(max_tokens=260), params])
    assert metric(llm, "vllm:num_preemptions") == 1
    assert starts == [0, 0, 128]  # the step that completed its second page was still in flight
    assert resumed.num_cached_tokens == 0
    assert_same_outputs(resumed, cold(prompts[1], params))


def test_a_page_that_holds_a_nan_is_never_cached():
    def spoil(params):
        return params.replace(
            embedding=jax.tree.map(lambda x: x.at[255].set(0x7FC0), params.embedding)
        )

    store = open_store("host:1GiB", 1)
    llm = fresh_llm(step_tokens=128, edit_params=spoil, stores=[store])
    tokens = [*X[:200], 255, *X[201:]]
    outputs = [generate(llm, [tokens], hitting())[0] for _ in range(2)]
    assert [each.outputs[0].finish_reason for each in outputs] == ["error", "error"]
    assert [each.num_cached_tokens for each in outputs] == [0, 128]
    assert metric(llm, "dsv4:tier_pages_written") == 2  # the first page, and its snapshot


def test_salts_and_a_reset_make_misses():
    llm = fresh_llm(step_tokens=WHOLE)

    def cached(salt):
        salted = {"prompt_token_ids": X[:129], "cache_salt": salt}
        return generate(llm, salted, hitting(max_tokens=1))[0].num_cached_tokens

    assert [cached(salt) for salt in ("a", "b", None, "a")] == [0, 0, 0, 128]
    stream = llm.stream([5], hitting())
    next(stream)
    assert not llm.reset_prefix_cache()
    stream.close()
    assert cached("a") == 128
    assert llm.reset_prefix_cache()
    assert cached("a") == 0
    with pytest.raises(ValueError, match="cache_salt"):
        cached("")


def test_random_traffic_through_a_small_pool_and_tier_changes_no_bit():
    rng = random.Random(0)
    llm = fresh_llm(step_tokens=WHOLE, stores=[open_store("host:4MiB", 1)])
    engine, prompts = llm.engine, random_prompts(rng, 12, longest=390)
    prompts += [prompt(380, 1), prompt(381, 2)]  # these outgrow the pool together
    params = [hitting(max_tokens=8, seed=seed, **PENALIZED) for seed in range(len(prompts))]
    arriving = [engine.prepare(Prompt(a), b) for a, b in zip(prompts, params, strict=True)]
    requests, aborted = list(arriving), arriving[3]
    for _ in range(2):
        engine.add(arriving.pop())
    while arriving or not engine.idle:
        if arriving and rng.random() < 0.3:
            engine.add(arriving.pop())
        if aborted in engine.step():
            engine.abort(aborted)
    for request in requests:
        if request is not aborted:
            assert_same_outputs(request.output(), cold(request.prompt.tokens, request.params))
    for name in ("num_preemptions", "prefix_cache_hits", "external_prefix_cache_hits"):
        assert metric(llm, f"vllm:{name}") > 0
    assert metric(llm, "vllm:request_success", finished_reason="abort") == 1
    assert_idle(llm)


@pytest.mark.parametrize("kind", ["dir", "valkey"])
@every_model
def test_a_new_engine_hits_what_another_left_in_a_tier(request, tmp_path, kind, model):
    spec = f"dir:{tmp_path}" if kind == "dir" else request.getfixturevalue("valkey_server").url
    for cached in (0, 256):
        llm = fresh_llm(*model, step_tokens=WHOLE, stores=[open_store(spec, 2)])
        assert_hit(llm, X, cached)
        assert metric(llm, "vllm:external_prefix_cache_hits") == cached
        assert metric(llm, "vllm:prefix_cache_hits") == 0


def test_a_server_that_has_gone_is_a_counted_miss(valkey_server):
    llm = fresh_llm(step_tokens=WHOLE, stores=[open_store(valkey_server.url, 2)])
    assert_hit(llm, X, 0)
    valkey_server.stop()
    llm.reset_prefix_cache()
    assert_hit(llm, X, 0)
    assert metric(llm, "dsv4:tier_misses", tier=valkey_server.url, cause="unreachable") == 2


@pytest.mark.slow
@pytest.mark.parametrize("model", [EXACT, pytest.param(("mtp", "auto"), marks=FLOAT32_IS_KEENER)])
def test_pages_pass_between_engines_of_other_sizes(tmp_path, model):
    """No key covers these settings, so no bit may depend on them."""
    assert_hit(
        fresh_llm(*model, step_tokens=WHOLE, stores=[open_store(f"dir:{tmp_path}", 2)]),
        X[:129],
        0,
    )
    sizes = {"max_model_len": 5000, "max_num_seqs": 1, "max_num_batched_tokens": 16}
    llm = LLM(GOLDENS / "mtp", dtype=model[1], kv_tiers=[f"dir:{tmp_path}"], **sizes)
    assert_hit(llm, X, 128)


def test_one_changed_weight_misses():
    def nudge(params):
        sinks = params.attention.sinks
        nudged = sinks.at[-1, -1].set(jnp.nextafter(sinks[-1, -1], jnp.inf))
        return params.replace(attention=params.attention.replace(sinks=nudged))

    store = open_store("host:1GiB", 1)
    for edit, cached in ((None, 0), (nudge, 0), (None, 128)):
        llm = fresh_llm(step_tokens=WHOLE, stores=[store], edit_params=edit)
        assert generate(llm, [X[:129]], hitting())[0].num_cached_tokens == cached
        assert metric(llm, "dsv4:tier_misses", cause="absent") == (not cached)


def test_keys_cover_all_that_decides_the_bits(monkeypatch):
    own = worker(fresh_llm())
    model, digests = own.model, []

    def record(model=model, kernels="auto"):
        host = numerics.host_numerics(model, own.params, kernels)
        digests.append(numerics.numerics_digest([host]))

    record()
    record(kernels="xla")
    record(dataclasses.replace(model, dtype=jnp.bfloat16))
    record(dataclasses.replace(model, config=dataclasses.replace(model.config, norm_eps=1e-5)))
    record(dataclasses.replace(model, ops=dataclasses.replace(model.ops, top_k=record)))
    with monkeypatch.context() as patch:
        patch.setattr(numerics.jaxlib, "__version__", "0.0.1")
        record()
        patch.setattr(numerics, "_device_kind", lambda device: "another")
        record()
        patch.setenv("XLA_FLAGS", "--xla_cpu_max_isa=AVX")
        record()
    assert len(set(digests)) == len(digests)
    record(dataclasses.replace(model, layout=Layout(2, 2, 2, expert_parallel=True, ffn=2)))
    assert digests[-1] == digests[0]


def test_an_edit_to_any_module_that_a_model_has_imported_changes_the_keys(monkeypatch):
    model, device = worker(fresh_llm()).model, jax.devices()[0]
    ours = [x for name, x in sys.modules.items() if name.startswith(("dsv4_jax", "pallas_kernels"))]
    files = {Path(module.__file__) for module in ours}
    assert any(file.match("checkpoint/engram.py") for file in files)
    read = functools.cache(Path.read_bytes)

    def key(edited):
        monkeypatch.setattr(Path, "read_bytes", lambda file: read(file) + b"#" * (file == edited))
        return numerics.installation_digest(model, device, "auto")

    before = numerics.installation_digest(model, device, "auto")
    monkeypatch.setattr(numerics, "source_digest", numerics.source_digest.__wrapped__)  # uncached
    assert key(edited=None) == before
    assert [file for file in files if key(edited=file) == before] == []


def test_nothing_compiles_once_each_program_has_run():
    llm = fresh_llm(step_tokens=WHOLE, stores=[open_store("host:1GiB", 1)])

    def traffic(length, **options):
        for mode in ("raw_logprobs", "processed_logprobs"):
            generate(llm, [prompt(length)], hitting(logprobs_mode=mode, **options))
            llm.reset_prefix_cache()

    traffic(130, min_tokens=1)
    with compilations() as compiled:
        traffic(700, logprobs=3, **PENALIZED)
        llm.score([prompt(300)], [prompt(70, 1)], use_tqdm=False)
        generate(llm, [[5], prompt(257)], traced(n=2))
    assert metric(llm, "vllm:external_prefix_cache_hits") == 128 + 128 + 640 + 128
    assert compiled == []
