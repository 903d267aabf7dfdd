"""Structured output: `llguidance` says, after each token, which may come next."""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.sampling.masks import mask_words
from dsv4_jax.sampling.params import StructuredOutputsParams
from dsv4_jax.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Where any whitespace is allowed, a model that is at a loss writes nothing else.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


@dataclass
class Guide:
    """One choice's way through a grammar."""

    matcher: "LLMatcher"
    mask: np.ndarray  # uint32: a bit for each token that may come next. It is never written to
    end_of_thought: int | None  # the token after which the grammar starts, until that has come

    def copy(self) -> "Guide":
        return replace(self, matcher=self.matcher.deep_copy())

    def advance(self, token: int) -> str:
        """Returns why the grammar cannot be followed further, as when it has grown too complex."""
        if self.end_of_thought is None:
            self.matcher.consume_token(token)
        elif token == self.end_of_thought:
            self.end_of_thought = None
        else:
            return ""
        self.mask = _next_mask(self.matcher, len(self.mask))
        return self.matcher.get_error()


def start_guide(
    structure: StructuredOutputsParams,
    prompt: Sequence[int],
    tokenizer: Tokenizer | None,
    config: ModelConfig,
) -> Guide:
    """Raises ValueError for a grammar that is not valid, or that cannot be enforced in full."""
    from llguidance import LLMatcher, LLParserLimits

    if not tokenizer or not config.eos_token_ids:
        raise ValueError("structured_outputs needs a tokenizer, and a model with an EOS token.")
    kind, value = structure.constraint
    try:
        vocabulary = _vocabulary(tokenizer, config.vocab_size, config.eos_token_ids)
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(vocabulary, _grammar(kind, value), log_level=0, limits=limits)
        mask = _next_mask(matcher, mask_words(config.vocab_size))
        if fault := matcher.get_error() or " ".join(matcher.get_grammar_warnings()):
            raise ValueError(fault)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"structured_outputs.{kind} cannot be used: {error}") from error

    awaited = tokenizer.awaited_end_of_thought(prompt) if structure.after_reasoning else None
    if awaited is not None:  # a thought is free, but cannot be all that is said
        allowed = np.ones(8 * mask.nbytes, bool)
        allowed[list(config.eos_token_ids)] = False
        mask = np.packbits(allowed, bitorder="little").view(np.uint32)
    return Guide(matcher, mask, awaited)


def _next_mask(matcher: "LLMatcher", words: int) -> np.ndarray:
    return np.frombuffer(matcher.compute_bitmask(), np.uint32, words)  # it may have a spare one


class _Spellings:
    """A tokenizer as `llguidance` wraps it. A grammar gets an added token only by naming it."""

    def __init__(self, tokenizer: Tokenizer, size: int, eos_id: int) -> None:
        self.tokens = [tokenizer.token_bytes(token) for token in range(size)]
        self.special_token_ids = [token for token in tokenizer.added_ids if token < size]
        self.eos_token_id, self.bos_token_id = eos_id, None
        self._tokenizer = tokenizer
        self._plain = set(range(size)).difference(self.special_token_ids)
        self._by_byte = {
            it[0]: token for token in self._plain if len(it := self.tokens[token]) == 1
        }

    def __call__(self, text: bytes) -> list[int]:
        """Of text that a grammar forces, in which an added token's spelling is only text."""
        tokens: list[int] = []
        for token in self._tokenizer.encode(text.decode(), add_special_tokens=False):
            bytewise = (self._by_byte[byte] for byte in self._tokenizer.token_bytes(token))
            tokens += [token] if token in self._plain else bytewise
        return tokens


@functools.lru_cache(maxsize=4)
def _vocabulary(tokenizer: Tokenizer, size: int, eos_ids: tuple[int, ...]) -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    wrapped = TokenizerWrapper(_Spellings(tokenizer, size, eos_ids[0]))
    return LLTokenizer(wrapped, eos_token=list(eos_ids))


def _grammar(kind: str, value: Any) -> str:
    from llguidance import LLMatcher, grammar_from

    if kind in ("json", "json_object"):
        schema = value if kind == "json" else {"type": "object"}
        return LLMatcher.grammar_from_json_schema(schema, defaults=JSON_LAYOUT)
    if kind == "choice":
        return LLMatcher.grammar_from_lark(f"start: TEXT\nTEXT: {' | '.join(map(literal, value))}")
    return grammar_from("regex" if kind == "regex" else "grammar", value)


def literal(text: str) -> str:
    """`text` as Lark spells it."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
