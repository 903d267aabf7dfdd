"""For the weights whose type, size or blocks a kernel does not take."""

from typing import Any

from absl import logging


def warn_of_fallback(op: str, weight: Any) -> None:
    block = f" in blocks of {weight.block}" if getattr(weight, "quantized", False) else ""
    kind = f"{type(weight).__name__} {weight.shape[1:]}{block}"
    logging.warning("%s runs its XLA reference for %s: no kernel takes that.", op, kind)
