"""Counts the bytes that a step sends between devices, from its jaxprs."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params

from dsv4_jax.model.model import Model
from dsv4_jax.parallel.layout import Layout
from dsv4_jax.parallel.sharding import mesh_part
from dsv4_jax.runtime.compile.abstract import abstract_params, abstract_state, abstract_step
from dsv4_jax.runtime.ffn_split import programs
from dsv4_jax.runtime.ffn_split.stages import Ffns, microbatch_rows
from dsv4_jax.scheduler.capacity import Capacity
from dsv4_jax.step.plan import blank_inputs


@dataclass
class Traffic:
    """Adds up the bytes that each device of a mesh sends. The FFN split has a mesh on each side."""

    layout: Layout
    within: int = 0  # in collectives on its own mesh
    across: int = 0  # to the other side

    def run(self, times: int, program: Any, *arrays: Any, **static: Any) -> Any:
        """Counts the collectives of `times` runs of `program`, and returns its output shapes."""
        traced = program.trace(*arrays, **static)
        self.within += times * collective_bytes(traced.jaxpr.jaxpr, self.layout)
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


def step_traffic(model: Model, capacity: Capacity, bucket: int) -> tuple[Traffic, ...]:
    """Returns one step's traffic from the mesh and, under the FFN split, from the FFN side."""
    layout = model.layout
    if layout.ffn:
        return _split_traffic(model, capacity, bucket)
    if layout.devices == 1:
        return (Traffic(layout),)
    jaxpr = abstract_step(model, capacity, bucket).jaxpr.jaxpr
    return (Traffic(layout, collective_bytes(jaxpr, layout)),)


def collective_bytes(jaxpr: Jaxpr, layout: Layout) -> int:
    """Returns the bytes that each device sends, and so receives, in all-gathers and all-to-alls."""
    total = 0
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name in ("all_gather", "all_to_all"):
            devices = layout.size(*params["axis_name"])
            sent: list[Any] = [x.aval for x in equation.invars]
            size = sum(x.size * x.dtype.itemsize for x in sent)
            total += size * (devices - 1) // (devices if name == "all_to_all" else 1)
        inner = sum(collective_bytes(nested, layout) for nested in jaxprs_in_params(params))
        total += inner * (params["length"] if name == "scan" else 1)
    return total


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
