"""Holds the LoRA adapters that a server offers, each under a name that requests give as `model`."""

from collections.abc import Collection
from http import HTTPStatus
from typing import NamedTuple

from dsv4_jax.engine.adapters import AdapterLibrary
from dsv4_jax.runtime.adapters import PackedAdapter
from serving import limits
from serving.errors import ApiError


class NamedAdapter(NamedTuple):
    name: str
    packed: PackedAdapter


class ServedAdapters:
    """Keeps adapters in host memory. A request that has begun keeps the one that it began with."""

    def __init__(self, library: AdapterLibrary, base_names: Collection[str]) -> None:
        self._library, self._base_names = library, base_names
        self.by_name: dict[str, NamedAdapter] = {}

    def read(self, name: str, path: str) -> NamedAdapter:
        """Reads and checks a folder, which is too slow for an event loop."""
        for field, value in {"lora_name": name, "lora_path": path}.items():
            if not value:
                raise ValueError(f"{field} is empty.")
            limits.check_label(field, value)
        if name in self._base_names:
            raise ValueError(f"An adapter cannot be called {name!r}, as the base model is.")
        return NamedAdapter(name, self._library.read(name, path))

    def add(self, adapter: NamedAdapter, *, replaces: bool = False) -> None:
        if adapter.name in self.by_name and not replaces:
            raise ValueError(
                f"The adapter {adapter.name!r} is loaded already. Set load_inplace to replace it."
            )
        self.by_name = self.by_name | {adapter.name: adapter}  # other threads may be reading

    def remove(self, name: str) -> None:
        limits.check_label("lora_name", name)
        if name not in self.by_name:
            raise ApiError(HTTPStatus.NOT_FOUND, f"No adapter is called {name!r}.", "lora_name")
        self.by_name = {other: each for other, each in self.by_name.items() if other != name}
