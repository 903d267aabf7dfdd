"""Describes the tensors of DeepSeek-V4 and V4.1, under DeepSeek's own names."""

from dataclasses import replace
from functools import partial
from typing import Any

from dsv4_jax.config.layers import Compression, Keys, Makes, ModelConfig, Mtp, MultiQuery
from dsv4_jax.families.tensors import common
from dsv4_jax.families.tensors.common import ABSENT, bf16, embedding, floats, gains, makers
from dsv4_jax.families.tensors.dtypes import TensorType
from dsv4_jax.families.tensors.naming import Naming
from dsv4_jax.families.tensors.spec import Cut, Form, ParamSpec, Scaling, Storage, map_specs
from dsv4_jax.model import params
from dsv4_jax.model.params import Compressor, DSparkHead, Indexer, MtpHead, Params
from pallas_kernels.hyper_connection.reference import Connection

NAMING = Naming(
    draft="mtp.",
    renames={  # from what transformers saves
        r"^model\.": "",
        r"^embed_tokens\.": "embed.",
        r"^lm_head\.": "head.",
        r"^hc_head\.hc_": "hc_head_",
        r"\.attn\.norm\.": ".attn.kv_norm.",
        r"\.weight_scale_inv$": ".scale",
    },
    skipped=r"^(vision\.|aligner\.|image_(start|end|newline|pad)$)|\.gate\.bias_vl$",
)

_FFN = common.FfnNames("w1", "w3", "w2", "bias")
_fp8: Any = partial(ParamSpec, Form.DENSE, Storage.FP8)
_groups: Any = partial(ParamSpec, Form.GROUPS, Storage.FP8)
_split: Any = partial(ParamSpec, Form.SPLIT, Storage.F32)


def describe(config: ModelConfig, markov_names: tuple[str, str]) -> Params:
    """Describes the model. `markov_names` name DSpark's Markov embedding and Markov head."""
    layers = [f"layers.{index}." for index in range(len(config.layers))]
    vocabulary = config.vocab_size, config.hidden_size
    description = _layers(config, layers, head="").replace(
        embedding=embedding("embed", [""], {"embed.weight": vocabulary}),
        head=bf16("head", [""], {"head.weight": vocabulary}, cut=Cut.TENSOR),
        recall=_engram(config, layers),
        draft=common.as_draft(_draft(config, *markov_names)) if config.draft else None,
    )
    return map_specs(partial(replace, scaling=Scaling(config.release.block)), description)


def table_names(config: ModelConfig) -> list[tuple[str, str]]:
    """Returns the names of the codes and of the scales of each Engram table."""
    owners = (f"layers.{layer}.engram.embed." for layer in config.engram_layers)
    return [(owner + "weight", owner + "scale") for owner in owners]


def table_tensors(config: ModelConfig) -> dict[str, TensorType]:
    """Returns the types of Engram's tables, which stay on the host and so are not parameters."""
    tensors = {}
    if engram := config.engram:
        for (codes, scales), rows in zip(table_names(config), engram.table_rows, strict=True):
            tensors[codes] = TensorType("F8_E4M3", (rows, engram.head_dim))
            tensors[scales] = TensorType("F8_E8M0", (rows, -(-engram.head_dim // engram.group)))
    return tensors


def _draft(config: ModelConfig, lookup: str, head: str) -> MtpHead | DSparkHead:
    draft, hidden = config.draft, config.hidden_size
    assert draft
    prefixes = [f"mtp.{index}." for index in range(len(draft.blocks))]
    first, last = prefixes[:1], prefixes[-1:]
    blocks = _layers(config.draft_blocks, prefixes, head=prefixes[-1])

    def projection(norm: str, matrix: str, inputs: int) -> params.Projection:
        gain = gains(f"{matrix}.norm", first, {f"{norm}.weight": (hidden,)})
        return params.Projection(gain, _fp8(matrix, first, {f"{matrix}.weight": (hidden, inputs)}))

    if isinstance(draft, Mtp):
        from_streams = projection("hnorm", "h_proj", hidden)
        return MtpHead(blocks, from_streams, projection("enorm", "e_proj", hidden))
    markov = config.vocab_size, draft.markov_rank
    confidence = {"confidence_head.proj.weight": (1, hidden + draft.markov_rank)}
    return DSparkHead(
        blocks=blocks,
        from_taps=projection("main_norm", "main_proj", hidden * len(draft.tapped)),
        markov_embedding=embedding("markov_w1", last, {f"markov_head.{lookup}.weight": markov}),
        markov_head=bf16("markov_w2", last, {f"markov_head.{head}.weight": markov}),
        confidence=gains("confidence_head", last, confidence),
    )


def _layers(config: ModelConfig, layers: list[str], head: str) -> Params:
    """Describes what the backbone and draft blocks share. `layers` and `head` are name prefixes."""
    attn, compressions = [prefix + "attn." for prefix in layers], config.compressions
    return Params(
        embedding=ABSENT,
        attention_connection=_connection(config, layers, "attn", "attn_norm"),
        attention=_attention(config, attn),
        compressors={x.name: _compressor(config, x, attn, Makes.ENTRIES) for x in compressions},
        indexers={x.name: _indexer(config, x, attn) for x in compressions if x.selection},
        ffn_connection=_connection(config, layers, "ffn", "ffn_norm"),
        moe=common.moe(config, [prefix + "ffn." for prefix in layers], _FFN),
        head_connection=_connection(config, [head], "head", "norm"),
        head=ABSENT,
    )


def _connection(config: ModelConfig, layers: list[str], name: str, norm: str) -> Connection:
    n, hidden, residual = config.streams, config.hidden_size, config.layers[0].residual
    gain = gains(f"hc_{name}.norm", layers, {f"{norm}.weight": (hidden,)})
    if name == "head" and residual and residual.shifted:  # the last sublayer gives the read weights
        return gain
    rows, scales = (n, 1) if name == "head" else (2 * n + n * n, 3)
    scale = {f"hc_{name}_scale": (scales,)}
    return Connection(
        projection=_split(f"hc_{name}.fn", layers, {f"hc_{name}_fn": (rows, n * hidden)}),
        scale=floats(f"hc_{name}.scale", layers, scale, mean=0.5, spread=0.1),
        base=floats(f"hc_{name}.base", layers, {f"hc_{name}_base": (rows,)}, spread=0.5),
        gain=gain,
    )


def _attention(config: ModelConfig, layers: list[str]) -> params.Attention:
    spec = config.attention
    assert isinstance(spec, MultiQuery)
    hidden, rank, width = config.hidden_size, spec.query_rank, spec.head_dim
    groups, heads = spec.output_groups, spec.heads * width
    low_rank = groups * spec.output_rank
    down = {"wq_a.weight": (rank, hidden), "wkv.weight": (width, hidden)}
    output_down = {"wo_a.weight": (low_rank, heads // groups)}
    output_up = {"wo_b.weight": (hidden, low_rank)}
    return params.Attention(
        query_kv=_fp8("attn.wq_a_wkv", layers, down),
        query_gain=gains("attn.q_norm", layers, {"q_norm.weight": (rank,)}),
        kv_gain=gains("attn.kv_norm", layers, {"kv_norm.weight": (width,)}),
        query_up=common.query_up(config, _fp8, layers, "wq_b.weight"),
        sinks=floats("attn.attn_sink", layers, {"attn_sink": (spec.heads,)}, cut=Cut.TENSOR),
        output_down=_groups("attn.wo_a", layers, output_down, count=groups, cut=Cut.TENSOR),
        output_up=_fp8("attn.wo_b", layers, output_up, **common.ATTENTION_OUTPUT),
    )


def _compressor(
    config: ModelConfig, compression: Compression, attn: list[str], made: Makes
) -> Compressor:
    owner, width = "compressor.", config.attention.head_dim
    if made is Makes.KEYS and compression.selection:
        owner, width = "indexer.compressor.", compression.selection.head_dim
    layers, raw = makers(config, compression, made, attn, owner), width * (1 + compression.overlap)
    matrices = ["wkv.weight", "wgate.weight"] if compression.ratio > 1 else ["wkv.weight"]
    parts, name = dict.fromkeys(matrices, (raw, config.hidden_size)), f"{compression.name}.{owner}"
    bias = floats(name + "ape", layers, {"ape": (compression.ratio, raw)}, spread=0.5)
    return Compressor(
        value_gate=bf16(name + "wkv_wgate", layers, parts),
        bias=bias if compression.biased else None,
        gain=gains(name + "norm", layers, {"norm.weight": (width,)}),
    )


def _indexer(config: ModelConfig, compression: Compression, attn: list[str]) -> Indexer:
    selection = compression.selection
    assert selection
    if selection.keys is Keys.POOLED:
        compressor = _compressor(config, compression, attn, Makes.KEYS)
        return common.indexer(config, compression, attn, compressor=compressor)
    layers, width = makers(config, compression, Makes.KEYS, attn, "indexer."), selection.head_dim
    owner = f"{compression.name}.indexer"
    projection = params.KeyProjection(
        matrix=bf16(f"{owner}.wk", layers, {"wk.weight": (width, config.attention.head_dim)}),
        gain=gains(f"{owner}.k_norm", layers, {"k_norm.weight": (width,)}),
        bias=None,
    )
    return common.indexer(config, compression, attn, projection=projection)


def _engram(config: ModelConfig, layers: list[str]) -> params.EngramWeights | None:
    if not (engram := config.engram):
        return None
    prefixes = [layers[index] + "engram." for index in config.engram_layers]
    n, hidden = config.streams, config.hidden_size
    keys_value = (n + 1) * hidden, engram.columns * engram.head_dim
    return params.EngramWeights(
        keys_value=_fp8("engram.wkv", prefixes, {"wkv.weight": keys_value}),
        gains=gains("engram.q_k", prefixes, {"q_weight": (n, hidden), "k_weight": (n, hidden)}),
    )
