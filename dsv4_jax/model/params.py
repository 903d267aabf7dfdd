"""Defines the parameter pytree. Arrays are stacked over the layers that have them.

D is the hidden size, H and d the heads and their width, and F an expert's width. Vectors are
float32. Projections that share an input are joined by rows, in the order of their names.
"""

from flax import struct
from jax import Array

from pallas_kernels.formats.weights import Dense, Grouped, Plain
from pallas_kernels.hyper_connection.reference import Connection
from pallas_kernels.low_rank.reference import LowRank
from pallas_kernels.router.reference import Routing


class Attention(struct.PyTreeNode):
    """Holds the weights of attention in which one cached row is both key and value."""

    query_kv: Dense  # [layers, query rank + d, D]
    query_gain: Array  # [layers, query rank]
    kv_gain: Array  # [layers, d]
    query_up: Dense  # [layers, H * d, query rank]
    sinks: Array  # [layers, H]
    output_down: Grouped  # [layers, groups, output rank, H * d / groups]
    output_up: Dense  # [layers, D, groups * output rank]


class HeadMatrices(struct.PyTreeNode):
    """Holds each head's key and value matrices, oriented so that attention runs on the latent."""

    keys: Grouped  # [layers, H, latent rank, key dim]
    values: Grouped  # [layers, H, output rank, latent rank]


class LatentAttention(struct.PyTreeNode):
    """Holds the weights of multi-head latent attention (MLA)."""

    query_kv: Dense  # [layers, query rank + d, D]
    query_gain: Array | None  # [layers, query rank], if that is not 0
    kv_gain: Array  # [layers, latent rank]
    query_up: Dense  # [layers, H * query dim, query rank or else D]
    heads: HeadMatrices
    output_up: Dense  # [layers, D, H * output rank]


class GroupedQueryAttention(struct.PyTreeNode):
    """Holds the weights of grouped-query attention, with G heads in a group."""

    # Its rows go by KV head, so that devices can share them out: G queries, a key and a value.
    query_key_value: Dense  # [layers, KV heads * (G + 2) * d, D]
    head_gains: Array | None  # [layers, 2d]: of queries and then keys, if those are normalised
    output_up: Dense  # [layers, D, H * d]


class Compressor(struct.PyTreeNode):
    """Holds the weights that pool values and gates, each w wide, into entries e wide.

    w is 2e if groups overlap, and otherwise e.
    """

    value_gate: Dense  # [layers, 2w, D]; a ratio of 1 has no gates, so [layers, e, D]
    bias: Array | None  # [layers, ratio, w], if the compression is biased
    gain: Array  # [layers, e]


class KeyProjection(struct.PyTreeNode):
    matrix: Dense  # [layers, index head dim, d or D]: from an entry or from the input
    gain: Array  # [layers, index head dim]
    bias: Array | None  # [layers, index head dim], if the norm is a layer norm


class Indexer(struct.PyTreeNode):
    """Holds an indexer's weights.

    Those for keys are stacked over the layers that make keys, the rest over those that make picks.
    """

    compressor: Compressor | None  # for pooled keys
    query_up: Dense  # [layers, index heads * index head dim, query rank]
    head_weights: Dense  # [layers, index heads, D]
    projection: KeyProjection | None = None  # for keys that are not pooled


class EngramWeights(struct.PyTreeNode):
    """Holds the Engram weights that live on the device. There are n streams."""

    keys_value: Dense  # [layers, (n + 1) * D, columns * Engram head dim]
    gains: Array  # [layers, 2n, D]: of the streams, then of the keys


class Feedforward(struct.PyTreeNode):
    gate_up: Dense  # [layers, 2 * width, D]
    down: Dense  # [layers, D, width]


class Moe(struct.PyTreeNode):
    router: Dense  # [layers, experts, D]
    routing: Routing
    # Offloaded experts are in an `ExpertBank` instead, and these two are None.
    gate_up: Grouped  # [layers, experts, 2F, D]
    down: Grouped  # [layers, experts, D, F]
    shared_gate_up: Dense | None  # [layers, 2 * shared width, D], if there is a shared expert
    shared_down: Dense | None  # [layers, D, shared width]


class Adapters(struct.PyTreeNode):
    """Holds the LoRA adapters that a step's rows may use, each in a slot."""

    factors: dict[str, dict[str, LowRank]]  # by field of `Params`, and then by matrix
    slot: Array | None = None  # [T]: inside a layer, that of each row's adapter, or -1


class Params(struct.PyTreeNode):
    """Holds all of a model's weights.

    Where a `Connection` would only normalise, its gains [layers, D] stand in its place.
    """

    embedding: Plain  # [vocabulary, D]
    attention_connection: Connection | Array
    attention: Attention | LatentAttention | GroupedQueryAttention
    compressors: dict[str, Compressor]  # by `Compression.name`; only V4 and V4.1 have any
    indexers: dict[str, Indexer]  # by `Compression.name`, where there is a selection
    ffn_connection: Connection | Array
    moe: Moe | None
    head_connection: Connection | Array  # a stack of one, which only reads
    head: Dense | None  # [1, vocabulary, D], unless it is tied to the embedding
    mlp: Feedforward | None = None
    recall: EngramWeights | None = None
    draft: "MtpHead | JoinedMtpHead | DSparkHead | None" = None
    adapters: Adapters | None = None  # no checkpoint has any: they join the weights for a step


class Projection(struct.PyTreeNode):
    gain: Array  # [1, D], of the norm that goes with it
    matrix: Dense  # [1, D, in]


class MtpHead(struct.PyTreeNode):
    """Holds an MTP head that projects the streams and the next token apart, and adds them."""

    blocks: Params  # without an embedding or a head: it uses the backbone's
    from_streams: Projection
    from_token: Projection


class JoinedMtpHead(struct.PyTreeNode):
    """Holds an MTP head that concatenates the next token and the hidden state to project them."""

    blocks: Params  # without an embedding or a head
    token_gain: Array  # [1, D]
    hidden_gain: Array  # [1, D]
    from_both: Dense  # [1, D, 2D]: the token first


class DSparkHead(struct.PyTreeNode):
    blocks: Params  # without an embedding or a head
    from_taps: Projection
    markov_embedding: Plain  # [vocabulary, rank]
    markov_head: Dense  # [1, vocabulary, rank]
    confidence: Array  # [1, 1, D + rank]


def without_routed_experts(params: Params) -> Params:
    """Returns what is left when the backbone's routed experts are offloaded."""
    return params.replace(moe=params.moe and params.moe.replace(gate_up=None, down=None))
