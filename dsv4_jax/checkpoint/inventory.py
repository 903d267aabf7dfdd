"""Finds tensors and checks them against the model, by their names, dtypes and shapes."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

from dsv4_jax.checkpoint import files
from dsv4_jax.checkpoint.equivalents import check_tied, fused_name, split_experts
from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.files import INDEX_FILE, SINGLE_FILE, Tensor
from dsv4_jax.families.tensors.naming import Naming
from dsv4_jax.families.tensors.spec import Form, ParamSpec, Shape, Storage, nvfp4_names, scales_name

# Says which tensors to skip, by their released names.
Ignored = Callable[[str], bool]
_NamedShapes = Iterator[tuple[str, Shape]]

_INTERNAL_NAME = re.compile(r"^layers\.\d+\.self_attn\.|\.experts\.gate_up_proj")
_IS_INTERNAL = "has transformers' internal name. Save with save_original_format=True"

_STORAGE_OF_DTYPE = {
    "F64": Storage.F32,
    "F32": Storage.F32,
    "F16": Storage.F32,  # bfloat16 cannot hold it
    "BF16": Storage.BF16,
    "F8_E4M3": Storage.FP8,
    "I8": Storage.FP4,
    "U8": Storage.FP4,
    "I64": Storage.INTEGER,
    "I32": Storage.INTEGER,
}
_SCALE_DTYPES = ["F8_E8M0", "F32", "BF16", "F16"]
_UNQUANTIZED = {Storage.F32, Storage.BF16}
_STORAGES_OF_FORM = {
    Form.FLOATS: _UNQUANTIZED,
    Form.EXPERT_IDS: {Storage.INTEGER},
    Form.EMBEDDING: _UNQUANTIZED,
    Form.DENSE: {*_UNQUANTIZED, Storage.FP8, Storage.NVFP4},
    Form.GROUPS: {*_UNQUANTIZED, Storage.FP8, Storage.NVFP4},
    Form.EXPERTS: {*_UNQUANTIZED, Storage.FP8, Storage.NVFP4, Storage.FP4},
    Form.SPLIT: _UNQUANTIZED,
}

NO_DRAFT_HEAD = "speculative_config needs a checkpoint with that draft head."


def needed_shards(folder: Path, naming: Naming, ignored: Ignored) -> list[str]:
    """Returns the names of the safetensors files that hold a tensor that is not skipped."""
    return shards_with(folder, lambda name: _wanted(name, naming, ignored))


def shards_with(folder: Path, is_wanted: Callable[[str], object]) -> list[str]:
    """Returns the names of the safetensors files that hold a tensor whose stored name is wanted."""
    if not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    needed: set[str] = set()
    for name, shard in files.read_index(folder / INDEX_FILE).items():
        if shard not in needed and is_wanted(name):
            needed.add(shard)
    return sorted(needed)


def read_inventory(folder: Path, naming: Naming, ignored: Ignored) -> "Inventory":
    """Reads the headers of a folder's needed safetensors files."""
    if not any((folder / name).exists() for name in (INDEX_FILE, SINGLE_FILE)):
        raise CheckpointError(
            f"{folder} holds neither {INDEX_FILE} nor {SINGLE_FILE}. Weights must be safetensors, "
            'or written by `dsv4 convert`; load_format="dummy" needs none.'
        )
    shards = needed_shards(folder, naming, ignored)
    tensors = chain.from_iterable(files.read_header(folder / shard) for shard in shards)
    return Inventory(tensors, naming, ignored, partial(_why_missing, folder, naming))


def check_index(
    folder: Path, naming: Naming, ignored: Ignored, specs: list[ParamSpec], tables: Iterable[str]
) -> None:
    """Refuses, by the index alone, shards that could not fill `specs` and Engram's `tables`."""
    expected = {name: _scale_names(spec, name) for spec in specs for name, _ in spec.tensors()}
    expected |= dict.fromkeys(tables, ())
    index, listed, fused = folder / INDEX_FILE, {}, set(map(fused_name, expected))
    for stored_name in files.read_index(index):
        if name := _wanted(stored_name, naming, ignored):
            if name not in fused and _INTERNAL_NAME.search(name):
                raise CheckpointError(f"{index}: tensor {stored_name} {_IS_INTERNAL}.")
            listed[naming.tied.get(name, name)] = stored_name
    for name in expected:
        if name not in listed and fused_name(name) not in listed:
            raise CheckpointError(_why_missing(folder, naming, name))
    known = {*expected, *fused, *chain.from_iterable(expected.values())}
    if extra := [stored_name for name, stored_name in listed.items() if name not in known]:
        raise CheckpointError(f"{index}: tensor {extra[0]} {_is_extra(len(extra) - 1)}.")


def _scale_names(spec: ParamSpec, name: str) -> tuple[str, ...]:
    """Returns the names of the scales that may come with a tensor, in any format."""
    scaled = Storage.FP8 in _STORAGES_OF_FORM[spec.form]
    return (scales_name(name, spec.scaling), *nvfp4_names(name)) if scaled else ()


def _wanted(stored_name: str, naming: Naming, ignored: Ignored) -> str | None:
    """Returns a tensor's released name, or None if the tensor is skipped."""
    name = naming.released(stored_name)
    return None if naming.is_skipped(name) or ignored(name) else name


def _why_missing(folder: Path, naming: Naming, name: str) -> str:
    index, advice = folder / INDEX_FILE, f" {NO_DRAFT_HEAD}" if naming.is_draft(name) else ""
    if not index.exists():
        return f"{folder / SINGLE_FILE}: tensor {name} is missing.{advice}"
    for listed, shard in files.read_index(index).items():
        if naming.released(listed) == name:
            file = folder / shard
            return f"{file}: tensor {listed} is missing, though {INDEX_FILE} places it there."
    return f"{index}: tensor {name} is missing; config.json calls for it.{advice}"


class Inventory:
    """Holds tensors by their released names. `why_missing` words the error for an absent name."""

    def __init__(
        self,
        tensors: Iterable[Tensor],
        naming: Naming,
        ignored: Ignored,
        why_missing: Callable[[str], str],
    ) -> None:
        self._why_missing = why_missing
        self.tensors: dict[str, Tensor] = {}
        for tensor in tensors:
            if (wanted := _wanted(tensor.name, naming, ignored)) is not None:
                for name, part in split_experts(wanted, tensor).items():
                    self._add(name, part)
        for alias, name in naming.tied.items():
            if head := self.tensors.pop(alias, None):
                check_tied(head, self.tensors.setdefault(name, head))

    def _add(self, name: str, tensor: Tensor) -> None:
        if _INTERNAL_NAME.search(name):
            raise tensor.error(_IS_INTERNAL)
        if twin := self.tensors.get(name):
            raise tensor.error(f"is also in {Path(twin.source).name}, as {twin.name}")
        self.tensors[name] = tensor

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise CheckpointError(self._why_missing(name))
        return self.tensors[name]

    def storage(self, name: str) -> Storage | None:
        """Returns a tensor's format. FP4 and NVFP4 have the same codes, so their scales decide."""
        storage = _STORAGE_OF_DTYPE.get(self[name].dtype)
        nvfp4 = storage is Storage.FP4 and any(x in self.tensors for x in nvfp4_names(name))
        return Storage.NVFP4 if nvfp4 else storage

    def check(self, specs: Sequence[ParamSpec]) -> dict[ParamSpec, Storage]:
        """Checks that no tensor is missing or extra, and returns each parameter's storage."""
        checked = self._check(specs, ParamSpec.tensors)
        return {spec: _common_storage(spec, examples) for spec, examples in checked}

    def check_some(self, specs: Sequence[ParamSpec]) -> dict[ParamSpec, dict[Storage, Tensor]]:
        """Checks a partial update, in which tensors may be missing but none may be extra.

        Returns, for each parameter, one example tensor of each storage that it is given in.
        """
        return dict(self._check(specs, self._given))

    def _check(
        self, specs: Sequence[ParamSpec], expected: Callable[[ParamSpec], _NamedShapes]
    ) -> Iterator[tuple[ParamSpec, dict[Storage, Tensor]]]:
        """Checks each spec's `expected` tensors and yields examples. Then refuses any others."""
        # transformers saves a part of width 0, such as an absent shared expert, as empty tensors.
        unused = {name: tensor for name, tensor in self.tensors.items() if tensor.nbytes}
        for spec in specs:
            examples: dict[Storage, Tensor] = {}
            for name, shape in expected(spec):
                storage = self._check_values(spec.form, name, shape)
                scales = spec.scales(name, shape, storage)
                for scale, usual in scales.items():
                    dtypes = [usual.dtype] if storage is Storage.NVFP4 else _SCALE_DTYPES
                    check_type(self[scale], dtypes, usual.shape)
                for checked in (name, *scales):
                    unused.pop(checked, None)  # a tensor may fill two stacks
                taken_as = Storage.F32 if _is_expanded(spec, storage) else storage
                examples.setdefault(taken_as, self[name])
            yield spec, examples
        if unused:
            first, *others = unused.values()
            raise first.error(_is_extra(len(others)))

    def _given(self, spec: ParamSpec) -> _NamedShapes:
        """Yields the spec's tensors that are present.

        A tensor whose scales alone are present is yielded too, so that it is reported as missing.
        """
        for name, shape in spec.tensors():
            if any(x in self.tensors for x in (name, *_scale_names(spec, name))):
                yield name, shape

    def _check_values(self, form: Form, name: str, shape: Shape) -> Storage:
        tensor, storage, allowed = self[name], self.storage(name), _STORAGES_OF_FORM[form]
        if not storage or storage not in allowed:
            dtypes = [dtype for dtype, x in _STORAGE_OF_DTYPE.items() if x in allowed]
            raise tensor.error(f"has dtype {tensor.dtype}; expected one of {', '.join(dtypes)}")
        check_type(tensor, [tensor.dtype], storage.values_shape(shape))
        return storage


def _is_expanded(spec: ParamSpec, storage: Storage) -> bool:
    """Says whether the parameter has no packed form for `storage`, and takes it as float32."""
    if storage is Storage.NVFP4:
        return spec.form is not Form.EXPERTS
    return storage.quantized and spec.band is not None


def _is_extra(others: int) -> str:
    more = f", nor have {others:,} more" if others else ""
    return f"is extra: it has no place in the model of config.json{more}"


def check_type(tensor: Tensor, dtypes: Sequence[str], expected: Shape) -> None:
    if tensor.dtype not in dtypes:
        raise tensor.error(f"has dtype {tensor.dtype}; expected {' or '.join(dtypes)}")
    if tensor.shape not in (expected, expected or (1,)):  # a scalar is written either way
        wanted = f"{list(expected)} in {tensor.dtype}"
        raise tensor.error(f"has shape {list(tensor.shape)}, but config.json calls for {wanted}")


def _common_storage(spec: ParamSpec, examples: dict[Storage, Tensor]) -> Storage:
    """Returns the one storage of a stack's tensors. Only float32 and bfloat16 may be mixed."""
    if len(examples) <= 1:
        return next(iter(examples), spec.released)
    if set(examples) == _UNQUANTIZED:
        return Storage.F32
    first, *_, last = examples.values()
    is_first, *_, is_last = ("NVFP4" if x is Storage.NVFP4 else examples[x].dtype for x in examples)
    raise last.error(
        f"is {is_last}, but must share a stack with {first.name} in {Path(first.source).name}, "
        f"which is {is_first}"
    )
