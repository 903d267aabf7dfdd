"""Refuses, before anything is queued, a request that this model and this pool cannot serve."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.engine.errors import ContextOverflow
from dsv4_jax.sampling.params import WHAT_FITS, SamplingParams
from dsv4_jax.scheduler.capacity import Capacity


def check_prompt(tokens: Collection[int], config: ModelConfig) -> None:
    if not tokens:
        raise ValueError("The prompt is empty.")
    _check_ids("The prompt", tokens, config)
    for token in config.placeholder_ids:
        if token in tokens:
            raise ValueError(
                f"The prompt holds the token id {token}, which is a placeholder for an image or "
                "other media. The model reads only text."
            )


def random_prompts(rng: np.random.Generator, config: ModelConfig, *shape: int) -> Any:
    """Returns nested lists of random ids, without any that `check_prompt` would refuse."""
    text_ids = np.setdiff1d(np.arange(config.vocab_size), config.placeholder_ids)
    return text_ids[rng.integers(len(text_ids), size=shape)].tolist()


def check_token_lists(params: SamplingParams, bad_tokens: set[int], config: ModelConfig) -> None:
    """Raises ValueError if the token lists of `params` hold a bad id, or ban every token.

    `bad_tokens` are the `bad_words` that consist of one token.
    """
    _check_ids("bad_words", bad_tokens, config)
    for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
        _check_ids(name, getattr(params, name) or (), config)

    banned = {token for token, bias in (params.logit_bias or {}).items() if bias == -math.inf}
    banned |= bad_tokens
    if params.min_tokens:
        banned |= {*config.eos_token_ids, *(params.stop_token_ids or ())}
    if all(token in banned for token in params.allowed_token_ids or range(config.vocab_size)):
        raise ValueError(
            "allowed_token_ids, bad_words, logit_bias and min_tokens leave no token to choose."
        )


def _check_ids(name: str, tokens: Collection[int], config: ModelConfig) -> None:
    for token in (min(tokens), max(tokens)) if tokens else ():
        if not 0 <= token < config.vocab_size:
            raise ValueError(
                f"{name} holds the token id {token}; ids run from 0 to {config.vocab_size - 1}."
            )


def scored_length(length: int, capacity: Capacity) -> int:
    """Returns the `length` of a prompt to score, or raises ContextOverflow if it does not fit."""
    if length > capacity.max_model_len:
        raise ContextOverflow(length, 0, capacity.max_model_len, capacity.limited_by_memory)
    return length


def kept_length(prompt_length: int, params: SamplingParams, capacity: Capacity) -> int:
    """Returns how many of a prompt's last tokens `truncate_prompt_tokens` keeps, if they fit."""
    kept = params.truncate_prompt_tokens or prompt_length
    if kept == WHAT_FITS:
        limit, output = capacity.max_model_len, params.max_tokens
        # An output that could fill the context alone is cut short, like one that has no limit.
        kept = limit - (output if output and output < limit else max(1, params.min_tokens))
    kept = min(prompt_length, max(1, kept))
    final_length(kept, params, capacity)
    return kept


def final_length(prompt_length: int, params: SamplingParams, capacity: Capacity) -> int:
    """Returns the length, prompt included, at which a request ends if nothing stops it sooner."""
    limit = capacity.max_model_len
    # The context may cut an output short, as in vLLM. A lack of memory never does so silently.
    needed = max(1, params.min_tokens)
    if capacity.limited_by_memory and params.max_tokens:
        needed = params.max_tokens
    if prompt_length + needed > limit:
        raise ContextOverflow(prompt_length, needed, limit, capacity.limited_by_memory)
    return min(limit, prompt_length + (params.max_tokens or limit))
