"""Writes JSON in pieces, so that no call holds the GIL for long and no part is copied."""

import itertools
import secrets
from collections.abc import Iterable
from typing import Any

import pydantic_core

from dsv4_jax.text.workers import check_cancelled

Pieces = list[bytes]  # which, joined, are the text

ITEMS_A_PIECE, CHARACTERS_A_PIECE = 128, 1 << 16
_GAP = secrets.token_hex(16)  # stands where an `Array` or a `Text` will go


class Array:
    """Holds a JSON array that is already serialised. Many replies can share it at no cost."""

    def __init__(self, items: Iterable[Any] = ()) -> None:
        self.pieces: Pieces = []  # without the brackets
        remaining = iter(items)
        while batch := list(itertools.islice(remaining, ITEMS_A_PIECE)):
            check_cancelled()
            pieces = encode(batch)
            pieces[0] = (b"," if self.pieces else b"") + pieces[0].removeprefix(b"[")
            pieces[-1] = pieces[-1].removesuffix(b"]")
            self.pieces += pieces

    @classmethod
    def joining(cls, arrays: Iterable["Array"]) -> "Array":
        joined = cls()
        for array in arrays:
            if joined.pieces and array.pieces:
                joined.pieces.append(b",")
            joined.pieces += array.pieces
        return joined


class Text:
    """Holds a JSON string that is already serialised."""

    def __init__(self, text: str = "") -> None:
        starts = range(0, len(text), CHARACTERS_A_PIECE)
        slices = (text[start : start + CHARACTERS_A_PIECE] for start in starts)
        self.pieces: Pieces = [pydantic_core.to_json(each)[1:-1] for each in slices]  # no quotes

    def followed_by(self, text: str) -> "Text":
        joined = Text(text)
        joined.pieces[:0] = self.pieces
        return joined


def encode(value: Any) -> Pieces:
    """Writes a JSON value, which may hold `Array`s and `Text`s."""
    parts: list[Array | Text] = []

    def leave_gap(part: Array | Text) -> str:
        parts.append(part)
        return _GAP

    first, *rest = pydantic_core.to_json(value, fallback=leave_gap).split(f'"{_GAP}"'.encode())
    pieces = [first]
    for part, after in zip(parts, rest, strict=True):
        opening, closing = (b"[", b"]") if isinstance(part, Array) else (b'"', b'"')
        pieces[-1] += opening
        pieces += part.pieces
        pieces.append(closing + after)
    return pieces
