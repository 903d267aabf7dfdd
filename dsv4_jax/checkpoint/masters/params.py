"""Defines master weights: float32 parameters that remember how their checkpoint stores them."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from dsv4_jax.checkpoint.checkpoint import Checkpoint
from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.loading import pieces
from dsv4_jax.checkpoint.loading.shards import weight_shardings
from dsv4_jax.checkpoint.masters.quantizing import base_scales, quantize
from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.families.registry import describe_params
from dsv4_jax.families.tensors.spec import Form, ParamSpec, Storage, by_name
from dsv4_jax.model.params import Params
from dsv4_jax.parallel.layout import Layout
from pallas_kernels.formats import numbers
from pallas_kernels.formats.weights import LARGEST_TILE_SCALE, Fp8, Plain, Split, Tiled


@dataclass(frozen=True, eq=False)
class Formats:
    """Holds what packing needs beside the master weights. Each mapping is by parameter name."""

    config: ModelConfig
    storages: Mapping[str, Storage]
    base_scales: Mapping[str, np.ndarray]  # of the parameters that have any
    tables: Mapping[str, np.ndarray]  # integers, which `grad` would refuse among the weights

    @cached_property
    def _digest(self) -> bytes:
        digest = hashlib.sha256(repr((self.config, sorted(self.storages.items()))).encode())
        for name, array in sorted({**self.base_scales, **self.tables}.items()):
            digest.update(name.encode() + array.tobytes())
        return digest.digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formats) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"Formats({self.config.family}, {self._digest.hex()[:8]})"


class Dequantized(Plain):
    """Holds a float32 matrix whose input the engine would round through FP8."""

    group: int = struct.field(pytree_node=False)

    @property
    def input_group(self) -> int:
        return self.group


class Masters(Params):
    """Holds parameters whose every leaf is float32. No optimiser sees the static `formats`."""

    formats: Formats = struct.field(pytree_node=False, kw_only=True)

    @classmethod
    def of(cls, params: Params, formats: Formats) -> "Masters":
        """Takes float32 parameters, and leaves out their integers."""
        return cls(**_fields(jax.tree.map(_if_float, params)), formats=formats)

    @property
    def weights(self) -> Params:
        """Returns the same arrays in the type that descriptions and shardings have."""
        return Params(**_fields(self))

    def with_tables(self) -> Params:
        """Returns the float32 parameters with their integers, as the layers take them."""

        def whole(leaf: Any, master: Any) -> Any:
            return _integers(self.formats, leaf) if master is None else master

        return jax.tree.map(whole, describe_params(self.formats.config), self.weights)


def load_masters(checkpoint: Checkpoint, layout: Layout, mesh: Mesh) -> Masters:
    """Loads a checkpoint's values exactly, in float32, sharded as an engine's weights would be."""
    description, storages = describe_params(checkpoint.config), checkpoint.storages(jnp.float32)
    loaded = checkpoint.load(jnp.float32, layout, mesh)
    shardings = weight_shardings(description, layout, mesh)
    specs, params = by_name(description), by_name(description, loaded)
    if checkpoint.dummy_seed is None:  # vectors are held in float32, whatever the files have
        storages |= {name: x for name, x in checkpoint.stored_as.items() if x is Storage.BF16}
    bases = {name: base_scales(specs[name], param) for name, param in params.items()}
    formats = Formats(
        checkpoint.config,
        storages,
        {name: base for name, base in bases.items() if base is not None},
        {x: np.asarray(params[x]) for x, spec in specs.items() if spec.form is Form.EXPERT_IDS},
    )
    return Masters.of(jax.jit(expand, out_shardings=shardings)(loaded), formats)


def expand(params: Params) -> Params:
    """Returns the parameters with every packed matrix expanded exactly to float32."""

    def plain(leaf: Any) -> Any:
        if isinstance(leaf, Split):
            return Plain(jax.vmap(leaf.expand)(jnp.arange(len(leaf.terms))))
        if not isinstance(leaf, Plain | Fp8 | Tiled):
            return leaf
        # A layer at a time, to bound the scratch.
        values = lax.map(Tiled.expand, leaf) if isinstance(leaf, Tiled) else leaf.expand()
        return Dequantized(values, leaf.input_group) if leaf.input_group else Plain(values)

    return jax.tree.map(plain, params, is_leaf=lambda node: hasattr(node, "expand"))


def pack(masters: Masters, dtype: DTypeLike) -> Params:
    """Returns the parameters that an engine with activations of `dtype` would load from `save`."""
    formats = masters.formats

    def packed(spec: Any, master: Any) -> Any:
        if master is None:
            return _integers(formats, spec)
        stored, values = formats.storages[spec.name], values_of(master)
        held, base = pieces.held_as(spec, stored, dtype), formats.base_scales.get(spec.name)
        if None in spec.prefixes:  # no tensor holds those layers, so they must stay zero
            values = values.at[np.flatnonzero([x is None for x in spec.prefixes])].set(0)
        if (stored, held) == (Storage.BF16, Storage.F32):
            values = numbers.rounded(values, jnp.bfloat16)

        def convert(arrays: tuple[Array, Any]) -> Any:
            return pieces.pack(spec, held, *quantize(spec, held, *arrays))

        # A layer at a time, to bound the scratch.
        by_layer = spec.form is Form.EXPERTS
        return lax.map(convert, (values, base)) if by_layer else convert((values, base))

    return jax.tree.map(packed, describe_params(formats.config), masters.weights)


def values_of(master: Plain | Array) -> Array:
    return master.values if isinstance(master, Plain) else master


def checked_types(masters: Any) -> Masters:
    """Returns `masters`, or raises CheckpointError unless they are float32, in their shapes."""
    if not isinstance(masters, Masters):
        expected = "what `functional.load` returns, or a tree of its structure"
        raise CheckpointError(f"The parameters must be {expected}, not a {type(masters).__name__}.")
    description = describe_params(masters.formats.config)
    specs = by_name(description)
    for name, master in by_name(description, masters.weights).items():
        if name in masters.formats.tables:
            continue
        values = values_of(master)
        found = getattr(values, "dtype", type(values).__name__), getattr(values, "shape", ())
        if found != (jnp.float32, specs[name].shape):
            wanted = f"float32 {[*specs[name].shape]}"
            raise CheckpointError(f"Parameter {name} is {found[0]} {[*found[1]]}, not {wanted}.")
    return masters


def check_values(masters: Masters) -> None:
    """Raises CheckpointError if a weight is not finite, or too large for a kernel's scales."""
    named = by_name(describe_params(masters.formats.config), masters.weights)
    for name, fits in jax.device_get(_fit(named)).items():
        if not all(jax.tree.leaves(fits)):
            cause = f"holds NaN, infinity or a value beyond {LARGEST_TILE_SCALE:g}"
            raise CheckpointError(f"Parameter {name} {cause}.")


@jax.jit
def _fit(arrays: Any) -> Any:
    return jax.tree.map(lambda x: (jnp.abs(x) <= LARGEST_TILE_SCALE).all(), arrays)


def _integers(formats: Formats, leaf: ParamSpec | np.ndarray) -> Array:
    """Returns the integers that a description's leaf stands for, or is."""
    return jnp.asarray(formats.tables[leaf.name] if isinstance(leaf, ParamSpec) else leaf)


def _if_float(array: Array) -> Array | None:
    return array if jnp.issubdtype(array.dtype, jnp.floating) else None


def _fields(params: Params) -> dict[str, Any]:
    return {field.name: getattr(params, field.name) for field in fields(Params)}
