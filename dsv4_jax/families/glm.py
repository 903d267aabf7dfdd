"""Defines GLM-5.2, which has DeepSeek-V3.2's architecture and a chat format of its own."""

from dataclasses import replace

from dsv4_jax.families import deepseek_v32
from dsv4_jax.text.chat.tool_grammar import KEY, GlmTags
from dsv4_jax.text.formats import ChatFormat

CHAT = ChatFormat(GlmTags())

FAMILY = replace(
    deepseek_v32.FAMILY,
    model_type="glm_moe_dsa",
    architecture="GlmMoeDsaForCausalLM",
    chat_format=lambda _: CHAT,
    identifying_token=KEY,
)
