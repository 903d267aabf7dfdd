"""Computes log-probabilities and ranks. Tokens rank by higher log-probability, then by lower id."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from dsv4_jax.sampling import sums

TOP_TOKENS = 20  # a request for more is ranked on the host, from the whole row

Scored = tuple[Array, Array]  # a token for each row, and its log-probability


class Ranking(NamedTuple):
    logprob: Array  # [R] float32: of the token given for each row
    rank: Array  # [R] int32, from 1
    top_tokens: Array  # [R, TOP_TOKENS] int32, best first
    top_logprobs: Array  # [R, TOP_TOKENS] float32


def log_softmax(logits: Array) -> Array:
    """Returns the log-softmax of float32 [R, V].

    A NaN or +inf makes its whole row NaN. That is set here, as max and the sums would skip it.
    """
    shifted = logits - logits.max(1, keepdims=True)
    logprobs = shifted - jnp.log(sums.total(jnp.exp(shifted)))[:, None]
    return jnp.where((logits < jnp.inf).all(1, keepdims=True), logprobs, jnp.nan)


def rank_tokens(
    logprobs: Array,  # [R, V] float32
    tokens: Array,  # [R] int32
) -> Ranking:
    """Returns the log-probability and rank of each row's token, and the row's best tokens."""
    ids = jnp.arange(logprobs.shape[1])

    def with_logprob(token: Array) -> Scored:
        return token, jnp.take_along_axis(logprobs, token[:, None], axis=1)[:, 0]

    def behind(token: Array, logprob: Array) -> Array:
        tied = (logprobs == logprob[:, None]) & (ids > token[:, None])
        return (logprobs < logprob[:, None]) | tied

    # `lax.top_k` is a full sort on a GPU, and puts +0 above -0.
    def next_best(last: Scored, _: None) -> tuple[Scored, Scored]:
        finite = jnp.maximum(logprobs, jnp.finfo(logprobs.dtype).min)  # so -inf is ranked too
        best = with_logprob(jnp.argmax(jnp.where(behind(*last), finite, -jnp.inf), axis=1))
        return best, best

    first = jnp.zeros_like(tokens), jnp.full(len(tokens), jnp.inf, jnp.float32)
    _, top = lax.scan(next_best, first, length=min(TOP_TOKENS, len(ids)))
    _, logprob = with_logprob(tokens)
    return Ranking(logprob, len(ids) - behind(tokens, logprob).sum(1), top[0].T, top[1].T)
