"""Runs the backbone over one whole sequence, with no cache, in a differentiable form.

It is for small models: attention is by masks and every expert sees every token. All is float32,
with matrix products at JAX's default precision, and only `Plain` float32 weights get a gradient.
`dsv4_jax.functional` is its public interface.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.model import streams
from dsv4_jax.model.attention.masked import Indexing, Made, masked_attention
from dsv4_jax.model.layer import Carry, Rows, bind, run_layer, settled
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Params
from dsv4_jax.model.rounding import EXACT, Rounding
from pallas_kernels.formats.weights import Dense, Grouped, Index
from pallas_kernels.ops import Ops
from pallas_kernels.swiglu.reference import activate
from pallas_kernels.tiling import all_at_once

# These reference ops are used unchanged. Outputs that are activations are rounded; weights are not.
UNROUNDED_OPS = "route", "weigh_streams"
NORM_OPS = "layer_norm", "norm_for_linears", "rms_norm"
STREAM_OPS = "add_engram", "read_streams", "sum_streams", "write_streams"
ROUNDED_OPS = *NORM_OPS, *STREAM_OPS, "prepare_heads", "rotate_heads", "swiglu"


class Trace(NamedTuple):
    """Holds one layer's choices and its output streams."""

    experts: Array | None  # [T, k]
    indexing: Indexing | None
    streams: Array  # [T, n, D]


def sequence_model(config: ModelConfig, rounding: Rounding = EXACT) -> Model:
    """Returns the `Model` for `forward`, and for `embed` and `logits`."""
    names = *UNROUNDED_OPS, *ROUNDED_OPS
    ops: dict[str, Any] = {name: partial(getattr(Ops, name), over=all_at_once) for name in names}
    ops["grouped_linear"] = partial(_grouped_linear, rounding)
    ops["experts"] = partial(_experts, rounding)
    ops = {name: op if name in UNROUNDED_OPS else rounding.of_op(op) for name, op in ops.items()}

    def pass_streams(values: Array, y: Array, mixing: Array, *reader: Any, **options: float) -> Any:
        values = ops["write_streams"](values, y, mixing)
        return values, *ops["read_streams"](values, *reader, **options)

    ops |= {"linear": partial(_linear, rounding), "pass_streams": pass_streams}
    return Model(config, jnp.float32, Ops(**ops), rounding=rounding)


def forward(
    model: Model,
    params: Params,
    embedded: Array,
    tokens: Array,
    engram_rows: Array | None = None,  # uint32 [T, *Engram.shape], from its tables
    *,
    experts: Mapping[int, Array] = {},  # by layer, [T, k]; a row of -1 is not forced
    picks: Mapping[int, Array] = {},  # by layer, [T, any width]; -1 as for experts
) -> tuple[Array, list[Trace]]:
    """Runs all layers on the streams [T, n, D] of `tokens` [T], which start at position 0.

    Returns the streams that the head reads, and each layer's trace.
    """
    rows = Rows(tokens, jnp.zeros_like(tokens), jnp.arange(len(tokens)), engram_rows=engram_rows)
    carry, traces = Carry({}, streams.start(model, embedded), Made()), []
    for number in range(len(model.config.layers)):
        layer, attend = bind(model, params, number), partial(masked_attention, picks.get(number))
        carry, choices = run_layer(layer, rows, carry, attend, experts.get(number))
        carry = settled(model, carry)
        traces.append(Trace(*choices, carry.streams.values))
    return streams.end(model, carry.streams), traces


def _linear(
    rounding: Rounding, x: Array, weight: Dense, layer: Index, *, dtype: DTypeLike | None = None
) -> Array:
    x, matrix = rounding.of_input(x, weight), weight.expand(layer)
    y = jnp.einsum("ti,oi->to", x, matrix, preferred_element_type=dtype)
    return y if dtype == jnp.float32 else rounding.of_activation(y)


def _grouped_linear(
    rounding: Rounding, x: Array, weight: Grouped, layer: Index, *, quantize: bool = False
) -> Array:
    groups = x.reshape(len(x), weight.shape[1], -1)
    groups = rounding.of_input(groups, weight) if quantize else groups
    return jnp.einsum("tgi,goi->tgo", groups, weight.expand(layer)).reshape(len(x), -1)


def _experts(
    rounding: Rounding,
    x: Array,
    chosen: Array,
    weights: Array,
    shared: Array | None,
    gate_up: Grouped,
    down: Grouped,
    layer: Index,
    *,
    limit: float,
) -> Array:
    """Computes the `experts` op densely: an expert that is not chosen runs with zero weight."""
    dense_weights = (jax.nn.one_hot(chosen, gate_up.shape[1]) * weights[..., None]).sum(1)
    x = rounding.of_input(x, gate_up)
    gate, up = (jnp.einsum("td,efd->tef", x, w) for w in jnp.split(gate_up.expand(layer), 2, 1))
    gate, up = map(rounding.of_activation, (gate, up))
    hidden = dense_weights[..., None] * activate(gate, up, limit)
    hidden = rounding.of_input(rounding.of_activation(hidden), down)
    routed = jnp.einsum("tef,edf->td", hidden, down.expand(layer))
    return routed if shared is None else routed + shared
