"""Remakes the goldens of the families with dense attention. It needs torch and transformers.

python -m scripts.make_dense_goldens
"""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

GOLDENS = Path(__file__).parents[1] / "tests" / "goldens"
TOKENS = 300
# Logits are kept at these positions, which include both sides of each page boundary.
POSITIONS = sorted({*range(0, TOKENS, 12), 1, 2, 127, 128, 129, 255, 256, 257, TOKENS - 1})
LEAST_MARGIN = 1e-4  # how near to a tie a router's logits may come

SIZES = {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-3,  # large enough to tell from the 1e-6 of V2's latents
}
EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 3}
STRETCHED = {"factor": 8.0, "original_max_position_embeddings": 256, "rope_theta": 500.0}
CONFIGS: dict[str, dict[str, Any]] = {
    "llama": {
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
        "rope_parameters": STRETCHED
        | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    },
    "qwen3": {
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 12,
        "rope_parameters": STRETCHED | {"rope_type": "yarn"},
    },
    "qwen3_moe": EXPERTS
    | {"num_key_value_heads": 2, "head_dim": 16, "num_experts": 8, "norm_topk_prob": True},
    "deepseek_v2": EXPERTS
    | {
        "q_lora_rank": None,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 12,
        "qk_rope_head_dim": 8,
        "v_head_dim": 10,
        "first_k_dense_replace": 1,
        "n_routed_experts": 8,
        "topk_method": "group_limited_greedy",
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        "rope_parameters": STRETCHED | {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.7},
    },
}


def random_model(family: str, seed: int, **changes: Any) -> Any:
    """Returns a float32 model whose weights bfloat16 holds exactly. Every gain differs from 1."""
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **SIZES | CONFIGS[family] | changes)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, tensor in model.eval().requires_grad_(False).named_parameters():
        noise = torch.randn_like(tensor) * max(tensor.shape[-1], 1) ** -0.5
        tensor.copy_((noise + ("norm" in name)).bfloat16())
    return model


def expectations(model: Any) -> tuple[dict[str, np.ndarray], float]:
    """Runs random tokens. Returns what `expected.npz` holds, and the nearest tie of any router."""
    tokens = torch.randint(model.config.vocab_size, (1, TOKENS))
    arrays, margins = {"tokens": tokens[0].numpy()}, [np.inf]
    for index, layer in enumerate(model.model.layers):

        def record(_: Any, __: Any, routed: Any, index: int = index) -> None:
            logits, _, experts = routed
            arrays[f"experts_{index}"] = experts.sort().values.numpy().astype(np.int8)
            margins.append(logits.sort().values.diff().min().item())

        if hasattr(layer.mlp, "gate"):
            layer.mlp.gate.register_forward_hook(record)
    logits = model(tokens).logits[0, POSITIONS].numpy()
    return arrays | {"positions": np.array(POSITIONS), "logits": logits}, min(margins)


def main() -> None:
    for family in CONFIGS:
        for seed in itertools.count():
            arrays, margin = expectations(model := random_model(family, seed))
            if margin > LEAST_MARGIN:
                break
        model.bfloat16().save_pretrained(GOLDENS / family)
        (GOLDENS / family / "generation_config.json").unlink()
        np.savez_compressed(GOLDENS / family / "expected.npz", **arrays)  # type: ignore[arg-type]


if __name__ == "__main__":
    main()
