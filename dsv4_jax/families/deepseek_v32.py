"""Defines DeepSeek-V3.2: V2's latent attention with an indexer. GLM shares its parser."""

import math
from dataclasses import replace

from dsv4_jax.config import layers as arch
from dsv4_jax.config.fields import Fields
from dsv4_jax.config.layers import Compression, Layer, Makes, ModelConfig, Mtp
from dsv4_jax.config.rotary import Rotary
from dsv4_jax.config.speculation import Speculation
from dsv4_jax.families import deepseek_v2, parsing
from dsv4_jax.families.family import Family
from dsv4_jax.families.tensors import transformers_names
from dsv4_jax.text.chat.deepseek import V32
from dsv4_jax.text.chat.tool_grammar import Dsml
from dsv4_jax.text.formats import ChatFormat
from pallas_kernels.formats.rows import Fp8Rows

_CALLS = Dsml("function_calls")
CHAT = ChatFormat(_CALLS, V32(_CALLS))


def parse_model(fields: Fields) -> ModelConfig:
    attention, rotary = deepseek_v2.latent(fields, fields.integer("q_lora_rank"))
    rows = Fp8Rows(attention.head_dim, rotary.channels)
    return parsing.model(
        fields,
        layers=_layers(fields, rotary),
        attention=attention,
        formats=arch.RowFormats(rows, rows, Fp8Rows(fields.integer("index_head_dim"), group=128)),
        release=parsing.release(fields),
    )


def parse_draft(
    fields: Fields, config: ModelConfig, speculation: Speculation, original: Fields
) -> Mtp:
    if speculation.method != "mtp":
        raise fields.error("model_type", 'a model with a DSpark head. Use the method "mtp"')
    block = replace(config.layers[-1], ffn=_mixture(fields), makes=Makes.ENTRIES | Makes.INDEX)
    keeps_picks = fields.flag("index_share_for_mtp_iteration", False)
    stored_as_layer = original.integer("num_hidden_layers")
    return Mtp((block,), speculation.tokens or 1, stored_as_layer, keeps_picks)


def _layers(fields: Fields, rotary: Rotary) -> tuple[Layer, ...]:
    dense_layers = deepseek_v2.dense_layers(fields)
    by_default = fields.values["model_type"] != "deepseek_v32"
    interleaved = fields.flag("indexer_rope_interleave", by_default)
    selection = parsing.selection(fields, rotary.channels)
    selection = replace(selection, keys=arch.Keys.INPUT, pairs_halves=not interleaved)
    return tuple(
        Layer(
            window=0,
            rotary=rotary,
            compression=Compression(1, overlap=False, selection=selection, biased=False),
            residual=None,
            ffn=arch.Mlp(fields.integer("intermediate_size")) if dense else _mixture(fields),
            makes=Makes.ENTRIES | Makes.INDEX if indexed else Makes.ENTRIES,
        )
        for dense, indexed in zip(dense_layers, _indexed(fields, len(dense_layers)), strict=True)
    )


def _indexed(fields: Fields, layers: int) -> list[bool]:
    """Returns whether each layer has its own indexer."""

    def is_pattern(x: object) -> bool:
        return isinstance(x, str | list) and len(x) >= layers and all(c in ("F", "S") for c in x)

    if (key := "indexer_types") in fields:
        full = [kind == "full" for kind in fields.each_layer(key, ["full", "shared"], layers)]
    elif (key := "index_topk_pattern") in fields:
        pattern = fields.get(key, f"F or S for each of the {layers} layers", is_pattern)
        full = [letter == "F" for letter in pattern[:layers]]
    else:
        offset = fields.integer(key := "index_skip_topk_offset", 2, least=0)
        period = fields.integer("index_topk_freq", 1)
        full = [max(layer - offset + 1, 0) % period == 0 for layer in range(layers)]
    if not full[0]:
        raise fields.error(key, "an indexer in the first layer, which has none to share")
    return full


def _mixture(fields: Fields) -> arch.Mixture:
    fields.only("scoring_func", "sigmoid")
    ffn = replace(parsing.mixture(fields, math.inf), scoring="sigmoid")
    return parsing.in_groups(fields, ffn, least_size=2)  # a group is ranked by its best two


FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
# What the releases of V3.2 and GLM-5.2 have in common, in the hub's spelling.
RELEASED = {
    "first_k_dense_replace": 3,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "routed_scaling_factor": 2.5,
}
_RELEASE = {
    **RELEASED,
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "quantization_config": FP8,
    "vocab_size": 129280,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "max_position_embeddings": 163840,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32,
        "beta_slow": 1,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
    "num_hidden_layers": 61,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "index_n_heads": 64,
    "n_group": 8,
    "topk_group": 4,
}

FAMILY = Family(
    model_type="deepseek_v32",
    architecture="DeepseekV32ForCausalLM",
    parse_model=parse_model,
    parse_draft=parse_draft,
    describe_params=transformers_names.describe,
    naming=transformers_names.naming,
    chat_format=lambda _: CHAT,
    presets={"deepseek-v3.2": _RELEASE},
)
