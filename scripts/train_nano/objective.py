"""The loss, and the figures that show how training is going."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.model.attention.masked import Indexing
from dsv4_jax.model.sequence import Trace
from scripts.train_nano.data import Batch, Kind
from scripts.train_nano.network import Network, predict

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


def objective(config: ModelConfig, network: Network, batch: Batch) -> tuple[Array, Ratios]:
    backbone, *drafts = jax.vmap(lambda tokens: predict(config, network, tokens))(batch.tokens)
    kinds = jnp.asarray(batch.kinds)
    importance = jnp.array([IMPORTANCE[kind] for kind in Kind])[kinds]
    importance /= importance.sum()

    def score(logits: Array, ahead: int) -> tuple[Array, Array]:
        """The loss, and whether each token from position `ahead` on was the most likely."""
        logits, targets = logits[:, :-ahead], batch.tokens[:, ahead:]
        chosen = (logits * jax.nn.one_hot(targets, config.vocab_size)).sum(-1)
        surprise = jax.nn.logsumexp(logits, axis=-1) - chosen
        return (importance[:, ahead:] * surprise).sum(), chosen == logits.max(-1)

    loss, right = score(backbone.logits, 1)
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
    loss += _balancing(network.backbone.moe.routing.bias, backbone.traces)
    loss += _balancing(network.block.moe.routing.bias, drafts[0].traces)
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
