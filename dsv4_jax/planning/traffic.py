"""Counts the bytes that a step sends between devices, from its jaxprs.

How many rows `Ops.send_rows` sends depends on the tokens. It is counted as a GPU sends it, with
experts chosen evenly, and with picks spread evenly over the shards and shared only where they must.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr, jaxprs_in_params

from dsv4_jax.cache.pages import pages_for
from dsv4_jax.model.model import Model
from dsv4_jax.parallel.collectives import Axes, all_to_all
from dsv4_jax.parallel.layout import Layout
from dsv4_jax.parallel.sharding import mesh_part
from dsv4_jax.runtime.compile.abstract import abstract_params, abstract_state, abstract_step
from dsv4_jax.runtime.ffn_split import programs
from dsv4_jax.runtime.ffn_split.stages import Ffns, microbatch_rows
from dsv4_jax.scheduler.capacity import Capacity
from dsv4_jax.step.plan import blank_inputs
from pallas_kernels.send_rows.reference import Stored


@dataclass
class Traffic:
    """Adds up the bytes that each device of a mesh sends. The FFN split has a mesh on each side."""

    layout: Layout
    within: int = 0  # in collectives on its own mesh
    across: int = 0  # to the other side
    collectives: int = 0  # how many there are on its own mesh

    def count(self, times: int, jaxpr: Jaxpr) -> None:
        """Adds the collectives of `times` runs of `jaxpr`."""
        for runs, size in _collectives(jaxpr, self.layout):
            self.within += times * runs * size
            self.collectives += times * runs

    def run(self, times: int, program: Any, *arrays: Any, **static: Any) -> Any:
        """Counts the collectives of `times` runs of `program`, and returns its output shapes."""
        traced = program.trace(*arrays, **static)
        self.count(times, traced.jaxpr.jaxpr)
        return traced.out_info

    def send(self, times: int, arrays: Any, receivers: int) -> Any:
        """Counts `times` transfers of `arrays` to the other side, and returns their shapes there.

        Each of the `receivers` devices gets one sender's rows.
        """
        senders = self.layout.devices
        size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays))
        self.across += times * size // senders

        def received(x: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((x.shape[0] // senders * receivers, *x.shape[1:]), x.dtype)

        return jax.tree.map(received, arrays)


def step_traffic(
    model: Model, capacity: Capacity, bucket: int, context: int, requests: int
) -> tuple[Traffic, ...]:
    """Returns one step's traffic from the mesh and, under the FFN split, from the FFN side.

    Each replica's rows belong to that many `requests`, each with `context` tokens.
    """
    layout, traffic = model.layout, Traffic(model.layout)
    pages = min(requests, layout.own_row_count(bucket)) * pages_for(context) / layout.context
    model = replace(model, ops=replace(model.ops, send_rows=partial(_send_usual_rows, pages)))
    if layout.ffn:
        return _split_traffic(model, capacity, bucket)
    if layout.devices > 1:
        traffic.count(1, abstract_step(model, capacity, bucket).jaxpr.jaxpr)
    return (traffic,)


def collective_bytes(jaxpr: Jaxpr, layout: Layout) -> int:
    """Returns the bytes that each device sends, and so receives, in all-gathers and all-to-alls."""
    return sum(runs * size for runs, size in _collectives(jaxpr, layout))


def usual_rows(pages: float, source: Array | Stored, usual: float) -> int:
    """Returns the rows in a list of `Ops.send_rows`, if a shard's queries read so many `pages`."""
    if isinstance(source, Stored):
        usual = min(usual, pages * (1 if source.by_page else source.rows.page_rows))
    return math.ceil(usual)


def _send_usual_rows(
    pages: float, source: Array | Stored, leaving: Array, _: Array, *, axes: Axes, usual: float
) -> Array:
    """Has the shapes of `Ops.send_rows`, but a collective of only the usual size. It never runs."""
    arrived = all_to_all(source[leaving[:, : usual_rows(pages, source, usual)]], axes)
    return jnp.broadcast_to(arrived[:, :1], (*leaving.shape, *arrived.shape[2:]))


def _collectives(jaxpr: Jaxpr, layout: Layout, runs: int = 1) -> Iterator[tuple[int, int]]:
    """Yields how often each all-gather or all-to-all runs, and the bytes that a device sends."""
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name in ("all_gather", "all_to_all"):
            devices = layout.size(*params["axis_name"])
            sent: list[Any] = [x.aval for x in equation.invars]
            size = sum(x.size * x.dtype.itemsize for x in sent)
            yield runs, size * (devices - 1) // (devices if name == "all_to_all" else 1)
        for nested in jaxprs_in_params(params):
            yield from _collectives(nested, layout, runs * params.get("length", 1))


def _split_traffic(model: Model, capacity: Capacity, bucket: int) -> tuple[Traffic, Traffic]:
    """Follows a step through the stages of the FFN split."""
    layout, sizes = model.layout, microbatch_rows(bucket)
    layers = programs.layer_arguments(model.config)
    attention_side, ffn_side = Traffic(layout), Traffic(layout.ffn_side)
    attention = programs.AttentionPrograms(model, layout.abstract_mesh())
    ffn_mesh = ffn_side.layout.abstract_mesh()
    run_ffn = programs.FfnPrograms(model, ffn_mesh).answer
    all_params, state = abstract_params(model), abstract_state(model, capacity)
    params, ffns = mesh_part(all_params, layout), Ffns(all_params.moe, all_params.mlp)
    index = layers[0].indices

    inputs = params, state, blank_inputs(bucket, capacity, model.config)
    _, *begun = attention_side.run(1, attention.begin, *inputs, bucket=bucket, sizes=sizes)
    attention_side.run(1, attention.end, params, state, *begun)
    arrays = params, state.pools, state.tables, index, begun[1][0], None
    for (spec, is_upper, ffn), count in Counter(layer[:3] for layer in layers).items():
        times = count * len(sizes)
        _, carry, ffn_input, _ = attention_side.run(
            times, attention.attend, *arrays, spec=spec, is_upper=is_upper
        )
        lanes = [attention_side.send(times, ffn_input, layout.ffn)] * (layout.devices // layout.ffn)
        _, ffn_outputs = ffn_side.run(times, run_ffn, ffns, None, index, lanes, spec=ffn)
        ffn_output, *_ = ffn_side.send(times, ffn_outputs, layout.devices)
        attention_side.run(times, attention.absorb, carry, ffn_output)
    return attention_side, ffn_side
