"""The fewest bytes that a decode step must read."""

import jax.numpy as jnp
from jax.typing import DTypeLike

from dsv4_jax.cache import pools
from dsv4_jax.checkpoint import released_tensors
from dsv4_jax.checkpoint.layout import naming_of
from dsv4_jax.config.layers import ModelConfig, Mtp

LOOKED_UP = ("embed.weight", ".tid2eid", ".markov_w1.weight")  # a token reads one row of these


def decode_bytes(config: ModelConfig, batch: int, context: int) -> float:
    """Weights as released, with only the experts that even routing touches, and cache rows."""
    weights = sum(_weight_bytes(config.backbone, batch).values())
    return weights + batch * cache_bytes(config, context, jnp.bfloat16, shards=1)


def drafting_bytes(config: ModelConfig, context: int) -> float:
    """The same for one request's step with drafts, whose rows are taken to share their picks."""
    draft = config.draft
    assert draft
    passes, rows = (draft.tokens, 1) if isinstance(draft, Mtp) else (1, draft.block_size)
    each_pass = sum(
        size * (draft.tokens if "markov_w2" in name else 1)
        for name, size in _weight_bytes(config, rows).items()
        if naming_of(config).is_draft(name) or name == "head.weight"
    )
    verifying = sum(_weight_bytes(config.backbone, 1 + draft.tokens).values())
    return verifying + passes * each_pass + cache_bytes(config, context, jnp.bfloat16, shards=1)


def _weight_bytes(config: ModelConfig, rows: int) -> dict[str, float]:
    touched = touched_share(config, rows)
    return {
        name: tensor.nbytes * (touched if ".experts." in name else 1)
        for name, tensor in released_tensors(config).items()
        if not name.endswith(LOOKED_UP)
    }


def touched_share(config: ModelConfig, rows: int) -> float:
    ffn = config.layers[0].ffn
    return 1 - (1 - ffn.chosen / ffn.experts) ** rows


def cache_bytes(config: ModelConfig, context: int, dtype: DTypeLike, shards: int) -> float:
    """What one request reads on the first of its context shards."""
    specs = pools.describe_pools(config, dtype)
    rows: dict[str, float] = {pools.WINDOW: min(context, config.window)}
    for compression in config.compressions:
        entries = context // compression.ratio
        if selection := compression.selection:
            rows[pools.keys_pool(compression)] = entries / shards
            entries = min(entries, selection.top_k)
        rows[pools.entries_pool(compression)] = entries / shards
    return sum(count * specs[name].unit_bytes / specs[name].rows for name, count in rows.items())
