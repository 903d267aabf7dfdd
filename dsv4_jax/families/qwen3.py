"""Defines the dense Qwen3, which is Llama with a norm on each head's queries and keys."""

from dataclasses import replace

from dsv4_jax.config.fields import Fields
from dsv4_jax.config.layers import GroupedQuery, ModelConfig
from dsv4_jax.families import llama


def parse_model(fields: Fields) -> ModelConfig:
    return llama.decoder(fields, attention(fields, usual_head_dim=128), llama.dense_ffns(fields))


def attention(fields: Fields, usual_head_dim: int | None = None) -> GroupedQuery:
    fields.only("use_sliding_window", False)  # without it, `sliding_window` has no effect
    fields.absent("dual_chunk_attention_config")
    return replace(llama.attention(fields, usual_head_dim), normalizes_heads=True)


FAMILY = replace(
    llama.FAMILY, model_type="qwen3", architecture="Qwen3ForCausalLM", parse_model=parse_model
)
