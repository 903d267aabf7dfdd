"""Reads and writes a converted folder's manifest: its format version, parameters and files."""

import hashlib
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, Self

import pydantic
import xxhash
from pydantic import BaseModel, Field

from dsv4_jax.checkpoint import files
from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.files import MANIFEST_FILE
from dsv4_jax.checkpoint.writer import write_json
from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.families.registry import describe_params
from dsv4_jax.families.tensors.naming import layer_of
from dsv4_jax.families.tensors.spec import Storage, Storages, by_name
from pallas_kernels.formats.weights import FP8_BLOCK

# Raise it with any change to what is stored, and go on reading every earlier version.
FORMAT_VERSION = 3
PARAMS_FOLDER = "params"
DRAFT_FILE = "draft.safetensors"
ENGRAM_FILE = "engram.safetensors"

_REMEDY = "Copy or convert the checkpoint again."


class _Parameter(BaseModel):
    storage: Literal[tuple(Storage.__members__)]  # type: ignore[valid-type]
    shape: list[int]  # before packing
    layers: list[int]
    block: list[int] | None = None  # the rows and columns that share an FP8 scale, if unusual


class _File(BaseModel):
    bytes: int
    xxh3_128: str


class Manifest(BaseModel, frozen=True):
    """Lists what a converted folder holds, so that it can be checked before it is loaded."""

    folder: Path = Field(exclude=True)
    format_version: int = Field(ge=1)
    parameters: dict[str, _Parameter]  # by name
    files: dict[str, _File] = Field(min_length=1)  # by path within the folder
    engram: dict[str, Any] = {}  # the sizes that its tables were made for

    @pydantic.model_validator(mode="after")
    def _check_listing(self) -> Self:
        if any(path.is_absolute() or ".." in path.parts for path in map(Path, self.files)):
            raise ValueError("a file lies outside the folder")
        if bool(self.engram) != (ENGRAM_FILE in self.files):
            raise ValueError(f"engram and {ENGRAM_FILE} come together")
        return self

    def storage(self, name: str) -> Storage:
        return Storage[self.parameters[name].storage]

    def check_fit(self, config: ModelConfig) -> None:
        """Refuses a config whose parameters differ from the stored ones.

        Orbax could not tell: padding hides sizes, and a stack does not record which layers it
        holds.
        """
        held = {name: self.storage(name) for name in self.parameters}
        wanted = {name: dict(entry) for name, entry in _parameters(config, held).items()}
        listed = {name: dict(entry) for name, entry in self.parameters.items()}
        wanted["engram"], listed["engram"] = _engram_sizes(config), self.engram
        for name in wanted | listed:
            for key in ("shape", "layers", "block", *wanted["engram"]):
                stored, expected = (x.get(name, {}).get(key) for x in (listed, wanted))
                if stored != expected:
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
            if (size := file.stat().st_size) != listed.bytes:
                cause = "truncated" if size < listed.bytes else "damaged"
                raise CheckpointError(
                    f"{file} is {cause}: it has {size:,} bytes, not {listed.bytes:,}. {_REMEDY}"
                )
        for (file, listed), checksum in zip(paths.items(), _checksums(paths), strict=True):
            if checksum != listed.xxh3_128:
                raise CheckpointError(f"{file} is damaged: its checksum has changed. {_REMEDY}")


def is_converted(folder: Path) -> bool:
    """Says whether a folder is converted, even without a manifest, so that its loss is reported."""
    released = any((folder / name).exists() for name in (files.INDEX_FILE, files.SINGLE_FILE))
    return (folder / MANIFEST_FILE).exists() or ((folder / PARAMS_FOLDER).is_dir() and not released)


def write_manifest(folder: Path, config: ModelConfig, storages: Storages) -> None:
    """Lists the weights' files as they now are. The config and the tokenizer may be edited."""
    beside = folder / DRAFT_FILE, folder / ENGRAM_FILE
    paths = [x for x in (*sorted((folder / PARAMS_FOLDER).rglob("*")), *beside) if x.is_file()]
    listed = {
        file.relative_to(folder).as_posix(): _File(bytes=file.stat().st_size, xxh3_128=checksum)
        for file, checksum in zip(paths, _checksums(paths), strict=True)
    }
    content: dict[str, Any] = {"parameters": _parameters(config, storages), "files": listed}
    content["engram"] = _engram_sizes(config)
    manifest = Manifest(folder=folder, format_version=FORMAT_VERSION, **content)
    write_json(folder / MANIFEST_FILE, manifest.model_dump(exclude_defaults=True))


def read_manifest(folder: Path) -> Manifest:
    file = folder / MANIFEST_FILE
    content = files.read_json(file)
    if isinstance(version := content.get("format_version"), int) and version > FORMAT_VERSION:
        raise CheckpointError(
            f"{file} has format version {version}, but this release reads versions up to "
            f"{FORMAT_VERSION}. Upgrade dsv4-jax."
        )
    try:
        return Manifest.model_validate(content | {"folder": folder}, strict=True)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        cause = ": ".join([*map(str, fault["loc"]), fault["msg"]])
        raise CheckpointError(f"{file} is damaged: {cause}. {_REMEDY}") from None


def _parameters(config: ModelConfig, storages: Storages) -> dict[str, _Parameter]:
    entries = {}
    for name, spec in by_name(describe_params(config)).items():
        storage = storages.get(name, spec.released)
        layers = [layer_of(prefix) for prefix in spec.prefixes if prefix]
        unusual = storage is Storage.FP8 and spec.block != (FP8_BLOCK, FP8_BLOCK)
        shape, block = list(spec.shape), list(spec.block) if unusual else None
        entries[name] = _Parameter(storage=storage.name, shape=shape, layers=layers, block=block)
    return entries


def _engram_sizes(config: ModelConfig) -> dict[str, Any]:
    return json.loads(json.dumps(asdict(config.engram))) if config.engram else {}


def _checksums(paths: Iterable[Path]) -> list[str]:
    def checksum(file: Path) -> str:
        with files.open_file(file) as stream:
            return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()  # type: ignore[call-overload]

    with ThreadPoolExecutor() as pool:
        return list(pool.map(checksum, paths))
