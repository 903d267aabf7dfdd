"""Writes master weights as a checkpoint in the released layout."""

import os
import shutil
from collections.abc import Iterator
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from dsv4_jax.checkpoint.checkpoint import Checkpoint
from dsv4_jax.checkpoint.files import QUANTIZATION_FILE, TEXT_FILES, Tensor
from dsv4_jax.checkpoint.masters.params import Masters, check_values, values_of
from dsv4_jax.checkpoint.masters.quantizing import quantize, stored_blocks
from dsv4_jax.checkpoint.writer import new_folder, write_checkpoint
from dsv4_jax.families.registry import describe_params, naming_of
from dsv4_jax.families.tensors.deepseek_names import table_tensors
from dsv4_jax.families.tensors.dtypes import DTYPES
from dsv4_jax.families.tensors.spec import Form, ParamSpec, Storage, by_name, specs_of

Named = Iterator[tuple[str, np.ndarray]]


def save(source: Checkpoint, masters: Masters, output: str | os.PathLike[str]) -> None:
    """Writes the new folder `output`. All that is not trained is copied from `source`."""
    with new_folder(output) as folder:
        tensors = chain(released_tensors(masters), _untrained(source))
        write_checkpoint(folder, source.config_json, tensors)
        for name in (*TEXT_FILES, QUANTIZATION_FILE):
            if source.folder and (source.folder / name).exists():
                shutil.copyfile(source.folder / name, folder / name)


def released_tensors(masters: Masters) -> Named:
    """Yields the quantised tensors and their scales by their released names, a layer at a time."""
    check_values(masters)
    formats = masters.formats
    description = describe_params(formats.config)
    params: dict[str, Any] = by_name(description, masters.weights) | dict(formats.tables)
    specs = specs_of(description)
    rules = {spec: jax.jit(partial(quantize, spec, formats.storages[spec.name])) for spec in specs}
    layers = [(x, layer) for x in specs for layer in range(len(x.prefixes)) if x.names(layer)]
    bands: dict[str, list[tuple[int, np.ndarray]]] = {}
    for spec, layer in sorted(layers, key=lambda pair: pair[0].names(pair[1])):
        values, base = values_of(params[spec.name]), formats.base_scales.get(spec.name)
        if spec.form is not Form.EMBEDDING:
            values, base = jax.tree.map(itemgetter(layer), (values, base))
        arrays = jax.device_get(rules[spec](values, base))
        if not spec.band:
            yield from _tensors(spec, formats.storages[spec.name], layer, arrays)
            continue
        # Several parameters each hold some rows of every group of this tensor.
        (name,), (band,) = spec.names(layer), arrays
        bands.setdefault(name, []).append((spec.band.start, band.mT if spec.transposed else band))
        whole = np.concatenate([rows for _, rows in sorted(bands[name], key=itemgetter(0))], axis=1)
        if whole.shape[1] * spec.count == spec.joined[0]:
            del bands[name]
            yield from _tensors(spec, formats.storages[spec.name], layer, [whole])


def _tensors(spec: ParamSpec, storage: Storage, layer: int, arrays: list[np.ndarray]) -> Named:
    """Cuts what `quantize` returns for one layer into the tensors that the loader joins."""
    values, *scales = arrays
    dtype, experts = DTYPES[storage.value], spec.count if spec.form is Form.EXPERTS else 1
    values = values.astype(dtype) if storage is Storage.INTEGER else values.view(dtype)
    values = values.reshape(experts, *storage.values_shape(spec.joined))
    if spec.interleaved:
        values = values[:, np.argsort(spec.row_order(values.shape[1]))]
    ends = np.cumsum([shape[0] for shape in spec.parts.values()])[:-1]
    for expert in range(experts):
        own = [x[expert] if spec.form is Form.EXPERTS else x for x in scales]
        parts = np.split(values[expert], ends), _scales(spec, storage, ends, own)
        for name, part, of_part in zip(spec.names(layer, expert), *parts, strict=True):
            yield name, part
            yield from zip(spec.scales(name, spec.joined, storage), of_part, strict=True)


def _scales(
    spec: ParamSpec, storage: Storage, ends: np.ndarray, scales: list[np.ndarray]
) -> list[tuple[np.ndarray, ...]]:
    """Returns the scale tensors of each part of a joined matrix, which is cut at rows `ends`."""
    if not storage.quantized:
        return [()] * len(spec.parts)
    if storage is Storage.NVFP4:
        groups, rows = scales[0].view(DTYPES["F8_E4M3"]), np.split(scales[1], ends)
        return [(x, np.asarray(of[0])) for x, of in zip(np.split(groups, ends), rows, strict=True)]
    if storage is Storage.FP4:
        factors = scales[0].view(DTYPES["F8_E8M0"]).astype(np.float32)
    else:
        blocks = stored_blocks(spec)
        factors = scales[0].reshape(len(blocks), -1)[np.unique(blocks, return_index=True)[1]]
        down = spec.scaling.block[0]
        ends = np.cumsum([-(-shape[0] // down) for shape in spec.parts.values()])[:-1]
    released = factors.astype(DTYPES[spec.scaling.dtype])
    is_exact = (released.astype(np.float32) == factors).all()  # E8M0 holds only powers of two
    return [(part,) for part in np.split(released if is_exact else factors, ends)]


def _untrained(source: Checkpoint) -> Iterator[tuple[str, np.ndarray | Tensor]]:
    """Yields Engram's tables, the draft head, and the tensors that the model never reads."""
    stored: dict[str, np.ndarray | Tensor] = {x.name: x for x in source.engram_tensors()}
    if not stored and (dummy := source.engram_tables()):
        stored = {name: dummy.arrays[name] for name in table_tensors(source.config)}
    yield from stored.items()
    # A head that is stored as a further layer follows the last one that is kept.
    prefixes = source.naming.draft, naming_of(source.config.backbone).draft
    for tensor in (*source.draft_tensors(), *source.unread_tensors()):
        yield tensor.name.replace(*prefixes, 1), tensor
