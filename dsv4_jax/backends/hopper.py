"""Runs a model on the Mosaic GPU kernels, which need a Hopper GPU."""

from typing import Any

from dsv4_jax.backends.limits import supported_ops
from dsv4_jax.config.layers import ModelConfig, Run
from dsv4_jax.model.model import Backend, Model, Scratch
from dsv4_jax.parallel.layout import ONE_DEVICE, Layout
from pallas_kernels.ops import Ops

ROUND_LAYERS, SHORT_ROWS = 4, 256


class Hopper(Backend):
    """Uses the kernel of every op that supports the model's sizes. Weights are read as stored."""

    def ops(self, config: ModelConfig, layout: Layout = ONE_DEVICE) -> Ops:
        return supported_ops("gpu", config, layout)

    def has_kernel(self, ops: Ops, op: str, weight: Any) -> bool:
        # The kernels cannot be imported with an older JAX, which may still import this module.
        from pallas_kernels.hopper.matmul_widening import TiledWeights
        from pallas_kernels.linear.gpu import takes

        products = {"linear": takes, "grouped_linear": TiledWeights.takes}
        return op in ops.kernels and (op not in products or products[op](weight))

    def unrolling(self, run: Run, rows: int) -> int:
        """Puts about four layers in each round of a long loop, if the step is short.

        Each round is a CUDA graph of its own, before which the GPU idles. But the host prepares
        every kernel of the program for every launch, so a longer round would leave it waiting.
        """
        is_long = run.repeats * len(run.pattern) >= 4 * ROUND_LAYERS
        return max(1, ROUND_LAYERS // len(run.pattern)) if is_long and rows <= SHORT_ROWS else 1

    def takes_late_rows(self, layout: Layout) -> bool:
        return layout.devices + layout.ffn == 1

    def peak_scratch(self, model: Model, parts: Scratch) -> int:
        """Estimates a step's peak scratch, given that some parts reuse each other's memory.

        The estimate is a tenth above each peak measured in docs/performance.md. The partial results
        of dense attention fit in the room for index scores, which such a model does not have.
        """
        on_kernels = {"attention", "dense_attention", "experts"} <= model.ops.kernels.keys()
        if not on_kernels or model.layout.devices > 1:  # neither case has been measured
            return super().peak_scratch(model, parts)
        largest = max(parts.index_scores + max(parts.queries, parts.experts), parts.sampler)
        return largest + parts.streams + parts.engram + parts.rules


HOPPER = Hopper()
