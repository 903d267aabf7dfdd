"""Pairs a value from a user's file with the location that an error about it should name."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple


class Record(NamedTuple):
    where: str
    value: Any


@contextmanager
def error_context(where: str) -> Iterator[None]:
    """Puts `where` before the message of any ValueError."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from error


def unique_keys(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Makes a dict, but refuses to let one value of a key replace another."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields and fields[key] != value:
            raise ValueError(f"This record has {key} twice. Keep one.")
        fields[key] = value
    return fields
