"""Checks single settings. Each function raises a ValueError that names the setting."""

import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from numbers import Integral, Real
from typing import Annotated, Any

import pydantic

# Pydantic's phrases, and ours for them.
_REWORDED = {
    "Input should": "must",
    "greater than or equal to": "at least",
    "less than or equal to": "at most",
    "a valid integer": "an integer",
    "a valid boolean": "True or False",
    "a valid": "a",
}


def check(name: str, value: Any, kind: Any, **limits: Any) -> None:
    """Checks that `value` is of the type `kind`, and within the `limits` of a `pydantic.Field`."""
    try:
        _adapter(kind, **limits).validate_python(_plain(value, kind), strict=True)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        cause, where = fault["msg"], "".join(f"[{part!r}]" for part in fault["loc"][:1])
        for theirs, ours in _REWORDED.items():
            cause = cause.replace(theirs, ours)
        raise ValueError(f"{name}{where} {cause}, got {fault['input']!r}.") from None


def check_integer(name: str, value: Any, least: int | None = None) -> None:
    check(name, value, int, ge=least)


def check_number(name: str, value: Any, low: float, high: float, ends: str = "[]") -> None:
    """Checks that `value` lies between `low` and `high`, which NaN never does.

    `ends` says which bounds are included, as in "(]".
    """
    above, below = (operator.le if end in "[]" else operator.lt for end in ends)
    if not (isinstance(value, Real) and above(low, float(value)) and below(float(value), high)):
        interval = f"{ends[0]}{low:g}, {high:g}{ends[1]}"
        raise ValueError(f"{name} must be a number in {interval}, got {value!r}.")


def check_address(master_addr: Any, master_port: Any) -> None:
    if not isinstance(master_addr, str) or not master_addr:
        raise ValueError(f"master_addr must be a host's name or address, got {master_addr!r}.")
    check("master_port", master_port, int, ge=1, le=65535)


@contextmanager
def error_context(where: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turns an error of `kinds`, by default a ValueError, into a ValueError led by `where`."""
    caught = kinds or (ValueError,)
    try:
        yield
    except caught as error:
        raise ValueError(f"{where}: {error}") from error


@cache
def _adapter(kind: Any, **limits: Any) -> "pydantic.TypeAdapter[Any]":
    return pydantic.TypeAdapter(Annotated[kind, pydantic.Field(**limits)])


def _plain(value: Any, kind: Any) -> Any:
    """Turns what may stand for a built-in type, such as a NumPy number, into that type."""
    match value:
        case Real() if kind in (float, float | None):
            return float(value)
        case Integral() if not isinstance(value, bool):
            return int(value)
        case Mapping():
            return dict(value)
        case tuple():
            return list(value)
    return value
