"""Turns each form in which users give prompts into token ids."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dsv4_jax.text.tokenizer import Tokenizer
from dsv4_jax.text.workers import check_cancelled

# Text, token ids, or a dict with "prompt" or "prompt_token_ids", and perhaps "cache_salt".
PromptType = str | Sequence[int] | np.ndarray | Mapping[str, Any]
Limit = Callable[[int], int]  # given a prompt's length, raises or returns how much of it to keep
GetTokenizer = Callable[[], Tokenizer]  # called only for text, since a model may have none

KEYS = "prompt", "prompt_token_ids", "cache_salt"


class Joined(Sequence[int]):
    """Presents two runs of tokens as one. Many can share a `head`, which is never copied."""

    def __init__(self, head: Sequence[int], tail: list[int]) -> None:
        self.head, self.tail, self._split = head, tail, len(head)

    def __len__(self) -> int:
        return self._split + len(self.tail)

    def __iter__(self) -> Iterator[int]:
        return itertools.chain(self.head, self.tail)

    def __getitem__(self, index: Any) -> Any:
        """Returns a token, or a list for a slice, which must be of consecutive tokens."""
        span, split = range(len(self))[index], self._split
        if isinstance(span, int):
            return self.head[span] if span < split else self.tail[span - split]
        tail = self.tail[max(0, span.start - split) : max(0, span.stop - split)]
        return [*self.head[span.start : span.stop], *tail]


@dataclass(frozen=True)
class Prompt:
    """Holds a tokenised prompt, with its text and cache salt if it has them."""

    tokens: Sequence[int]
    text: str | None = None
    salt: str | None = None
    first_scored: int = 1  # the first token whose log-probability may be asked for


def as_batch(prompts: Any) -> list[Any]:
    """Returns `prompts` as a list, whether it is one prompt or several."""
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    batch = list(prompts)
    return [batch] if batch and isinstance(batch[0], int | np.integer) else batch


def prompt_parts(prompt: Any, kept_length: Limit = int) -> tuple[Any, list[int] | None, str | None]:
    """Returns a prompt's text, ids and salt. It has no ids only if it has text.

    `kept_length` is told how many ids there are before any is copied. It may raise, or say that
    only the last so many are wanted.
    """
    if not isinstance(prompt, Mapping):
        prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
    if "multi_modal_data" in prompt:
        raise ValueError("The model reads only text, not multi_modal_data.")
    if unknown := set(prompt) - set(KEYS):
        raise ValueError(f"A prompt has the keys {', '.join(KEYS)}; not {unknown}.")
    text, tokens, salt = map(prompt.get, KEYS)
    if salt is not None and not (isinstance(salt, str) and salt):
        raise ValueError(f"cache_salt must be a string that is not empty, got {salt!r}.")
    if tokens is None and isinstance(text, str):
        return text, None, salt
    if isinstance(tokens, Sequence) and (length := kept_length(len(tokens))) < len(tokens):
        text, tokens = None, tokens[-length:]
    try:
        return text, [operator.index(token) for token in tokens], salt
    except TypeError as error:
        raise ValueError(f"A prompt is text or a list of integer ids: {error}.") from error


def read_prompt(
    prompt: Any, tokenizer: GetTokenizer, *, opens: bool = True, kept_length: Limit = int
) -> Prompt:
    """Reads a prompt in any form. Only text that `opens` a sequence gains a BOS or a space."""
    check_cancelled()
    text, tokens, salt = prompt_parts(prompt, kept_length)
    if tokens is None:
        tokens = tokenizer().encode(text) if opens else tokenizer().encode_continuation(text)
    return Prompt(tokens, text, salt)


def read_pairs(
    contexts: Any, continuations: Any, tokenizer: GetTokenizer, checked_length: Limit = int
) -> list[Prompt]:
    """Joins each context to its continuation, for scoring. One context may serve them all."""
    read = functools.partial(read_prompt, tokenizer=tokenizer, kept_length=checked_length)
    starts = [read(prompt) for prompt in as_batch(contexts)]
    endings = [read(prompt, opens=False) for prompt in as_batch(continuations)]
    if len(starts) not in (1, len(endings)):
        raise ValueError(f"There are {len(starts)} contexts but {len(endings)} continuations.")
    joined = []
    for index, (context, continuation) in enumerate(zip(itertools.cycle(starts), endings)):
        if not context.tokens:
            raise ValueError(f"Context {index} is empty, and a first token cannot be scored.")
        if not continuation.tokens:
            raise ValueError(f"Continuation {index} is empty.")
        if continuation.salt:
            raise ValueError(f"Continuation {index} has a cache_salt; give it with the context.")
        tokens = Joined(context.tokens, list(continuation.tokens))
        joined.append(replace(context, tokens=tokens, first_scored=len(context.tokens)))
    return joined
