"""Reads and writes a converted folder's manifest: its format version, parameters and files."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import xxhash

from dsv4_jax.checkpoint import files
from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.files import MANIFEST_FILE, Tensor
from dsv4_jax.checkpoint.writer import write_json
from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.families.registry import describe_params
from dsv4_jax.families.tensors.naming import layer_of
from dsv4_jax.families.tensors.spec import ParamSpec, Storage, by_name
from pallas_kernels.formats.weights import FP8_BLOCK

# Raise it with any change to what is stored, and go on reading every earlier version.
FORMAT_VERSION = 3
PARAMS_FOLDER = "params"
DRAFT_FILE = "draft.safetensors"
ENGRAM_FILE = "engram.safetensors"

_REMEDY = "Copy or convert the checkpoint again."


@dataclass(frozen=True)
class Manifest:
    """Lists what a converted folder holds, so that it can be checked before it is loaded."""

    folder: Path
    version: int
    parameters: Mapping[str, Mapping[str, Any]]  # by name: storage, shape and layers
    files: Mapping[str, Mapping[str, Any]]  # by path: bytes and checksum
    engram: Mapping[str, Any]  # the sizes that its tables were made for

    def storage(self, name: str) -> Storage:
        return Storage[self.parameters[name]["storage"]]

    def check_fit(self, config: ModelConfig) -> None:
        """Refuses a config whose parameters differ from the stored ones.

        Orbax could not tell: padding hides sizes, and a stack does not record which layers it
        holds.
        """
        held = {name: self.storage(name) for name in self.parameters}
        wanted = _parameters(config, held) | {"engram": _engram_sizes(config)}
        listed = {**self.parameters, "engram": self.engram}
        for name in wanted | listed:
            for key in ("shape", "layers", "block", *wanted["engram"]):
                stored = listed.get(name, {}).get(key, "none")
                if stored != (expected := wanted.get(name, {}).get(key, "none")):
                    raise CheckpointError(
                        f"{self.folder / MANIFEST_FILE}: parameter {name} has {key} {stored}, but "
                        f"config.json and any hf_overrides call for {expected}. To change a "
                        "model's sizes, convert its source with those hf_overrides."
                    )

    def check_files(self, names: Iterable[str]) -> None:
        """Checks the files' sizes and checksums. Orbax would silently restore damaged values."""
        paths = {self.folder / name: self.files[name] for name in names}
        for file, listed in paths.items():
            files.open_file(file).close()
            if (size := file.stat().st_size) != listed["bytes"]:
                cause = "truncated" if size < listed["bytes"] else "damaged"
                raise CheckpointError(
                    f"{file} is {cause}: it has {size:,} bytes, not {listed['bytes']:,}. {_REMEDY}"
                )
        for (file, listed), checksum in zip(paths.items(), _checksums(paths), strict=True):
            if checksum != listed["xxh3_128"]:
                raise CheckpointError(f"{file} is damaged: its checksum has changed. {_REMEDY}")

    def draft_tensors(self) -> list[Tensor]:
        if DRAFT_FILE not in self.files:
            return []
        self.check_files([DRAFT_FILE])
        return [*files.read_header(self.folder / DRAFT_FILE)]


def is_converted(folder: Path) -> bool:
    """Says whether a folder is converted, even without a manifest, so that its loss is reported."""
    released = any((folder / name).exists() for name in (files.INDEX_FILE, files.SINGLE_FILE))
    return (folder / MANIFEST_FILE).exists() or ((folder / PARAMS_FOLDER).is_dir() and not released)


def write_manifest(folder: Path, config: ModelConfig, storages: Mapping[str, Storage]) -> None:
    """Lists the weights' files as they now are. The config and the tokenizer may be edited."""
    candidates = [
        *sorted((folder / PARAMS_FOLDER).rglob("*")),
        folder / DRAFT_FILE,
        folder / ENGRAM_FILE,
    ]
    paths = [file for file in candidates if file.is_file()]
    listed = {
        file.relative_to(folder).as_posix(): {"bytes": file.stat().st_size, "xxh3_128": checksum}
        for file, checksum in zip(paths, _checksums(paths), strict=True)
    }
    parameters = _parameters(config, storages)
    content = {"format_version": FORMAT_VERSION, "parameters": parameters, "files": listed}
    if config.engram:
        content["engram"] = _engram_sizes(config)
    write_json(folder / MANIFEST_FILE, content)


def read_manifest(folder: Path) -> Manifest:
    file = folder / MANIFEST_FILE
    content = files.read_json(file)
    engram = content.get("engram", {})
    match content:
        case {"format_version": int(version)} if version > FORMAT_VERSION:
            raise CheckpointError(
                f"{file} has format version {version}, but this release reads versions up to "
                f"{FORMAT_VERSION}. Upgrade dsv4-jax."
            )
        case {
            "format_version": 1 | 2 | 3 as version,
            "parameters": dict(parameters),
            "files": dict(listed),
        } if (
            listed
            and isinstance(engram, dict)
            and bool(engram) == (ENGRAM_FILE in listed)
            and all(map(_is_parameter, parameters.values()))
            and all(_is_file(*entry) for entry in listed.items())
        ):
            return Manifest(folder, version, parameters, listed, engram)
    raise CheckpointError(f"{file} is damaged: an entry is missing or malformed. {_REMEDY}")


def _is_parameter(entry: Any) -> bool:
    match entry:
        case {"storage": str(storage), "shape": list(), "layers": list()}:
            return storage in Storage.__members__
    return False


def _is_file(name: str, entry: Any) -> bool:
    match entry:
        case {"bytes": int(), "xxh3_128": str()}:
            return not Path(name).is_absolute() and ".." not in Path(name).parts
    return False


def _parameters(config: ModelConfig, storages: Mapping[str, Storage]) -> dict[str, dict[str, Any]]:
    specs = by_name(describe_params(config))
    return {name: _entry(spec, storages.get(name, spec.released)) for name, spec in specs.items()}


def _entry(spec: ParamSpec, storage: Storage) -> dict[str, Any]:
    """Returns a parameter's manifest entry: its storage, its unpacked shape and its layers."""
    layers = [layer_of(prefix) for prefix in spec.prefixes if prefix]
    entry = {"storage": storage.name, "shape": list(map(int, spec.shape)), "layers": layers}
    unusual = storage is Storage.FP8 and spec.block != (FP8_BLOCK, FP8_BLOCK)
    return entry | {"block": list(spec.block)} if unusual else entry


def _engram_sizes(config: ModelConfig) -> dict[str, Any]:
    return json.loads(json.dumps(asdict(config.engram))) if config.engram else {}


def _checksums(paths: Iterable[Path]) -> list[str]:
    def checksum(file: Path) -> str:
        with files.open_file(file) as stream:
            return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()  # type: ignore[call-overload]

    with ThreadPoolExecutor() as pool:
        return list(pool.map(checksum, paths))
