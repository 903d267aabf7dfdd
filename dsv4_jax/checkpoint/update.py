"""Replaces loaded weights in two steps: staging, which may fail, and swapping, which should not."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from dsv4_jax.checkpoint.checkpoint import Checkpoint
from dsv4_jax.checkpoint.engram import EngramTables, updated_tables
from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.expert_store import ExpertStore
from dsv4_jax.checkpoint.files import Tensor, cast_into
from dsv4_jax.checkpoint.finite import NOT_FINITE, is_finite, is_packed_finite
from dsv4_jax.checkpoint.inventory import Ignored, Inventory
from dsv4_jax.checkpoint.loading import pieces, shards
from dsv4_jax.checkpoint.loading.pieces import Piece
from dsv4_jax.checkpoint.loading.repacking import repack_piece
from dsv4_jax.checkpoint.masters.params import checked_types
from dsv4_jax.checkpoint.masters.saving import released_tensors
from dsv4_jax.checkpoint.masters.staging import stage_masters
from dsv4_jax.checkpoint.matching import SAME_FORM, check_same_model, check_same_storages
from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.config.sizes import format_size
from dsv4_jax.families.registry import describe_params, naming_of
from dsv4_jax.families.tensors.deepseek_names import table_names, table_tensors
from dsv4_jax.families.tensors.dtypes import DTYPE_NAMES
from dsv4_jax.families.tensors.spec import Form, ParamSpec, Placement, Storage, by_name, specs_of
from dsv4_jax.model.params import Params, without_routed_experts
from pallas_kernels.formats.tpu import Lanewise

Swap = Callable[[Params], Params]

_STAGING_MARGIN = 1.1  # for the pieces that are being read and packed
_SOURCE = "The update"
_MISSING = _SOURCE + ": tensor {} is missing; quantised values and scales come together."


class _Loaded(NamedTuple):
    """Describes the model that is being updated."""

    config: ModelConfig
    params: Params  # with the abstract arrays of any offloaded experts
    dtype: DTypeLike
    experts: ExpertStore | None


class _Patch(NamedTuple):
    """Holds the arguments of `pieces.place`, in host memory."""

    piece: Any
    start: tuple[int, ...]
    mask: Any  # None if every joined part is given


def stage_update(
    source: Checkpoint | Params | Mapping[str, Any],
    config: ModelConfig,
    params: Params,
    dtype: DTypeLike,
    experts: ExpertStore | None = None,  # the offloaded experts, which `params` lack
    host_bytes: float = math.inf,  # the host memory that is free for staging
) -> Swap:
    """Reads, checks and packs `source`, and leaves the weights as they are.

    Master weights are packed on their devices, and anything else in host memory.

    The function returned consumes the parameters that it is given, and writes into `experts`. Its
    result differs from them only in its values, so nothing that takes them is compiled again.
    """
    model = _Loaded(config, _with_bank(params, experts), dtype, experts)
    if isinstance(source, Checkpoint):
        return _stage_checkpoint(source, model, host_bytes)
    if isinstance(source, Params):
        return stage_masters(checked_types(source), config, model.params, dtype, experts)
    is_draft = naming_of(config).is_draft
    inventory = _inventory_of(source, config, lambda name: is_draft(name) and not config.draft)
    if not inventory.tensors:
        raise CheckpointError("The update is empty, or has only draft heads, which are not loaded.")
    for name in table_tensors(config):  # they are for `stage_tables`
        inventory.tensors.pop(name, None)
    return _stage_tensors(inventory, model)


def tensor_names(arrays: Mapping[str, Any], config: ModelConfig) -> set[str]:
    """Returns the released names of the tensors in an update by name."""
    return set(_inventory_of(arrays, config, lambda _: False).tensors)


def stage_tables(
    source: Checkpoint | Params | Mapping[str, Any],
    config: ModelConfig,
    tables: EngramTables | None,
) -> EngramTables | None:
    """Returns the Engram tables that go with a staged update. The loaded `tables` stay usable."""
    if not tables or isinstance(source, Params):  # the tables are not trained
        return tables
    if isinstance(source, Checkpoint):
        origin, staged = str(source.folder), source.engram_tables(loaded=tables)
    else:
        wanted = table_tensors(config)
        inventory = _inventory_of(source, config, lambda name: name not in wanted)
        origin, staged = _SOURCE, updated_tables(tables, inventory)
    assert staged
    # Rows past those that an n-gram can reach are padding, and may hold anything.
    for names, rows in zip(table_names(config), staged.addresses.table_rows, strict=True):
        for name in names:
            values = staged.arrays[name]
            if values is not tables.arrays[name] and not is_finite(values[:rows]):
                raise CheckpointError(f"{origin}: tensor {name} {NOT_FINITE}.")
    return staged


def _stage_checkpoint(source: Checkpoint, model: _Loaded, host_bytes: float) -> Swap:
    config, params, dtype, experts = model
    origin = source.folder or "The preset"
    check_same_model(origin, source.config, config)
    size = _STAGING_MARGIN * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(params))
    if source.dummy_seed is None and size > host_bytes:
        raise CheckpointError(
            f"{origin} would be staged in {format_size(int(size))} of host memory, "
            f"but only {format_size(int(host_bytes))} are free. Update tensors by name, some at a "
            "time, or load the model afresh."
        )
    check_same_storages(origin, source.storages(dtype), by_name(describe_params(config), params))
    if source.dummy_seed is not None:  # nothing to read, and devices may round differently
        return partial(_replace_with_dummy, source, dtype, experts)
    with jax.default_device(pieces.host_device()):
        staged = jax.device_get(source.load(dtype))
    for name, param in by_name(describe_params(config), staged).items():
        if not is_packed_finite(param):
            raise CheckpointError(f"{origin}: parameter {name} {NOT_FINITE}.")
    return partial(_replace, staged, experts)


def _replace(staged: Params, experts: ExpertStore | None, params: Params) -> Params:
    """Swaps in the staged arrays. Each old one is freed first, so that the new one has room."""
    if experts and staged.moe:
        experts.replace((staged.moe.gate_up, staged.moe.down))
        staged = without_routed_experts(staged)

    def swap(old: Any, new: Any) -> Any:
        for array in jax.tree.leaves(old):
            array.delete()
        to_devices = partial(shards.from_host, sharding=_sharding(old))
        return jax.block_until_ready(jax.tree.map(to_devices, new))

    return jax.tree.map(swap, params, staged, is_leaf=_is_repacked)


def _replace_with_dummy(
    source: Checkpoint, dtype: DTypeLike, experts: ExpertStore | None, params: Params
) -> Params:
    """Swaps in dummy weights. One program makes them all, so all the old ones are freed first."""
    for old in jax.tree.leaves(params):
        old.delete()
    description, loaded = describe_params(source.config), _with_bank(params, experts)
    shardings = jax.tree.map(lambda _, param: _sharding(param), description, loaded)
    with experts.filling() if experts else nullcontext() as sink:
        return source.load_sharded(dtype, shardings, progress=False, offload=sink)


def _with_bank(params: Params, experts: ExpertStore | None) -> Params:
    """Adds the abstract arrays of any offloaded experts, which say how those are held."""
    if not (experts and params.moe):
        return params
    gate_up, down = experts.matrices
    return params.replace(moe=params.moe.replace(gate_up=gate_up, down=down))


def _stage_tensors(inventory: Inventory, model: _Loaded) -> Swap:
    config, params, dtype, experts = model
    description = describe_params(config, offload=experts is not None)
    loaded_as = dict(zip(specs_of(description), by_name(description, params).values(), strict=True))
    storages = {spec: pieces.storage_of(param) for spec, param in loaded_as.items()}
    for spec, examples in inventory.check_some(list(storages)).items():
        for storage, tensor in examples.items():
            new, loaded = pieces.held_as(spec, storage, dtype), storages[spec]
            if new is not loaded and (new, loaded) != (Storage.BF16, Storage.F32):
                cause = f"is {storage.name}, but the loaded one is {loaded.name}"
                raise tensor.error(f"{cause}. {SAME_FORM}")
    patches: dict[ParamSpec, dict[jax.Device, list[_Patch]]] = {spec: {} for spec in storages}
    with jax.default_device(pieces.host_device()):
        for spec, param in loaded_as.items():
            for shard, devices in shards.local_shards(spec, _sharding(param)).items():
                shard_patches = list(_patches(shard, storages[spec], inventory))
                if _is_repacked(param):
                    shard_patches = list(map(_repacked, shard_patches))
                patches[spec] |= dict.fromkeys(devices, shard_patches)

    def patch(leaf: ParamSpec | np.ndarray, param: Any) -> Any:
        if not isinstance(leaf, ParamSpec) or not any(patches[leaf].values()):
            return param
        if experts and description.moe and leaf.placement is Placement.EXPERT_BANK:
            return _patch_bank(experts, int(leaf is description.moe.down), patches[leaf])
        held = shards.by_device(param)
        for device, shard_patches in patches[leaf].items():
            for shard_patch in shard_patches:
                # Waiting keeps all but one patch off the device.
                held[device] = jax.block_until_ready(pieces.place(held[device], *shard_patch))
        return shards.join(held, _sharding(param))

    return partial(jax.tree.map, patch, description)


def _patch_bank(experts: ExpertStore, matrix: int, patches: dict[jax.Device, list[_Patch]]) -> None:
    with experts.by_device() as held:
        for device, device_patches in patches.items():
            for piece, (layer, expert), mask in device_patches:
                held[device].patch(matrix, layer, expert, piece, mask)


def _sharding(param: Any) -> NamedSharding:
    return jax.tree.leaves(param)[0].sharding


def _is_repacked(param: Any) -> bool:
    """Says whether a parameter has been repacked for a TPU.

    A whole checkpoint replaces such a parameter in the stored form, to be repacked again.
    """
    return isinstance(param, Lanewise)


def _repacked(patch: _Patch) -> _Patch:
    piece, mask = (x and jax.device_get(repack_piece(x)) for x in (patch.piece, patch.mask))
    return _Patch(piece, patch.start, mask)


def _patches(spec: ParamSpec, held: Storage, inventory: Inventory) -> Iterator[_Patch]:
    masks: dict[tuple[bool, ...], Any] = {}
    for piece, names in _smallest_pieces(spec, held):
        present = tuple(name in inventory.tensors for name in names)
        if not any(present):
            continue
        if not all(present) and present not in masks:
            masks[present] = jax.device_get(pieces.pack_mask(spec, held, piece, present))
        arrays = pieces.read_piece(spec, held, piece, inventory)
        packed = jax.device_get(pieces.pack_piece(spec, held, arrays))
        if not is_packed_finite(packed):
            joined = " or ".join(inventory[name].name for name in compress(names, present))
            raise CheckpointError(f"{_SOURCE}: tensor {joined} {NOT_FINITE}.")
        yield _Patch(packed, pieces.start_of(spec, piece), masks.get(present))


def _smallest_pieces(spec: ParamSpec, held: Storage) -> Iterator[tuple[Piece, list[str]]]:
    """Yields pieces of one layer and at most one expert, with the names of the tensors in each."""
    for layer in range(len(spec.prefixes)):
        if spec.form is Form.EXPERTS:
            for expert in range(spec.count):
                piece = Piece(range(layer, layer + 1), range(expert, expert + 1))
                yield piece, spec.names(layer, expert)
        else:
            for piece in pieces.cut_layer(spec, held, layer):
                yield piece, spec.names(layer)


@dataclass(frozen=True)
class ArrayTensor(Tensor):
    """Presents an array of an update as a tensor, so that it is checked and packed as a file is."""

    values: np.ndarray

    def read_into(self, out: np.ndarray, first_row: int = 0) -> None:
        cast_into(out, self.values[first_row : first_row + len(out)] if out.ndim else self.values)

    def mapped(self) -> np.ndarray:
        return self.values.copy()  # the caller may change its array later

    def matrix(self, name: str, shape: tuple[int, int], index: int) -> Tensor:
        first, row = divmod(index * shape[0], self.shape[1])  # since a reshape could copy them all
        return replace(self, name=name, shape=shape, values=self.values[first, row:][: shape[0]])


def _inventory_of(arrays: Mapping[str, Any], config: ModelConfig, ignored: Ignored) -> Inventory:
    """Returns an inventory of NumPy, JAX or PyTorch arrays, which are given by tensor name."""
    named = to_numpy(arrays).items()
    tensors = (ArrayTensor(DTYPE_NAMES[x.dtype], x.shape, name, _SOURCE, x) for name, x in named)
    return Inventory(tensors, naming_of(config), ignored, _MISSING.format)


def to_numpy(arrays: Params | Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Returns an update's tensors in host memory, by name. Master weights are quantised first."""
    if isinstance(arrays, Params):
        return dict(released_tensors(checked_types(arrays)))
    if not isinstance(arrays, Mapping):
        expected = "a checkpoint, what `functional.load` returns, or a mapping of names to arrays"
        raise CheckpointError(f"An update is {expected}, not a {type(arrays).__name__}.")
    return {name: _checked(name, array) for name, array in arrays.items()}


def _checked(name: Any, array: Any) -> np.ndarray:
    if not isinstance(name, str):
        raise CheckpointError(f"{_SOURCE}: {name!r} is not the name of a tensor.")
    try:
        values = _values(array)
    except (TypeError, RuntimeError) as error:  # a deleted array raises RuntimeError
        raise CheckpointError(f"{_SOURCE}: tensor {name} cannot be read: {error}") from error
    if values.dtype not in DTYPE_NAMES:
        raise CheckpointError(f"{_SOURCE}: tensor {name} has the unsupported dtype {values.dtype}.")
    return values


def _values(array: Any) -> np.ndarray:
    if isinstance(array, np.ndarray | jax.Array):
        return np.asarray(array)
    torch = sys.modules.get("torch")  # whoever has one of its tensors has imported it
    if not (torch and isinstance(array, torch.Tensor)):
        raise TypeError(f"it is a {type(array).__name__}, not an array.")
    # As bytes, since PyTorch does not hand bfloat16 or FP8 to NumPy.
    data = array.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return data.view(str(array.dtype).removeprefix("torch.")).reshape(array.shape)
