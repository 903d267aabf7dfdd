"""The backbone with its MTP block: their description, first weights and forward pass."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.families.registry import describe_params
from dsv4_jax.families.tensors.spec import Form, ParamSpec, Storage
from dsv4_jax.model import embedding, sequence
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Params
from dsv4_jax.model.sequence import Trace
from pallas_kernels.formats.weights import Plain

MTP_PREFIX = "mtp.0."


class Projection(NamedTuple):
    """A norm and a linear on the way into the MTP block."""

    gain: Any  # [1, D]
    matrix: Any  # [1, D, D]


class Network(NamedTuple):
    """A pytree of weights, or of the `ParamSpec`s that describe them."""

    backbone: Params
    block: Params  # of one layer; it borrows the backbone's embedding and head
    from_streams: Projection
    from_token: Projection


class Prediction(NamedTuple):
    logits: Array  # [T, vocabulary]
    traces: list[Trace]


def block_config(config: ModelConfig) -> ModelConfig:
    """The MTP block as a model: like the first layer it has only a window, but scores route it."""
    first = config.layers[0]
    return replace(config, layers=(replace(first, ffn=replace(first.ffn, hashed=False)),))


def describe(config: ModelConfig) -> Network:
    def renamed(spec: Any) -> Any:
        if not isinstance(spec, ParamSpec) or spec.prefixes[0] is None:
            return spec
        return replace(spec, prefixes=[MTP_PREFIX + spec.prefixes[0].removeprefix("layers.0.")])

    def projection(letter: str) -> Projection:
        hidden = config.hidden_size
        gain, matrix = f"{letter}norm.weight", f"{letter}_proj.weight"
        return Projection(
            ParamSpec(Form.FLOATS, Storage.BF16, gain, [MTP_PREFIX], {gain: (hidden,)}, mean=1.0),
            ParamSpec(Form.DENSE, Storage.FP8, matrix, [MTP_PREFIX], {matrix: (hidden, hidden)}),
        )

    block = describe_params(block_config(config)).replace(embedding=None, head=None)
    return Network(
        describe_params(config), jax.tree.map(renamed, block), projection("h"), projection("e")
    )


def initial_weights(description: Network, rng: np.random.Generator) -> Network:
    """A bare array for each `ParamSpec`."""

    def initial(spec: Any) -> np.ndarray:
        if not isinstance(spec, ParamSpec):
            return spec
        match spec.form:
            case Form.FLOATS:
                return np.full(spec.shape, spec.mean, np.float32)
            case Form.EXPERT_IDS:
                *rows, chosen = spec.shape
                return rng.random((*rows, spec.count)).argsort()[..., :chosen].astype(np.int32)
            case Form.EMBEDDING:
                spread = 1.0
            case Form.SPLIT:  # so that the streams start out nearly as one plain residual
                spread = 0.1 * spec.shape[-1] ** -0.5
            case _:
                spread = spec.spread * spec.shape[-1] ** -0.5
        return spread * rng.standard_normal(spec.shape, np.float32)

    return jax.tree.map(initial, description)


def as_params(description: Network, weights: Network) -> Network:
    """Wraps each matrix as the model expects it."""

    def wrap(spec: Any, values: Array) -> Array | Plain:
        is_matrix = isinstance(spec, ParamSpec) and spec.form not in (Form.FLOATS, Form.EXPERT_IDS)
        return Plain(values) if is_matrix else values

    return jax.tree.map(wrap, description, weights)


def predict(config: ModelConfig, network: Network, tokens: Array) -> list[Prediction]:
    """The backbone's prediction of token t + 1, then two of token t + 2 by the MTP block.

    A second draft starts from the block's own output, after rows made from the backbone's. So
    the last pass feeds the block's streams back in, at every other position.
    """
    model = sequence.sequence_model(config)
    embedded = embedding.embed(model, network.backbone, tokens)
    streams, traces = sequence.forward(model, network.backbone, embedded, tokens)
    backbone = Prediction(embedding.logits(model, network.backbone, streams), traces)

    block_model, following = sequence.sequence_model(block_config(config)), jnp.roll(tokens, -1)
    drafted, first = draft(block_model, network, streams, following)
    feeds_back = jnp.arange(len(tokens))[:, None, None] % 2 == 1
    mixed = jnp.where(feeds_back, jnp.roll(drafted, 1, axis=0), streams)
    _, second = draft(block_model, network, mixed, following)
    return [backbone, first, second]


def draft(
    model: Model, network: Network, streams: Array, following: Array
) -> tuple[Array, Prediction]:
    """Runs the MTP block on streams [T, n, D] and the tokens [T] that follow their positions."""

    def project(weights: Projection, x: Array) -> Array:
        normed = model.ops.rms_norm(x, weights.gain, 0, eps=model.config.norm_eps)
        return model.ops.linear(normed, weights.matrix, 0)

    block = network.block.replace(head=network.backbone.head)
    token = project(network.from_token, network.backbone.embedding.expand(following))
    joined = project(network.from_streams, streams.reshape(-1, streams.shape[-1]))
    joined = joined.reshape(streams.shape) + token[:, None]
    streams, traces = sequence.forward(model, block, joined, following)
    return streams, Prediction(embedding.logits(model, block, streams), traces)
