"""Defines Qwen3's mixtures, which route by a softmax and have no shared expert."""

import math
from dataclasses import replace

from dsv4_jax.config.fields import Fields
from dsv4_jax.config.layers import Mixture, Mlp, ModelConfig
from dsv4_jax.families import llama, qwen3


def parse_model(fields: Fields) -> ModelConfig:
    # The hub's configs have the first spelling, and transformers 5 saves the second.
    key = "num_experts" if "num_experts" in fields else "num_local_experts"
    period = fields.integer("decoder_sparse_step", 1)
    dense_layers = fields.integers("mlp_only_layers", [])

    def ffn(layer: int) -> Mixture | Mlp:
        if layer in dense_layers or (layer + 1) % period or not fields.integer(key, least=0):
            return Mlp(fields.integer("intermediate_size"))
        per_token = fields.integer("num_experts_per_tok")
        return Mixture(
            experts=fields.integer(key, least=per_token),
            experts_per_token=per_token,
            width=fields.integer("moe_intermediate_size"),
            shared_width=0,
            scale=1.0,
            swiglu_limit=math.inf,
            scoring="softmax",
            normalize=fields.flag("norm_topk_prob", False),
        )

    ffns = [ffn(layer) for layer in range(fields.integer("num_hidden_layers"))]
    return llama.decoder(fields, qwen3.attention(fields), ffns)


_30B_A3B = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "bos_token_id": 151643,
    "eos_token_id": 151645,
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000000,
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}

FAMILY = replace(
    llama.FAMILY,
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    parse_model=parse_model,
    presets={"qwen3-30b-a3b": _30B_A3B},
)
