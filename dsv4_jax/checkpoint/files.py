"""Reads a checkpoint's JSON and safetensors files.

Weights are read into buffers, since mapped pages would count as host memory. Only Engram's tables,
which stay on the host, are mapped.
"""

import json
import math
import os
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.families.tensors.dtypes import DTYPES, TensorType

CONFIG_FILE = "config.json"
INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
MANIFEST_FILE = "manifest.dsv4.json"  # of a converted folder
TOKENIZER_FILE = "tokenizer.json"
GENERATION_FILE = "generation_config.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
TEXT_FILES = TOKENIZER_FILE, TOKENIZER_CONFIG_FILE, GENERATION_FILE, "chat_template.jinja"
QUANTIZATION_FILE = "hf_quant_config.json"  # NVIDIA's, which config.json need not repeat

_LFS_POINTER = b"version https://git-lfs"
_LARGEST_HEADER = 100_000_000  # the limit of the safetensors format


@dataclass(frozen=True)
class Tensor(TensorType, ABC):
    """Describes a named tensor whose values are read on demand."""

    name: str  # as its source spells it
    source: Path | str  # where it is, for error messages

    @abstractmethod
    def read_into(self, out: np.ndarray, first_row: int = 0) -> None:
        """Fills contiguous `out` with the rows from `first_row` on, cast to its dtype."""

    @abstractmethod
    def mapped(self) -> np.ndarray:
        """Returns values that may be kept. Those in a file are memory-mapped, not read."""

    @abstractmethod
    def matrix(self, name: str, shape: tuple[int, int], index: int) -> "Tensor":
        """Cuts a stack of matrices by rows into matrices of `shape`, and returns one of those."""

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.source}: tensor {self.name} {cause}.")

    def read(self) -> np.ndarray:
        values = np.empty(self.shape, DTYPES[self.dtype])
        self.read_into(values)
        return values


@dataclass(frozen=True)
class StoredTensor(Tensor):
    """Describes a tensor in a safetensors file."""

    source: Path
    offset: int  # from the start of the file

    def read_into(self, out: np.ndarray, first_row: int = 0) -> None:
        stored = DTYPES[self.dtype]
        buffer = out if out.dtype == stored else np.empty(out.shape, stored)
        data = buffer.reshape(-1).view(np.uint8)
        start = self.offset + first_row * math.prod(self.shape[1:]) * stored.itemsize
        if _read_at(self.source, start, data.data) < len(data):
            raise self.error("was cut short while it was being loaded")
        if buffer is not out:
            cast_into(out, buffer)

    def mapped(self) -> np.ndarray:
        with open_file(self.source) as stream:
            return np.asarray(np.memmap(stream, DTYPES[self.dtype], "r", self.offset, self.shape))

    def matrix(self, name: str, shape: tuple[int, int], index: int) -> Tensor:
        offset = self.offset + index * TensorType(self.dtype, shape).nbytes
        return replace(self, name=name, shape=shape, offset=offset)


def cast_into(out: np.ndarray, values: np.ndarray) -> None:
    """Casts `values` into `out`. Float64 is rounded by way of float32, as in a converted folder."""
    wide = values.dtype == np.float64 and out.dtype != np.float64
    out[...] = values.astype(np.float32) if wide else values


def read_json(file: Path) -> dict[str, Any]:
    """Reads a JSON object in UTF-8, -16 or -32, with or without a byte-order mark."""
    with open_file(file) as stream:
        return _parse_object(stream.read(), str(file))


def read_index(file: Path) -> dict[str, str]:
    """Returns the name of the safetensors shard that holds each tensor, by the tensor's name."""
    shards = read_json(file).get("weight_map")
    if not isinstance(shards, dict):
        raise CheckpointError(f'{file} has no "weight_map" object.')
    is_file_name = cache(lambda shard: shard and Path(shard).name == shard)  # few are distinct
    for name, shard in shards.items():
        if not (isinstance(shard, str) and is_file_name(shard)):
            raise CheckpointError(f"{file}: tensor {name} is in {shard!r}, which is no file name.")
    return shards


def read_header(file: Path) -> list[StoredTensor]:
    """Returns the tensors of a safetensors file, after checking that each lies whole inside it."""
    with open_file(file) as stream:
        size = file.stat().st_size
        length = int.from_bytes(stream.read(8), "little")
        if size > 8 and (length > _LARGEST_HEADER or stream.read(1) != b"{"):
            raise CheckpointError(f"{file} is not a safetensors file. Download it again.")
        if size < 8 + length or size <= 8:
            raise CheckpointError(
                f"{file} is truncated: its {size:,} bytes end inside the header. Download it again."
            )
        stream.seek(8)
        header = _parse_object(stream.read(length), f"The header of {file}")
    header.pop("__metadata__", None)
    tensors = [_stored_tensor(file, 8 + length, *entry) for entry in header.items()]
    for tensor in sorted(tensors, key=lambda tensor: tensor.offset):
        if (end := tensor.offset + tensor.nbytes) > size:
            raise CheckpointError(
                f"{file} is truncated: it has {size:,} bytes, but tensor {tensor.name} ends at "
                f"byte {end:,}. Download it again."
            )
    return tensors


def _stored_tensor(file: Path, data_start: int, name: str, entry: Any) -> StoredTensor:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(start), int(end)]}:
            if all(isinstance(size, int) and size >= 0 for size in [*shape, start]):
                tensor = StoredTensor(dtype, tuple(shape), name, file, data_start + start)
                if dtype not in DTYPES:
                    raise tensor.error(f"has the unsupported dtype {dtype}")
                if tensor.nbytes != end - start:
                    raise tensor.error(f"is {dtype} {shape}, but takes {end - start:,} bytes")
                return tensor
    raise CheckpointError(f"{file}: tensor {name} has the damaged header entry {entry}.")


def open_file(file: Path) -> BinaryIO:
    """Opens a file to read, or raises CheckpointError if it is unreadable or a Git LFS pointer."""
    try:
        stream = file.open("rb")
    except OSError as error:
        raise _unreadable(file, error) from None
    if stream.peek().startswith(_LFS_POINTER):
        stream.close()
        raise CheckpointError(
            f"{file} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."
        )
    return stream


def _read_at(file: Path, start: int, out: memoryview) -> int:
    """Fills `out` as far as the file goes, and returns how many bytes that was.

    Every system call hands the GIL over, and a file object would make twice as many.
    """
    done = 0
    try:
        descriptor = os.open(file, os.O_RDONLY)
        try:
            while done < len(out) and (count := os.preadv(descriptor, [out[done:]], start + done)):
                done += count
        finally:
            os.close(descriptor)
    except OSError as error:
        raise _unreadable(file, error) from None
    return done


def _unreadable(file: Path, error: OSError) -> CheckpointError:
    if not isinstance(error, FileNotFoundError):
        return CheckpointError(f"{file} cannot be read: {error.strerror}.")
    cause = "is a link to a file that is gone" if file.is_symlink() else "is missing"
    return CheckpointError(f"{file} {cause}.")


def _parse_object(text: bytes, source: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise CheckpointError(f"{source} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{source} is not a JSON object.")
    return value
