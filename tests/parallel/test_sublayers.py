"""Sublayers on each kind of mesh give the bits that they give on one device.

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
from dsv4_jax.parallel.collectives import all_rows, own_rows
from dsv4_jax.parallel.layout import CONTEXT, ONE_DEVICE, Layout
from dsv4_jax.parallel.sharding import BY_REPLICA
from dsv4_jax.step.state import blank_state
from pallas_kernels.ops import Ops
from tests.compiling import quick_jit
from tests.engine.simulated import capacity
from tests.goldens import golden_folder
from tests.parallel.meshes import MIXED, label, mesh_of, needs_eight

pytestmark = [needs_eight, pytest.mark.slow]

# The first request begins a fourth page, so 3 shards are uneven and 8 leave some empty. The second
# starts on another shard, and shares a shard's rows with the first and with padding.
LENGTHS, PADDING, PAGES = (392, 133), 3, 24
SLOT = np.repeat([0, 1, 0], [*LENGTHS, PADDING])
POSITION = np.r_[: LENGTHS[0], : LENGTHS[1], [-1] * PADDING]
TABLE = (np.arange(PAGES) + np.array([[5], [22]])) % PAGES
ROWS = len(SLOT)


def attention(numbers, model, params, x):
    """Runs the attention of several layers on one input, since some borrow from others."""
    sizes = capacity(2, PAGES, LENGTHS[0], shards=model.layout.context)
    pools, tables = blank_state(model, capacity=sizes).pools, PageTables(*jnp.array([TABLE] * 2))
    carry, results = Carry(pools, None, nothing_selected(model.config, len(x))), []
    for layer in (bind(model, params, number) for number in numbers):
        rows = jnp.asarray(SLOT), jnp.asarray(POSITION)
        metadata = attention_metadata(model.layout, layer.spec, tables, *rows)
        y, carry, picks = paged_attention(metadata, None, layer, x, carry)
        results.append((y, picks))
    return results


def ffn(number, model, params, x):
    _, spec, _, indices = bind(model, params, number)
    tokens = jnp.where(x[:, 0] > 2, -1, 0)  # a few rows are padding
    return [feed_forward(model, spec.ffn, params, indices.ffn, x, tokens)[:2]]


def head(model, params, x):
    return [(logits(model, params, jnp.stack([x, -x, 2 * x, x[:, ::-1]], axis=1)), None)]


SUBLAYERS = {
    "sparse": ("mtp", functools.partial(attention, [1])),
    "heavy": ("mtp", functools.partial(attention, [2])),
    "confined": ("v41-short", functools.partial(attention, [2, 3])),
    "latent": ("glm", functools.partial(attention, [0])),
    "grouped": ("qwen3_moe", functools.partial(attention, [0])),
    "dense": ("deepseek_v2", functools.partial(attention, [0])),
    "moe": ("mtp", functools.partial(ffn, 1)),
    "mlp": ("wide", functools.partial(ffn, 0)),
    "head": ("mtp", head),
}


@functools.cache
def golden(name, dtype):
    if name == "wide":  # a dense MLP is cut only into whole blocks of 128 outputs
        sizes = {"num_hidden_layers": 1, "hidden_size": 512, "intermediate_size": 256}
        checkpoint = open_checkpoint(
            golden_folder("llama"), load_format="dummy", hf_overrides=sizes
        )
    else:
        checkpoint = open_checkpoint(golden_folder(name))
    return checkpoint.config, checkpoint.load(dtype)


@functools.cache
def run(sublayer, dtype, layout):
    """Its outputs and its choices. Data replicas and context shards share the rows out."""
    (name, function), mesh, shards = SUBLAYERS[sublayer], mesh_of(layout), layout.split(CONTEXT)
    config, params = golden(name, dtype)
    description, model = describe_params(config), Model(config.backbone, dtype, Ops(), layout)

    def per_device(params, x):
        return all_rows(function(model, params, own_rows(x, shards)), shards, len(x))

    params = jax.device_put(params, weight_shardings(description, layout, mesh, None))
    specs = {"in_specs": (weight_specs(description, layout), BY_REPLICA), "out_specs": BY_REPLICA}
    program = quick_jit(jax.shard_map(per_device, mesh=mesh, **specs, check_vma=False))
    x = np.random.default_rng(0).standard_normal((ROWS, config.hidden_size)).astype(dtype)
    return jax.device_get(program(params, x))


def contexts(*sizes):
    return [Layout(context=size) for size in sizes]


def experts(**sizes):
    return Layout(**sizes, expert_parallel=True)


TWO, FOUR, BOTH = Layout(tensor=2), Layout(tensor=4), Layout(context=3, tensor=2)
# CI takes the first of each in float32, which rounds nothing away, and the second in bfloat16.
LAYOUTS = {
    "sparse": [BOTH, *contexts(8, 2, 3, 4), TWO],
    "heavy": [BOTH, *contexts(4, 2, 3, 8), TWO],
    "confined": [*contexts(3, 2, 4, 8), TWO, FOUR, BOTH],
    "latent": [BOTH, *contexts(4, 2, 3, 8), TWO, FOUR, Layout(tensor=8)],
    "grouped": [BOTH, *contexts(2, 3, 4, 8), TWO],
    "dense": [BOTH, *contexts(2, 3, 4, 8), TWO],
    "moe": [MIXED, experts(data=4), TWO, BOTH, Layout(data=3), experts(data=2), experts(context=8)],
    "mlp": [TWO, FOUR, BOTH],
    "head": [TWO, TWO],
}
FURTHER = pytest.mark.exhaustive(reason="CI takes one mesh for each sublayer and dtype")
CASES = [
    pytest.param(
        *(sublayer, dtype, layout),
        id=f"{sublayer}-{dtype.__name__}-{label(layout)}",
        marks=[FURTHER] * (layout != layouts[in_ci]),
    )
    for sublayer, layouts in LAYOUTS.items()
    for in_ci, dtype in enumerate([jnp.float32, jnp.bfloat16])
    for layout in dict.fromkeys(layouts)
]


@pytest.mark.parametrize(("sublayer", "dtype", "layout"), CASES)
def test_a_mesh_gives_one_device_s_bits_and_choices(sublayer, dtype, layout):
    pairs = zip(run(sublayer, dtype, layout), run(sublayer, dtype, ONE_DEVICE), strict=True)
    for (y, choices), (plain_y, plain_choices) in pairs:
        assert np.abs(np.float32(plain_y)).mean() > 0.001
        np.testing.assert_array_equal(choices, plain_choices)
        np.testing.assert_array_equal(y.view(np.uint8), plain_y.view(np.uint8))
        if sublayer in ("sparse", "confined", "latent"):
            assert choices.max() >= choices.shape[1], "no entry was dropped"
