"""Cuts named tensors into the messages of `UpdateTensors`, and joins them again."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from dsv4_jax.client import dsv4_pb2 as pb
from dsv4_jax.config.sizes import format_size
from dsv4_jax.families.tensors.dtypes import DTYPE_NAMES, DTYPES

PIECE_BYTES = 1 << 20
LEAST_BYTES = 4 << 10  # that a tensor counts as, which bounds their number too
LONGEST_NAME, MOST_AXES = 1024, 8


def pack_tensors(tensors: Mapping[str, np.ndarray]) -> Iterator[pb.UpdateTensorsRequest]:
    for name, array in tensors.items():
        header = pb.TensorHeader(name=name, dtype=DTYPE_NAMES[array.dtype], shape=array.shape)
        yield pb.UpdateTensorsRequest(header=header)
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        for start in range(0, len(data), PIECE_BYTES):
            yield pb.UpdateTensorsRequest(data=data[start : start + PIECE_BYTES].tobytes())


class TensorReceiver:
    """Gathers tensors from their headers and data."""

    def __init__(self) -> None:
        self.used = 0  # bytes, counting the data that are still to come
        self._tensors: dict[str, np.ndarray] = {}
        self._unfilled = np.empty(0, np.uint8)  # what is left of the latest tensor

    def begin(self, header: pb.TensorHeader, room: int) -> None:
        """Starts a tensor, unless it and the earlier ones would take more than `room` bytes."""
        name, shape = header.name, header.shape
        self._check_filled()
        if len(name) > LONGEST_NAME or name in self._tensors:
            raise ValueError(f"The tensor {name} comes twice, or its name is too long.")
        if header.dtype not in DTYPES:
            raise ValueError(f"The dtype of {name} is none of {', '.join(DTYPES)}.")
        if len(shape) > MOST_AXES or min(shape, default=0) < 0:
            raise ValueError(f"The shape of {name} has a negative size, or too many axes.")
        self.used += max(math.prod(shape) * DTYPES[header.dtype].itemsize, LEAST_BYTES)
        if self.used > room:
            raise ValueError(
                f"With {name}, the tensors need more than the {format_size(room)} that the "
                "server can spare. Pause it, and send some at a time."
            )
        self._tensors[name] = array = np.empty(tuple(shape), DTYPES[header.dtype])
        self._unfilled = array.reshape(-1).view(np.uint8)

    def extend(self, data: bytes) -> None:
        if len(data) > len(self._unfilled):
            raise ValueError("There are more data than the last header's shape holds.")
        self._unfilled[: len(data)] = np.frombuffer(data, np.uint8)
        self._unfilled = self._unfilled[len(data) :]

    def finish(self) -> dict[str, np.ndarray]:
        self._check_filled()
        return self._tensors

    def _check_filled(self) -> None:
        if missing := len(self._unfilled):
            raise ValueError(f"The tensor {next(reversed(self._tensors))} lacks {missing} bytes.")
