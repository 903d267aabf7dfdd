"""Defines how a request names a LoRA adapter, and the room that an engine has for adapters."""

import os
from dataclasses import dataclass
from typing import NamedTuple

from dsv4_jax.config.checks import check, check_integer


@dataclass(frozen=True)
class LoRARequest:
    """Names an adapter in one of PEFT's folders. The fields are vLLM's."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]
    load_inplace: bool = False  # read the folder again, even if it has been read already

    def __post_init__(self) -> None:
        check("lora_name", self.lora_name, str)
        check_integer("lora_int_id", self.lora_int_id, least=1)
        if not (isinstance(self.lora_path, str | os.PathLike) and self.lora_path):
            raise ValueError(f"lora_path must name a folder, got {self.lora_path!r}.")


class AdapterRoom(NamedTuple):
    """Holds the settings `max_loras` and `max_lora_rank`."""

    slots: int
    rank: int
