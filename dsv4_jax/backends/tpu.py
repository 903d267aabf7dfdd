"""Runs a model on the Pallas TPU kernels, which need memory layouts of their own."""

from collections.abc import Iterator
from dataclasses import replace

import jax
from absl import logging

from dsv4_jax.backends.tpu_check import check_kernels, kernel_ops
from dsv4_jax.cache.pages import PAGE_TOKENS
from dsv4_jax.cache.pools import PoolSpec
from dsv4_jax.checkpoint.loading import repacking
from dsv4_jax.checkpoint.loading.pieces import host_device
from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.model.model import Backend, Model, Scratch
from dsv4_jax.model.params import Params
from dsv4_jax.parallel.layout import ONE_DEVICE, Layout
from pallas_kernels.formats.rows import RowFormat
from pallas_kernels.formats.tpu import WHOLE_LINES
from pallas_kernels.ops import Ops
from pallas_kernels.tpu_ops import TPU_OPS

LONGEST_TOP_K = 1 << 20  # the most scores in a row; eight such rows stay in VMEM
CODE_BYTES = 256 << 20  # device memory for the code of all the programs


class Tpu(Backend):
    """Uses kernels for matrix products, attention and the indexer, and leaves the rest to XLA."""

    def ops(self, config: ModelConfig, layout: Layout = ONE_DEVICE) -> Ops:
        refused = {op: reason for ops, reason in _refusals(config, layout) for op in ops.split()}
        for op, reason in refused.items():
            logging.warning("%s runs its XLA reference: its kernel does not take %s.", op, reason)
        ops = replace(TPU_OPS, **{op: getattr(Ops, op) for op in refused})
        logging.info(
            "On Pallas TPU kernels: %s. The rest run through XLA.", ", ".join(kernel_ops(ops))
        )
        return ops

    def check(self, model: Model, device: jax.Device) -> None:
        check_kernels(model, device, host_device())

    def repack(self, params: Params) -> Params:
        return repacking.repack(params)

    def pool_spec(self, spec: PoolSpec) -> PoolSpec:
        return spec.in_lines()

    def peak_scratch(self, model: Model, parts: Scratch) -> int:
        """Estimates a step's peak scratch, given that the compiler reuses memory between parts."""
        largest = max(parts.index_scores + parts.queries, parts.experts, parts.sampler)
        return largest + 3 * parts.streams + parts.rules + CODE_BYTES


TPU = Tpu()


def _refusals(config: ModelConfig, layout: Layout) -> Iterator[tuple[str, str]]:
    """Yields the ops whose kernels cannot run this model, with the size that rules them out."""

    def has_whole_groups(rows: RowFormat) -> bool:
        return (rows.width - getattr(rows, "tail", 0)) % getattr(rows, "group", 1) == 0

    for rows in (config.formats.window, config.formats.entries):
        if not has_whole_groups(rows):
            yield "attention attention_part", f"a head size of {rows.width}"
    for compression in config.compressions:
        if not (selection := compression.selection):
            continue
        if not has_whole_groups(config.formats.keys):
            yield "index_scores", f"an index head size of {selection.head_dim}"
        if PAGE_TOKENS // compression.ratio % WHOLE_LINES:
            yield "index_scores", f"a compression ratio of {compression.ratio}"
        if selection.candidates and selection.candidates.size % WHOLE_LINES:
            yield "index_scores", f"candidate blocks of {selection.candidates.size}"
        if config.max_positions > LONGEST_TOP_K * compression.ratio * layout.context:
            yield "top_k", f"{config.max_positions} positions"
