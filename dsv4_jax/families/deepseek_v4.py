"""Defines DeepSeek-V4, whose `config.json` is read as the hub or transformers spells it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from dsv4_jax.config import layers as arch
from dsv4_jax.config.fields import Fields
from dsv4_jax.config.layers import Compression, DSpark, Layer, Makes, ModelConfig, Mtp
from dsv4_jax.config.speculation import Speculation
from dsv4_jax.families import parsing
from dsv4_jax.families.family import Family
from dsv4_jax.families.tensors import deepseek_names
from dsv4_jax.text.chat.deepseek import HIGH_EFFORTS, REMINDER, V4
from dsv4_jax.text.chat.tool_grammar import Dsml
from dsv4_jax.text.formats import ChatFormat
from pallas_kernels.formats.rows import Fp4Rows, Fp8Rows

_WINDOW = "sliding_attention"
_SPARSE = "compressed_sparse_attention"
_HEAVY = "heavily_compressed_attention"
_KIND_OF_RATIO = {0: _WINDOW, 4: _SPARSE, 128: _HEAVY}
_RATIOS = (2, 4, 8, 16, 32, 64, 128)  # a page holds whole groups
_RELEASED_DSPARK_BLOCKS = 3

_CALLS = Dsml("tool_calls")
APRIL_CHAT = ChatFormat(_CALLS, V4(_CALLS, {"max": "high"}))
CHAT = ChatFormat(_CALLS, V4(_CALLS, dict.fromkeys(HIGH_EFFORTS, "high") | {"max": "max"}))


def parse_model(fields: Fields) -> ModelConfig:
    layers = _layers(fields)
    rows = Fp8Rows(fields.integer("head_dim"), layers[0].rotary.channels)
    return parsing.model(
        fields,
        layers=layers,
        attention=replace(parsing.multi_query(fields), normalizes_queries=True),
        formats=arch.RowFormats(rows, rows, Fp4Rows(fields.integer("index_head_dim"))),
        release=arch.Release(block=parsing.release(fields).block, whole_query_blocks=True),
    )


def parse_draft(
    fields: Fields, config: ModelConfig, speculation: Speculation, original: Fields
) -> Mtp | DSpark:
    block = parsing.draft_block(fields, config)
    if speculation.method == "mtp":
        return Mtp((block,), speculation.tokens or 1)
    if "dspark_block_size" not in fields:
        raise fields.error("dspark_block_size", 'it for the method "dspark". Try "mtp"')
    blocks = (block,) * _dspark_blocks(original)
    return parsing.dspark(fields, config, speculation, blocks, reads_outputs=True)


def _dspark_blocks(fields: Fields) -> int:
    """Counts DSpark's blocks by `compress_ratios`, since `num_nextn_predict_layers` is always 1."""
    match fields.values:
        case {"compress_ratios": list(ratios), "num_hidden_layers": int(n)} if len(ratios) > n:
            return len(ratios) - n
    return _RELEASED_DSPARK_BLOCKS


def _layers(fields: Fields) -> tuple[Layer, ...]:
    count = fields.integer("num_hidden_layers")
    plain, scaled = parsing.rotaries(fields)
    compressions, hashing = _compressions(fields, count, plain.channels), _hashing(fields, count)
    return tuple(
        Layer(
            window=fields.integer("sliding_window"),
            rotary=scaled if compression else plain,
            compression=compression,
            residual=parsing.hyper_connections(fields),
            ffn=replace(parsing.clamped_mixture(fields), hashed=hashed),
            makes=_makes(compression),
        )
        for compression, hashed in zip(compressions, hashing, strict=True)
    )


def _makes(compression: Compression | None) -> Makes:
    if not compression:
        return Makes.NOTHING
    return Makes.ENTRIES | Makes.INDEX if compression.selection else Makes.ENTRIES


def _compressions(fields: Fields, layers: int, rotary_channels: int) -> list[Compression | None]:
    rates = fields.section("compress_rates")
    sparse, heavy = int(rates.choice(_SPARSE, _RATIOS, 4)), int(rates.choice(_HEAVY, _RATIOS, 128))
    if sparse == heavy:
        raise fields.error("compress_rates", "two different rates")
    selection = parsing.selection(fields, rotary_channels)
    if selection.head_dim.bit_count() != 1:
        raise fields.error("index_head_dim", "a power of two, for the Hadamard transform")
    by_kind = {
        _WINDOW: None,
        _SPARSE: Compression(sparse, overlap=True, selection=selection),
        _HEAVY: Compression(heavy, overlap=False, selection=None),
    }
    if "layer_types" in fields:
        return [by_kind[kind] for kind in fields.each_layer("layer_types", by_kind, layers)]
    ratios = fields.each_layer("compress_ratios", _KIND_OF_RATIO, layers)
    return [by_kind[_KIND_OF_RATIO[ratio]] for ratio in ratios]


def _hashing(fields: Fields, layers: int) -> list[bool]:
    """Returns whether each layer chooses its experts by token id."""
    if "mlp_layer_types" in fields:
        kinds = fields.each_layer("mlp_layer_types", ["hash_moe", "moe"], layers)
        return [kind == "hash_moe" for kind in kinds]
    return [layer < fields.integer("num_hash_layers", least=0) for layer in range(layers)]


def _chat_format(config_json: Mapping[str, Any] | None) -> ChatFormat:
    """Tells April's V4 from the later one, whose config is the first to describe a DSpark head."""
    return CHAT if config_json is None or "dspark_block_size" in config_json else APRIL_CHAT


# What the releases' configs have in common, in the hub's spelling.
RELEASED = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "vocab_size": 129280,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "max_position_embeddings": 1048576,
    "rms_norm_eps": 1e-6,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "head_dim": 512,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "qk_rope_head_dim": 64,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "original_max_position_embeddings": 65536,
        "beta_fast": 32,
        "beta_slow": 1,
    },
    "num_experts_per_tok": 6,
    "num_hash_layers": 3,
    "swiglu_limit": 10.0,
    "dspark_block_size": 5,
    "dspark_noise_token_id": 128799,
}

PRESETS = {
    "deepseek-v4-flash": {
        **RELEASED,
        "num_hidden_layers": 43,
        "compress_ratios": [0, 0, *[4, 128] * 20, 4],
        "hidden_size": 4096,
        "num_attention_heads": 64,
        "q_lora_rank": 1024,
        "o_groups": 8,
        "index_topk": 512,
        "n_routed_experts": 256,
        "moe_intermediate_size": 2048,
        "routed_scaling_factor": 1.5,
        "dspark_target_layer_ids": [40, 41, 42],
        "dspark_markov_rank": 256,
    },
    "deepseek-v4-pro": {
        **RELEASED,
        "num_hidden_layers": 61,
        "compress_ratios": [128, 128, *[4, 128] * 29, 4],
        "hidden_size": 7168,
        "num_attention_heads": 128,
        "q_lora_rank": 1536,
        "o_groups": 16,
        "index_topk": 1024,
        "n_routed_experts": 384,
        "moe_intermediate_size": 3072,
        "routed_scaling_factor": 2.5,
        "dspark_target_layer_ids": [58, 59, 60],
        "dspark_markov_rank": 512,
    },
}

FAMILY = Family(
    model_type="deepseek_v4",
    architecture="DeepseekV4ForCausalLM",
    parse_model=parse_model,
    parse_draft=parse_draft,
    describe_params=partial(deepseek_names.describe, markov_names=("markov_w1", "markov_w2")),
    naming=lambda *_: deepseek_names.NAMING,
    chat_format=_chat_format,
    presets=PRESETS,
    identifying_token=REMINDER,
)
