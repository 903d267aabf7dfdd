"""Defines the FFN sublayer: a dense MLP, or a mixture of routed experts and a shared one."""

import math
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from dsv4_jax.config.layers import Mixture, Mlp
from dsv4_jax.model.adapters import Terms, terms_of
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Moe, Params
from dsv4_jax.model.tensor_shards import whole_linear
from dsv4_jax.parallel.collectives import all_rows, own_rows
from dsv4_jax.parallel.experts import Exchange
from dsv4_jax.parallel.layout import TENSOR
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
        matrices = params.mlp.gate_up, params.mlp.down
        terms = terms_of(model, params, "mlp", layer)
        return _mlp(terms, "", *matrices, x, spec.width, math.inf), None, bank
    assert params.moe
    # Tensor shards have the same rows, so each takes a share of them to the experts.
    shards, count = model.layout.split(TENSOR), len(tokens)
    x = own_rows(plain(x), shards) if shards else x
    tokens, forced = own_rows((tokens, forced), shards, fill=-1)
    terms = terms_of(model, params, "moe", layer)
    terms = terms._replace(slot=own_rows(terms.slot, shards, fill=-1))
    y, chosen, bank = _mixture(model, spec, params.moe, terms, layer, x, tokens, forced, bank)
    return all_rows(y, shards, count), all_rows(chosen, shards, count), bank


def _mixture(
    model: Model,
    spec: Mixture,
    weights: Moe,
    terms: Terms,
    layer: Index,
    x: Operand,
    tokens: Array,
    forced: Array | None,
    bank: ExpertBank | None,
) -> tuple[Array, Array, ExpertBank | None]:
    """Runs the shared and routed experts for rows that no other device has."""
    ops, limit, exchange = model.ops, spec.swiglu_limit, None
    chosen, routing_weights = _route(model, spec, weights, layer, x, tokens, forced)
    shared = None
    if (gate_up := weights.shared_gate_up) and (down := weights.shared_down):
        shared = _mlp(terms, "shared_", gate_up, down, x, spec.shared_width, limit)
    rows = x, chosen, routing_weights
    held = weights.down.shape[1] if bank is None else bank.experts
    if held < spec.experts:
        exchange = Exchange(ops, model.layout.expert_axes, chosen, spec.experts, held)
        rows = exchange.dispatch(plain(x), routing_weights)

    matrices, options = (weights.gate_up, weights.down, layer), dict[str, Any](limit=limit)
    if bank and bank.read_only:
        matrices = *bank.copy_layer(layer), 0
    elif bank:
        bank, options["slots"] = bank.gather(rows[1], layer)
        matrices = *bank.slots, 0
    if not exchange:
        return ops.experts(*rows, shared, *matrices, **options), chosen, bank
    outputs = ops.expert_outputs(*rows, *matrices, devices=exchange.devices, **options)
    return ops.add_expert_outputs(*exchange.collect(*outputs), shared), chosen, bank


def _route(
    model: Model,
    spec: Mixture,
    weights: Moe,
    layer: Index,
    x: Operand,
    tokens: Array,
    forced: Array | None,
) -> tuple[Array, Array]:
    """Returns each row's top-k experts [T, k] and their routing weights."""
    router_logits = model.ops.linear(x, weights.router, layer, dtype=jnp.float32)
    scoring = {"scale": spec.scale, "scoring": spec.scoring, "normalize": spec.normalize}
    route = partial(model.ops.route, **scoring, groups=spec.groups)
    chosen, routing_weights = route(router_logits, tokens, weights.routing, layer)
    if forced is None:
        return chosen, routing_weights
    # The router weighs forced experts as it does hashed ones, from a table by row number.
    is_forced = forced[:, :1] >= 0
    table = Routing(jnp.zeros_like(router_logits[:1]), forced[None], jnp.zeros(1, jnp.int32))
    row_numbers = jnp.where(is_forced[:, 0], jnp.arange(len(forced)), -1)
    forced_experts, forced_weights = route(router_logits, row_numbers, table, 0)
    chosen = jnp.where(is_forced, forced_experts, chosen)
    return chosen, jnp.where(is_forced, forced_weights, routing_weights)


def _mlp(
    terms: Terms, prefix: str, gate_up: Dense, down: Dense, x: Operand, width: int, limit: float
) -> Array:
    """Runs a SwiGLU MLP, and gathers the outputs of any matrix that tensor parallelism has cut."""
    model, layer = terms.model, terms.layer
    both = terms.add(f"{prefix}gate_up", x, whole_linear(model, x, gate_up, layer, 2 * width))
    hidden = model.ops.swiglu(both, limit=limit, group=down.input_group)
    y = whole_linear(model, hidden, down, layer, model.config.hidden_size)
    return terms.add(f"{prefix}down", hidden, y)
