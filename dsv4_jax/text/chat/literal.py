"""Stops the text of a message from being tokenised as the prompt's control tokens."""

import itertools
import re
import secrets
from collections.abc import Collection, Iterable
from typing import Any

from dsv4_jax.text.tokenizer import Tokenizer
from dsv4_jax.text.workers import check_cancelled

# Put inside a marker's spelling while a prompt is written, and taken out at the end.
SEAM = secrets.token_hex(8)


class Quoter:
    """Marks text so that `PromptTokenizer.encode` forms none of `spellings` from it."""

    def __init__(self, spellings: Collection[str]) -> None:
        self._starts = re.compile(f"(?={_any_of(spellings)})(.)", re.DOTALL)
        self._beginnings = {word[:end] for word in spellings for end in range(1, len(word))}
        self._longest = max(map(len, spellings), default=0)

    def __call__(self, value: Any) -> Any:
        """Marks a string, or every string in a JSON value."""
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self(item) for item in value]
        if not isinstance(value, str):
            return value
        check_cancelled()
        # The next message could finish a spelling that this one begins.
        body = value.rstrip()
        begins = any(body[-count:] in self._beginnings for count in range(1, self._longest))
        return self._starts.sub(rf"\g<1>{SEAM}", body) + SEAM * begins + value[len(body) :]


class PromptTokenizer:
    """Tokenises a prompt in which a `Quoter` has marked the messages."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._markers = re.compile(f"({_any_of(tokenizer.markers)})")

    def encode(self, marked: str) -> list[int]:
        if SEAM not in marked:
            return self._tokenizer.encode(marked, add_special_tokens=False)
        markers, pieces = self._tokenizer.markers, enumerate(self._markers.split(marked))
        parts = (markers[piece] if index % 2 else unmarked(piece) for index, piece in pieces)
        return self._tokenizer.encode_parts(parts)


def unmarked(text: str) -> str:
    """Removes the marks that a `Quoter` has put in `text`."""
    return text.replace(SEAM, "")


def inside(result: str, wrappers: Collection[str]) -> str:
    r"""Respells `</wrapper>` as `<\/wrapper>`, so that a tool's result cannot close its wrapper."""
    if not wrappers:
        return result
    closing = rf"<(?=/(?:{'|'.join(map(re.escape, wrappers))})\s*>)"
    return re.sub(closing, r"<\\", result, flags=re.IGNORECASE)


def _any_of(words: Iterable[str]) -> str:
    """Writes a regex as a trie, because `re` would try a thousand spellings one by one."""
    ordered = sorted(words)
    branches = [
        re.escape(first) + _any_of(word[1:] for word in group)
        for first, group in itertools.groupby(filter(None, ordered), lambda word: word[0])
    ]
    branches += [""] * ("" in ordered)  # last, so that the longest spelling wins
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches or ['(?!)'])})"
