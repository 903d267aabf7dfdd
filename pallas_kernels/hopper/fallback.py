"""Warns when an op runs its reference because no kernel takes a weight's type, size or blocks."""

from typing import Any

from absl import logging

from pallas_kernels.formats.weights import Fp8, Tiled


def warn_of_fallback(op: str, weight: Any) -> None:
    is_fp8 = isinstance(weight, Fp8) or (isinstance(weight, Tiled) and weight.bits == 8)
    block = f" in blocks of {weight.block}" if is_fp8 else ""
    kind = f"{type(weight).__name__} {weight.shape[1:]}{block}"
    logging.warning("%s runs its XLA reference for %s: no kernel takes that.", op, kind)
