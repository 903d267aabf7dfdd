"""Turns the token ids that `SamplingParams` name into arrays, once for a whole call."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from dsv4_jax.sampling.params import SamplingParams


class TokenLists(NamedTuple):
    """Holds a call's token lists as arrays, from which each admission builds its `TokenRules`."""

    biased: np.ndarray
    biases: np.ndarray  # float32, one for each of `biased`
    allowed: np.ndarray  # empty if every token is allowed
    stops: np.ndarray  # what `min_tokens` forbids
    penalizes_prompt: bool


def needs_rules(params: SamplingParams) -> bool:
    """Returns whether `params` set any option for which the sampler needs `TokenRules`."""
    penalized = (
        params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
    )
    banning = params.allowed_token_ids or params.bad_words or params.min_tokens
    return bool(penalized or params.logit_bias or banning or params.structured_outputs)


def token_lists(
    params: SamplingParams, eos_ids: Collection[int], banned: Collection[int] = ()
) -> TokenLists | None:
    """Returns the lists, or None if `params` need no rules. `banned` are one-token bad words."""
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
