"""Reads typed values from a config's JSON, with errors that name the file, key and value."""

import json
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any


class ConfigError(ValueError):
    """Reports a config that describes no model that can be run."""


class Fields:
    """Wraps a JSON object, and remembers which keys were read. A null counts as absent."""

    def __init__(self, values: Mapping[str, Any], source: str, path: str = "") -> None:
        self.values, self._source, self._path = values, source, path
        self.read: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def error(self, key: str, expected: str) -> ConfigError:
        found = json.dumps(self.values[key], default=repr) if key in self else "missing"
        found = found if len(found) <= 200 else found[:200] + "..."
        return ConfigError(f'{self._source}: "{self._path}{key}" is {found}; expected {expected}.')

    def get(self, key: str, expected: str, valid: Callable[[Any], Any], default: Any = None) -> Any:
        """Returns the value of `key`, which must be `valid`. Without a default, it is required."""
        self.read.add(key)
        value = self.values[key] if key in self else default
        if value is None or not valid(value):
            raise self.error(key, expected)
        return value

    def integer(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        expected = f"an integer of at least {least}"
        return int(self.get(key, expected, lambda x: is_whole(x) and x >= least, default))

    def number(self, key: str, default: float | None = None) -> float:
        return float(self.get(key, "a positive number", lambda x: _is_real(x) and x > 0, default))

    def choice(self, key: str, options: Collection[Any], default: Any = None) -> Any:
        return self.get(key, _either(options), lambda x: x in list(options), default)

    def only(self, key: str, value: Any) -> None:
        """Refuses a setting other than the one that is implemented."""
        self.choice(key, [value], value)

    def absent(self, key: str) -> None:
        """Refuses any setting of an option that is not implemented."""
        self.read.add(key)
        if key in self:
            raise self.error(key, "null, since it is not implemented")

    def each_layer(self, key: str, options: Collection[Any], layers: int) -> list[Any]:
        """Returns a list's first `layers` items. The list may go on to describe draft blocks."""

        def valid(x: Any) -> bool:
            long_enough = isinstance(x, list | tuple) and len(x) >= layers
            return long_enough and all(entry in list(options) for entry in x)

        expected = f"a list with {_either(options)} for each of the {layers} layers"
        return list(self.get(key, expected, valid)[:layers])

    def flag(self, key: str, default: bool) -> bool:
        return bool(self.get(key, "true or false", lambda x: isinstance(x, bool), default))

    def integers(self, key: str, default: list[int] | None = None) -> list[int]:
        def valid(x: Any) -> bool:
            return isinstance(x, list | tuple) and all(is_whole(item) and item >= 0 for item in x)

        return list(map(int, self.get(key, "a list of whole numbers", valid, default)))

    def section(self, key: str) -> "Fields":
        """Returns a nested object, or an empty one if it is absent."""
        values = self.get(key, "an object", lambda x: isinstance(x, Mapping), {})
        return Fields(values, self._source, f"{self._path}{key}.")


def is_whole(x: Any) -> bool:
    return _is_real(x) and x == int(x)


def _is_real(x: Any) -> bool:
    return isinstance(x, int | float) and not isinstance(x, bool) and math.isfinite(x)


def _either(options: Collection[Any]) -> str:
    return " or ".join(json.dumps(option) for option in options)
