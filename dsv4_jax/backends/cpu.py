"""Runs a model on a CPU, with forms of some ops that XLA compiles to quicker code there."""

from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.model.model import Backend
from dsv4_jax.parallel.layout import ONE_DEVICE, Layout
from pallas_kernels.ops import Ops, all_kernels


class Cpu(Backend):
    """Serves the models with dense attention, the only ones with releases that fit a laptop."""

    branches = True

    def ops(self, config: ModelConfig, layout: Layout = ONE_DEVICE) -> Ops:
        return all_kernels("cpu")


CPU = Cpu()
