"""Random checkpoints in the released layout, made from raw bits so that large ones are quick."""

import math
from collections.abc import Iterator

import numpy as np

from dsv4_jax.families.registry import PRESETS, parse_config, released_tensors
from dsv4_jax.families.tensors.dtypes import DTYPES, TensorType

# Every kind of layer, with hashed and with scored routing.
FLASH_CUT = PRESETS["deepseek-v4-flash"] | {
    "num_hidden_layers": 4,
    "compress_ratios": [0, 4, 128, 4],
    "num_hash_layers": 2,
    "n_routed_experts": 32,
    "expert_dtype": "fp4",
    "torch_dtype": "bfloat16",
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "scale_fmt": "ue8m0",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
}

SMALL = FLASH_CUT | {
    "vocab_size": 200,
    "hidden_size": 256,
    "num_attention_heads": 2,
    "head_dim": 128,
    "q_lora_rank": 128,
    "o_groups": 2,
    "o_lora_rank": 128,
    "index_n_heads": 16,
    "n_routed_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
}

_CODE_RMS = {"F8_E4M3": 13.5, "I8": 2.93}


def random_tensors(config: dict, seed: int = 0) -> Iterator[tuple[str, np.ndarray]]:
    """Matrices keep the size of their inputs, and scales differ from block to block."""
    rng = np.random.default_rng(seed)
    table = released_tensors(parse_config(config))
    for name, tensor in table.items():
        if name.endswith("tid2eid"):
            tokens, k = tensor.shape
            values = rng.random((tokens, config["n_routed_experts"])).argsort()[:, :k]
        elif name.endswith(".scale"):
            values = _scales(rng, tensor, table[name.removesuffix("scale") + "weight"])
        elif name.endswith("norm.weight"):
            values = rng.normal(1, 0.1, tensor.shape)
        elif tensor.dtype == "F32":
            spread = tensor.shape[-1] ** -0.5 if name.endswith("_fn") else 0.5
            values = rng.normal(0, 0.05 if name.endswith("bias") else spread, tensor.shape)
        else:
            values = _matrix(rng, tensor, 1 if name == "embed.weight" else tensor.shape[-1] ** -0.5)
        yield name, values.astype(DTYPES[tensor.dtype], copy=False)


def _scales(rng: np.random.Generator, scales: TensorType, weight: TensorType) -> np.ndarray:
    inputs = weight.shape[-1] * (2 if weight.dtype == "I8" else 1)
    usual = 127 - round(math.log2(_CODE_RMS[weight.dtype] * inputs**0.5))
    exponents = rng.integers(usual - 1, usual + 1, scales.shape, np.uint8)
    return exponents.view(DTYPES["F8_E8M0"])


def _matrix(rng: np.random.Generator, tensor: TensorType, spread: float) -> np.ndarray:
    """Floats get a random sign and mantissa, and one of four neighbouring exponents."""
    bits = rng.bit_generator.random_raw(-(-tensor.nbytes // 8)).view(np.uint8)[: tensor.nbytes]
    if tensor.dtype == "F8_E4M3":
        bits &= 0x9F
        bits |= 0x40
    elif tensor.dtype == "BF16":
        bits = bits.view(np.uint16)
        bits &= 0x81FF
        bits += (124 + round(math.log2(spread))) << 7
    return bits.view(DTYPES[tensor.dtype]).reshape(tensor.shape)
