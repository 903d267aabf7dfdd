"""Turns `SamplingParams` into arrays, so that one compiled sampler serves every request."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dsv4_jax.sampling.masks import free_mask
from dsv4_jax.sampling.params import SamplingParams
from pallas_kernels.cutoff.reference import NO_GOAL

INTEGER_WORDS, FLOAT_WORDS = 6, 6
CONTROL_WORDS = INTEGER_WORDS + FLOAT_WORDS


class Controls(NamedTuple):
    """Holds the scalar sampling options of R rows. Each field but `key` is [R]."""

    key: Array  # [R, 2] uint32
    greedy: Array
    has_rules: Array  # if False, the row's `TokenRules` are an earlier request's, and are ignored
    top_k: Array
    stops_from: Array  # the first position that may hold a stop token
    inverse_temperature: Array
    top_p: Array
    min_p: Array
    presence_penalty: Array
    frequency_penalty: Array
    repetition_penalty: Array


class TokenRules(NamedTuple):
    """Holds the options that differ from token to token. Each field but `mask` is [..., V]."""

    bias: Array  # float32; -inf where a token is not allowed
    stops: Array  # bool
    in_prompt: Array  # bool
    output_counts: Array  # int32
    mask: Array  # [..., V / MASK_BITS] uint32: what a grammar and `bad_words` allow


class TokenLists(NamedTuple):
    """Holds a call's token lists as arrays, from which each admission builds its `TokenRules`."""

    biased: np.ndarray
    biases: np.ndarray  # float32, one for each of `biased`
    allowed: np.ndarray  # empty if every token is allowed
    stops: np.ndarray  # what `min_tokens` forbids
    penalizes_prompt: bool


def needs_rules(params: SamplingParams) -> bool:
    """Returns whether `params` set any option for which the sampler needs `TokenRules`."""
    penalties = params.presence_penalty, params.frequency_penalty, params.repetition_penalty != 1
    bans = params.allowed_token_ids, params.bad_words, params.min_tokens, params.structured_outputs
    return any((*penalties, *bans, params.logit_bias))


def pack_controls(params: SamplingParams, key: np.ndarray, prompt_length: int) -> np.ndarray:
    """Packs one choice's options into int32 [CONTROL_WORDS], in the order of `Controls`."""
    integers = [
        *key.view(np.int32),
        params.greedy,
        needs_rules(params),
        min(params.top_k, NO_GOAL) if params.top_k > 0 else NO_GOAL,
        prompt_length + params.min_tokens,
    ]
    floats = [
        params.inverse_temperature,
        params.top_p,
        params.min_p,
        params.presence_penalty,
        params.frequency_penalty,
        params.repetition_penalty,
    ]
    return np.append(np.array(integers, np.int32), np.array(floats, np.float32).view(np.int32))


def unpack_controls(words: Array) -> Controls:
    """Unpacks int32 [R, CONTROL_WORDS], whose rows come from `pack_controls`."""
    key = lax.bitcast_convert_type(words[:, :2], jnp.uint32)
    greedy, has_rules, top_k, stops_from = words[:, 2:INTEGER_WORDS].T
    floats = lax.bitcast_convert_type(words[:, INTEGER_WORDS:], jnp.float32)
    return Controls(key, greedy != 0, has_rules != 0, top_k, stops_from, *floats.T)


def token_lists(
    params: SamplingParams, eos_ids: Collection[int], banned: Collection[int] = ()
) -> TokenLists | None:
    """Returns the biased, allowed and stop tokens as arrays. `banned` are one-token bad words.

    A request with no penalty, bias, ban or grammar gets None.
    """
    if not needs_rules(params):
        return None
    biases = (params.logit_bias or {}) | dict.fromkeys(banned, -np.inf)
    return TokenLists(
        biased=np.fromiter(biases, np.int32),
        biases=np.fromiter(biases.values(), np.float32),
        allowed=np.array(params.allowed_token_ids or (), np.int32),
        stops=np.array([*eos_ids, *(params.stop_token_ids or ())], np.int32),
        penalizes_prompt=params.repetition_penalty != 1,
    )


def token_rules(
    lists: TokenLists, prompt: Sequence[int], output: Sequence[int], vocab_size: int
) -> TokenRules:
    """Returns one choice's rules, as [V] each on the host. `output` is what it has so far."""

    def counts(tokens: Sequence[int] | np.ndarray) -> np.ndarray:
        return np.bincount(np.asarray(tokens, np.int32), minlength=vocab_size).astype(np.int32)

    bias = np.zeros(vocab_size, np.float32)
    bias[lists.biased] = lists.biases
    if len(lists.allowed):
        bias[counts(lists.allowed) == 0] = -np.inf
    in_prompt = counts(prompt if lists.penalizes_prompt else ()) > 0
    free = free_mask(vocab_size)
    return TokenRules._make([bias, counts(lists.stops) > 0, in_prompt, counts(output), free])
