"""Holds a model's sizes against the limits that each kernel states with `supports`."""

from dataclasses import replace
from typing import Any

from absl import logging

from dsv4_jax.cache.pages import PAGE_TOKENS
from dsv4_jax.config.layers import GroupedQuery, Latent, Mlp, ModelConfig, MultiQuery
from dsv4_jax.parallel.layout import Layout
from pallas_kernels.ops import Ops, Platform, all_kernels


def supported_ops(platform: Platform, config: ModelConfig, layout: Layout) -> Ops:
    """Returns the kernels that take this model, and the reference for other ops, and logs why."""
    ops, sizes = all_kernels(platform), _sizes(config, layout)
    for op, kernel in ops.kernels.items():
        refused = [
            f"{name.replace('_', ' ')} of {size}"
            for name, limit in getattr(kernel, "limits", {}).items()
            for size in sizes[name]
            if not (limit(size) if callable(limit) else size in limit)
        ]
        if refused:
            logging.warning("%s runs its XLA reference: its kernel takes no %s.", op, refused[0])
            ops = replace(ops, **{op: getattr(Ops, op)})
    logging.info("On %s kernels: %s.", platform.upper(), ", ".join(ops.kernels))
    return ops


def _sizes(config: ModelConfig, layout: Layout) -> dict[str, list[Any]]:
    """Lists every value that each size has in this model: none, if it lacks that part."""
    attention = config.attention
    layers = [*config.layers, *(config.draft.blocks if config.draft else ())]
    mixtures = [layer.ffn for layer in layers if not isinstance(layer.ffn, Mlp)]
    dense_widths = [layer.ffn.width for layer in layers if isinstance(layer.ffn, Mlp)]
    indexers = [each.selection for each in config.compressions if each.selection]
    ratios = [each.ratio for each in config.compressions if each.selection]
    candidates = [indexer.candidates for indexer in indexers if indexer.candidates]
    is_dense = any(layer.attends_densely for layer in layers)
    grouped = [attention] if isinstance(attention, GroupedQuery) else []
    latent = [attention] if isinstance(attention, Latent) else []
    return {
        "vocabulary": [config.vocab_size],
        "hidden_size": [config.hidden_size],
        "stream_width": [config.hidden_size for layer in layers if layer.residual],
        "stream_count": [layer.residual.streams for layer in layers if layer.residual],
        "query_rank": [attention.query_rank] if attention.query_rank else [],
        "head_size": [attention.head_dim] if isinstance(attention, MultiQuery) else [],
        "latent_rank": [each.rank for each in latent],
        "grouped_head_size": [each.head_dim for each in grouped],
        "dense_latent_shape": [(x.rank, x.head_dim - x.rank) for x in latent if is_dense],
        "dense_row_format": [config.formats.entries] if is_dense else [],
        "rotary_size": [] if grouped else [layer.rotary.channels for layer in layers],
        "row_format": [config.formats.window, config.formats.entries],
        "mlp_width": dense_widths + [ffn.shared_width for ffn in mixtures if ffn.shared_width],
        "expert_count": [ffn.experts for ffn in mixtures],
        "expert_top_k": [ffn.experts_per_token for ffn in mixtures],
        "expert_group_count": [ffn.groups[0] for ffn in mixtures],
        "index_head_size": [indexer.head_dim for indexer in indexers],
        "index_head_count": [indexer.heads for indexer in indexers],
        "index_top_k": [each.top_k for each in indexers] + [each.blocks for each in candidates],
        "key_format": [config.formats.keys] if indexers else [],
        "page_key_count": [PAGE_TOKENS // ratio for ratio in ratios],
        "score_count": [-(-config.max_positions // (ratio * layout.context)) for ratio in ratios],
        "candidate_block_size": [blocks.size for blocks in candidates],
    }
