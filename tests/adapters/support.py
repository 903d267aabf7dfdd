"""Random adapters, and the engines that take them."""

import functools

import numpy as np

from dsv4_jax import LLM
from dsv4_jax.checkpoint.adapters.adapter import new_adapter, with_random_effect
from tests.goldens import golden_folder

SIZES = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 12}
ROOM = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 20}


def random_adapter(config, seed, r=4, targets=None, *, use_rslora=False):
    return with_random_effect(new_adapter(config, r, 6, targets, use_rslora, seed), seed)


@functools.cache
def with_adapters(name, **keywords):
    return LLM(golden_folder(name), **SIZES | ROOM | keywords)


def tokens_for(count, seed=0):
    return np.random.default_rng(seed).integers(3, 200, count).tolist()
