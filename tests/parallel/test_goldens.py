"""On every axis, the logits, picks and experts are those of DeepSeek's program on one device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.cache.pools import PageTables
from dsv4_jax.checkpoint.loading.shards import weight_specs
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.families.registry import describe_params
from dsv4_jax.model.embedding import logits
from dsv4_jax.model.layer import Rows
from dsv4_jax.model.model import Model
from dsv4_jax.model.step import forward
from dsv4_jax.parallel.layout import Layout
from dsv4_jax.parallel.sharding import WHOLE
from dsv4_jax.runtime.compile.programs import compiler_options, programs, state_specs
from pallas_kernels.ops import Ops
from tests.engine.simulated import capacity
from tests.engine.support import GOLDENS, expected
from tests.parallel.meshes import MIXED, label, mesh_of, needs_eight

EACH_AXIS = [Layout(context=8), Layout(tensor=2), Layout(data=4, expert_parallel=True)]
LAYOUTS = [Layout(context=2), Layout(context=4), *EACH_AXIS, MIXED]


@needs_eight
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param(
            name,
            layout,
            id=f"{name}-{label(layout)}",
            marks=() if name == "mtp" and layout in EACH_AXIS else pytest.mark.exhaustive,
        )
        for layout in LAYOUTS
        for name in ("mtp", "dspark")
    ],
)
def test_a_mesh_meets_the_goldens_with_equal_choices(name, layout):
    checkpoint, mesh = open_checkpoint(GOLDENS / name), mesh_of(layout)
    model = Model(checkpoint.config, jnp.float32, Ops(), layout)
    params, tokens = checkpoint.load(jnp.float32, layout, mesh), expected(name, "tokens")
    sizes = capacity(pages=8, shards=layout.context)
    pools = programs(model, mesh).blank_state(capacity=sizes).pools

    def choices(params, pools):
        tables = PageTables(jnp.arange(8 // layout.context)[None], jnp.arange(8)[None])
        rows = Rows(*jnp.stack([tokens, 0 * tokens, np.arange(len(tokens))]))
        out = forward(model, params, pools, tables, rows)
        return logits(model, params, out.streams), out.choices

    specs = weight_specs(describe_params(model.config), layout), state_specs(model).pools
    program = jax.shard_map(choices, mesh=mesh, in_specs=specs, out_specs=WHOLE, check_vma=False)
    program = jax.jit(program, compiler_options=compiler_options(mesh))
    values, layers = jax.device_get(program(params, pools))
    assert np.abs(values - expected(name, "exact.logits")).max() < 1e-4
    assert any(layer.picks is not None for layer in layers)
    for index, (experts, picks) in enumerate(layers):
        np.testing.assert_array_equal(np.sort(experts), expected(name, f"exact.experts.{index}"))
        if picks is not None:
            np.testing.assert_array_equal(picks, expected(name, f"exact.index.{index}"))
