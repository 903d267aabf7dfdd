"""Defines GLM-5.2 and 5.3, which have DeepSeek-V3.2's architecture but their own chat format."""

from dataclasses import replace

from dsv4_jax.families import deepseek_v32
from dsv4_jax.text.chat.tool_grammar import KEY, GlmTags
from dsv4_jax.text.formats import ChatFormat

CHAT = ChatFormat(GlmTags())

_RELEASE = {
    **deepseek_v32.RELEASED,
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "vocab_size": 154880,
    "eos_token_id": [154820, 154827, 154829],
    "max_position_embeddings": 1048576,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_theta": 8000000, "rope_type": "default"},
    "num_hidden_layers": 78,
    "hidden_size": 6144,
    "intermediate_size": 12288,
    "num_attention_heads": 64,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "index_skip_topk_offset": 3,
    "index_topk_freq": 4,
    "index_share_for_mtp_iteration": True,
}

_NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
PRESETS = {
    "glm-5.2": _RELEASE,
    "glm-5.2-fp8": _RELEASE | {"quantization_config": deepseek_v32.FP8},
    "glm-5.2-nvfp4": _RELEASE | {"quantization_config": _NVFP4},
    "glm-5.3": _RELEASE | {"quantization_config": deepseek_v32.FP8},
    "glm-5.3-bf16": _RELEASE,
}

FAMILY = replace(
    deepseek_v32.FAMILY,
    model_type="glm_moe_dsa",
    architecture="GlmMoeDsaForCausalLM",
    chat_format=lambda _: CHAT,
    presets=PRESETS,
    identifying_token=KEY,
)
