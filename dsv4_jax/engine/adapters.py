"""Turns a call's `lora_request` into packed adapters, and remembers the folders it has read."""

import os
import threading
from collections.abc import Sequence
from functools import cached_property

import jax

from dsv4_jax.checkpoint.adapters.adapter import Adapter, abstract_adapters
from dsv4_jax.checkpoint.adapters.peft import read_adapter
from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.config.lora import AdapterRoom, LoRARequest
from dsv4_jax.config.sizes import format_size
from dsv4_jax.runtime.adapters import PackedAdapter
from dsv4_jax.runtime.fit.room import available_host_bytes

Lora = LoRARequest | Adapter | PackedAdapter | None
LoraArg = Lora | Sequence[Lora]

SPARE_ADAPTERS = 8  # how many more stay in host memory than fit on the device
COPIES_WHILE_PACKING = 3  # as read, as padded, and as stacked


class AdapterLibrary:
    """Checks and packs adapters for one engine. Any thread may use it."""

    def __init__(self, config: ModelConfig, room: AdapterRoom | None) -> None:
        self._config, self._room = config, room
        self._read: dict[tuple[str, int, str], PackedAdapter] = {}  # the least recently used first
        self._lock = threading.Lock()

    def for_each(self, given: LoraArg, count: int) -> list[PackedAdapter | None]:
        """Returns the adapter of each of `count` prompts, from one for all or one for each."""
        loras = given if isinstance(given, list | tuple) else [given] * count
        if len(loras) != count:
            raise ValueError(f"There are {count} prompts but {len(loras)} lora_requests.")
        distinct = {id(lora): lora for lora in loras}
        packed = {key: None if x is None else self.get(x) for key, x in distinct.items()}
        return [packed[id(lora)] for lora in loras]

    def get(self, lora: object) -> PackedAdapter:
        """Returns one adapter, or raises ValueError if this engine cannot use it."""
        rank = self._checked_room().rank
        if isinstance(lora, PackedAdapter) and lora.made_for == (self._config, rank):
            return lora
        if isinstance(lora, Adapter):
            return PackedAdapter.of(self._config, lora, rank)
        if not isinstance(lora, LoRARequest):
            kind = type(lora).__name__
            raise ValueError(f"lora_request must be a LoRARequest or an Adapter, not a {kind}.")
        key = lora.lora_name, lora.lora_int_id, os.fspath(lora.lora_path)
        known = None if lora.load_inplace else self._read.get(key)
        adapter = known or self.read(lora.lora_name, lora.lora_path)
        with self._lock:
            newest = self._read.pop(key, adapter)
            self._read[key] = newest if known else adapter
            if len(self._read) > self._checked_room().slots + SPARE_ADAPTERS:
                del self._read[next(iter(self._read))]
        return adapter

    def read(self, name: str, path: str | os.PathLike[str]) -> PackedAdapter:
        """Reads one of PEFT's folders, and does not remember it."""
        rank = self._checked_room().rank
        try:
            self._check_host_memory()
            return PackedAdapter.of(self._config, read_adapter(self._config, path, rank), rank)
        except (ValueError, OSError) as error:
            raise ValueError(f"The adapter {name!r} cannot be loaded. {error}") from None

    @cached_property
    def _packed_bytes(self) -> int:
        stacks = abstract_adapters(self._config, self._checked_room()._replace(slots=1))
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(stacks))

    def _check_host_memory(self) -> None:
        needed, free = COPIES_WHILE_PACKING * self._packed_bytes, available_host_bytes()
        if needed > free:
            raise ValueError(
                f"It needs {format_size(needed)} of host memory, and {format_size(free)} are free."
            )

    def _checked_room(self) -> AdapterRoom:
        if not self._room:
            raise ValueError("Adapters need a model loaded with enable_lora.")
        return self._room
