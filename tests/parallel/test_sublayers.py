"""One sublayer on each kind of mesh, against the same sublayer on one device.

A sublayer holds all of a layer's collectives, and compiles in a tenth of a whole step's time.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.cache.pools import PageTables
from dsv4_jax.checkpoint.loading.shards import weight_shardings, weight_specs
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.families.registry import describe_params
from dsv4_jax.model.attention.metadata import attention_metadata
from dsv4_jax.model.attention.paged import paged_attention
from dsv4_jax.model.attention.selection import nothing_selected
from dsv4_jax.model.embedding import logits
from dsv4_jax.model.ffn import feed_forward
from dsv4_jax.model.layer import Carry, bind
from dsv4_jax.model.model import Model
from dsv4_jax.parallel.layout import ONE_DEVICE, Layout
from dsv4_jax.parallel.sharding import BY_REPLICA
from dsv4_jax.step.state import blank_state
from pallas_kernels.ops import Ops
from tests.compiling import quick_jit
from tests.engine.simulated import capacity
from tests.goldens import golden_folder
from tests.parallel.meshes import MIXED, label, mesh_of, needs_eight

pytestmark = needs_eight

# The rows fill three pages and begin a fourth, so 3 shards are uneven and 8 leave some empty.
ROWS, PAGES, SPARSE, HEAVY = 392, 24, 1, 2


def attention(number, model, params, x):
    layer, position, shards = bind(model, params, number), jnp.arange(ROWS), model.layout.context
    pools = blank_state(model, capacity=capacity(1, PAGES, ROWS, shards=shards)).pools
    tables = PageTables(jnp.arange(PAGES // shards)[None], jnp.arange(PAGES)[None])
    metadata = attention_metadata(model.layout, layer.spec, tables, 0 * position, position)
    carry = Carry(pools, None, nothing_selected(model.config, ROWS))
    y, _, picks = paged_attention(metadata, None, layer, x, carry)
    return y, picks


def ffn(model, params, x):
    tokens = jnp.zeros(len(x), jnp.int32)
    return feed_forward(model, model.config.layers[SPARSE].ffn, params, SPARSE, x, tokens)[:2]


def head(model, params, x):
    return logits(model, params, jnp.stack([x, -x, 2 * x, x[::-1]], axis=1)), None


SUBLAYERS = {
    "sparse": functools.partial(attention, SPARSE),
    "heavy": functools.partial(attention, HEAVY),
    "ffn": ffn,
    "head": head,
}


@functools.cache
def golden():
    checkpoint = open_checkpoint(golden_folder("mtp"))
    return checkpoint.config, checkpoint.load(jnp.float32)


@functools.cache
def run(sublayer, layout):
    """Its output and its choices. Data replicas share the rows out."""
    (config, params), mesh = golden(), mesh_of(layout)
    model, description = Model(config, jnp.float32, Ops(), layout), describe_params(config)
    params = jax.device_put(params, weight_shardings(description, layout, mesh, None))
    specs = {"in_specs": (weight_specs(description, layout), BY_REPLICA), "out_specs": BY_REPLICA}
    per_device = functools.partial(SUBLAYERS[sublayer], model)
    program = quick_jit(jax.shard_map(per_device, mesh=mesh, **specs, check_vma=False))
    x = np.random.default_rng(0).standard_normal((ROWS, config.hidden_size), np.float32)
    return jax.device_get(program(params, x))


LAYOUTS = {
    "sparse": [Layout(context=2), Layout(context=3, tensor=2), Layout(context=8)],
    "heavy": [Layout(context=3, tensor=2), Layout(context=4)],
    "ffn": [Layout(tensor=2), Layout(data=4, expert_parallel=True), MIXED],
    "head": [Layout(tensor=2)],
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sublayer", "layout"),
    [(sublayer, layout) for sublayer, layouts in LAYOUTS.items() for layout in layouts],
    ids=lambda value: value if isinstance(value, str) else label(value),
)
def test_a_mesh_gives_one_device_s_output_and_choices(sublayer, layout):
    (y, choices), (plain_y, plain_choices) = run(sublayer, layout), run(sublayer, ONE_DEVICE)
    assert np.abs(plain_y).mean() > 0.01
    np.testing.assert_allclose(y, plain_y, rtol=0, atol=1e-5)
    np.testing.assert_array_equal(choices, plain_choices)
    if sublayer == "sparse":
        assert choices.max() >= choices.shape[1], "no entry was dropped"
