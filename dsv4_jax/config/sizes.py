"""Reads and writes sizes in bytes as people do."""

import re
from fractions import Fraction

GIB = 1 << 30

_UNITS = {
    "b": 1,
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)},
    **{f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)},
}
_SIZE = re.compile(rf"(\d+\.?\d*|\.\d+) ?({'|'.join(_UNITS)})")


def parse_size(text: str) -> int:
    """Returns the bytes in a size such as 500MB or 1.5GiB."""
    match = _SIZE.fullmatch(text.strip().lower())
    size = int(Fraction(match[1]) * _UNITS[match[2]]) if match else 0
    if size == 0:
        raise ValueError("the size must be a positive number and a unit")
    return size


def format_size(size: int) -> str:
    """Writes a size in GiB, or in a smaller unit if it is less than one."""
    if size >= GIB:
        return f"{size / GIB:.2f} GiB"
    return f"{size / 2**20:.2f} MiB" if size >= 2**20 else f"{size:,} bytes"
