"""What lets both sides run one program: moved collectives, crossings and placeholders."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from dsv4_jax.backends.hopper import HOPPER
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.config.settings import Settings
from dsv4_jax.parallel.layout import AXES, CONTEXT, DATA, TENSOR, Layout
from dsv4_jax.runtime.compile import lowering
from dsv4_jax.runtime.compile.abstract import abstract_arrays
from dsv4_jax.runtime.ffn_split import link
from dsv4_jax.runtime.ffn_split.joint import (
    EACH_DEVICE,
    JOINT,
    Side,
    abstract_joint_mesh,
    joint_mesh,
)
from dsv4_jax.runtime.ffn_split.link import FIRST_RECEIPT, Message, Way
from dsv4_jax.runtime.ffn_split.placeholders import Placeholders
from dsv4_jax.runtime.ffn_split.programs import joint_types
from dsv4_jax.runtime.fit.capacity import plan_capacity
from dsv4_jax.step.plan import blank_inputs
from tests.pallas_kernels.cases import needs_mosaic
from tests.parallel.meshes import label, needs_eight


def meshes(layout):
    devices = jax.devices()[: layout.devices + layout.ffn]
    return layout.mesh(devices[: layout.devices]), layout.ffn_side.mesh(devices[layout.devices :])


def run(function, mesh, spec, x):
    specs = {"in_specs": spec, "out_specs": spec, "check_vma": False}
    return jax.device_get(jax.jit(jax.shard_map(function, mesh=mesh, **specs))(x))


def collectives(x):
    """Uses each kind of collective, inside a loop and a call."""

    @jax.jit
    def once(x, _):
        for axes in (DATA,), (CONTEXT,), (TENSOR,), (DATA, TENSOR):
            x = lax.all_to_all(x.reshape(lax.axis_size(axes), -1), axes, 0, 0).ravel()
            x = jnp.roll(x, lax.axis_index(axes))
        return x, lax.all_gather(x, (CONTEXT, TENSOR), tiled=True)

    x, gathered = lax.scan(once, x, length=2)
    return x, gathered.ravel(), lax.psum(x.view(jnp.uint16), DATA)


@needs_eight
@pytest.mark.parametrize(
    "layout",
    [
        Layout(data=2, tensor=2, ffn=4),  # the other side falls into groups of each size
        Layout(context=3, tensor=2, ffn=2),  # of some
        Layout(data=2, context=2, ffn=1),  # of none
    ],
    ids=label,
)
def test_each_side_s_collectives_give_the_bits_that_they_do_on_its_own_mesh(layout):
    sides, own_meshes = (Side(layout, 0), Side(layout.ffn_side, layout.devices)), meshes(layout)
    both = joint_mesh(*own_meshes)
    x = np.random.default_rng(0).normal(size=(both.size, 12)).astype(jnp.bfloat16)
    x[:, 0] = -0.0  # which a sum of floats would lose
    for side, mesh in zip(sides, own_meshes, strict=True):
        ranks = slice(side.first, side.first + mesh.size)

        def on_that_side(x, side=side, ranks=ranks):
            (compute, shapes), rank = side.trace(collectives, x), lax.axis_index(JOINT)
            is_here = (ranks.start <= rank) & (rank < ranks.stop)
            return lax.cond(is_here, compute, lambda: jax.tree.map(jnp.zeros_like, shapes))

        moved = run(on_that_side, both, EACH_DEVICE, x.ravel())
        plain = run(collectives, mesh, P(AXES), x[ranks].ravel())
        for ours, theirs in zip(moved, plain, strict=True):
            assert ours.reshape(both.size, -1)[ranks].tobytes() == theirs.tobytes()


@needs_eight
@pytest.mark.parametrize("way", [Way.TO_FFN, Way.TO_ATTENTION, Way.BOTH], ids=str)
def test_a_crossing_pairs_each_ffn_device_with_one_device_of_each_lane(way):
    layout = Layout(data=6, ffn=2)

    def cross(tokens):
        def trade(crossing, tokens):
            sent = Message(jnp.ones((len(tokens), 2), jnp.bfloat16), tokens, tokens[:, None])
            return jnp.resize(crossing(layout, way, sent, FIRST_RECEIPT)[0].tokens, 3)

        return lax.cond(
            lax.axis_index(JOINT) < layout.devices,
            lambda: trade(link.cross_from_attention, tokens[:1]),
            lambda: trade(link.cross_from_ffn, tokens),
        )

    tokens = 10 * np.arange(1, 9, dtype=np.int32)[:, None] + np.arange(3, dtype=np.int32)
    received = run(cross, joint_mesh(*meshes(layout)), EACH_DEVICE, tokens.ravel()).reshape(8, 3)
    to_attention = np.array([70, 80, 71, 81, 72, 82])
    to_ffn = np.array([[10, 30, 50], [20, 40, 60]])
    np.testing.assert_array_equal(received[:6, 0], to_attention * (Way.TO_ATTENTION in way))
    np.testing.assert_array_equal(received[6:], to_ffn * (Way.TO_FFN in way))


def used_bytes(device):
    if device.platform == "cpu":
        return psutil.Process().memory_info().rss
    return device.memory_stats()["bytes_in_use"]


@pytest.mark.parametrize(
    ("platform", "gib"), [("cpu", 1), pytest.param("gpu", 200, marks=pytest.mark.gpu)]
)
def test_placeholders_take_no_memory_even_once_they_are_donated(platform, gib):
    device = jax.devices(platform)[-1]
    types = [jax.ShapeDtypeStruct((gib * 1024, 2**20), jnp.uint8)]
    types += [jax.ShapeDtypeStruct((3, 5), x) for x in (jnp.bfloat16, jnp.bool, jnp.float32)]
    before, made = used_bytes(device), Placeholders(device, types)
    pass_on = jax.jit(lambda arrays: [arrays[0].at[0, 0].set(1), *arrays[1:]], donate_argnums=0)
    arrays = jax.block_until_ready(pass_on(pass_on(made.arrays)))
    assert [(x.shape, x.dtype, x.device) for x in arrays] == [
        (x.shape, x.dtype, device) for x in types
    ]
    assert used_bytes(device) - before < 2**28


@pytest.mark.lowering
@needs_mosaic
def test_the_split_step_lowers_for_cuda_in_another_process(tmp_path, monkeypatch):
    monkeypatch.setattr(lowering, "_folder", lambda: tmp_path)
    config = open_checkpoint("nano", hf_overrides={"num_hidden_layers": 1}).config
    model = HOPPER.model(config, layout := Layout(data=2, ffn=2))
    capacity = replace(plan_capacity(Settings(), model, free_bytes=None), offloaded=2)
    arrays = joint_types(abstract_arrays(model, capacity, pinned=True), abstract_joint_mesh(layout))
    step = jax.jit(lowering.cached_step(model, "cuda"), static_argnames="bucket")
    traced = step.trace(*arrays, blank_inputs(64, capacity, config), bucket=64)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    (on_every_device,) = (line for line in text.splitlines() if "sdy.manual_computation" in line)
    # XLA's GPU compiler crashes on a `shard_map` that captures an empty constant.
    assert "tensor<0x" not in on_every_device
    assert "@mosaic_gpu" in text
    assert "collective_permute" in text
    assert "@ragged_all_to_all" in text
