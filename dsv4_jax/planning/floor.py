"""Counts the fewest bytes that a decode step must read, which bounds its speed."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from dsv4_jax.cache import pools
from dsv4_jax.config.layers import Makes, ModelConfig, Mtp
from dsv4_jax.families.registry import describe_params
from dsv4_jax.families.tensors.spec import Form, specs_of
from dsv4_jax.model.params import DSparkHead

LOOKED_UP = (Form.EMBEDDING, Form.EXPERT_IDS)  # a token reads only one row, as in Engram's tables


def decode_bytes(config: ModelConfig, batch: int, context: int) -> float:
    """Counts what a decode step reads: the weights as released, and rows of the KV cache.

    Of the routed experts, only those that even routing would touch are counted.
    """
    params: Any = describe_params(config.backbone)
    if config.tied_embeddings:  # as the output head, all of the embedding is read
        params = params.replace(head=replace(params.embedding, form=Form.DENSE))
    weights = _weight_bytes(params, touched_share(config, batch))
    return weights + batch * cache_bytes(config, context, jnp.bfloat16, shards=1)


def drafting_bytes(config: ModelConfig, context: int) -> float:
    """Counts what one request's step reads to verify its drafts and propose new ones.

    The step's rows are assumed to share their picks.
    """
    draft, params = config.draft, describe_params(config)
    assert draft
    passes, rows = (draft.tokens, 1) if isinstance(draft, Mtp) else (1, draft.block_size)
    # Each draft of a block needs the one before it, and so reads the Markov head again.
    reread = [params.draft.markov_head] if isinstance(params.draft, DSparkHead) else []
    each_pass = _weight_bytes((params.draft, params.head), touched_share(config.draft_blocks, rows))
    drafting = passes * each_pass + (draft.tokens - 1) * _weight_bytes(reread, 1)
    verifying = _weight_bytes(params.replace(draft=None), touched_share(config, 1 + draft.tokens))
    return verifying + drafting + cache_bytes(config, context, jnp.bfloat16, shards=1)


def _weight_bytes(description: Any, touched: float) -> float:
    sizes = {  # by name, since a tensor may fill two stacks
        name: tensor.nbytes * (touched if spec.form is Form.EXPERTS else 1)
        for spec in specs_of(description)
        if spec.form not in LOOKED_UP
        for name, tensor in spec.released_tensors().items()
    }
    return sum(sizes.values())


def touched_share(config: ModelConfig, rows: int) -> float:
    """Returns the expected share of a layer's experts that `rows` evenly routed rows choose."""
    ffn = next(iter(config.mixtures.values()), None)
    return 1 - (1 - ffn.experts_per_token / ffn.experts) ** rows if ffn else 0


def cache_bytes(
    config: ModelConfig, context: int, dtype: DTypeLike, shards: int, tensor: int = 1
) -> float:
    """Counts the KV cache that one request's decode reads on each context shard, on average.

    Layers that share a pool each count their own reads.
    """
    specs = pools.describe_pools(config.backbone, dtype, tensor)
    reads: list[tuple[str, float]] = []
    for layer in config.layers:
        if layer.window:
            reads.append((pools.WINDOW, min(context, layer.window) / shards))
        if not (compression := layer.compression):
            continue
        entries, selection = context // compression.ratio, compression.selection
        if selection and Makes.PICKS in layer.makes:
            pool = selection.candidates if layer.confined else None
            scored = min(entries, pool.blocks * pool.size) if pool else entries
            reads.append((pools.keys_pool(compression), scored / shards))
        attended = min(entries, selection.top_k) if selection else entries
        reads.append((pools.entries_pool(compression), attended / shards))
    return sum(rows * _row_bytes(specs[name]) for name, rows in reads)


def _row_bytes(spec: pools.PoolSpec) -> int:
    return spec.unit_bytes // (spec.layers * spec.rows)
