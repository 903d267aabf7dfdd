"""Reads all prompts and problems: files become records, and records become examples."""

from collections.abc import Iterable
from typing import Any, NamedTuple


class Record(NamedTuple):
    """Pairs a value from a user's file with the location that an error about it should name."""

    where: str
    value: Any


def unique_keys(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Makes a dict, but refuses to let one value of a key replace another."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields and fields[key] != value:
            raise ValueError(f"This record has {key} twice. Keep one.")
        fields[key] = value
    return fields
