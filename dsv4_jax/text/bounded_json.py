"""Parses a caller's JSON in bounded memory, and without keeping other threads waiting.

A parser that is written in C or Rust holds the GIL until it returns, and three bytes of
JSON can become eighty of objects. So values are counted first, a slice of the text at a time.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from dsv4_jax.text.workers import check_cancelled

NESTING = 100
VALUES = 1 << 20  # the most values of all kinds in one budget
CONTAINERS = 1 << 18  # arrays and objects
WORDS = 1 << 19  # strings, keys, true, false and null
SLICE = 1 << 16  # characters


class TooLarge(ValueError):
    """Is raised for a text that exceeds a limit, even though it may be valid JSON."""


@dataclass
class Budget:
    """Counts values against the limits. Several texts of one request can share it."""

    most_values: int = VALUES
    values: int = 0
    containers: int = 0
    words: int = 0

    def spend(self, name: str, text: str) -> None:
        """Counts the values in `text`, and raises TooLarge as soon as they are too many."""
        in_string, escape = False, ""  # carried over from the previous slice
        for start in range(0, len(text), SLICE):
            check_cancelled()
            piece = (escape + text[start : start + SLICE]).replace("\\\\", "").replace('\\"', "")
            escape = "\\" if piece.endswith("\\") else ""
            runs = piece.split('"')
            outside = "".join(runs[in_string::2])
            self.words += (len(runs) - 1 + in_string) // 2  # the strings that end here
            # Each of true, false and null has exactly one of these letters.
            self.words += outside.count("u") + outside.count("f")
            self.containers += outside.count("[") + outside.count("{")
            self.values += outside.count(",")
            in_string ^= len(runs) % 2 == 0
            for kind, count, limit in (
                ("values", self.values, self.most_values),
                ("arrays and objects", self.containers, CONTAINERS),
                ("strings, booleans and nulls", self.words, WORDS),
            ):
                if count > limit:
                    raise TooLarge(f"{name} has more than {limit} {kind}, which is the limit.")


def parse(name: str, text: str, budget: Budget | None = None) -> Any:
    """Returns the JSON value of `text`, or raises a ValueError that refers to it as `name`.

    The error is `TooLarge` if the text exceeds a limit, such as what is left of `budget`.
    """
    (budget or Budget()).spend(name, text)
    try:
        value = json.loads(text, parse_int=_integer, parse_float=_real, parse_constant=_constant)
        for level in _levels(name, value):
            for item in level:
                if type(item) is str and not item.isascii():
                    item.encode()  # which fails for half of a surrogate pair
    except RecursionError:
        raise _too_deep(name) from None
    except TooLarge:
        raise
    except ValueError as error:
        raise ValueError(f"{name} is not valid JSON: {error}.") from None
    return value


# Unlike `int` and `float` themselves, a Python function lets other threads run.
def _integer(digits: str) -> int:
    return int(digits)


def _real(digits: str) -> float:
    return float(digits)


def _constant(word: str) -> NoReturn:
    raise ValueError(f"{word} is not a number")


def _levels(name: str, value: Any) -> Iterator[list[Any]]:
    """Yields the keys and values at each depth, apart from numbers."""
    level = [value]
    for _ in range(NESTING + 1):
        check_cancelled()
        yield level
        if {dict, list}.isdisjoint(map(type, level)):  # the largest level is often the last
            return
        containers = [item for item in level if type(item) in (dict, list)]
        level = [child for item in containers for child in item if type(child) is not int]
        level += [child for item in containers if type(item) is dict for child in item.values()]
    raise _too_deep(name)


def _too_deep(name: str) -> TooLarge:
    return TooLarge(f"{name} is nested more than {NESTING} levels deep.")
