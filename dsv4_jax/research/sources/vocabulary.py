"""Tokenises text once, with one side's tokenizer, so that every side gets the same ids."""

import codecs
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

from dsv4_jax.checkpoint.hub import find_tokenizer
from dsv4_jax.config.checks import error_context
from dsv4_jax.research.records.chats import Chat
from dsv4_jax.research.sources.source import Source, concurrently, connection_errors
from dsv4_jax.text.formats import ChatEncoder
from dsv4_jax.text.tokenizer import Tokenizer


class Vocabulary:
    """Tokenises with a tokenizer on this host if there is one, and otherwise with a server's."""

    def __init__(self, local: Tokenizer | None, sources: Sequence[Source] = ()) -> None:
        self.local = local
        self._remote = next((source for source in sources if source.server), None)
        self._chat_encoder = next(filter(None, (source.chat_encoder for source in sources)), None)
        self._specials: dict[str, list[int]] = {}
        self._spellings: dict[int, str] | None = {}  # the server's; None once it has refused

    @classmethod
    def of(cls, sources: Sequence[Source], tokenizer: Any = None) -> Self:
        """Uses `tokenizer`, an object or a name, or else the first that a source has."""
        if tokenizer is None:
            tokenizers = (source.tokenizer() for source in sources)
            return cls(next(filter(None, tokenizers), None), sources)
        if isinstance(tokenizer, Tokenizer):
            return cls(tokenizer, sources)
        # Looked up by itself, a model's name would give the default branch and not its revision.
        name = str(tokenizer)
        pinned = (source.tokenizer() for source in sources if _is_pinned(source, name))
        return cls(next(pinned, None) or find_tokenizer(name, None), sources)

    def encode(self, text: str, opens: bool = True) -> list[int]:
        """Tokenises `text`. With `opens`, a local tokenizer adds any BOS or space of its own."""
        if self.local:
            return self.local.encode(text) if opens else self.local.encode_continuation(text)
        if not self._remote:
            raise ValueError(
                "Text needs a tokenizer, and no source has one. Name one, or give ids."
            )
        with error_context("Name a tokenizer, or give ids"), connection_errors(self._remote.name):
            return self._remote.server.tokenize(text)

    def special(self, spelling: str) -> list[int]:
        """Returns a list of the one token that is spelt so, or an empty list if there is none."""
        if spelling not in self._specials:
            tokens = self.encode(spelling, opens=False)
            self._specials[spelling] = tokens if len(tokens) == 1 else []
        return self._specials[spelling]

    def render_chat(self, chat: Chat) -> list[int]:
        return self._chats.encode(*chat)[1]

    def pieces(self, tokens: Sequence[int]) -> tuple[str, ...] | None:
        """Returns each token's text, if known. A split character goes to its last token."""
        if self.local:
            decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
            return tuple(decoder.decode(self.local.token_bytes(token)) for token in tokens)
        if not (remote := self._remote) or self._spellings is None:
            return None
        new = list(set(tokens) - self._spellings.keys())
        try:
            with connection_errors(remote.name):
                texts = concurrently(remote.server.detokenize, [[token] for token in new])
        except (ConnectionError, ValueError):  # ids can be compared without their text
            self._spellings = None
            return None
        self._spellings |= zip(new, texts, strict=True)
        return tuple(self._spellings[token] for token in tokens)

    @cached_property
    def _chats(self) -> ChatEncoder:
        if not self.local:
            raise ValueError("A chat is rendered here, which needs a tokenizer. Name one.")
        from dsv4_jax.families.registry import guess_format  # imports JAX

        return (self._chat_encoder or guess_format(self.local).encoder)(self.local)


def _is_pinned(source: Source, model: str) -> bool:
    """Says whether the source's tokenizer is that of a named revision of `model`."""
    named = source.settings
    return bool(named and named.model == model and named.revision and not named.tokenizer)
