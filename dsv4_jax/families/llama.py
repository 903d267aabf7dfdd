"""Defines Llama: grouped-query attention and dense FFNs. The Qwen3 families share its parser."""

from collections.abc import Sequence
from dataclasses import replace

from dsv4_jax.config import layers as arch
from dsv4_jax.config.fields import Fields
from dsv4_jax.config.layers import GroupedQuery, Mixture, Mlp, ModelConfig
from dsv4_jax.families import parsing, rope_settings
from dsv4_jax.families.family import Family
from dsv4_jax.families.tensors import transformers_names
from dsv4_jax.text.formats import FROM_TEMPLATE
from pallas_kernels.formats.rows import Bf16Rows


def parse_model(fields: Fields) -> ModelConfig:
    fields.absent("sliding_window")
    return decoder(fields, attention(fields), dense_ffns(fields))


def attention(fields: Fields, usual_head_dim: int | None = None) -> GroupedQuery:
    """Parses grouped-query attention. By default, the heads share out the hidden size."""
    heads = fields.integer("num_attention_heads")
    if heads % (kv_heads := fields.integer("num_key_value_heads", heads)):
        raise fields.error("num_key_value_heads", f"a divisor of the {heads} attention heads")
    head_dim = fields.integer("head_dim", usual_head_dim or fields.integer("hidden_size") // heads)
    if head_dim % 2:
        raise fields.error("head_dim", "an even number, since RoPE rotates channels in pairs")
    return GroupedQuery(heads, kv_heads, head_dim)


def dense_ffns(fields: Fields) -> list[Mlp]:
    return [Mlp(fields.integer("intermediate_size"))] * fields.integer("num_hidden_layers")


def decoder(fields: Fields, attention: GroupedQuery, ffns: Sequence[Mixture | Mlp]) -> ModelConfig:
    """Parses the rest of a model with this attention, and a layer for each of `ffns`."""
    fields.only("rope_interleaved", False)
    rotary, rows = rope_settings.rotary(fields, attention.head_dim), Bf16Rows(attention.row_width)
    config = parsing.model(
        fields,
        layers=parsing.dense_attention_layers(fields, rotary, ffns),
        attention=attention,
        formats=arch.RowFormats(rows, rows, rows),
        release=parsing.release(fields),
        tied_embeddings=fields.flag("tie_word_embeddings", False),
    )
    positions = rope_settings.stretched_length(rotary, config.max_positions)
    return replace(config, max_positions=positions)


FAMILY = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    parse_model=parse_model,
    parse_draft=None,
    describe_params=transformers_names.describe,
    naming=transformers_names.naming,
    chat_format=lambda _: FROM_TEMPLATE,
    presets={},
)
