"""Defines DeepSeek-V2: latent attention (MLA) over the whole context, and softmax routing.

Where transformers or vLLM differ from the code that comes with DeepSeek's releases, this follows
DeepSeek's. See docs/families.md#deepseek-v2.
"""

import math
from dataclasses import replace

from dsv4_jax.config import layers as arch
from dsv4_jax.config.fields import Fields
from dsv4_jax.config.layers import Latent, Mixture, Mlp, ModelConfig
from dsv4_jax.config.rotary import Rotary, Yarn
from dsv4_jax.families import parsing, rope_settings
from dsv4_jax.families.family import Family
from dsv4_jax.families.rope_settings import yarn_gain
from dsv4_jax.families.tensors import transformers_names
from dsv4_jax.text.formats import FROM_TEMPLATE
from pallas_kernels.formats.rows import Bf16Rows

LATENT_NORM_EPS = 1e-6  # whatever the config says of other norms


def parse_model(fields: Fields) -> ModelConfig:
    fields.only("use_mla", True)
    fields.absent("sliding_window")
    attention, rotary = latent(fields, fields.integer("q_lora_rank", 0, least=0))
    rows = Bf16Rows(attention.head_dim)
    ffns = [
        Mlp(fields.integer("intermediate_size")) if dense else _mixture(fields)
        for dense in dense_layers(fields, usual_count=0)
    ]
    return parsing.model(
        fields,
        layers=parsing.dense_attention_layers(fields, _with_magnitude(fields, rotary), ffns),
        attention=replace(attention, norm_eps=LATENT_NORM_EPS),
        formats=arch.RowFormats(rows, rows, rows),
        release=parsing.release(fields),
        tied_embeddings=fields.flag("tie_word_embeddings", False),
    )


def latent(fields: Fields, query_rank: int) -> tuple[Latent, Rotary]:
    """Parses latent attention and its RoPE. YaRN also multiplies the softmax's scale."""
    fields.only("rope_interleave", True)
    if (channels := fields.integer("qk_rope_head_dim")) % 2:
        raise fields.error("qk_rope_head_dim", "an even number of rotary channels")
    rotary = rope_settings.rotary(fields, channels)
    gain = yarn_gain(rope_settings.section(fields), "mscale_all_dim") if rotary.scaling else 1.0
    rank, key_dim = fields.integer("kv_lora_rank"), fields.integer("qk_nope_head_dim")
    attention = Latent(
        heads=fields.integer("num_attention_heads"),
        head_dim=rank + channels,
        query_rank=query_rank,
        rank=rank,
        key_dim=key_dim,
        value_dim=fields.integer("v_head_dim"),
        scale=(key_dim + channels) ** -0.5 * gain**2,
    )
    return attention, rotary


def dense_layers(fields: Fields, usual_count: int | None = None) -> list[bool]:
    """Returns whether each layer has a dense FFN in place of experts."""
    layers = fields.integer("num_hidden_layers")
    if "mlp_layer_types" in fields:
        kinds = fields.each_layer("mlp_layer_types", ["dense", "sparse"], layers)
        return [kind == "dense" for kind in kinds]
    fields.only("moe_layer_freq", 1)
    count = fields.integer("first_k_dense_replace", usual_count, least=0)
    return [layer < count for layer in range(layers)]


def _with_magnitude(fields: Fields, rotary: Rotary) -> Rotary:
    """Sets YaRN's magnitude by DeepSeek's rule, in which either of the two keys counts alone."""
    if not isinstance(rotary.scaling, Yarn):
        return rotary
    settings = rope_settings.section(fields)
    rotated = yarn_gain(settings, "mscale", default=0 if "mscale" in settings else 1)
    magnitude = settings.number("attention_factor", rotated / yarn_gain(settings, "mscale_all_dim"))
    return replace(rotary, scaling=replace(rotary.scaling, magnitude=magnitude))


def _mixture(fields: Fields) -> Mixture:
    fields.only("scoring_func", "softmax")
    per_token, width = (fields.integer(x) for x in ("num_experts_per_tok", "moe_intermediate_size"))
    scale = fields.number("routed_scaling_factor", 1)
    normalizes = fields.flag("norm_topk_prob", False) and per_token > 1
    ffn = Mixture(
        experts=fields.integer("n_routed_experts", least=per_token),
        experts_per_token=per_token,
        width=width,
        shared_width=width * fields.integer("n_shared_experts", 0, least=0),
        scale=1.0 if normalizes else scale,  # weights are normalised or scaled, never both
        swiglu_limit=math.inf,
        scoring="softmax",
        normalize=normalizes,
    )
    method = fields.choice("topk_method", ["greedy", "group_limited_greedy"], "greedy")
    return ffn if method == "greedy" else parsing.in_groups(fields, ffn, least_size=1)


_LITE = {
    "architectures": ["DeepseekV2ForCausalLM"],
    "model_type": "deepseek_v2",
    "vocab_size": 102400,
    "bos_token_id": 100000,
    "eos_token_id": 100001,
    "max_position_embeddings": 163840,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32,
        "beta_slow": 1,
        "mscale": 0.707,
        "mscale_all_dim": 0.707,
    },
    "num_hidden_layers": 27,
    "first_k_dense_replace": 1,
    "hidden_size": 2048,
    "intermediate_size": 10944,
    "num_attention_heads": 16,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1408,
    "routed_scaling_factor": 1.0,
    "norm_topk_prob": False,
    "topk_method": "greedy",
}

FAMILY = Family(
    model_type="deepseek_v2",
    architecture="DeepseekV2ForCausalLM",
    parse_model=parse_model,
    parse_draft=None,
    describe_params=transformers_names.describe,
    naming=transformers_names.naming,
    chat_format=lambda _: FROM_TEMPLATE,
    presets={"deepseek-v2-lite": _LITE},
)
