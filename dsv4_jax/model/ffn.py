"""Defines the FFN sublayer: a dense MLP, or a mixture of routed experts and a shared one."""

import math
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from dsv4_jax.config.layers import Mixture, Mlp
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Params
from dsv4_jax.parallel import experts
from pallas_kernels.expert_bank.reference import ExpertBank
from pallas_kernels.formats.activations import Operand, plain
from pallas_kernels.formats.weights import Dense, Index
from pallas_kernels.router.reference import Routing


def feed_forward(
    model: Model,
    spec: Mixture | Mlp,
    params: Params,
    layer: Index,
    x: Operand,
    tokens: Array,
    forced: Array | None = None,  # [T, k] experts; a row of -1 is left to the router
    bank: ExpertBank | None = None,  # the routed experts, if they are offloaded
) -> tuple[Array, Array | None, ExpertBank | None]:
    """Returns the output [T, D], any top-k experts [T, k], and the expert bank.

    `layer` is the index among the FFNs of the same kind.
    """
    if isinstance(spec, Mlp):
        assert params.mlp
        return _mlp(model, params.mlp.gate_up, params.mlp.down, layer, x, math.inf), None, bank
    ops, weights, limit = model.ops, params.moe, spec.swiglu_limit
    assert weights
    router_logits = ops.linear(x, weights.router, layer, dtype=jnp.float32)
    scoring = {"scale": spec.scale, "scoring": spec.scoring, "normalize": spec.normalize}
    route = partial(ops.route, **scoring, groups=spec.groups)
    chosen, routing_weights = route(router_logits, tokens, weights.routing, layer)
    if forced is not None:
        # The router weighs forced experts as it does hashed ones, from a table by row number.
        is_forced = forced[:, :1] >= 0
        table = Routing(jnp.zeros_like(router_logits[:1]), forced[None], jnp.zeros(1, jnp.int32))
        row_numbers = jnp.where(is_forced[:, 0], jnp.arange(len(forced)), -1)
        forced_experts, forced_weights = route(router_logits, row_numbers, table, 0)
        chosen = jnp.where(is_forced, forced_experts, chosen)
        routing_weights = jnp.where(is_forced, forced_weights, routing_weights)

    if weights.shared_gate_up and weights.shared_down:
        shared = _mlp(model, weights.shared_gate_up, weights.shared_down, layer, x, limit)
    else:
        shared = jnp.zeros_like(plain(x))
    local_experts = weights.down.shape[1] if bank is None else bank.experts
    rows = x, chosen, routing_weights
    if local_experts < spec.experts:
        rows = experts.dispatch(model.layout, local_experts, plain(x), chosen, routing_weights)

    matrices, options = (weights.gate_up, weights.down, layer), dict[str, Any](limit=limit)
    if bank is not None:
        bank, options["slots"] = bank.gather(rows[1], layer)
        matrices = *bank.slots, 0
    if local_experts == spec.experts:
        return ops.experts(*rows, shared, *matrices, **options), chosen, bank
    part = ops.experts_part(*rows, *matrices, **options)
    return experts.combine(model.layout, part, shared), chosen, bank


def _mlp(
    model: Model, gate_up: Dense, down: Dense, layer: Index, x: Operand, limit: float
) -> Array:
    ops = model.ops
    return ops.linear(ops.swiglu(ops.linear(x, gate_up, layer), limit=limit), down, layer)
