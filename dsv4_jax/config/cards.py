"""Lists the GPUs and TPUs that `dsv4 plan` knows."""

import math
import re
from typing import NamedTuple


class Card(NamedTuple):
    """Holds the memory size of one device, and the speeds of its memory and its links."""

    memory: int  # bytes that a process can allocate
    bandwidth: float  # bytes a second, by the vendor's figure for the SXM part
    link: float | None = None  # bytes a second that it can send to the other cards of its host


NVLINK = 450e9  # half of the vendor's figure, which adds both directions
COLLECTIVE_SECONDS = 10e-6  # what any collective takes, however small. It is an assumption
CARDS = {"h100": Card(78 << 30, 3.35e12, NVLINK), "h200": Card(139 << 30, 4.8e12, NVLINK)}
# A v7x chip is two devices. The memory is what the compiler grants a program.
TPUS = {"v6e": Card(int(31.24 * 2**30), 1.64e12), "v7x": Card(int(94.74 * 2**30), 3.69e12)}


class Slice(NamedTuple):
    """Describes a TPU slice: chips of one kind that are wired together in a grid."""

    kind: str
    shape: tuple[int, ...]

    @classmethod
    def parse(cls, topology: str) -> "Slice":
        if not re.fullmatch(r"(v6e:|v7x:[1-9]\d*x)[1-9]\d*x[1-9]\d*", topology.lower()):
            raise ValueError(f"--topology is like v6e:4x4 or v7x:2x2x1, not {topology!r}.")
        kind, shape = topology.lower().split(":")
        return cls(kind, tuple(map(int, shape.split("x"))))

    @property
    def devices(self) -> int:
        return math.prod(self.shape) * (2 if self.kind == "v7x" else 1)

    def __str__(self) -> str:
        return f"{self.kind}:{'x'.join(map(str, self.shape))}"
