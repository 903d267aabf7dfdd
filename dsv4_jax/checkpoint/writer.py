"""Writes tensors as safetensors shards with an index, as the releases are laid out."""

import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.files import CONFIG_FILE, INDEX_FILE, Tensor
from dsv4_jax.config.saving import copy_permissions
from dsv4_jax.families.tensors.dtypes import DTYPE_NAMES, DTYPES, TensorType

NamedTensors = Iterable[tuple[str, np.ndarray | Tensor]]

_COPY_BYTES = 32 << 20
_BLOCK = re.compile(r"^(?:model\.)?(?:layers|mtp)\.\d+")


@contextmanager
def new_folder(output: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields an empty folder to fill, which then appears as `output`, whole or not at all."""
    target = Path(os.path.realpath(os.path.expanduser(output)))
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise CheckpointError(f"{target} exists and is not an empty folder. Name a new one.")
        if target.is_mount():
            raise CheckpointError(f"{target} is a mount point. Name a new folder inside it.")
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", f"{target.name}.", target.parent) as scratch:
            folder = Path(scratch, "checkpoint")  # unlike `scratch`, with the usual permissions
            folder.mkdir()
            yield folder
            if target.exists():
                copy_permissions(target, folder)
            folder.rename(target)
    except OSError as error:
        raise CheckpointError(f"{target} cannot be written: {error}.") from error


def write_checkpoint(
    folder: Path, config: Mapping[str, Any], tensors: Mapping[str, np.ndarray] | NamedTensors
) -> None:
    """Writes `config.json`, the shards and their index, in place of any that are there.

    A tensor is stored in its own dtype (one of `DTYPES`). A new shard starts with each layer
    and draft block, so a stream of tensors is held only a layer at a time.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.glob("model-*-of-*.safetensors"):
        stale.unlink()
    written: dict[Path, list[str]] = {}
    total = 0
    named = tensors.items() if isinstance(tensors, Mapping) else tensors
    for _, block in groupby(named, lambda pair: _BLOCK.findall(pair[0])):
        shard = {name: x if isinstance(x, Tensor) else np.asarray(x) for name, x in block}
        partial = folder / f"shard-{len(written)}.partial"  # its name needs the number of shards
        write_safetensors(partial, shard)
        written[partial] = list(shard)
        total += sum(tensor.nbytes for tensor in shard.values())
    weight_map: dict[str, str] = {}
    for number, (partial, names) in enumerate(written.items(), 1):
        file = partial.rename(folder / shard_name(number, len(written)))
        weight_map |= dict.fromkeys(names, file.name)
    write_index(folder, weight_map, total)
    write_json(folder / CONFIG_FILE, config)


def shard_name(number: int, count: int) -> str:
    return f"model-{number:05}-of-{count:05}.safetensors"


def write_index(folder: Path, weight_map: Mapping[str, str], nbytes: int) -> None:
    write_json(folder / INDEX_FILE, {"metadata": {"total_size": nbytes}, "weight_map": weight_map})


def write_json(file: Path, content: Mapping[str, Any]) -> None:
    file.write_text(json.dumps(dict(content), indent=2) + "\n")


def write_safetensors(file: Path, tensors: Mapping[str, np.ndarray | Tensor]) -> None:
    """Writes one file. A `Tensor` is copied a few rows at a time, so it may be of any size.

    The safetensors library would need every tensor whole in memory, Engram's tables too.
    """
    header, starts = safetensors_header({name: _type_of(name, x) for name, x in tensors.items()})
    with file.open("wb") as stream:
        stream.write(header)
        for name in starts:
            for rows in _parts(tensors[name]):
                stream.write(np.ascontiguousarray(rows).view(np.uint8).data)


def safetensors_header(types: Mapping[str, TensorType]) -> tuple[bytes, dict[str, int]]:
    """Returns a file's first bytes, and where in the file each tensor starts, in that order."""
    # Widest first, so that every tensor is aligned without gaps, which the format forbids.
    ordered = sorted(types.items(), key=lambda item: -DTYPES[item[1].dtype].itemsize)
    entries: dict[str, Any] = {}
    end = 0
    for name, tensor in ordered:
        start, end = end, end + tensor.nbytes
        entries[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": {"format": "pt"}} | entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return header, {name: len(header) + x["data_offsets"][0] for name, x in entries.items()}


def _type_of(name: str, tensor: np.ndarray | Tensor) -> TensorType:
    if isinstance(tensor, Tensor):
        return tensor
    if tensor.dtype not in DTYPE_NAMES:
        raise ValueError(f"Tensor {name} has the unsupported dtype {tensor.dtype}.")
    return TensorType(DTYPE_NAMES[tensor.dtype], tensor.shape)


def _parts(tensor: np.ndarray | Tensor) -> Iterator[np.ndarray]:
    if not isinstance(tensor, Tensor):
        yield tensor
    elif tensor.nbytes <= _COPY_BYTES:
        yield tensor.read()
    else:
        rows, *rest = tensor.shape
        step = max(1, rows * _COPY_BYTES // tensor.nbytes)
        for first in range(0, rows, step):
            part = np.empty((min(step, rows - first), *rest), DTYPES[tensor.dtype])
            tensor.read_into(part, first)
            yield part
