"""Enforces structured output with `llguidance`, which says which tokens may come next."""

import contextlib
import functools
import json
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from dsv4_jax.config.checks import error_context
from dsv4_jax.sampling.masks import MASK_BITS, free_mask, mask_words, without
from dsv4_jax.sampling.params import StructuredOutputsParams
from dsv4_jax.text import grammar_trial
from dsv4_jax.text.tokenizer import END_OF_THOUGHT, START_OF_THOUGHT, Tokenizer
from dsv4_jax.text.workers import check_cancelled, start_child

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

    from dsv4_jax.config.layers import ModelConfig  # imports JAX, which a client need not

# Whitespace is fixed, because a model that is stuck would write it without end.
JSON_WHITESPACE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
COMPILE_SECONDS = 5  # of processor time
COMPILE_BYTES = 512 << 20
POLL_SECONDS = 0.02  # between two checks that a grammar on trial is still wanted
REMEMBERED_CHARACTERS = 1 << 18  # a longer grammar's trial is not cached, as that would pin it


@dataclass(frozen=True, eq=False)
class Grammar:
    """Holds a compiled grammar in its start state. Choices share it, and none changes it."""

    matcher: "LLMatcher"
    vocabulary: "LLTokenizer"
    mask: np.ndarray
    tokenizer: Tokenizer
    thinking_mask: np.ndarray | None  # used during reasoning, if the grammar starts only after it
    start_of_thought: int | None  # the token, if the output may begin with reasoning of its own

    def start(self, prompt: Sequence[int]) -> "Guide":
        """Returns the guide for a new choice, which first lets any reasoning that is open end."""
        if self.thinking_mask is not None:
            awaited = self.tokenizer.awaited_end_of_thought(prompt)
            if awaited is not None:
                return Guide(self, self.thinking_mask, awaited)
        if (start := self.start_of_thought) is not None:
            only_start = ~without(free_mask(len(self.mask) * MASK_BITS), [start])
            return Guide(self, self.mask | only_start, None)
        return Guide(self, self.mask, None)


@dataclass
class Guide:
    """Tracks one choice's position in a grammar, and the tokens that may come next."""

    grammar: Grammar
    mask: np.ndarray  # uint32: a bit for each token that may come next. It is never written to
    end_of_thought: int | None  # the token after which the grammar starts, until that has come
    matcher: "LLMatcher | None" = None  # a copy of the grammar's, from its first token on

    def copy(self) -> "Guide":
        return replace(self, matcher=self.matcher and self.matcher.deep_copy())

    def advance(self, token: int) -> str:
        """Consumes `token` and updates `mask`.

        Returns "", or why the grammar cannot be followed further, as when it has grown too complex.
        """
        if self.end_of_thought is not None:
            if token == self.end_of_thought:
                self.mask, self.end_of_thought = self.grammar.mask, None
            return ""
        grammar = self.grammar
        if token == grammar.start_of_thought and self.matcher is None:
            assert grammar.thinking_mask is not None
            self.mask = grammar.thinking_mask
            self.end_of_thought = grammar.tokenizer.token_id(END_OF_THOUGHT)
            return ""
        self.matcher = self.matcher or self.grammar.matcher.deep_copy()
        _consumer.consume(self.matcher, token, self.grammar.vocabulary)
        self.mask = _next_mask(self.matcher, len(self.mask))
        return self.matcher.get_error()


class _Consumer(threading.local):
    """Feeds a token to a matcher while other threads run.

    That can take a third of a slow grammar's time, and `LLMatcher.consume_token` holds the
    GIL throughout. An executor releases it, but only if it is given two matchers.
    """

    executor: "LLExecutor | None" = None

    def consume(self, matcher: "LLMatcher", token: int, vocabulary: "LLTokenizer") -> None:
        from llguidance import LLExecutor, LLMatcher

        self.executor = self.executor or LLExecutor(num_threads=1)
        invalid = LLMatcher(vocabulary, "{", log_level=0)  # it refuses the token at once
        self.executor.consume_token_par([(matcher, token), (invalid, token)])


_consumer = _Consumer()
_in_use: weakref.WeakValueDictionary[Any, Grammar] = weakref.WeakValueDictionary()


def compile_grammar(
    structure: StructuredOutputsParams, tokenizer: Tokenizer | None, config: "ModelConfig"
) -> Grammar:
    """Compiles a constraint, or reuses its grammar if some request still follows that.

    Raises ValueError for a grammar that is not valid, too costly, or not enforceable in full.
    """
    if not tokenizer or not config.eos_token_ids:
        raise ValueError("structured_outputs needs a tokenizer, and a model with an EOS token.")
    kind, value = structure.constraint
    unusable = f"structured_outputs.{kind} cannot be used"
    with error_context(unusable, TypeError, ValueError, RecursionError):
        model = tokenizer, config.vocab_size, config.eos_token_ids
        reasoning = structure.after_reasoning, structure.may_start_reasoning
        key = (*_source(kind, value), *reasoning, *model)
        grammar = _in_use[key] = _in_use.get(key) or _compile(*key)
    return grammar


def _source(kind: str, value: Any) -> tuple[str, str]:
    """Returns a constraint as text of the kind "json", "regex" or "grammar"."""
    if kind == "json_object":
        return "json", '{"type": "object"}'
    if kind == "choice":
        return "grammar", f"start: TEXT\nTEXT: {literal(*value)}"
    return kind, value if isinstance(value, str) else json.dumps(value)


def _compile(
    kind: str,
    source: str,
    after_reasoning: bool,
    may_start_reasoning: bool,
    tokenizer: Tokenizer,
    size: int,
    eos_ids: tuple[int, ...],
) -> Grammar:
    from llguidance import LLMatcher, LLParserLimits

    trial = _cached_trial if len(source) <= REMEMBERED_CHARACTERS else _pass_trial
    text, vocabulary = trial(kind, source), _vocabulary(tokenizer, size, eos_ids)
    check_cancelled()
    matcher = LLMatcher(vocabulary, text, log_level=0, limits=LLParserLimits(verbose_errors=False))
    mask = _next_mask(matcher, mask_words(size))
    if fault := matcher.get_error() or " ".join(matcher.get_grammar_warnings()):
        raise ValueError(fault)
    # Reasoning is unconstrained, except that the reply may not end inside it.
    thinking_mask = without(free_mask(size), eos_ids) if after_reasoning else None
    start, end = map(tokenizer.token_id, (START_OF_THOUGHT, END_OF_THOUGHT))
    starts = after_reasoning and may_start_reasoning and end is not None
    return Grammar(matcher, vocabulary, mask, tokenizer, thinking_mask, start if starts else None)


def _pass_trial(kind: str, source: str) -> str:
    """Returns the grammar for `LLMatcher`, once a child process has compiled it within bounds."""
    args = str(COMPILE_SECONDS), str(COMPILE_BYTES), kind, json.dumps(JSON_WHITESPACE)
    with tempfile.TemporaryFile() as source_file:  # a pipe could not be fed across timeouts
        source_file.write(source.encode())
        source_file.seek(0)
        script, output = grammar_trial.__file__, None
        with start_child(script, *args, stdin=source_file, stderr=subprocess.PIPE) as child:
            try:
                while output is None:
                    check_cancelled()
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        output, errors = child.communicate(timeout=POLL_SECONDS)
            finally:
                child.kill()
    if child.returncode == grammar_trial.REFUSED:
        raise ValueError(output.decode())
    if child.returncode < 0:
        raise ValueError(
            f"It is too complex to compile in {COMPILE_SECONDS} s and {COMPILE_BYTES >> 20} MiB."
        )
    if child.returncode:
        raise RuntimeError(f"The process that compiles grammars failed: {errors!r}")
    return output.decode()


_cached_trial = functools.lru_cache(maxsize=16)(_pass_trial)  # agents send the same tools each time


def _next_mask(matcher: "LLMatcher", words: int) -> np.ndarray:
    return np.frombuffer(matcher.compute_bitmask(), np.uint32, words)  # drops any spare word


class _Spellings:
    """Adapts a tokenizer for `llguidance`. A grammar gets a marker only by naming it."""

    def __init__(self, tokenizer: Tokenizer, size: int, eos_id: int) -> None:
        self.tokens = [tokenizer.token_bytes(token) for token in range(size)]
        self.special_token_ids = [token for token in tokenizer.markers.values() if token < size]
        self.eos_token_id, self.bos_token_id = eos_id, None
        self._tokenizer = tokenizer
        self._plain = set(range(size)).difference(self.special_token_ids)
        self._by_byte = {
            spelling[0]: token for token in self._plain if len(spelling := self.tokens[token]) == 1
        }

    def __call__(self, text: bytes) -> list[int]:
        """Tokenises text that a grammar forces, treating a marker's spelling as text."""
        tokens: list[int] = []
        for token in self._tokenizer.encode_continuation(text.decode()):
            bytewise = (self._by_byte[byte] for byte in self._tokenizer.token_bytes(token))
            tokens += [token] if token in self._plain else bytewise
        return tokens


@functools.lru_cache(maxsize=4)
def _vocabulary(tokenizer: Tokenizer, size: int, eos_ids: tuple[int, ...]) -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    wrapped = TokenizerWrapper(_Spellings(tokenizer, size, eos_ids[0]))
    return LLTokenizer(wrapped, eos_token=list(eos_ids))


def literal(*texts: str) -> str:
    """Returns the Lark expression that matches any one of `texts`."""
    alternatives = json.dumps(texts, ensure_ascii=False, separators=(" | ", ":"))[1:-1]
    return alternatives.replace("\x7f", "\\u007f")
