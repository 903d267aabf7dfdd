"""The names of stored parameters. They belong to the format, so they outlive those of `Params`."""

from typing import Any

import jax
from jax import Array

from dsv4_jax.model.params import (
    Attention,
    Compressor,
    DSparkHead,
    Indexer,
    JoinedMtpHead,
    LatentAttention,
    Moe,
    MtpHead,
    Params,
    Projection,
)
from pallas_kernels.formats.weights import Fp8, Split, Tiled
from pallas_kernels.hyper_connection.reference import Connection

_ARRAY_NAMES = {Fp8: ("codes", "scales"), Split: ("terms",), Tiled: ("words", "row_scales")}


def by_name(params: Params) -> dict[str, Any]:
    """Every parameter that tensors fill, or its `Stack` if `params` is a description."""
    named = {
        "embed": params.embedding,
        **_connection("hc_attn", params.attention_connection),
        **_attention(params.attention),
        **_connection("hc_ffn", params.ffn_connection),
        **(_moe(params.moe) if params.moe else {}),
        **_connection("hc_head", params.head_connection),
        "head": params.head,
    }
    for ratio, compressor in params.compressors.items():
        named |= _compressor(f"{ratio}.compressor", compressor)
    for ratio, indexer in params.indexers.items():
        named |= _indexer(f"{ratio}.indexer", indexer)
    if mlp := params.mlp:
        named |= {"ffn.w1_w3": mlp.gate_up, "ffn.w2": mlp.down}
    if recall := params.recall:
        named |= {"engram.wkv": recall.keys_value, "engram.q_k": recall.gains}
    if draft := params.draft:  # converted folders keep it as released, so these are not stored
        named |= {f"mtp.{name}": param for name, param in _draft(draft).items()}
    return {name: param for name, param in named.items() if param is not None}


def arrays_by_name(param: Any) -> dict[str, Any]:
    """One parameter's arrays, in the order of its leaves."""
    names = _ARRAY_NAMES.get(type(param), ("values",))
    return {names[index]: array for index, array in enumerate(jax.tree.leaves(param))}


def _attention(attention: Attention | LatentAttention) -> dict[str, Any]:
    own: dict[str, Any]
    if isinstance(attention, Attention):
        own = {"attn.attn_sink": attention.sinks, "attn.wo_a": attention.output_down}
    else:
        own = {"attn.wk_b": attention.heads.keys, "attn.wv_b": attention.heads.values}
    return {
        "attn.wq_a_wkv": attention.query_kv,
        "attn.q_norm": attention.query_gain,
        "attn.kv_norm": attention.kv_gain,
        "attn.wq_b": attention.query_up,
        **own,
        "attn.wo_b": attention.output_up,
    }


def _moe(moe: Moe) -> dict[str, Any]:
    return {
        "ffn.gate.weight": moe.router,
        "ffn.gate.bias": moe.routing.bias,
        "ffn.gate.tid2eid": moe.routing.tables,
        "ffn.experts.w1_w3": moe.gate_up,
        "ffn.experts.w2": moe.down,
        "ffn.shared_experts.w1_w3": moe.shared_gate_up,
        "ffn.shared_experts.w2": moe.shared_down,
    }


def _indexer(owner: str, indexer: Indexer) -> dict[str, Any]:
    named = _compressor(f"{owner}.compressor", indexer.compressor) if indexer.compressor else {}
    if keys := indexer.projection:
        named[f"{owner}.wk"] = keys.matrix
        named |= {f"{owner}.k_norm": keys.gain, f"{owner}.k_norm.bias": keys.bias}
    named[f"{owner}.wq_b"] = indexer.query_up
    return named | {f"{owner}.weights_proj": indexer.head_weights}


def _draft(head: MtpHead | JoinedMtpHead | DSparkHead) -> dict[str, Any]:
    if isinstance(head, MtpHead):
        own = _projection("h_proj", head.from_streams) | _projection("e_proj", head.from_token)
    elif isinstance(head, JoinedMtpHead):
        own = {"enorm": head.token_gain, "hnorm": head.hidden_gain, "eh_proj": head.from_both}
    else:
        own = _projection("main_proj", head.from_taps)
        own |= {"markov_w1": head.markov_embedding, "markov_w2": head.markov_head}
        own["confidence_head"] = head.confidence
    return by_name(head.blocks) | own


def _projection(owner: str, projection: Projection) -> dict[str, Any]:
    return {owner: projection.matrix, f"{owner}.norm": projection.gain}


def _connection(owner: str, connection: Connection | Array) -> dict[str, Any]:
    if not isinstance(connection, Connection):
        return {f"{owner}.norm": connection}
    return {
        f"{owner}.fn": connection.projection,
        f"{owner}.scale": connection.scale,
        f"{owner}.base": connection.base,
        f"{owner}.norm": connection.gain,
    }


def _compressor(owner: str, compressor: Compressor) -> dict[str, Any]:
    return {
        f"{owner}.wkv_wgate": compressor.value_gate,
        f"{owner}.ape": compressor.bias,
        f"{owner}.norm": compressor.gain,
    }
