"""Counts what a step sends when the FFNs have devices of their own, from its traced stages."""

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
    """The bytes that each device of a side sends."""

    layout: Layout
    within: int = 0
    across: int = 0

    def run(self, times: int, program: Any, *arrays: Any, **static: Any) -> Any:
        traced = program.trace(*arrays, **static)
        self.within += times * collective_bytes(traced.jaxpr.jaxpr, self.layout)
        return traced.out_info

    def send(self, times: int, arrays: Any, receivers: int) -> Any:
        """Returns their shapes on that many devices, each of which has one sender's rows."""
        senders = self.layout.devices
        self.across += (
            times * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays)) // senders
        )

        def received(x: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((x.shape[0] // senders * receivers, *x.shape[1:]), x.dtype)

        return jax.tree.map(received, arrays)


def traffic_by_side(model: Model, capacity: Capacity, bucket: int) -> tuple[Traffic, Traffic]:
    """Attention's, then the FFN's."""
    layout, layers, sizes = model.layout, programs.halves(model.config), microbatch_rows(bucket)
    near, far = Traffic(layout), Traffic(layout.ffn_side)
    attention = programs.attention_programs(model, layout.abstract_mesh())
    answer = programs.ffn_programs(programs.ffn_model(model), far.layout.abstract_mesh()).answer
    whole, state = abstract_params(model), abstract_state(model, capacity)
    params, ffns, index = (
        mesh_part(whole, layout),
        Ffns(whole.moe, whole.mlp),
        layers[0].layer_indices,
    )

    plans = blank_plans(bucket, capacity, model.config)
    _, *begun = near.run(1, attention.begin, params, state, plans, bucket=bucket, sizes=sizes)
    near.run(1, attention.end, params, state, *begun)
    arrays = params, state.pools, state.tables, index, begun[1][0], None
    for (spec, decoding, ffn), count in Counter(layer[:3] for layer in layers).items():
        times = count * len(sizes)
        _, carry, asked, _ = near.run(
            times, attention.attend, *arrays, spec=spec, decoding=decoding
        )
        lanes = [near.send(times, asked, layout.ffn)] * (layout.devices // layout.ffn)
        _, answers = far.run(times, answer, ffns, None, index, lanes, spec=ffn)
        answered, *_ = far.send(times, answers, layout.devices)
        near.run(times, attention.absorb, carry, answered)
    return near, far
