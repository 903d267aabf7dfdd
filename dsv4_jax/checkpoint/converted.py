"""Stores packed parameters in a converted folder, and restores them."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding, SingleDeviceSharding
from jax.typing import DTypeLike

from dsv4_jax.checkpoint import pieces, shards
from dsv4_jax.checkpoint.arrays import inventory_of
from dsv4_jax.checkpoint.layout import Form, Naming, ParamSpec, Storage, by_name, describe_params
from dsv4_jax.checkpoint.loader import load_stack
from dsv4_jax.checkpoint.manifest import ENGRAM_FILE, PARAMS_FOLDER, Manifest, write_manifest
from dsv4_jax.checkpoint.orbax_io import restore_tree, save_tree
from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.model.params import Params
from pallas_kernels.formats.weights import Fp8, Split, Tiled

_ARRAY_NAMES = {Fp8: ("codes", "scales"), Split: ("terms",), Tiled: ("words", "row_scales")}


def arrays_by_name(param: Any) -> dict[str, Any]:
    """Returns one parameter's arrays by their stored names, in the order of its leaves."""
    names = _ARRAY_NAMES.get(type(param), ("values",))
    return {names[index]: array for index, array in enumerate(jax.tree.leaves(param))}


def save_params(folder: Path, config: ModelConfig, params: Params) -> None:
    """Writes the manifest last, which makes the folder whole."""
    named = by_name(describe_params(config), params)
    save_tree(folder / PARAMS_FOLDER, {name: arrays_by_name(x) for name, x in named.items()})
    write_manifest(folder, config, {name: pieces.storage_of(x) for name, x in named.items()})


def restore_params(
    config: ModelConfig, manifest: Manifest, dtype: DTypeLike, shardings: Params
) -> Params:
    manifest.check_files(name for name in manifest.files if name != ENGRAM_FILE)
    description = describe_params(config)
    names = {spec: name for name, spec in by_name(description).items()}
    stored = {spec: manifest.storage(name) for spec, name in names.items()}
    # Float32 matrices that are to be rounded stop on the host, since they need twice the room.
    rounded = {spec for spec in names if pieces.held_as(spec, stored[spec], dtype) != stored[spec]}
    host = SingleDeviceSharding(pieces.host_device())
    targets = by_name(description, shardings)
    abstract = {
        spec: _abstract(spec, stored[spec], host if spec in rounded else targets[name])
        for spec, name in names.items()
    }
    tree = restore_tree(
        manifest.folder / PARAMS_FOLDER,
        {names[spec]: arrays_by_name(param) for spec, param in abstract.items()},
    )

    def build(leaf: ParamSpec | np.ndarray, sharding: NamedSharding) -> Any:
        if not isinstance(leaf, ParamSpec):
            return shards.from_host(leaf, sharding)
        restored = tree.pop(names[leaf])
        arrays = [restored[name] for name in arrays_by_name(abstract[leaf])]
        if leaf in rounded:
            return _round(leaf, np.asarray(arrays[0]), sharding)
        return jax.tree.unflatten(jax.tree.structure(abstract[leaf]), arrays)

    return jax.block_until_ready(jax.tree.map(build, description, shardings))


def _abstract(spec: ParamSpec, stored: Storage, sharding: Sharding) -> Any:
    return jax.tree.map(lambda x: x.update(sharding=sharding), pieces.packed_type(spec, stored))


def _round(spec: ParamSpec, values: np.ndarray, sharding: NamedSharding) -> Any:
    """Takes the float32 array for tensors, one for each layer and group, and loads those."""
    grouped = spec.form in (Form.GROUPS, Form.EXPERTS)
    prefixes = [f"{layer}." for layer in range(len(spec.prefixes))]
    form, shape = Form.EXPERTS if grouped else spec.form, spec.shape[-2:]
    own = ParamSpec(form, Storage.F32, spec.name, prefixes, {"{}": shape}, count=spec.count)
    matrices = zip(dict(own.tensors()), values.reshape(-1, *shape), strict=True)
    inventory = inventory_of(dict(matrices), Naming(draft=""), lambda _: False)
    return load_stack(own, Storage.BF16, inventory, sharding)
