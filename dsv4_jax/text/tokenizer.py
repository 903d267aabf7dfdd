"""Loads a `tokenizer.json` that is byte-level, or in SentencePiece's style."""

import json
import re
import secrets
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from dsv4_jax.config.checks import error_context
from dsv4_jax.text import tokenizer_files as files

START_OF_THOUGHT, END_OF_THOUGHT, TOOL_MARK = "<think>", "</think>", "｜DSML｜"

# Byte-level vocabularies spell a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(0x100 + index): byte for index, byte in enumerate(_OTHERS)}
# SentencePiece falls back on these for a character that has no token.
_FALLBACK_BYTES = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}
_WORDS = re.compile(r"[\w\s▁]+")


class Tokenizer:
    """Encodes with `tokenizers`, and decodes through bytes, which is what makes streaming exact."""

    def __init__(self, path: Path) -> None:
        self.path, self.settings = path, files.read_settings(path.parent)
        # The library raises nothing narrower than Exception.
        with error_context(f"{path} is not a readable tokenizer", Exception):
            description = self._description()
            self._tokenizer = _build(description)
            self._is_byte_level = files.is_byte_level(description)
            self._adds_space = files.adds_space(description)
            if not (self._is_byte_level or files.is_sentencepiece(description)):
                raise ValueError("it is neither byte-level nor in SentencePiece's style")
        self._added = {token["id"]: token for token in description["added_tokens"]}
        self._secret = secrets.token_hex(8)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Returns the ids of `text`, in which a special token's spelling becomes that token.

        The tokenizer's file says which special tokens are added: a BOS for Llama, and none for
        DeepSeek-V4 or Qwen.
        """
        return _encode(self._tokenizer, text, add_special_tokens)

    def encode_continuation(self, text: str) -> list[int]:
        """Returns the ids of text that follows other text, and so gains no token and no space."""
        return _encode(self._continuing, text)

    def encode_parts(self, parts: Iterable[str | int]) -> list[int]:
        """Returns the ids of texts and markers in a row. No marker is formed from the texts."""
        spelt = (part if isinstance(part, str) else self._secret_name(part) for part in parts)
        return _encode(self._with_secret_markers, "".join(spelt))

    def token_id(self, spelling: str) -> int | None:
        return self._tokenizer.token_to_id(spelling)

    def is_special(self, spelling: str) -> bool:
        """Says whether `skip_special_tokens` leaves out the token that is spelt so."""
        return spelling in self.markers and self._added[self.markers[spelling]]["special"]

    def awaited_end_of_thought(self, prompt: Sequence[int]) -> int | None:
        """Returns the id of `</think>` if `prompt` ends inside reasoning, and otherwise None."""
        start, end = map(self.token_id, (START_OF_THOUGHT, END_OF_THOUGHT))
        last = next((token for token in reversed(prompt) if token in (start, end)), end)
        return None if last == end else end

    @cached_property
    def markers(self) -> dict[str, int]:
        """Returns the ids of BOS, EOS and the chat's control tokens, by their spellings.

        They are the added tokens, except for ordinary words and spaces.
        """
        return {
            token["content"]: number
            for number, token in self._added.items()
            if token["special"] or not _WORDS.fullmatch(token["content"])
        }

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        """Returns the spellings that tokenizer_config.json gives for `bos_token` and the like."""
        named = {}
        for name, token in self.settings.items():
            match token:
                case str(spelling) | {"content": str(spelling)} if name.endswith("_token"):
                    named[name] = spelling
        return named

    @cached_property
    def second_spellings(self) -> set[int]:
        """Returns the fallback bytes that spell the same as an ordinary token."""
        pieces = {f"<0x{byte:02X}>": chr(byte) for byte in range(128)}
        pieces["<0x20>"] = files.SPACE_MARK
        pairs = () if self._is_byte_level else (map(self.token_id, it) for it in pieces.items())
        return {byte for byte, ordinary in pairs if byte is not None and ordinary is not None}

    @cached_property
    def longest_token(self) -> int:
        """Returns an upper bound on the number of characters that one token stands for."""
        return max(map(len, self._tokenizer.get_vocab()))

    def spellings(self) -> list[tuple[int, bytes]]:
        """Returns the id and bytes of every token, added tokens included."""
        tokens = {*self._tokenizer.get_vocab().values(), *self._added}
        return [(token, self.token_bytes(token)) for token in tokens]

    def decode(self, tokens: Iterable[int], skip_special_tokens: bool = False) -> str:
        """Returns the text of a whole sequence, without the space that SentencePiece puts first."""
        pieces = (self.token_bytes(token, skip_special_tokens) for token in tokens)
        text = b"".join(pieces).decode(errors="replace")
        return text.removeprefix(" ") if self._adds_space and not self._is_byte_level else text

    def token_text(self, token: int) -> str:
        """Returns the text of one token as it stands among others, with any leading space."""
        return self.token_bytes(token).decode(errors="replace")

    def token_bytes(self, token: int, skip_special_tokens: bool = False) -> bytes:
        """Returns a token's bytes, or none for an id that the model has but the tokenizer lacks."""
        if added := self._added.get(token):
            piece = "" if added["special"] and skip_special_tokens else added["content"]
            if self._is_byte_level or piece in self.markers:
                return piece.encode()
        else:
            piece = self._tokenizer.id_to_token(token) or ""
        if not self._is_byte_level:
            return _FALLBACK_BYTES.get(piece) or piece.replace(files.SPACE_MARK, " ").encode()
        try:
            return bytes(_BYTE_OF[letter] for letter in piece)
        except KeyError:  # a word that was put into the vocabulary by hand
            return piece.encode()

    def _description(self) -> files.Description:
        """Reads the file again, since its content is too large to keep."""
        return files.read_description(self.path, self.settings)

    def _secret_name(self, marker: int) -> str:
        return f"<{self._secret}:{marker}>"

    @cached_property
    def _with_secret_markers(self) -> Any:
        """Returns a copy in which the markers have names that no text holds."""
        names = {spelling: self._secret_name(token) for spelling, token in self.markers.items()}
        return _build(files.renamed(self._description(), names))

    @cached_property
    def _continuing(self) -> Any:
        if not self._adds_space:
            return self._tokenizer
        return _build(files.without_added_space(self._description()))


def _build(description: files.Description) -> Any:
    loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(description))
    return loaded.compile() if hasattr(loaded, "compile") else loaded  # tokenizers 1.0 and later


def _encode(tokenizer: Any, text: str, add_special_tokens: bool = False) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"The prompt is not valid Unicode: {error}") from error
    return tokenizer.encode(text, add_special_tokens=add_special_tokens).ids
