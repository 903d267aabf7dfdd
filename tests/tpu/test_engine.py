"""The engine, on a CPU that is taken for a TPU."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax import LLM, SamplingParams
from dsv4_jax.backends import selection
from dsv4_jax.backends.tpu import TPU
from dsv4_jax.backends.tpu_check import check_kernels
from dsv4_jax.checkpoint.loading.repacking import repack
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.checkpoint.update import stage_update
from dsv4_jax.parallel.layout import ONE_DEVICE, Layout
from dsv4_jax.runtime.compile.abstract import abstract_params
from pallas_kernels.formats.tpu import Lanewise
from pallas_kernels.ops import Ops
from tests.goldens import golden_folder
from tests.tpu.support import TPU_OPS, WITHOUT_A_TPU, interpreted

pytestmark = WITHOUT_A_TPU


def preset(name):
    return open_checkpoint(name, load_format="dummy").config


def test_nano_starts_and_answers_through_the_kernels(monkeypatch):
    monkeypatch.setattr(selection, "has_tpu_kernels", lambda device: True)
    with interpreted():
        llm = LLM("nano", max_num_seqs=1, max_num_batched_tokens=16, num_gpu_blocks_override=2)
        question = [{"role": "user", "content": "What is 47 + 38?"}]
        (reply,) = llm.chat(question, SamplingParams(temperature=0, max_tokens=2))
    worker = llm.engine.runner.hosts.worker
    assert isinstance(worker.params.moe.down, Lanewise)
    assert worker.state.pools["window"].shape[-1] == 128
    assert reply.outputs[0].text == "Ones:"


@pytest.mark.exhaustive(reason="CI runs the same check at nano's sizes, as that starts")
@pytest.mark.parametrize("name", ["deepseek-v4-flash", "deepseek-v4.1-flash", "glm-5.2-nvfp4"])
def test_a_released_model_has_every_kernel_and_they_pass_the_check(name):
    model, cpu = TPU.model(preset(name), Layout(context=2, tensor=4)), jax.devices()[0]
    assert model.ops == TPU_OPS
    with interpreted():
        check_kernels(model, cpu, cpu)


def _one_wrong_row(*args, **options):
    return Ops.linear(*args, **options).at[3].multiply(1.1)


def _failing(*args, **options):
    raise NotImplementedError


@pytest.mark.parametrize(
    ("linear", "fault"), [(_one_wrong_row, "does not match its reference"), (_failing, "failed")]
)
def test_a_faulty_kernel_is_refused_with_the_way_out(monkeypatch, linear, fault):
    def faulty(config, *_):
        return dataclasses.replace(TPU.model(config, ONE_DEVICE), ops=Ops(linear=linear))

    monkeypatch.setattr("dsv4_jax.runtime.startup.build_model", faulty)
    with pytest.raises(RuntimeError, match=f'kernel of linear {fault}.*kernels="xla"'):
        LLM("nano")


def test_a_size_that_a_kernel_does_not_take_falls_back_with_a_warning(caplog):
    model = TPU.model(open_checkpoint(golden_folder("glm")).config, ONE_DEVICE)
    assert model.ops.attention is Ops.attention
    assert model.ops.linear is not Ops.linear
    assert "takes no row format of Fp8Rows(width=44," in caplog.text


@pytest.mark.exhaustive(reason="CI repacks on one device; a TPU mesh has never been run")
def test_shards_are_repacked_as_planned_and_take_updates():
    layout, checkpoint = Layout(data=2, tensor=2, expert_parallel=True), open_checkpoint("nano")
    model, mesh = TPU.model(checkpoint.config, layout), layout.mesh(jax.devices()[:4])

    def load():
        return checkpoint.load(jnp.bfloat16, layout, mesh)

    def assert_equal(ours, theirs):
        jax.tree.map(np.testing.assert_array_equal, ours, theirs)

    stored, params = load(), repack(load())
    described = jax.tree.map(
        lambda x: (x.shape, x.sharding), (params, abstract_params(model, mesh))
    )
    assert described[0] == described[1]
    np.testing.assert_array_equal(params.moe.down.expand(3), stored.moe.down.expand(3))
    halves = jax.vmap(lambda x: x.expand(2))(
        jax.tree.map(lambda x: x.swapaxes(0, 1)[:, :, None], params.attention.query_up)
    )
    np.testing.assert_array_equal(np.concatenate(halves), stored.attention.query_up.expand(2))

    random, e8m0 = np.random.default_rng(0), jnp.float8_e8m0fnu
    update = {
        "layers.1.ffn.experts.5.w3.weight": random.integers(-128, 128, (128, 128), np.int8),
        "layers.1.ffn.experts.5.w3.scale": np.full((128, 8), 0.25).astype(e8m0),
        "layers.2.attn.wkv.weight": random.normal(size=(128, 256)).astype(jnp.float8_e4m3fn),
        "layers.2.attn.wkv.scale": np.full((1, 2), 0.5).astype(e8m0),
    }
    stored, params = (
        stage_update(update, model.config, x, jnp.bfloat16)(x) for x in (stored, params)
    )
    assert_equal(params, repack(stored))
    params = stage_update(checkpoint, model.config, params, jnp.bfloat16)(params)
    assert_equal(repack(params), repack(load()))
