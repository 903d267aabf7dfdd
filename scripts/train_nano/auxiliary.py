"""The plain pass that teaches the indexers and the MTP head, which `token_logprobs` cannot."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.model import embedding, sequence
from dsv4_jax.model.drafters.blocks import as_model
from dsv4_jax.model.drafters.mtp import join
from dsv4_jax.model.params import Params
from dsv4_jax.model.sequence import Trace


class Prediction(NamedTuple):
    logits: Array  # [T, vocabulary]
    traces: list[Trace]


def predict(config: ModelConfig, params: Params, tokens: Array) -> list[Prediction]:
    """The backbone's prediction of token t + 1, then two of token t + 2 by the MTP block.

    A second draft starts from the block's own output, after rows made from the backbone's. So
    the last pass feeds the block's streams back in, at every other position.
    """
    model, following = sequence.sequence_model(config), jnp.roll(tokens, -1)
    block, block_params = as_model(model, params)

    def draft(streams: Array) -> tuple[Array, Prediction]:
        joined = join(model, params, streams, following)
        streams, traces = sequence.forward(block, block_params, joined, following)
        return streams, Prediction(embedding.logits(block, block_params, streams), traces)

    streams, traces = sequence.forward(
        model, params, embedding.embed(model, params, tokens), tokens
    )
    streams = lax.stop_gradient(streams)
    drafted, first = draft(streams)
    feeds_back = jnp.arange(len(tokens))[:, None, None] % 2 == 1
    _, second = draft(jnp.where(feeds_back, jnp.roll(drafted, 1, axis=0), streams))
    return [Prediction(embedding.logits(model, params, streams), traces), first, second]
