"""Stores packed parameters as an Orbax checkpoint and reads them back, both a piece at a time.

Orbax itself moves only whole arrays, and a stack of experts may fit no memory. So it writes the
checkpoint's metadata, and the values go through TensorStore, the library that it stores them with.
"""

import logging
import math
import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tensorstore as ts
from absl.logging import get_absl_logger

from dsv4_jax.checkpoint.converted.manifest import ENGRAM_FILE, PARAMS_FOLDER, Manifest
from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.loading import pieces
from dsv4_jax.checkpoint.loading.host_memory import loading_jit, release_freed_memory
from dsv4_jax.checkpoint.loading.loader import Source, run_with_progress
from dsv4_jax.checkpoint.loading.pieces import Piece
from dsv4_jax.checkpoint.loading.pipeline import Job
from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.families.registry import describe_params
from dsv4_jax.families.tensors.dtypes import DTYPES
from dsv4_jax.families.tensors.spec import ParamSpec, Storage, Storages, specs_of
from pallas_kernels.formats.weights import Fp8, Split, Tiled

Key = tuple[str, str]  # the names of a parameter and of one of its arrays
Box = tuple[slice, ...]  # of an array's leading axes

_ARRAY_NAMES = {Fp8: ("codes", "scales"), Split: ("terms",), Tiled: ("words", "row_scales")}
# Where Orbax chose the Zarr chunks, one spans many pieces. A slab is the whole chunks around a
# piece. One larger than `_SHARED_SLAB_BYTES` is read once and shared between its pieces. One that
# would be larger than `_LARGEST_SLAB_BYTES` gets fewer layers.
_SHARED_SLAB_BYTES, _LARGEST_SLAB_BYTES = 128 << 20, 1 << 30

# Before version 3, all FP4 weights were stored in the same order.
_reorder_fp4 = loading_jit(Tiled.reordered_for_w4a8)

# Chunks are compressed and read in parallel, and a shard reads only those that it needs.
_CHUNK_BYTES = 16 << 20
# Writes wait in memory until there are this many. Each commit makes a file.
_COMMIT_BYTES = 256 << 20


def save_params(
    folder: Path,
    config: ModelConfig,
    storages: Storages,
    sources: Mapping[str, Source],
    device: jax.Device,
) -> None:
    """Packs each piece on `device` and stores it."""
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


class ConvertedSource(Source):
    """Reads the backbone's parameters from a converted folder, after checking its files."""

    def __init__(self, config: ModelConfig, manifest: Manifest) -> None:
        manifest.check_files(name for name in manifest.files if name != ENGRAM_FILE)
        self._manifest, self._folder = manifest, manifest.folder / PARAMS_FOLDER
        specs, context = specs_of(describe_params(config)), ts.Context()
        self._stored = {x.name: pieces.packed_type(x, manifest.storage(x.name)) for x in specs}
        with _our_errors(self._folder, "restored"):
            types = _arrays(self._stored)
            opening = {key: _open(self._folder, key, x, context) for key, x in types.items()}
            arrays = self._arrays = {key: future.result() for key, future in opening.items()}
        # Two, since offloaded experts take turns between their two matrices.
        self._read_slab = lru_cache(2)(lambda key, slab: _read(arrays[key], _as_box(slab)))
        self._slab_lock = threading.Lock()

    def cut(self, spec: ParamSpec, held: Storage) -> list[Piece]:
        """Returns the pieces in an order that keeps together those that share a slab."""
        array = next(x for (name, _), x in self._arrays.items() if name == spec.name)

        def slab_start(piece: Piece) -> list[int]:
            return [span.start for span in _slab(array, pieces.box_of(spec, piece, array.shape))]

        return sorted(super().cut(spec, held), key=slab_start)

    def read(self, spec: ParamSpec, held: Storage, piece: Piece) -> Any:
        stored = self._stored[spec.name]
        wholes = _arrays({spec.name: stored}).items()
        with _our_errors(self._folder, "restored"):
            arrays = [self._read_box(key, pieces.box_of(spec, piece, x.shape)) for key, x in wholes]
        if held is self._manifest.storage(spec.name):
            packed = jax.device_put(jax.tree.unflatten(jax.tree.structure(stored), arrays))
            is_w4a8 = isinstance(packed, Tiled) and packed.is_w4a8
            return _reorder_fp4(packed) if is_w4a8 and self._manifest.format_version < 3 else packed
        (wide,) = arrays  # float32, for activations in bfloat16
        return pieces.pack_arranged(spec, held, [wide.astype(DTYPES["BF16"]).view(np.uint16)])

    def _read_box(self, key: Key, box: Box) -> np.ndarray:
        array = self._arrays[key]
        slab = _slab(array, box)
        if _slab_bytes(array, slab) <= _SHARED_SLAB_BYTES:
            return _read(array, box)
        with self._slab_lock:  # TensorStore reads one slab's chunks on all cores
            values = self._read_slab(key, slab)
        starts = [span.start for span in slab]
        within = (slice(x.start - at, x.stop - at) for x, at in zip(box, starts, strict=True))
        return values[tuple(within)].copy()


def _read(array: ts.TensorStore, box: Box) -> np.ndarray:
    return array[box].read().result()


def _slab(array: ts.TensorStore, box: Box) -> tuple[range, ...]:
    """Widens `box` to the edges of the chunks that it touches."""
    steps = array.chunk_layout.read_chunk_template.shape
    first, *rest = (
        range(x.start - x.start % step, min(size, x.stop + -x.stop % step))
        for x, step, size in zip(box, steps, array.shape, strict=False)
    )
    most = max(1, _LARGEST_SLAB_BYTES // _slab_bytes(array, (range(1), *rest)))
    start = box[0].start - (box[0].start - first.start) % most
    return range(start, max(box[0].stop, min(first.stop, start + most))), *rest


def _slab_bytes(array: ts.TensorStore, slab: tuple[range, ...]) -> int:
    shape = *map(len, slab), *array.shape[len(slab) :]
    return math.prod(shape) * array.dtype.numpy_dtype.itemsize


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


class TreeWriter:
    """Writes a new checkpoint `{parameter: {array: ...}}` by parts, in bounded memory."""

    def __init__(self, folder: Path, types: Mapping[Key, jax.ShapeDtypeStruct]) -> None:
        self._folder, self._types, self._context = folder, types, ts.Context()
        self._arrays: dict[Key, ts.TensorStore] = {}
        self._pending, self._pending_bytes = ts.Transaction(atomic=True), 0
        self._committing: ts.Future[None] | None = None
        # Ctrl-C cannot stop a thread. If it stopped Orbax halfway, that would go on writing in
        # the background, and make the folder again after its removal.
        with _our_errors(folder, "written"), ThreadPoolExecutor(1) as thread:
            thread.submit(_save_placeholders, folder, types).result()

    def write(self, key: Key, box: Box, values: np.ndarray) -> None:
        """Writes one part. An array's parts have one shape, and its first sets its chunks.

        A part may overlap the one before it, to end where the array ends.
        """
        with _our_errors(self._folder, "written"):
            if key not in self._arrays:
                self._arrays[key] = self._create(key, _chunk_shape(values, len(box) - 1))
            # Without the overlap, no chunk is written twice.
            *outer, last = box
            overlap = -last.start % (last.stop - last.start)
            target = self._arrays[key].with_transaction(self._pending)
            target = target[(*outer, slice(last.start + overlap, last.stop))]
            target.write(values[(*[slice(None)] * len(outer), slice(overlap, None))]).result()
            self._pending_bytes += values.nbytes
            if self._pending_bytes >= _COMMIT_BYTES:
                self._commit()

    def finish(self) -> None:
        with _our_errors(self._folder, "written"):
            self._commit().result()

    def wait(self) -> None:
        """Returns once nothing is being written, whether or not that succeeded."""
        if self._committing is not None:
            self._committing.exception()

    def _commit(self) -> "ts.Future[None]":
        """Starts to store the pending writes, once those before them are stored."""
        if self._committing is not None:
            self._committing.result()
            release_freed_memory()  # keeps the process from growing with the model
        self._committing = self._pending.commit_async()
        self._pending, self._pending_bytes = ts.Transaction(atomic=True), 0
        return self._committing

    def _create(self, key: Key, chunk_shape: list[int]) -> ts.TensorStore:
        """Replaces the array's placeholder."""
        metadata = {"chunks": chunk_shape, "compressor": {"id": "zstd", "level": 1}}
        # Orbax takes a chunk that is absent for a damaged one, even if it would hold only zeros.
        options: dict[str, Any] = {"metadata": metadata, "store_data_equal_to_fill_value": True}
        options |= {"create": True, "delete_existing": True}
        return _open(self._folder, key, self._types[key], self._context, **options).result()


def _open(
    folder: Path, key: Key, like: jax.ShapeDtypeStruct, context: ts.Context, **options: Any
) -> "ts.Future[ts.TensorStore]":
    """Opens an array where Orbax keeps it: as Zarr, in one OCDBT database for the whole tree."""
    base = {"driver": "file", "path": f"{folder.absolute()}/"}
    spec = {"driver": "zarr", "kvstore": {"driver": "ocdbt", "base": base, "path": ".".join(key)}}
    return ts.open(spec | options, shape=like.shape, dtype=like.dtype, context=context)


def _chunk_shape(part: np.ndarray, axis: int) -> list[int]:
    """Halves the part along `axis` while it is large, so that chunks still tile it."""
    shape, nbytes = list(part.shape), part.nbytes
    while nbytes > _CHUNK_BYTES and shape[axis] % 2 == 0:
        shape[axis], nbytes = shape[axis] // 2, nbytes // 2
    return shape


def _save_placeholders(folder: Path, keys: Iterable[Key]) -> None:
    """Has Orbax save the tree with tiny arrays. Its own metadata does not record their shapes."""
    tree: dict[str, dict[str, np.ndarray]] = {}
    for parameter, array in keys:
        tree.setdefault(parameter, {})[array] = np.zeros(1)

    def is_worth_showing(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR or "orbax" not in Path(record.pathname).parts

    get_absl_logger().addFilter(is_worth_showing)
    try:
        import orbax.checkpoint as ocp  # slow to import, and loading does without it

        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
            checkpointer.save(folder.absolute(), args=ocp.args.PyTreeSave(tree))
    finally:
        get_absl_logger().removeFilter(is_worth_showing)


@contextmanager
def _our_errors(folder: Path, done: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax's errors and TensorStore's have no common base
        raise CheckpointError(f"{folder} cannot be {done}: {error}") from error
