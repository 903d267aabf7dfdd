"""The loss, and the figures that show how training is going."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from dsv4_jax import functional
from dsv4_jax.checkpoint.masters.params import Masters, pack
from dsv4_jax.model.attention.masked import Indexing
from dsv4_jax.model.sequence import Trace
from dsv4_jax.training.gradients import trainable
from scripts.train_nano.auxiliary import predict
from scripts.train_nano.data import Batch, Kind
from scripts.train_nano.weights import backbone_weights

# Most of a prompt is random, and a recalled value is one token in dozens.
IMPORTANCE = {
    Kind.PROMPT: 0.1,
    Kind.TEXT: 0.5,
    Kind.SUM: 1,
    Kind.TOOL: 1,
    Kind.NEAR: 3,
    Kind.FAR: 6,
}
DRAFT_WEIGHT = 0.15  # for each of the two passes

Ratios = dict[str, tuple[Array, Array]]  # numerators and denominators, to be summed over steps


def objective(model: functional.Model, weights: Masters, batch: Batch) -> tuple[Array, Ratios]:
    logprobs = functional.token_logprobs(model, backbone_weights(model, weights), batch.tokens)
    config = replace(model.config, draft=weights.formats.config.draft)
    params = trainable(weights.weights, pack(lax.stop_gradient(weights), jnp.float32))
    backbone, *drafts = jax.vmap(lambda tokens: predict(config, params, tokens))(batch.tokens)
    kinds = jnp.asarray(batch.kinds)
    importance = jnp.array([IMPORTANCE[kind] for kind in Kind])[kinds]
    importance /= importance.sum()

    def score(logits: Array, ahead: int) -> tuple[Array, Array]:
        """The loss, and whether each token from position `ahead` on was the most likely."""
        logits, targets = logits[:, :-ahead], batch.tokens[:, ahead:]
        chosen = (logits * jax.nn.one_hot(targets, config.vocab_size)).sum(-1)
        surprise = jax.nn.logsumexp(logits, axis=-1) - chosen
        return (importance[:, ahead:] * surprise).sum(), chosen == logits.max(-1)

    loss, (_, right) = -(importance[:, 1:] * logprobs).sum(), score(backbone.logits, 1)
    ratios: Ratios = {"loss": (loss, jnp.ones(()))}
    for kind in (Kind.SUM, Kind.TOOL, Kind.NEAR, Kind.FAR):
        ratios[kind.name.lower()] = _share(right, kinds[:, 1:] == kind)
    for number, drafted in enumerate(drafts, 1):
        draft_loss, right = score(drafted.logits, 2)
        loss += DRAFT_WEIGHT * draft_loss
        ratios[f"mtp{number}"] = _share(right, kinds[:, 2:] > Kind.TEXT)

    for layer, trace in enumerate(backbone.traces):
        if indexing := trace.indexing:
            weight = jnp.roll(importance, -1, axis=1)
            loss += (weight * _indexer_loss(indexing)).sum()
            wanted = weight[..., None] * indexing.attention
            ratios[f"picked{layer}"] = (wanted * indexing.picked).sum(), wanted.sum()
    loss += _balancing(params.moe.routing.bias, backbone.traces)
    loss += _balancing(params.draft.blocks.moe.routing.bias, drafts[0].traces)
    return loss, ratios


def _share(right: Array, counted: Array) -> tuple[Array, Array]:
    return (right & counted).sum(), counted.sum()


def _indexer_loss(indexing: Indexing) -> Array:
    """Cross-entropy to the attention over entries. A query that wants none counts for nothing."""
    scores = jnp.where(indexing.visible, indexing.scores, -1e9)
    return -(indexing.attention * jax.nn.log_softmax(scores)).sum(-1)


def _balancing(bias: Array, traces: list[Trace]) -> Array:
    """A term whose only gradient lowers the bias [layers, E] of each overloaded expert."""
    experts = bias.shape[1]
    chosen = jnp.stack([trace.experts.ravel() for trace in traces])
    excess = jax.nn.one_hot(chosen, experts).mean(1) - 1 / experts
    return (bias * lax.stop_gradient(excess)).sum()
