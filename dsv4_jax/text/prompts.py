"""The forms in which users give prompts, turned into token ids."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dsv4_jax.text.tokenizer import Tokenizer
from dsv4_jax.text.workers import check_wanted

# Text, token ids, or a dict with "prompt" or "prompt_token_ids", and perhaps "cache_salt".
PromptType = str | Sequence[int] | np.ndarray | Mapping[str, Any]
KEYS = "prompt", "prompt_token_ids", "cache_salt"


class Joined(Sequence[int]):
    """Two runs of tokens, read as one. Many can share a `head`, which is never copied."""

    def __init__(self, head: Sequence[int], tail: list[int]) -> None:
        self.head, self.tail, self._split = head, tail, len(head)

    def __len__(self) -> int:
        return self._split + len(self.tail)

    def __iter__(self) -> Iterator[int]:
        return itertools.chain(self.head, self.tail)

    def __getitem__(self, index: Any) -> Any:
        """Returns a token, or a list for a slice, which must be of consecutive tokens."""
        at, split = range(len(self))[index], self._split
        if isinstance(at, int):
            return self.head[at] if at < split else self.tail[at - split]
        tail = self.tail[max(0, at.start - split) : max(0, at.stop - split)]
        return [*self.head[at.start : at.stop], *tail]


@dataclass(frozen=True)
class Prompt:
    tokens: Sequence[int]
    text: str | None = None
    salt: str | None = None
    first_scored: int = 1  # the first token whose log-probability may be asked for


def as_batch(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    batch = list(prompts)
    return [batch] if batch and isinstance(batch[0], int | np.integer) else batch


def prompt_parts(
    given: Any, kept_length: Callable[[int], int] = int
) -> tuple[Any, list[int] | None, str | None]:
    """Returns a prompt's text, ids and salt. It has no ids only if it has text.

    `kept_length` is told how many ids there are before any is copied. It may raise, or say that
    only the last so many are wanted.
    """
    if not isinstance(given, Mapping):
        given = {"prompt" if isinstance(given, str) else "prompt_token_ids": given}
    if "multi_modal_data" in given:
        raise ValueError("The model reads only text, not multi_modal_data.")
    if unknown := set(given) - set(KEYS):
        raise ValueError(f"A prompt has the keys {', '.join(KEYS)}; not {unknown}.")
    text, tokens, salt = map(given.get, KEYS)
    if salt is not None and not (isinstance(salt, str) and salt):
        raise ValueError(f"cache_salt must be a string that is not empty, got {salt!r}.")
    if tokens is None and isinstance(text, str):
        return text, None, salt
    if isinstance(tokens, Sequence) and (kept := kept_length(len(tokens))) < len(tokens):
        text, tokens = None, tokens[-kept:]
    try:
        return text, [operator.index(token) for token in tokens], salt
    except TypeError as error:
        raise ValueError(f"A prompt is text or a list of integer ids: {error}.") from error


def read_prompt(
    given: Any,
    tokenizer: Callable[[], Tokenizer],
    *,
    opens: bool = True,
    kept_length: Callable[[int], int] = int,
) -> Prompt:
    """Only text that `opens` a sequence gains the tokenizer's own special tokens."""
    check_wanted()
    text, tokens, salt = prompt_parts(given, kept_length)
    if tokens is None:
        tokens = tokenizer().encode(text, add_special_tokens=opens)
    return Prompt(tokens, text, salt)


def read_pairs(
    contexts: Any,
    continuations: Any,
    tokenizer: Callable[[], Tokenizer],
    checked_length: Callable[[int], int] = int,
) -> list[Prompt]:
    """Each context with its continuation, to be scored. One context may serve them all."""
    read = functools.partial(read_prompt, tokenizer=tokenizer, kept_length=checked_length)
    heads = [read(each) for each in as_batch(contexts)]
    tails = [read(each, opens=False) for each in as_batch(continuations)]
    if len(heads) not in (1, len(tails)):
        raise ValueError(f"There are {len(heads)} contexts but {len(tails)} continuations.")
    pairs = list(zip(heads * len(tails) if len(heads) == 1 else heads, tails, strict=True))
    for index, (head, tail) in enumerate(pairs):
        if not head.tokens:
            raise ValueError(f"Context {index} is empty, and a first token cannot be scored.")
        if not tail.tokens:
            raise ValueError(f"Continuation {index} is empty.")
        if tail.salt:
            raise ValueError(f"Continuation {index} has a cache_salt; give it with the context.")
    return [
        replace(head, tokens=Joined(head.tokens, list(tail.tokens)), first_scored=len(head.tokens))
        for head, tail in pairs
    ]
