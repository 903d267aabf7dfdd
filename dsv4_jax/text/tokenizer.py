"""Loads a byte-level `tokenizer.json`, the kind that the DeepSeek and GLM releases have."""

import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from dsv4_jax.config.checks import error_context
from dsv4_jax.config.text_files import decode_text

FILE_NAME = "tokenizer.json"
TEMPLATE_FILE, SETTINGS_FILE = "chat_template.jinja", "tokenizer_config.json"  # beside it
START_OF_THOUGHT, END_OF_THOUGHT, TOOL_MARK = "<think>", "</think>", "｜DSML｜"

# Byte-level vocabularies spell a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(0x100 + index): byte for index, byte in enumerate(_OTHERS)}


class Tokenizer:
    """Encodes with `tokenizers`, and decodes through bytes, which is what makes streaming exact."""

    def __init__(self, path: Path, *, added_tokens: bool = True) -> None:
        self.path = path
        # The library raises nothing narrower than Exception.
        with error_context(f"{path} is not a readable tokenizer", Exception):
            description = decode_text(path.read_bytes(), path)
            if not added_tokens:
                description = json.dumps(json.loads(description) | {"added_tokens": []})
            loaded: Any = tokenizers.Tokenizer.from_str(description)
        if not isinstance(loaded.decoder, tokenizers.decoders.ByteLevel):
            raise ValueError(f"{path} is not a byte-level tokenizer; no other kind is supported.")
        if hasattr(loaded, "compile"):  # tokenizers 1.0 and later
            self._tokenizer = loaded.compile()
            self._added = self._tokenizer.added_tokens
        else:
            self._tokenizer, self._added = loaded, loaded.get_added_tokens_decoder()

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Returns the ids of `text`, in which a special token's spelling becomes that token.

        DeepSeek's tokenizer files add no BOS.
        """
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"The prompt is not valid Unicode: {error}") from error
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    @cached_property
    def plain(self) -> "Tokenizer":
        """Returns a copy of this tokenizer that treats added tokens' spellings as ordinary text."""
        return Tokenizer(self.path, added_tokens=False)

    def token_id(self, spelling: str) -> int | None:
        return self._tokenizer.token_to_id(spelling)

    def awaited_end_of_thought(self, prompt: Sequence[int]) -> int | None:
        """Returns the id of `</think>` if `prompt` ends inside reasoning, and otherwise None."""
        start, end = map(self.token_id, (START_OF_THOUGHT, END_OF_THOUGHT))
        last = next((token for token in reversed(prompt) if token in (start, end)), end)
        return None if last == end else end

    @property
    def added_ids(self) -> list[int]:
        """Returns the ids of BOS, EOS and the chat's markers, which no merge of bytes gives."""
        return list(self._added)

    @cached_property
    def longest_token(self) -> int:
        """Returns an upper bound on the number of characters that one token stands for."""
        return max(map(len, self._tokenizer.get_vocab()))

    def spellings(self) -> list[tuple[int, bytes]]:
        """Returns the id and bytes of every token, added tokens included."""
        tokens = {*self._tokenizer.get_vocab().values(), *self._added}
        return [(token, self.token_bytes(token)) for token in tokens]

    def decode(self, tokens: Iterable[int], skip_special_tokens: bool = False) -> str:
        pieces = (self.token_bytes(token, skip_special_tokens) for token in tokens)
        return b"".join(pieces).decode(errors="replace")

    def token_bytes(self, token: int, skip_special_tokens: bool = False) -> bytes:
        """Returns a token's bytes, or none for an id that the model has but the tokenizer lacks."""
        if (added := self._added.get(token)) is not None:
            return b"" if added.special and skip_special_tokens else added.content.encode()
        return bytes(_BYTE_OF[letter] for letter in self._tokenizer.id_to_token(token) or "")
