"""Adds LoRA adapters' terms to the outputs of a layer's projections."""

from typing import NamedTuple

from jax import Array

from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Params
from dsv4_jax.model.tensor_shards import on_whole_shapes
from pallas_kernels.formats.activations import Operand, plain
from pallas_kernels.formats.weights import Index
from pallas_kernels.low_rank.reference import LowRank


class Terms(NamedTuple):
    """Adapts one sublayer's matrices, which it names as their fields of `Params` are named."""

    model: Model
    layer: Index
    factors: dict[str, LowRank] | None = None  # without them, it changes nothing
    slot: Array | None = None  # [T]: each row's adapter, or -1

    def add(self, matrix: str, x: Operand, y: Array) -> Array:
        """Returns the matrix's whole output `y`, plus the adapters' term for its input `x`."""
        if self.factors is None:
            return y
        return self.model.ops.add_low_rank(y, plain(x), self.factors[matrix], self.slot, self.layer)

    def add_own(self, matrix: str, x: Operand, y: Array) -> Array:
        """Does as `add` for this tensor shard's outputs. Every shard has the whole factors."""
        if self.factors is None:
            return y
        if self.factors[matrix].groups > 1:  # the shard has only its own groups' inputs
            return on_whole_shapes(self.model, lambda *xy: self.add(matrix, *xy), x, y)
        return on_whole_shapes(self.model, lambda y: self.add(matrix, x, y), y)


def terms_of(model: Model, params: Params, sublayer: str, layer: Index) -> Terms:
    """Returns the terms of `sublayer`, which is "attention", "moe" or "mlp"."""
    if not (adapters := params.adapters):
        return Terms(model, layer)
    return Terms(model, layer, adapters.factors.get(sublayer), adapters.slot)


def for_rows(params: Params, slot: Array | None) -> Params:
    """Returns `params` for rows whose adapters are in `slot` [T]."""
    if not params.adapters:
        return params
    return params.replace(adapters=params.adapters.replace(slot=slot))
