"""Describes a parameter: its name, the tensors that fill it, and how and where it is held."""

import enum
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import PartitionSpec

from dsv4_jax.families.tensors.dtypes import TensorType
from dsv4_jax.parallel.layout import TENSOR, Layout
from pallas_kernels.formats.weights import FP4_GROUP, FP8_BLOCK, NVFP4_GROUP, Block

Shape = tuple[int, ...]


class Storage(enum.Enum):
    """Says which number format a tensor has. The value is its safetensors dtype."""

    F32 = "F32"
    BF16 = "BF16"
    FP8 = "F8_E4M3"
    FP4 = "I8"
    NVFP4 = "U8"
    INTEGER = "I64"

    @property
    def quantized(self) -> bool:
        return self in (Storage.FP8, Storage.FP4, Storage.NVFP4)

    def values_shape(self, shape: Shape) -> Shape:
        """Returns the stored shape of a tensor's values. FP4 packs two into each byte."""
        nibbles = self in (Storage.FP4, Storage.NVFP4)
        return (*shape[:-1], -(-shape[-1] // 2)) if nibbles else shape

    def block(self, fp8_block: Block) -> Block:
        """Returns the rows and columns of quantised values that share a scale."""
        return {Storage.FP4: (1, FP4_GROUP), Storage.NVFP4: (1, NVFP4_GROUP)}.get(self, fp8_block)

    def scales_shape(self, shape: Shape, fp8_block: Block) -> Shape:
        (*stack, rows, columns), (down, across) = shape, self.block(fp8_block)
        return (*stack, -(-rows // down), -(-columns // across))


Storages = Mapping[str, Storage]  # how each parameter is held, by its name


class Scaling(NamedTuple):
    """Says how a release stores the scales of FP8 and FP4 tensors."""

    block: Block = (FP8_BLOCK, FP8_BLOCK)  # the rows and columns that share an FP8 scale
    suffix: str = "scale"  # replaces "weight" in a tensor's name to give that of its scales
    dtype: str = "F8_E8M0"


class Form(enum.Enum):
    """Says which type holds a parameter on the device."""

    FLOATS = enum.auto()  # a float32 array
    EXPERT_IDS = enum.auto()  # an int32 array
    EMBEDDING = enum.auto()  # `Plain`, with no axis of layers
    DENSE = enum.auto()  # `Dense`
    GROUPS = enum.auto()  # `Grouped`, from one matrix cut by rows
    EXPERTS = enum.auto()  # `Grouped`, from a matrix for each expert
    SPLIT = enum.auto()  # `Split`


class Cut(enum.Enum):
    """Says which devices of a mesh shard the second axis of a parameter [layers, n, ...].

    That axis counts experts, heads or outputs. No matmul is sharded along its contracting axis, so
    tensor parallelism needs all-gathers and never an all-reduce.
    """

    NONE = enum.auto()  # every device has all of it
    TENSOR = enum.auto()  # the devices of the tensor axis
    TENSOR_BY_BLOCKS = enum.auto()  # as TENSOR if each device gets whole FP8 blocks, or else NONE
    EXPERTS = enum.auto()  # the devices of `Layout.expert_axes`


class Placement(enum.Enum):
    """Says which memory holds a parameter."""

    DEVICE = enum.auto()
    EXPERT_BANK = enum.auto()  # routed experts, of which some live in host memory


@dataclass(frozen=True, eq=False)
class ParamSpec:
    """Describes one parameter, which is a stack over layers, and the tensors that fill it.

    A tensor's name is a layer's prefix followed by a key of `parts`. A layer's parts are
    concatenated along their rows, whole or else `interleaved`.
    """

    form: Form
    released: Storage  # how the publisher stores it; a checkpoint may differ
    name: str  # converted folders store it under this name, so it must never change
    prefixes: Sequence[str | None]  # one for each layer; None for a layer that holds zeros
    parts: dict[str, Shape]  # each tensor's shape; "{}" in a name stands for the expert's number
    _: KW_ONLY
    cut: Cut = Cut.NONE
    placement: Placement = Placement.DEVICE
    count: int = 1  # how many experts, or groups of rows, it has
    mean: float = 0.0  # of dummy values
    spread: float = 1.0  # of dummy values, or a matrix's outputs
    scaling: Scaling = field(default=Scaling())
    band: range | None = None  # the rows that it keeps of each group
    transposed: bool = False  # each group's matrix is transposed
    interleaved: bool = False  # it holds the first group of each part, then the second, and so on
    # These three are set in a shard: the spec that it was cut from, and where in that it starts.
    whole: "ParamSpec | None" = None
    first_expert: int = 0
    first_row: int = 0  # among the joined rows

    @property
    def joined(self) -> Shape:
        """Returns the shape of one layer's or one expert's parts, once they are concatenated."""
        shapes = list(self.parts.values())
        return sum(shape[0] for shape in shapes), *shapes[0][1:]

    @cached_property
    def block(self) -> Block:
        """Returns the rows and columns that share an FP8 scale on the device.

        A block has fewer rows than in the files if it would otherwise straddle two parts or groups.
        """
        if self.whole:
            return self.whole.block
        *cuts, last = (shape[0] for shape in self.parts.values())
        if self.interleaved:
            cuts = [rows // self.count for rows in (*cuts, last)]
        elif self.form in (Form.GROUPS, Form.DENSE) and self.count > 1:
            cuts.append(last // self.count)
        down, across = self.scaling.block
        return math.gcd(down, *cuts), across

    @property
    def shape(self) -> Shape:
        """Returns the shape of the whole stack, before any packing."""
        layers, (rows, *rest) = len(self.prefixes), self.joined
        match self.form:
            case Form.EMBEDDING:
                return rows, *rest
            case Form.GROUPS:
                group = len(self.band or range(rows // self.count)), *rest
                return layers, self.count, *(group[::-1] if self.transposed else group)
            case Form.EXPERTS:
                return layers, self.count, rows, *rest
        return layers, rows, *rest

    def partition(self, layout: Layout) -> PartitionSpec:
        """Returns how each of the parameter's arrays lies on the layout's mesh."""
        match self.cut:
            case Cut.NONE:
                axes: tuple[str, ...] = ()
            case Cut.TENSOR_BY_BLOCKS if self.shape[1] % (self.scaling.block[0] * layout.tensor):
                axes = ()
            case Cut.TENSOR | Cut.TENSOR_BY_BLOCKS:
                axes = layout.split(TENSOR)
            case Cut.EXPERTS:
                axes = layout.expert_axes
        return PartitionSpec(None, axes) if axes else PartitionSpec()

    def shard(self, span: range) -> "ParamSpec":
        """Returns the spec of the shard that covers `span` of the second axis of `shape`."""
        if len(span) == self.shape[1]:
            return self
        if self.form is Form.EXPERTS:
            return replace(self, whole=self, count=len(span), first_expert=span.start)
        shards, first_row = self.shape[1] // len(span), span.start * self.joined[0] // self.shape[1]
        spans = self._part_spans(first_row, self.joined[0] // shards)
        parts = {name: (len(rows), *self.joined[1:]) for name, rows in spans.items() if rows}
        count = self.count // shards if self.form is Form.GROUPS or self.interleaved else self.count
        return replace(self, whole=self, parts=parts, count=count, first_row=first_row)

    def first_rows(self) -> list[int]:
        """Returns the row of each of its tensors at which this shard starts."""
        spans = (self.whole or self)._part_spans(self.first_row, self.joined[0])
        return [spans[name].start for name in self.parts]

    def _part_spans(self, first: int, count: int) -> dict[str, range]:
        """Returns which rows of each tensor are among `count` joined rows from `first` on."""
        spans, end, total, before = {}, first + count, self.joined[0], 0
        for name, (rows, *_) in self.parts.items():
            if self.interleaved:
                spans[name] = range(first * rows // total, end * rows // total)
            else:
                spans[name] = range(max(first - before, 0), min(end - before, rows))
            before += rows
        return spans

    def row_order(self, rows: int) -> np.ndarray:
        """Returns where each `interleaved` row lies when the parts are concatenated whole.

        `rows` counts the rows of the values, or else those of their scales.
        """
        ends = np.cumsum([shape[0] for shape in self.parts.values()]) * rows // self.joined[0]
        parts = np.split(np.arange(rows), ends[:-1])
        return np.hstack([part.reshape(self.count, -1) for part in parts]).ravel()

    def names(self, layer: int, expert: int = 0) -> list[str]:
        """Returns the names of the tensors that fill one layer, or one expert of it."""
        prefix, expert = self.prefixes[layer], self.first_expert + expert
        return [] if prefix is None else [prefix + part.format(expert) for part in self.parts]

    def tensors(self) -> Iterator[tuple[str, Shape]]:
        """Yields the name and unpacked shape of every tensor that fills it, apart from scales."""
        for layer in range(len(self.prefixes)):
            for expert in range(self.count if self.form is Form.EXPERTS else 1):
                yield from zip(self.names(layer, expert), self.parts.values(), strict=False)

    def released_tensors(self) -> dict[str, TensorType]:
        """Returns the types of its tensors and their scales, as the publisher stores them."""
        table, storage = {}, self.released
        for name, shape in self.tensors():
            table[name] = TensorType(storage.value, storage.values_shape(shape))
            table |= self.scales(name, shape, storage)
        return table

    def scales(self, weight: str, shape: Shape, storage: Storage) -> dict[str, TensorType]:
        """Returns the types of the scales that come with the tensor `weight`, by name."""
        if not storage.quantized:
            return {}
        blocks = storage.scales_shape(shape, self.scaling.block)
        if storage is Storage.NVFP4:
            first, second = nvfp4_names(weight)
            return {first: TensorType("F8_E4M3", blocks), second: TensorType("F32", ())}
        return {scales_name(weight, self.scaling): TensorType(self.scaling.dtype, blocks)}


def scales_name(weight: str, scaling: Scaling = Scaling()) -> str:  # noqa: B008
    return weight.removesuffix("weight") + scaling.suffix


def nvfp4_names(weight: str) -> tuple[str, str]:
    """Returns the names of an NVFP4 weight's group scales, and of its whole-matrix scale."""
    return f"{weight}_scale", f"{weight}_scale_2"


def specs_of(description: Any) -> list[ParamSpec]:
    return [leaf for leaf in jax.tree.leaves(description) if isinstance(leaf, ParamSpec)]


def map_specs(function: Callable[[ParamSpec], Any], description: Any) -> Any:
    """Returns `description` with `function` applied to each spec, and its other leaves kept."""
    return jax.tree.map(lambda x: function(x) if isinstance(x, ParamSpec) else x, description)


def by_name(description: Any, tree: Any = None) -> dict[str, Any]:
    """Returns each `ParamSpec` by its name, or else what `tree` has in that spec's place."""
    named = {}

    def note(leaf: Any, value: Any) -> None:
        if isinstance(leaf, ParamSpec):
            named[leaf.name] = value

    jax.tree.map(note, description, description if tree is None else tree)
    return named
