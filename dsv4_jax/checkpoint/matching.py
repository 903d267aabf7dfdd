"""Checks that new weights are of the loaded model, and in its formats."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.loading.pieces import storage_of
from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.families.tensors.spec import Storages

SAME_FORM = "Another form would recompile the model; load it afresh instead"


def check_same_model(origin: object, new: ModelConfig, loaded: ModelConfig) -> None:
    """Raises CheckpointError, with the first field that differs, unless the configs agree."""
    # As in vLLM, replies go on ending where they did, whatever further end tokens an update lists.
    if set(new.eos_token_ids[:1]) <= set(loaded.eos_token_ids):
        new = replace(new, eos_token_ids=loaded.eos_token_ids)
    if difference := next(_differences(new, loaded, "config"), None):
        raise CheckpointError(f"{origin} is another model than the loaded one: {difference}.")


def check_same_storages(origin: object, new: Storages, loaded: Mapping[str, Any]) -> None:
    """Raises CheckpointError unless each of the `loaded` parameters is held as `new` says."""
    for name, storage in new.items():
        if storage is not (held := storage_of(loaded[name])):
            cause = f"parameter {name} is {storage.name}, but the loaded one is {held.name}"
            raise CheckpointError(f"{origin}: {cause}. {SAME_FORM}.")


def _differences(new: Any, old: Any, path: str) -> Iterator[str]:
    """Yields a description of each field in which two configs differ."""
    if is_dataclass(new) and type(new) is type(old):
        for name in (field.name for field in fields(new) if field.compare):
            yield from _differences(getattr(new, name), getattr(old, name), f"{path}.{name}")
    elif new == old:
        return
    elif not (isinstance(new, tuple) and any(map(is_dataclass, new))):
        yield f"{path} is {new}, not {old}"
    elif len(new) != len(old):
        yield f"{path} has {len(new)} entries, not {len(old)}"
    else:
        for index, pair in enumerate(zip(new, old, strict=True)):
            yield from _differences(*pair, f"{path}[{index}]")
