"""Reads and writes the arrays of an Orbax checkpoint by parts.

Orbax itself moves only whole arrays, and a stack of experts may fit no memory. So it writes the
checkpoint's metadata, and the values go through TensorStore, the library that it stores them with.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tensorstore as ts
from absl.logging import get_absl_logger

from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.loading.buffers import release_freed_memory

Key = tuple[str, str]  # the names of a parameter and of one of its arrays
Box = tuple[slice, ...]  # of an array's leading axes

# Chunks are compressed and read in parallel, and a shard reads only those that it needs.
_CHUNK_BYTES = 16 << 20
# Writes wait in memory until there are this many. Each commit makes a file.
_COMMIT_BYTES = 256 << 20


class TreeReader:
    """Reads parts of a checkpoint's arrays, which must have the given types."""

    def __init__(self, folder: Path, types: Mapping[Key, jax.ShapeDtypeStruct]) -> None:
        self._folder, context = folder, ts.Context()
        with _our_errors(folder, "restored"):
            opening = {
                key: ts.open(_spec(folder, key), shape=x.shape, dtype=x.dtype, context=context)
                for key, x in types.items()
            }
            self._arrays = {key: future.result() for key, future in opening.items()}

    def chunk_shape(self, key: Key) -> tuple[int, ...]:
        return self._arrays[key].chunk_layout.read_chunk_template.shape

    def read(self, key: Key, box: Box) -> np.ndarray:
        with _our_errors(self._folder, "restored"):
            return self._arrays[key][box].read().result()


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
        options = {"metadata": metadata, "store_data_equal_to_fill_value": True}
        return ts.open(
            _spec(self._folder, key) | options,
            shape=self._types[key].shape,
            dtype=self._types[key].dtype,
            create=True,
            delete_existing=True,
            context=self._context,
        ).result()


def _spec(folder: Path, key: Key) -> dict[str, Any]:
    """Says where Orbax keeps an array: as Zarr, in one OCDBT database for the whole tree."""
    base = {"driver": "file", "path": f"{folder.absolute()}/"}
    return {"driver": "zarr", "kvstore": {"driver": "ocdbt", "base": base, "path": ".".join(key)}}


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
