"""The parts of a layer that treat each token alone, however past tokens are kept.

On a mesh they run inside `shard_map`, and H is a device's own heads.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from dsv4_jax.cache.pools import PoolSpec, describe_pools
from dsv4_jax.config.layers import Compression, Keys, Mixture, Mlp, ModelConfig, Selection
from dsv4_jax.model.params import Attention, Compressor, Indexer, LatentAttention, Moe, Params
from dsv4_jax.parallel import experts
from dsv4_jax.parallel.collectives import gather
from dsv4_jax.parallel.layout import ONE_DEVICE, TENSOR, Layout
from pallas_kernels.expert_bank.reference import ExpertBank
from pallas_kernels.formats.activations import Operand, plain
from pallas_kernels.formats.numbers import narrow
from pallas_kernels.formats.weights import Dense, Index
from pallas_kernels.hyper_connection.reference import Connection
from pallas_kernels.ops import Ops
from pallas_kernels.router.reference import Routing

KEY_NORM_EPS = 1e-6  # of the layer norm of index keys, whatever the config says of other norms


@dataclass(frozen=True)
class Model:
    """All that is static about a model. It is hashable, so it can key compiled programs."""

    config: ModelConfig
    dtype: DTypeLike  # of activations: bfloat16 rounds as the publisher does, float32 nothing
    ops: Ops
    layout: Layout = ONE_DEVICE
    tpu_formats: bool = False  # of weights and pools, which the TPU kernels need

    @property
    def pools(self) -> dict[str, PoolSpec]:
        specs = describe_pools(self.config, self.dtype)
        return {n: spec.in_lines() for n, spec in specs.items()} if self.tpu_formats else specs


def embed(model: Model, params: Params, tokens: Array) -> Array:
    """[T] -> streams [T, n, D]. A negative token is padding."""
    rows = narrow(params.embedding.expand(jnp.maximum(tokens, 0)), model.dtype)
    return jnp.repeat(rows[:, None], model.config.streams, axis=1)


def read_connection(
    model: Model, connection: Connection | Array, layer: Index, streams: Array
) -> tuple[Array, Array | None]:
    """A normalised input [T, D], and any mixing with which `Ops.write_streams` adds an output."""
    if not isinstance(connection, Connection):
        return model.ops.rms_norm(streams[:, 0], connection, layer, eps=model.config.norm_eps), None
    return model.ops.read_streams(streams, connection, layer, **connection_constants(model))


def connection_constants(model: Model) -> dict[str, float]:
    residual, norm_eps = model.config.layers[0].residual, model.config.norm_eps
    assert residual
    return {"rounds": residual.sinkhorn_rounds, "eps": residual.eps, "norm_eps": norm_eps}


def attention_inputs(
    model: Model, weights: Attention | LatentAttention, layer: Index, x: Operand
) -> tuple[Operand, Array]:
    """The queries' latent [T, query rank], and the token's own row [T, d] before its norm."""
    config, ops = model.config, model.ops
    both = ops.linear(x, weights.query_kv, layer)
    latent = ops.norm_for_linears(both, weights.query_gain, layer, eps=config.norm_eps)
    return latent, both[:, config.query_rank :]


def attention_queries(
    model: Model, weights: Attention | LatentAttention, layer: Index, latent: Operand, turn: Array
) -> Array:
    """[T, H, d]."""
    config, ops, rows = model.config, model.ops, len(turn)
    queries = ops.linear(latent, weights.query_up, layer).reshape(rows, -1, config.query_dim)
    if isinstance(weights, LatentAttention):
        unrotated, tails = jnp.split(queries, [config.query_dim - turn.shape[1]], axis=2)
        absorbed = ops.grouped_linear(unrotated.reshape(rows, -1), weights.heads.keys, layer)
        queries = jnp.concatenate([absorbed.reshape(*tails.shape[:2], -1), tails], axis=2)
    norm_eps = config.norm_eps if config.normalizes_queries else None
    return ops.rotate_heads(queries, turn, norm_eps=norm_eps)


def attention_output(
    model: Model, weights: Attention | LatentAttention, layer: Index, heads: Array, turn_back: Array
) -> Array:
    """[T, H, d or latent rank] -> [T, D]."""
    config, ops = model.config, model.ops
    if isinstance(weights, LatentAttention):
        down = weights.heads.values
    else:  # values are rotated rows, so the query's own turn is undone first
        down, heads = weights.output_down, ops.rotate_heads(heads, turn_back)
    heads = heads.reshape(len(heads), -1)
    low_rank = ops.grouped_linear(heads, down, layer, quantize=config.quantizes_heads)
    low_rank = _whole(model, low_rank, config.output_groups * config.output_rank)
    return _whole(model, ops.linear(low_rank, weights.output_up, layer), config.hidden_size)


def gate_bias(compression: Compression, weights: Compressor) -> Array:
    """[layers, ratio, w]."""
    if weights.bias is not None:
        return weights.bias
    layers, both, _ = weights.value_gate.shape
    return jnp.zeros((layers, compression.ratio, both // 2), jnp.float32)


def indexer_inputs(
    model: Model, selection: Selection, weights: Indexer, layer: Index, x: Operand, latent: Operand
) -> tuple[Array, Array]:
    """Index queries [T, heads, head dim] before their rotation, and head weights [T, heads]."""
    queries = model.ops.linear(latent, weights.query_up, layer)
    head_weights = model.ops.linear(x, weights.head_weights, layer)
    by_head = queries.reshape(len(queries), selection.heads, -1)
    return _rotated_last(model, selection, by_head), head_weights


def index_keys(
    model: Model, selection: Selection, weights: Indexer, layer: Index, x: Operand
) -> Array:
    """Projected keys [T, head dim] before their rotation, of normalised entries or of inputs."""
    ops, own = model.ops, weights.projection
    assert own
    keys = ops.linear(x, own.matrix, layer)
    if own.bias is None:
        keys = ops.rms_norm(keys, own.gain, layer, eps=model.config.norm_eps)
    else:
        keys = ops.layer_norm(keys, own.gain, own.bias, layer, eps=KEY_NORM_EPS)
    return _rotated_last(model, selection, keys)


def _rotated_last(model: Model, selection: Selection, x: Array) -> Array:
    """Puts index channels in the order that ops rotate. Queries and keys move alike."""
    if selection.keys is not Keys.INPUT:
        return x
    rotated, rest = jnp.split(x, [model.config.layers[0].rotary.channels], axis=-1)
    if selection.pairs_halves:
        rotated = jnp.stack(jnp.split(rotated, 2, axis=-1), axis=-1).reshape(rotated.shape)
    return jnp.concatenate([rest, rotated], axis=-1)


def ffn(
    model: Model,
    spec: Mixture | Mlp,
    params: Params,
    layer: Index,
    x: Operand,
    tokens: Array,
    forced: Array | None = None,  # [T, k] experts; a row of -1 is left to the router
    bank: ExpertBank | None = None,  # the routed experts, if they are offloaded
) -> tuple[Array, Array | None, ExpertBank | None]:
    """Returns the output [T, D], any experts [T, k] that made it, and the bank.

    `layer` counts the FFNs of its own kind.
    """
    if isinstance(spec, Mixture):
        assert params.moe
        return _mixture(model, spec, params.moe, layer, x, tokens, forced, bank)
    assert params.mlp
    return _mlp(model, params.mlp.gate_up, params.mlp.down, layer, x, math.inf), None, bank


def _mlp(
    model: Model, gate_up: Dense, down: Dense, layer: Index, x: Operand, limit: float
) -> Array:
    ops = model.ops
    return ops.linear(ops.swiglu(ops.linear(x, gate_up, layer), limit=limit), down, layer)


def _mixture(
    model: Model,
    ffn: Mixture,
    weights: Moe,
    layer: Index,
    x: Operand,
    tokens: Array,
    forced: Array | None,
    bank: ExpertBank | None,
) -> tuple[Array, Array, ExpertBank | None]:
    ops, limit = model.ops, ffn.swiglu_limit
    affinity = ops.linear(x, weights.router, layer, dtype=jnp.float32)
    chosen, shares = _route(model, ffn)(affinity, tokens, weights.routing, layer)
    if forced is not None:
        chosen, shares = _reroute(model, ffn, affinity, forced, (chosen, shares))
    shared = _mlp(model, weights.shared_gate_up, weights.shared_down, layer, x, limit)
    held = weights.down.shape[1] if bank is None else bank.experts
    rows = x, chosen, shares
    if held < ffn.experts:
        rows = experts.dispatch(model.layout, held, plain(x), chosen, shares)

    matrices, options = (weights.gate_up, weights.down, layer), dict[str, Any](limit=limit)
    if bank is not None:
        bank, options["slots"] = bank.gather(rows[1], layer)
        matrices = *bank.slots, 0
    if held == ffn.experts:
        return ops.experts(*rows, shared, *matrices, **options), chosen, bank
    part = ops.experts_part(*rows, *matrices, **options)
    return experts.combine(model.layout, part, shared), chosen, bank


def _route(model: Model, ffn: Mixture) -> Callable[..., tuple[Array, Array]]:
    return partial(model.ops.route, scale=ffn.scale, sigmoid=ffn.sigmoid, groups=ffn.groups)


def _reroute(
    model: Model, ffn: Mixture, affinity: Array, forced: Array, own: tuple[Array, Array]
) -> tuple[Array, Array]:
    """The router weighs given experts as it weighs hashed ones, from a table of the rows."""
    given = forced[:, :1] >= 0
    table = Routing(jnp.zeros_like(affinity[:1]), forced[None], jnp.zeros(1, jnp.int32))
    rows = jnp.where(given[:, 0], jnp.arange(len(forced)), -1)
    chosen, shares = _route(model, ffn)(affinity, rows, table, 0)
    return jnp.where(given, chosen, own[0]), jnp.where(given, shares, own[1])


def logits(model: Model, params: Params, streams: Array) -> Array:
    """The streams at their end [T, n or 1, D] -> float32 [T, vocabulary]."""
    x, _ = read_connection(model, params.head_connection, 0, streams)
    own = model.ops.linear(x, params.head, 0, dtype=jnp.float32)
    return _whole(model, own, model.config.vocab_size)


def _whole(model: Model, y: Array, width: int) -> Array:
    """[T, width], from the outputs of a projection that the sharding table may have cut."""
    return y if y.shape[1] == width else gather(y, model.layout.split(TENSOR), axis=1)
