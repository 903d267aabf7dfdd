"""An engine keeps to the `devices` that it is given, and leaves the others to a trainer."""

import jax
import numpy as np
import pytest

from dsv4_jax import LLM, SamplingParams
from dsv4_jax.runtime import jax_setup
from tests.engine.support import prompt, worker
from tests.goldens import golden_folder
from tests.parallel.meshes import needs_eight

pytestmark = needs_eight
SMALL = {"max_num_batched_tokens": 16, "max_num_seqs": 2, "num_gpu_blocks_override": 4}
ONE_LAYER = {"hf_overrides": {"num_hidden_layers": 1}}


def devices_in_use(before):
    arrays = (x for x in jax.live_arrays() if id(x) not in before)
    return {device for x in arrays for device in x.devices()}


@pytest.mark.slow
def test_an_engine_runs_on_its_devices_alone_under_a_trainer_s_mesh(monkeypatch):
    given, measured = [jax.devices()[6], jax.devices()[3]], []
    monkeypatch.setattr(jax_setup, "free_bytes", lambda device, _: measured.append(device))
    before = {id(x): x for x in jax.live_arrays()}
    with jax.set_mesh(jax.make_mesh((2,), ("trainer",))):
        llm = LLM(devices=given, data_parallel_size=2, **SMALL | ONE_LAYER)
        params = SamplingParams(temperature=0, max_tokens=2, logprobs=0)
        first, second = llm.generate([prompt(5), prompt(5)], params, use_tqdm=False)
        llm.update_weights("nano")
    assert first.outputs[0].logprobs == second.outputs[0].logprobs
    assert list(worker(llm).mesh.devices.flat) == measured == given
    assert devices_in_use(before) == set(given)


@pytest.mark.slow
@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_the_ffns_and_their_offloaded_experts_lie_on_the_last_of_the_devices(load_format):
    given = np.array(jax.devices()[:3:-1]).reshape(2, 2)
    before = {id(x): x for x in jax.live_arrays()}
    sides = {"data_parallel_size": 2, "ffn_parallel_size": 2, "cpu_offload_gb": 1e-6}
    llm = LLM(golden_folder("glm"), devices=given, load_format=load_format, **SMALL | sides)
    own = worker(llm)
    assert own.state.lengths.devices() == set(given[0])
    assert own.experts.bank.expert_map.devices() == set(given[1])
    assert devices_in_use(before) == set(given.flat)


@pytest.mark.parametrize(
    ("pick", "keywords", "cause"),
    [
        (lambda devices: [0], {}, r"a list from jax.devices\(\); got \[0\]"),
        (lambda devices: "cuda", {}, "a list from jax.devices"),
        (lambda devices: [], {}, "lists 0, but the mesh takes 1"),
        (lambda devices: devices[:2], {}, "lists 2, but the mesh takes 1"),
        (lambda devices: devices[:1], {"ffn_parallel_size": 1}, "lists 1, but the mesh takes 2"),
        (lambda devices: devices[:1] * 2, {"data_parallel_size": 2}, "must be distinct"),
        (lambda devices: devices[:2], {"data_parallel_size": 2, "nnodes": 2}, "nnodes must be 1"),
    ],
)
def test_devices_that_cannot_make_the_mesh_are_refused(pick, keywords, cause):
    with pytest.raises(ValueError, match=cause):
        LLM(devices=pick(jax.devices()), **keywords)
