"""Experts in host memory give the bits of resident ones, whatever else the engine is doing."""

import signal
import threading

import jax
import numpy as np
import pytest

from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.files import read_json
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.checkpoint.writer import write_checkpoint
from dsv4_jax.engine.warmup import warm_up
from dsv4_jax.runtime import worker as worker_module
from dsv4_jax.runtime.compile.abstract import abstract_arrays
from dsv4_jax.runtime.compile.precompile import Signatures, compiling
from dsv4_jax.tiers.stores import open_store
from tests.engine.engines import BANKS, DRAFTS, SMALL, STREAMED, Setup, load, new_engine
from tests.engine.support import (
    assert_same,
    assert_same_outputs,
    compilations,
    fresh_llm,
    generate,
    hitting,
    metric,
    prompt,
    steps,
    traced,
    worker,
)
from tests.goldens import golden_folder, tensors_of
from tests.parallel.meshes import needs_eight

# `STREAMED` rows are enough for a golden's eight experts.
PROMPTS = [prompt(133), prompt(5, seed=1)]  # two streamed steps, and then small ones
V4 = "window"  # where the experts lie has no bearing on attention
FOLDER = golden_folder(V4)
OFFLOADING = Setup(V4, "auto", rows=STREAMED, offloaded=5)
pytestmark = pytest.mark.slow


def resident_llm(name=V4, **options):
    return fresh_llm(name, "auto", **options)


def offloading_llm(name=V4, stores=()):
    """A new engine on a bank that earlier tests have shuffled. GLM's alone drafts."""
    drafts = DRAFTS[name] if name == "glm" else 0
    llm = new_engine(OFFLOADING._replace(model=name, drafts=drafts), stores)
    assert worker(llm).params.moe.down is None
    return llm


def locations(llm):
    return np.asarray(worker(llm).experts.bank.expert_map)


def counts(llm):
    return [metric(llm, f"dsv4:expert_cache_{kind}") for kind in ("hits", "misses")]


def assert_as_resident(llm, resident):
    params = traced(max_tokens=8)
    for pair in zip(*(generate(each, PROMPTS, params) for each in (llm, resident)), strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("name", [V4, "v41-short", "glm"])
def test_streamed_and_fetched_experts_give_the_resident_bits(name):
    llm, resident = offloading_llm(name), resident_llm(name)
    before = locations(llm)
    assert_as_resident(llm, resident)
    assert min(steps(llm, SMALL), steps(llm, STREAMED), *counts(llm)) > 0
    assert (locations(llm) != before).any()
    assert counts(resident) == [0, 0]


@needs_eight
@pytest.mark.parametrize("layout", BANKS.values(), ids=BANKS)
def test_each_device_of_a_mesh_has_a_bank_of_its_own(layout):
    llm, resident = (load(Setup(V4, "auto", layout, rows=SMALL, offloaded=n)) for n in (3, 0))
    assert_as_resident(llm, resident)
    assert min(counts(llm)) > 0
    llm.sleep()  # with experts that the steps have moved
    llm.wake_up()
    assert_as_resident(llm, resident)
    assert llm.engine.runner.numerics() == resident.engine.runner.numerics()

    name = "layers.1.ffn.experts.6.w2"  # on the second holder, in every replica
    update = {key: x[::-1].copy() for key, x in tensors_of(FOLDER).items() if name in key}
    old = llm.engine.runner.numerics()
    for each in (llm, resident):
        each.update_weights(update)
    assert old != llm.engine.runner.numerics() == resident.engine.runner.numerics()


def test_a_streamed_step_leaves_the_cache_alone_and_traces_agree_with_the_counts():
    llm, tokens = offloading_llm(), prompt(STREAMED + 1)
    before = locations(llm)
    (score,) = llm.score([tokens[:1]], [tokens[1:]], trace=True, use_tqdm=False)
    np.testing.assert_array_equal(locations(llm), before)
    needed = [np.unique(score.trace.experts[layer]) for layer in range(len(before))]
    hits = sum((own[ids] < 3).sum() for own, ids in zip(before, needed, strict=True))
    assert counts(llm) == [hits, sum(map(len, needed)) - hits]
    (plain,) = resident_llm().score([tokens[:1]], [tokens[1:]], use_tqdm=False)
    np.testing.assert_array_equal(score.logprobs, plain.logprobs)


def test_a_tier_serves_resident_and_offloading_engines_alike():
    store = open_store("host:1GiB", 1)
    resident = resident_llm(stores=[store])
    (plain,) = generate(resident, PROMPTS[:1], hitting())
    generate(offloading_llm(), PROMPTS[1:], hitting())  # which moves experts about
    (found,) = generate(offloading_llm(stores=[store]), PROMPTS[:1], hitting())
    assert found.num_cached_tokens == 128
    assert_same_outputs(found, plain)


@pytest.mark.parametrize("by_name", [False, True])
def test_an_update_reaches_every_expert_wherever_it_lies(by_name, tmp_path):
    """Only one of a joined pair changes, in experts that are resident and in some that are not."""
    llm, tensors = load(OFFLOADING), tensors_of(FOLDER)
    generate(llm, PROMPTS[1:], hitting())
    changed = {
        name: np.roll(x, 1, axis=0)
        for name, x in tensors.items()
        if name.startswith("layers.2.ffn.experts.") and ".w3." in name
    }
    write_checkpoint(tmp_path, read_json(FOLDER / "config.json"), (tensors | changed).items())
    loaded = open_checkpoint(tmp_path).load(worker(llm).model.dtype)
    (old,) = generate(llm, PROMPTS[1:], traced())
    llm.update_weights(changed if by_name else tmp_path)
    with compilations() as compiled:
        (new,) = generate(llm, PROMPTS[1:], traced())
    assert compiled == []
    assert new.outputs[0].cumulative_logprob != old.outputs[0].cumulative_logprob
    assert_as_resident(llm, resident_llm(edit_params=lambda _: loaded))


def test_a_checkpoint_that_the_host_cannot_stage_is_refused_but_named_tensors_are_not(monkeypatch):
    llm, name = load(OFFLOADING), "layers.0.attn.attn_sink"
    monkeypatch.setattr(worker_module, "available_host_bytes", lambda: 1000)
    with pytest.raises(CheckpointError, match=r"staged in .* but only .* tensors by name"):
        llm.update_weights(FOLDER)
    llm.update_weights({name: tensors_of(FOLDER)[name]})
    assert_as_resident(llm, resident_llm())


def test_ctrl_c_just_after_the_bank_is_donated_loses_no_expert(monkeypatch):
    llm, interrupted = offloading_llm(), threading.Event()
    own = worker(llm)

    def interrupt(*_):
        interrupted.set()
        raise KeyboardInterrupt

    def step(*arrays, **static):
        results = programs.step(*arrays, **static)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        assert interrupted.wait(60)
        return results

    programs, handler = own.programs, signal.signal(signal.SIGUSR1, interrupt)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(own, "programs", programs._replace(step=step))
            with pytest.raises(KeyboardInterrupt):
                generate(llm, PROMPTS[1:], traced())
    finally:
        signal.signal(signal.SIGUSR1, handler)
    assert_as_resident(llm, resident_llm())


def test_running_out_of_memory_says_what_to_change_and_the_engine_goes_on(monkeypatch):
    llm = offloading_llm()

    def step(*_, **__):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 2GiB.\nmore")

    with monkeypatch.context() as patch:
        patch.setattr(worker(llm), "programs", worker(llm).programs._replace(step=step))
        with pytest.raises(MemoryError, match=r"allocating 2GiB\. If .* raise cpu_offload_gb"):
            generate(llm, PROMPTS[1:], traced())
    assert_as_resident(llm, resident_llm())


def test_programs_compiled_before_there_are_weights_are_the_ones_that_run():
    llm = offloading_llm()
    own, capacity = worker(llm), llm.engine.capacity
    assert_as_resident(llm, resident_llm())  # so that only the programs below are missing
    own.programs.step.clear_cache()
    own.programs.score.clear_cache()
    storages = open_checkpoint(FOLDER, speculation=llm.settings.speculation).storages(
        own.model.dtype
    )
    inputs = abstract_arrays(own.model, capacity, own.mesh, storages)
    with compiling(Signatures(own.programs, own.model, own.mesh, capacity, *inputs).everything()):
        pass
    with compilations() as compiled:
        generate(offloading_llm(), PROMPTS, traced())
    assert compiled == []


def test_warming_up_compiles_the_traced_step():
    llm = offloading_llm()
    worker(llm).programs.step.clear_cache()
    warm_up(llm.engine)
    with compilations() as compiled:
        llm.score([[5]], [prompt(19)], trace=True, top_logprobs=-1, use_tqdm=False)
    assert not compiled
