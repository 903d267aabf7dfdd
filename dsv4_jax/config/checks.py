"""Checks single settings. Each function raises a ValueError that names the setting."""

from numbers import Integral, Real
from typing import Any


def check_integer(name: str, value: Any, least: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ValueError(f"{name} must be an integer, got {value!r}.")
    if least is not None and int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}.")


def check_number(name: str, value: Any, low: float, high: float, ends: str = "[]") -> None:
    """Checks that `value` lies between `low` and `high`, which NaN never does.

    `ends` says which bounds are included, as in "(]".
    """
    inside = (
        isinstance(value, Real)
        and (low <= float(value) if ends[0] == "[" else low < float(value))
        and (float(value) <= high if ends[1] == "]" else float(value) < high)
    )
    if not inside:
        interval = f"{ends[0]}{low:g}, {high:g}{ends[1]}"
        raise ValueError(f"{name} must be a number in {interval}, got {value!r}.")


def check_address(master_addr: Any, master_port: Any) -> None:
    if not isinstance(master_addr, str) or not master_addr:
        raise ValueError(f"master_addr must be a host's name or address, got {master_addr!r}.")
    check_integer("master_port", master_port)
    check_number("master_port", master_port, 1, 65535)
