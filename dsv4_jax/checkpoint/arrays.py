"""Presents arrays in memory as tensors, so that they are checked and packed as files are."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.files import Tensor, cast_into
from dsv4_jax.checkpoint.inventory import Ignored, Inventory
from dsv4_jax.families.tensors.dtypes import DTYPE_NAMES
from dsv4_jax.families.tensors.naming import Naming

_SOURCE = "The update"


@dataclass(frozen=True)
class ArrayTensor(Tensor):
    """Holds a tensor of a weight update, which is already in memory."""

    values: np.ndarray

    @property
    def source(self) -> str:
        return _SOURCE

    def read_into(self, out: np.ndarray, first_row: int = 0) -> None:
        cast_into(out, self.values[first_row : first_row + len(out)] if out.ndim else self.values)

    def mapped(self) -> np.ndarray:
        return self.values.copy()  # the caller may change its array later


def inventory_of(arrays: Mapping[str, Any], naming: Naming, ignored: Ignored) -> Inventory:
    """Returns an inventory of NumPy, JAX or PyTorch arrays, which are given by tensor name."""
    tensors = (
        ArrayTensor(DTYPE_NAMES[x.dtype], x.shape, n, x) for n, x in to_numpy(arrays).items()
    )
    return Inventory(tensors, naming, ignored, _why_missing)


def to_numpy(arrays: Mapping[str, Any]) -> dict[str, np.ndarray]:
    if not isinstance(arrays, Mapping):
        kind = type(arrays).__name__
        raise CheckpointError(
            f"An update is a checkpoint or a mapping of names to arrays, not a {kind}."
        )
    return {name: _checked(name, array) for name, array in arrays.items()}


def _why_missing(name: str) -> str:
    return f"{_SOURCE}: tensor {name} is missing; quantised values and scales come together."


def _checked(name: Any, array: Any) -> np.ndarray:
    if not isinstance(name, str):
        raise CheckpointError(f"{_SOURCE}: {name!r} is not the name of a tensor.")
    try:
        values = _values(array)
    except (TypeError, RuntimeError) as error:  # a deleted array raises RuntimeError
        raise CheckpointError(f"{_SOURCE}: tensor {name} cannot be read: {error}") from error
    if values.dtype not in DTYPE_NAMES:
        raise CheckpointError(f"{_SOURCE}: tensor {name} has the unsupported dtype {values.dtype}.")
    return values


def _values(array: Any) -> np.ndarray:
    if isinstance(array, np.ndarray | jax.Array):
        return np.asarray(array)
    torch = sys.modules.get("torch")  # whoever has one of its tensors has imported it
    if not (torch and isinstance(array, torch.Tensor)):
        raise TypeError(f"it is a {type(array).__name__}, not an array.")
    # As bytes, since PyTorch does not hand bfloat16 or FP8 to NumPy.
    data = array.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return data.view(str(array.dtype).removeprefix("torch.")).reshape(array.shape)
