"""Counts what a step sends under the FFN split, from the jaxprs of its stages."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import jax

from dsv4_jax.model.model import Model
from dsv4_jax.parallel.layout import Layout
from dsv4_jax.parallel.sharding import mesh_part
from dsv4_jax.planning.traffic import collective_bytes
from dsv4_jax.runtime.compile.abstract import abstract_params, abstract_state
from dsv4_jax.runtime.ffn_split import programs
from dsv4_jax.runtime.ffn_split.stages import Ffns, microbatch_rows
from dsv4_jax.scheduler.capacity import Capacity
from dsv4_jax.step.plan import blank_plans


@dataclass
class Traffic:
    """Adds up the bytes that each device on one side of the split sends."""

    layout: Layout
    within: int = 0  # in collectives on its own side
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
        self.across += (
            times * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays)) // senders
        )

        def received(x: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((x.shape[0] // senders * receivers, *x.shape[1:]), x.dtype)

        return jax.tree.map(received, arrays)


def traffic_by_side(model: Model, capacity: Capacity, bucket: int) -> tuple[Traffic, Traffic]:
    """Returns one step's traffic from the attention side, and from the FFN side."""
    layout, layers, sizes = (
        model.layout,
        programs.layer_arguments(model.config),
        microbatch_rows(bucket),
    )
    attention_side, ffn_side = Traffic(layout), Traffic(layout.ffn_side)
    attention = programs.attention_programs(model, layout.abstract_mesh())
    run_ffn = programs.ffn_programs(
        programs.ffn_model(model), ffn_side.layout.abstract_mesh()
    ).answer
    all_params, state = abstract_params(model), abstract_state(model, capacity)
    params, ffns, index = (
        mesh_part(all_params, layout),
        Ffns(all_params.moe, all_params.mlp),
        layers[0].layer_indices,
    )

    plans = blank_plans(bucket, capacity, model.config)
    _, *begun = attention_side.run(
        1, attention.begin, params, state, plans, bucket=bucket, sizes=sizes
    )
    attention_side.run(1, attention.end, params, state, *begun)
    arrays = params, state.pools, state.tables, index, begun[1][0], None
    for (spec, is_upper, ffn), count in Counter(layer[:3] for layer in layers).items():
        times = count * len(sizes)
        _, carry, ffn_input, _ = attention_side.run(
            times, attention.attend, *arrays, spec=spec, decoding=is_upper
        )
        lanes = [attention_side.send(times, ffn_input, layout.ffn)] * (layout.devices // layout.ffn)
        _, ffn_outputs = ffn_side.run(times, run_ffn, ffns, None, index, lanes, spec=ffn)
        ffn_output, *_ = ffn_side.send(times, ffn_outputs, layout.devices)
        attention_side.run(times, attention.absorb, carry, ffn_output)
    return attention_side, ffn_side
