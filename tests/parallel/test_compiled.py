"""What the compiler makes of the step on a mesh. Nothing here is run."""

import functools
import json
import math
import re
from typing import NamedTuple

import jax.numpy as jnp
import pytest

from dsv4_jax.backends.hopper import HOPPER
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.config.cards import CARDS
from dsv4_jax.config.settings import Settings
from dsv4_jax.model.model import Model
from dsv4_jax.parallel.layout import Layout
from dsv4_jax.planning.estimate import plan
from dsv4_jax.planning.traffic import Traffic, step_traffic
from dsv4_jax.runtime.compile.abstract import abstract_params, abstract_state, abstract_step
from dsv4_jax.runtime.fit.capacity import plan_capacity
from dsv4_jax.runtime.fit.weights import device_bytes
from pallas_kernels.ops import Ops
from tests.compiling import UNOPTIMISED, primitives, without_dead_code
from tests.engine.engines import keywords_for
from tests.pallas_kernels.cases import needs_mosaic
from tests.parallel.meshes import MIXED, label, mesh_of, needs_eight

PAGES, ROWS, LONG = 8192, 16, 2**20
# With no repeated pattern, each collective in the program's text runs once.
TWO_LAYERS = {"num_hidden_layers": 2, "compress_ratios": [4, 128], "max_position_embeddings": LONG}
KINDS = "all-gather|all-to-all|all-reduce|reduce-scatter|collective-permute|collective-broadcast"


class Collective(NamedTuple):
    kind: str
    dtypes: set[str]
    size: int  # of its result on a device, in bytes
    devices: int


def collectives(text):
    for result, kind, rest in re.findall(rf"= (.*?) ({KINDS})(?:-start)?\((.*)", text):
        arrays = re.findall(r"([a-z]+(\d+))\[([\d,]*)\]", result)
        size = sum(
            int(bits) // 8 * math.prod(json.loads(f"[{shape}]")) for _, bits, shape in arrays
        )
        (group,) = re.findall(r"replica_groups=\{\{([\d,]+)\}", rest)
        yield Collective(kind, {dtype for dtype, *_ in arrays}, size, group.count(",") + 1)


def two_layers():
    return open_checkpoint("nano", hf_overrides=TWO_LAYERS).config


@functools.cache
def compiled(max_model_len):
    model = Model(two_layers(), jnp.float32, Ops(), MIXED)
    settings = Settings(max_model_len=max_model_len, num_gpu_blocks_override=PAGES, max_num_seqs=2)
    traced = abstract_step(model, plan_capacity(settings, model, None), ROWS, mesh_of(MIXED))
    return traced, traced.lower().compile(UNOPTIMISED)


@pytest.mark.slow
@needs_eight
def test_a_device_has_its_share_of_the_striped_pools_and_all_of_its_replica_s_others():
    traced, program = compiled(LONG)
    (_, shapes, _), (_, shardings, _) = traced.args_info[0], program.input_shardings[0]
    for name, pool in shapes.pools.items():
        striped = name in ("ratio4.entries", "ratio4.keys")
        held = shardings.pools[name].shard_shape(pool.shape)[1]
        assert held == (PAGES // MIXED.context if striped else pool.shape[1] // MIXED.data)
    assert shapes.pools["ratio128.entries"].shape[1] == MIXED.data * PAGES
    # And they are updated where they lie.
    memory = program.memory_analysis()
    assert memory.temp_size_in_bytes < memory.alias_size_in_bytes // 4


@pytest.mark.slow
@needs_eight
def test_a_decode_step_sends_the_same_at_4k_and_at_1m_and_a_plan_says_how_much():
    short, long = (sorted(collectives(compiled(n)[1].as_text()), key=repr) for n in (4096, LONG))
    assert short == long
    sent = sum(each.size * (each.devices - 1) // each.devices for each in long)
    (planned := Traffic(MIXED)).count(without_dead_code(compiled(LONG)[0].jaxpr.jaxpr))
    assert sent == planned.within > 0


@pytest.mark.slow
@needs_eight
def test_only_a_step_s_rows_and_their_picks_travel_and_no_collective_adds():
    traced, program = compiled(LONG)
    found = list(collectives(program.as_text()))
    assert {each.kind for each in found} == {"all-gather", "all-to-all"}
    config, entries = two_layers(), traced.args_info[0][1].pools["ratio4.entries"]
    picked = ROWS * config.layers[0].compression.selection.top_k * entries.shape[-1] * 4
    assert max(each.size for each in found) == picked


@pytest.mark.lowering
@needs_mosaic
@pytest.mark.parametrize(
    ("preset", "layout"),
    [
        ("deepseek-v4-flash", Layout(tensor=4)),
        ("deepseek-v4-flash", Layout(data=2, context=4, expert_parallel=True)),
        ("deepseek-v4-pro", Layout(data=2, context=2, tensor=4, expert_parallel=True)),
    ],
    ids=lambda value: value if isinstance(value, str) else label(value),
)
def test_the_released_models_trace_for_cuda_as_planned(preset, layout):
    settings = Settings(model=preset, **keywords_for(layout))
    planned = plan(settings, CARDS["h200"], 1, LONG)
    config = open_checkpoint(preset, load_format="dummy").config
    assert planned.problem is None
    model = HOPPER.model(config, layout)
    free = planned.usable_bytes - planned.memory_bytes["weights"]
    capacity = plan_capacity(settings, model, free)
    pools = sum(planned.memory_bytes[part] for part in ("entries", "windows", "tails"))
    assert device_bytes(abstract_params(model)) == planned.memory_bytes["weights"]
    assert device_bytes(abstract_state(model, capacity).pools) == pools
    sent = planned.decode_collective_bytes, planned.prefill_collective_bytes
    for bucket, size in zip((capacity.buckets[0], capacity.buckets[-1]), sent, strict=True):
        step = abstract_step(model, capacity, bucket)
        assert step_traffic(model, capacity, bucket, LONG, 1)[0].within == size
        assert "ragged_all_to_all" in primitives(step.jaxpr.jaxpr)
        assert not {"cond", "while", "top_k", "dot_general"} & primitives(step.jaxpr.jaxpr)
        assert not {"psum", "psum_invariant", "reduce_scatter"} & primitives(step.jaxpr.jaxpr)
        # Each kernel is lowered alone too, so one step with every kind of collective is enough.
        if (layout.devices, bucket) == (16, capacity.buckets[0]):
            text = step.lower(lowering_platforms=("cuda",)).as_text()
            assert "mosaic_gpu" in text
            assert not re.search("all_reduce|reduce_scatter", text)
