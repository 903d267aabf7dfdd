"""Writes tensors as safetensors shards with an index, as the releases are laid out."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dsv4_jax.checkpoint.files import CONFIG_FILE, DTYPE_NAMES, INDEX_FILE

NamedTensors = Iterable[tuple[str, np.ndarray]]

_BLOCK = re.compile(r"^(?:model\.)?(?:layers|mtp)\.\d+")


def write_checkpoint(
    folder: Path, config: Mapping[str, Any], tensors: Mapping[str, np.ndarray] | NamedTensors
) -> None:
    """Writes `config.json`, the shards and their index, in place of any that are there.

    A tensor is stored in its own dtype (see `files.DTYPES`). A new shard starts with each layer
    and draft block, so a stream of tensors is held only a layer at a time.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.glob("model-*-of-*.safetensors"):
        stale.unlink()
    written: dict[Path, list[str]] = {}
    total = 0
    for shard in _shards(tensors.items() if isinstance(tensors, Mapping) else tensors):
        draft = folder / f"shard-{len(written)}.partial"  # its name needs the number of shards
        write_safetensors(draft, shard)
        written[draft] = list(shard)
        total += sum(tensor.nbytes for tensor in shard.values())
    weight_map: dict[str, str] = {}
    for number, (draft, names) in enumerate(written.items(), 1):
        file = draft.rename(folder / f"model-{number:05}-of-{len(written):05}.safetensors")
        weight_map |= dict.fromkeys(names, file.name)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    write_json(folder / INDEX_FILE, index)
    write_json(folder / CONFIG_FILE, config)


def write_json(file: Path, content: Mapping[str, Any]) -> None:
    file.write_text(json.dumps(dict(content), indent=2) + "\n")


def write_safetensors(file: Path, tensors: Mapping[str, np.ndarray]) -> None:
    # Widest first, so that every tensor is aligned without gaps, which the format forbids.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in ordered:
        if tensor.dtype not in DTYPE_NAMES:
            raise ValueError(f"Tensor {name} has the unsupported dtype {tensor.dtype}.")
        start, end = end, end + tensor.nbytes
        dtype = DTYPE_NAMES[tensor.dtype]
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in ordered:
            stream.write(np.ascontiguousarray(tensor).view(np.uint8).data)


def _shards(tensors: NamedTensors) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    last_block = None
    for name, tensor in tensors:
        block = _BLOCK.findall(name)
        if shard and block != last_block:
            yield shard
            shard = {}
        shard[name], last_block = np.asarray(tensor), block
    yield shard
