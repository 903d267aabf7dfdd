"""Describes the tensors of every family but V4 and V4.1, under transformers' names."""

from dataclasses import replace
from functools import partial

from dsv4_jax.config.layers import Compression, GroupedQuery, Latent, Makes, ModelConfig, Mtp
from dsv4_jax.families.tensors import common
from dsv4_jax.families.tensors.common import ABSENT, bf16, embedding, gains, stored
from dsv4_jax.families.tensors.naming import Naming
from dsv4_jax.families.tensors.spec import Cut, Form, Scaling, map_specs
from dsv4_jax.model import params
from dsv4_jax.model.params import (
    GroupedQueryAttention,
    Indexer,
    JoinedMtpHead,
    LatentAttention,
    Params,
)

_FFN = common.FfnNames("gate_proj", "up_proj", "down_proj", "e_score_correction_bias")
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def naming(config: ModelConfig, stored_layers: int) -> Naming:
    """Returns the naming rules for a checkpoint with `stored_layers` backbone layers.

    An MTP head is stored as one more layer. Its copies of the embedding and the output head are
    skipped, and so are the RoPE frequencies that early Llama checkpoints hold.
    """
    copies = r"\d\.(embed_tokens|shared_head\.head)\.weight$|\.rotary_emb\.inv_freq$"
    tied = {_HEAD: _EMBEDDING} if config.tied_embeddings else {}
    return Naming(draft=_prefix(stored_layers), skipped=copies, tied=tied)


def describe(config: ModelConfig) -> Params:
    layers = [_prefix(index) for index in range(len(config.layers))]
    vocabulary = config.vocab_size, config.hidden_size
    tied = config.tied_embeddings
    spread = config.hidden_size**-0.5 if tied else 1.0  # so that dummy logits have a spread of 1
    description = _layers(config, layers, head="model.").replace(
        embedding=embedding("embed", [""], {_EMBEDDING: vocabulary}, spread=spread),
        head=None if tied else bf16("head", [""], {_HEAD: vocabulary}, cut=Cut.TENSOR),
        draft=common.as_draft(_draft(config)) if config.draft else None,
    )
    scaling = Scaling(config.release.block, "weight_scale_inv", "F32")
    return map_specs(partial(replace, scaling=scaling), description)


def _prefix(layer: int) -> str:
    return f"model.layers.{layer}."


def _draft(config: ModelConfig) -> JoinedMtpHead:
    assert isinstance(config.draft, Mtp)
    assert config.draft.layer
    layers, hidden, release = [_prefix(config.draft.layer)], config.hidden_size, config.release
    # NVIDIA's release stores the draft head's experts in the format of the dense matrices.
    block = replace(config.draft_blocks, release=replace(release, experts=release.dense))
    return JoinedMtpHead(
        blocks=_layers(block, layers, head=layers[0] + "shared_head."),
        token_gain=gains("enorm", layers, {"enorm.weight": (hidden,)}),
        hidden_gain=gains("hnorm", layers, {"hnorm.weight": (hidden,)}),
        from_both=bf16("eh_proj", layers, {"eh_proj.weight": (hidden, 2 * hidden)}),
    )


def _layers(config: ModelConfig, layers: list[str], head: str) -> Params:
    """Describes what the backbone and the MTP head share. `layers` and `head` are name prefixes."""
    attn, mlp = ([prefix + part for prefix in layers] for part in ("self_attn.", "mlp."))
    hidden = (config.hidden_size,)
    attention = _grouped_query if isinstance(config.attention, GroupedQuery) else _latent
    return Params(
        embedding=ABSENT,
        attention_connection=gains("hc_attn.norm", layers, {"input_layernorm.weight": hidden}),
        attention=attention(config, attn),
        compressors={},
        indexers={x.name: _indexer(config, x, attn) for x in config.compressions if x.selection},
        ffn_connection=gains("hc_ffn.norm", layers, {"post_attention_layernorm.weight": hidden}),
        moe=common.moe(config, mlp, _FFN),
        mlp=_feedforward(config, mlp),
        head_connection=gains("hc_head.norm", [head], {"norm.weight": hidden}),
        head=ABSENT,
    )


def _grouped_query(config: ModelConfig, layers: list[str]) -> GroupedQueryAttention:
    spec, hidden, dense = config.attention, config.hidden_size, stored(config, Form.DENSE)
    assert isinstance(spec, GroupedQuery)
    heads = {"q_proj": spec.heads, "k_proj": spec.kv_heads, "v_proj": spec.kv_heads}
    inputs = {f"{name}.weight": (count * spec.head_dim, hidden) for name, count in heads.items()}
    by_kv_head = partial(dense, count=spec.kv_heads, interleaved=True, cut=Cut.TENSOR)
    norms = dict.fromkeys(["q_norm.weight", "k_norm.weight"], (spec.head_dim,))
    output = {"o_proj.weight": (hidden, spec.heads * spec.head_dim)}
    return GroupedQueryAttention(
        query_key_value=by_kv_head("attn.wq_wk_wv", layers, inputs),
        head_gains=gains("attn.q_k_norm", layers, norms) if spec.normalizes_heads else None,
        output_up=dense("attn.wo_b", layers, output, **common.ATTENTION_OUTPUT),
    )


def _latent(config: ModelConfig, layers: list[str]) -> LatentAttention:
    latent = config.attention
    assert isinstance(latent, Latent)
    hidden, rank, heads = config.hidden_size, latent.query_rank, latent.heads
    dense, head_rows = stored(config, Form.DENSE), latent.key_dim + latent.value_dim
    kv_up = {"kv_b_proj.weight": (heads * head_rows, latent.rank)}
    by_head = partial(stored(config, Form.GROUPS), count=heads, cut=Cut.TENSOR)
    kv_down = {"kv_a_proj_with_mqa.weight": (latent.head_dim, hidden)}
    down = {"q_a_proj.weight": (rank, hidden), **kv_down} if rank else kv_down
    query_gain = gains("attn.q_norm", layers, {"q_a_layernorm.weight": (rank,)})
    output = {"o_proj.weight": (hidden, heads * latent.value_dim)}
    return LatentAttention(
        query_kv=dense("attn.wq_a_wkv", layers, down),
        query_gain=query_gain if rank else None,
        kv_gain=gains("attn.kv_norm", layers, {"kv_a_layernorm.weight": (latent.rank,)}),
        query_up=common.query_up(
            config, dense, layers, "q_b_proj.weight" if rank else "q_proj.weight"
        ),
        heads=params.HeadMatrices(
            keys=by_head("attn.wk_b", layers, kv_up, band=range(latent.key_dim), transposed=True),
            values=by_head("attn.wv_b", layers, kv_up, band=range(latent.key_dim, head_rows)),
        ),
        output_up=dense("attn.wo_b", layers, output, **common.ATTENTION_OUTPUT),
    )


def _indexer(config: ModelConfig, compression: Compression, attn: list[str]) -> Indexer:
    assert compression.selection
    layers = common.makers(config, compression, Makes.KEYS, attn, "indexer.")
    owner, width = f"{compression.name}.indexer", compression.selection.head_dim
    dense = stored(config, Form.DENSE)
    projection = params.KeyProjection(
        matrix=dense(f"{owner}.wk", layers, {"wk.weight": (width, config.hidden_size)}),
        gain=gains(f"{owner}.k_norm", layers, {"k_norm.weight": (width,)}),
        bias=gains(f"{owner}.k_norm.bias", layers, {"k_norm.bias": (width,)}, mean=0.0),
    )
    return common.indexer(config, compression, attn, projection=projection)


def _feedforward(config: ModelConfig, prefixes: list[str]) -> params.Feedforward | None:
    if not (mlps := config.mlps):
        return None
    layers, width = [prefixes[index] for index in mlps], next(iter(mlps.values())).width
    dense = partial(stored(config, Form.DENSE), cut=Cut.TENSOR_BY_BLOCKS)
    gate_up, down = common.ffn_parts(_FFN, "", config.hidden_size, width)
    return params.Feedforward(dense("ffn.w1_w3", layers, gate_up), dense("ffn.w2", layers, down))
