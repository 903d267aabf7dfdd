"""Stores packed parameters in a converted folder and reads them back, both a piece at a time."""

import math
import threading
from collections.abc import Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dsv4_jax.checkpoint.converted.manifest import (
    ENGRAM_FILE,
    PARAMS_FOLDER,
    Manifest,
    write_manifest,
)
from dsv4_jax.checkpoint.converted.orbax_io import Box, Key, TreeReader, TreeWriter
from dsv4_jax.checkpoint.loading import pieces
from dsv4_jax.checkpoint.loading.jitting import loading_jit
from dsv4_jax.checkpoint.loading.loader import run_with_progress
from dsv4_jax.checkpoint.loading.pieces import Piece
from dsv4_jax.checkpoint.loading.pipeline import Job
from dsv4_jax.checkpoint.loading.source import Source
from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.families.registry import describe_params
from dsv4_jax.families.tensors.dtypes import DTYPES
from dsv4_jax.families.tensors.spec import ParamSpec, Storage, specs_of
from pallas_kernels.formats.weights import Fp8, Split, Tiled

_ARRAY_NAMES = {Fp8: ("codes", "scales"), Split: ("terms",), Tiled: ("words", "row_scales")}
# Where Orbax chose the Zarr chunks, one spans many pieces. A slab is the whole chunks around a
# piece. One larger than `_SHARED_SLAB_BYTES` is read once and shared between its pieces. One that
# would be larger than `_LARGEST_SLAB_BYTES` gets fewer layers.
_SHARED_SLAB_BYTES, _LARGEST_SLAB_BYTES = 128 << 20, 1 << 30

# Before version 3, all FP4 weights were stored in the same order.
_reorder_fp4 = loading_jit(Tiled.reordered_for_w4a8)


def save_params(
    folder: Path,
    config: ModelConfig,
    storages: Mapping[str, Storage],
    sources: Mapping[str, Source],
    device: jax.Device,
) -> None:
    """Packs each piece on `device` and stores it. The manifest is written last."""
    held = {spec: storages[spec.name] for spec in specs_of(describe_params(config))}
    types = _arrays({spec.name: pieces.packed_type(spec, held[spec]) for spec in held})
    writer = TreeWriter(folder / PARAMS_FOLDER, types)

    def read(spec: ParamSpec, piece: Piece) -> Any:
        with jax.default_device(device):
            return jax.device_get(sources[spec.name].read(spec, held[spec], piece))

    def write(spec: ParamSpec, piece: Piece, packed: Any) -> None:
        for key, values in _arrays({spec.name: packed}).items():
            writer.write(key, pieces.box_of(spec, piece, types[key].shape), values)

    jobs = [
        Job(pieces.piece_bytes(spec, storage, x), partial(read, spec, x), partial(write, spec, x))
        for spec, storage in held.items()
        for x in sources[spec.name].cut(spec, storage)
    ]
    try:
        run_with_progress("Converting weights", jobs, shown=True)
        writer.finish()
    finally:
        writer.wait()  # after an error the folder is removed, and must stay so
    write_manifest(folder, config, {spec.name: storage for spec, storage in held.items()})


class ConvertedSource(Source):
    """Reads the backbone's parameters from a converted folder, after checking its files."""

    def __init__(self, config: ModelConfig, manifest: Manifest) -> None:
        manifest.check_files(name for name in manifest.files if name != ENGRAM_FILE)
        self._manifest = manifest
        self._stored = {
            spec.name: pieces.packed_type(spec, manifest.storage(spec.name))
            for spec in specs_of(describe_params(config))
        }
        self._types = _arrays(self._stored)
        reader = self._reader = TreeReader(manifest.folder / PARAMS_FOLDER, self._types)
        # Two, since offloaded experts take turns between their two matrices.
        self._read_slab = lru_cache(2)(lambda key, slab: reader.read(key, _as_box(slab)))
        self._slab_lock = threading.Lock()

    def cut(self, spec: ParamSpec, held: Storage) -> list[Piece]:
        """Returns the pieces in an order that keeps together those that share a slab."""
        key = next(iter(_arrays({spec.name: self._stored[spec.name]})))

        def slab_start(piece: Piece) -> list[int]:
            box = pieces.box_of(spec, piece, self._types[key].shape)
            return [span.start for span in self._slab(key, box)]

        return sorted(super().cut(spec, held), key=slab_start)

    def read(self, spec: ParamSpec, held: Storage, piece: Piece) -> Any:
        stored = self._stored[spec.name]
        arrays = [
            self._read_box(key, pieces.box_of(spec, piece, whole.shape))
            for key, whole in _arrays({spec.name: stored}).items()
        ]
        if held is self._manifest.storage(spec.name):
            packed = jax.device_put(jax.tree.unflatten(jax.tree.structure(stored), arrays))
            is_w4a8 = isinstance(packed, Tiled) and packed.is_w4a8
            return _reorder_fp4(packed) if is_w4a8 and self._manifest.version < 3 else packed
        (wide,) = arrays  # float32, for activations in bfloat16
        return pieces.pack_arranged(spec, held, [wide.astype(DTYPES["BF16"]).view(np.uint16)])

    def _read_box(self, key: Key, box: Box) -> np.ndarray:
        slab = self._slab(key, box)
        if math.prod(map(len, slab)) * self._bytes_each(key, len(box)) <= _SHARED_SLAB_BYTES:
            return self._reader.read(key, box)
        with self._slab_lock:  # TensorStore reads one slab's chunks on all cores
            values = self._read_slab(key, slab)
        within = (
            range(x.start - span.start, x.stop - span.start)
            for x, span in zip(box, slab, strict=True)
        )
        return values[_as_box(tuple(within))].copy()

    def _slab(self, key: Key, box: Box) -> tuple[range, ...]:
        """Widens `box` to the edges of the chunks that it touches."""
        shape, steps = self._types[key].shape, self._reader.chunk_shape(key)
        first, *rest = (
            range(x.start - x.start % step, min(size, x.stop + -x.stop % step))
            for x, step, size in zip(box, steps, shape, strict=False)
        )
        layer_bytes = math.prod(map(len, rest)) * self._bytes_each(key, len(box))
        most = max(1, _LARGEST_SLAB_BYTES // layer_bytes)
        start = box[0].start - (box[0].start - first.start) % most
        return range(start, max(box[0].stop, min(first.stop, start + most))), *rest

    def _bytes_each(self, key: Key, axes: int) -> int:
        """Returns the bytes under one index of an array's leading `axes`."""
        return math.prod(self._types[key].shape[axes:]) * self._types[key].dtype.itemsize


def _arrays(params: Mapping[str, Any]) -> dict[Key, Any]:
    """Returns the arrays of named parameters by their stored names, in the order of the leaves."""
    return {
        (name, _ARRAY_NAMES.get(type(param), ("values",))[index]): array
        for name, param in params.items()
        for index, array in enumerate(jax.tree.leaves(param))
    }


def _as_box(spans: tuple[range, ...]) -> Box:
    """Makes slices of ranges, which stand in for them where they must be hashed."""
    return tuple(slice(span.start, span.stop) for span in spans)
