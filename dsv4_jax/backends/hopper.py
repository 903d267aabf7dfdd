"""Runs a model on the Mosaic GPU kernels, which need a Hopper GPU."""

from collections.abc import Container, Iterator
from dataclasses import fields, replace

from absl import logging

from dsv4_jax.config.layers import Latent, Mlp, ModelConfig
from dsv4_jax.model.model import Backend, Model, Scratch
from dsv4_jax.parallel.layout import ONE_DEVICE, Layout
from pallas_kernels.ops import Ops


class Hopper(Backend):
    """Uses the kernel of every op that supports the model's sizes. Weights are read as stored."""

    def ops(self, config: ModelConfig, layout: Layout = ONE_DEVICE) -> Ops:
        from pallas_kernels.hopper_ops import HOPPER_OPS  # Mosaic GPU is slow to import

        refused: dict[str, str] = {}
        for ops, what, size, accepted in _kernel_limits(config):
            if size not in accepted:
                refused |= dict.fromkeys(ops.split(), f"its kernel does not take {what} of {size}")
        for op, reason in refused.items():
            logging.warning("%s runs its XLA reference: %s.", op, reason)
        served = [field.name for field in fields(Ops) if field.name not in refused]
        logging.info("On Mosaic GPU kernels: %s.", ", ".join(served))
        return replace(Ops(), **{op: getattr(HOPPER_OPS, op) for op in served})

    def peak_scratch(self, model: Model, parts: Scratch) -> int:
        """Estimates a step's peak scratch, given that some parts reuse each other's memory.

        The estimate is a tenth above each peak measured in docs/performance.md.
        """
        ops = model.ops
        on_kernels = ops.attention is not Ops.attention and ops.experts is not Ops.experts
        if not on_kernels or model.layout.devices > 1:  # neither case has been measured
            return super().peak_scratch(model, parts)
        largest = max(parts.index_scores + max(parts.queries, parts.experts), parts.sampler)
        return largest + parts.streams + parts.engram + parts.rules


HOPPER = Hopper()


def _kernel_limits(config: ModelConfig) -> Iterator[tuple[str, str, int, Container[int]]]:
    """Yields each size that kernels restrict: their ops, its name, its value and those allowed.

    The matrix products are not listed: each checks its own weight.
    """
    eights, one_block = range(8, 1 << 30, 8), range(128, 8192 + 1, 128)
    head_ops = "attention attention_part compress merge_attention rotate_heads store_rows"
    stream_ops = "pass_streams read_streams add_engram sum_streams weigh_streams write_streams"
    yield "cutoff", "a vocabulary", config.vocab_size, eights
    yield f"{stream_ops} rms_norm", "a hidden size", config.hidden_size, one_block
    yield "norm_for_linears", "a query rank", config.attention.query_rank, one_block
    if isinstance(config.attention, Latent):
        yield head_ops, "a latent rank", config.attention.rank, (512,)
    else:
        yield head_ops, "a head size", config.attention.head_dim, (128, 256, 512)
    for layer in {*config.layers, *(config.draft.blocks if config.draft else ())}:
        yield f"{head_ops} pack_queries", "a rotary size", layer.rotary.channels, (64,)
        if layer.residual:
            yield stream_ops, "a stream count", layer.residual.streams, (4,)
        if isinstance(ffn := layer.ffn, Mlp):
            yield "swiglu", "a dense width", ffn.width, eights
            continue
        yield "swiglu", "a shared expert width", ffn.shared_width, eights
        yield "experts experts_part route", "an expert count", ffn.experts, range(1024 + 1)
        yield "route", "a chosen count", ffn.experts_per_token, range(32 + 1)
        yield "route", "a group count", ffn.groups[0], range(32 + 1)
    for compression in config.compressions:
        if selection := compression.selection:
            key_ops = "compress index_scores layer_norm pack_queries store_rows"
            yield key_ops, "an index head size", selection.head_dim, (128,)
            yield "index_scores", "an index head count", selection.heads, range(8, 64 + 1, 8)
            yield "top_k", "a k", selection.top_k, range(4, 4096 + 1, 4)
            if blocks := selection.candidates:
                yield "top_k", "a k", blocks.blocks, range(4, 4096 + 1, 4)
                yield "block_scores index_scores", "a block size", blocks.size, (8,)
