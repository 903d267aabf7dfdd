"""Interprets the names of a checkpoint's tensors."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

_LAYER = re.compile(r"(?:model\.)?layers\.(\d+)\.")
# NVIDIA's static scales for activations and caches. They are unused: ours are dynamic.
_CALIBRATIONS = ".input_scale", ".k_scale", ".v_scale"


@dataclass(frozen=True)
class Naming:
    """Holds a family's rules for tensor names. A released name is the publisher's spelling."""

    draft: str  # the prefix of the draft head's names
    renames: Mapping[str, str] = field(default_factory=dict)  # regex -> released spelling
    skipped: str | None = None  # a regex for the names that are never read
    tied: Mapping[str, str] = field(default_factory=dict)  # a tensor's second name -> its first

    def released(self, name: str) -> str:
        """Returns the released name of a tensor that may have been saved under another."""
        for pattern, replacement in self._compiled_renames:
            name = pattern.sub(replacement, name)
        return name

    def is_draft(self, name: str) -> bool:
        return name.startswith(self.draft)

    def is_skipped(self, name: str) -> bool:
        return name.endswith(_CALIBRATIONS) or bool(self.skipped and re.search(self.skipped, name))

    @cached_property
    def _compiled_renames(self) -> list[tuple[re.Pattern[str], str]]:
        return [(re.compile(pattern), new) for pattern, new in self.renames.items()]


def layer_of(name: str) -> int:
    """Returns the layer that a released name belongs to, or -1."""
    return int(found[1]) if (found := _LAYER.match(name)) else -1
