"""The token ids that every side is asked to score, from prompts in the forms that people keep."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from os import PathLike
from typing import Any

import numpy as np

from dsv4_jax.research import tasks
from dsv4_jax.research.records import File, Record, blaming, read_records
from dsv4_jax.research.sources.vocabulary import Vocabulary
from dsv4_jax.text.prompts import as_batch

Prompts = File | Iterable[Any]  # a file, or its records

# Ids win over text, as in the prompts of `LLM`.
ID_KEYS = "prompt_token_ids", "input_ids", "token_ids"
CONTEXT_KEYS = "context", "prompt", "text", "messages"
CONTINUATION_KEYS = "continuation", "completion", "response"
LARGEST_ID = 2**31 - 1

PROSE = (
    "A lighthouse keeper once recorded the weather twice a day for thirty-one years. Most entries "
    "say little: wind from the south-west, visibility fair, two ships sighted. Yet taken together "
    "they show that the spring fogs came nine days earlier at the end of his service than at its "
    "start, which he never noticed himself. Small differences are like that. No single reading "
    "proves anything, because each could be an accident of the hour, the instrument or the "
    "observer's mood; only by measuring the same thing again can one learn how large an accident "
    "may be, and so tell when a difference is too large to be one."
)
CODE = """def merge(left, right):
    merged = []
    while left and right:
        smaller = left if left[0] <= right[0] else right
        merged.append(smaller.pop(0))
    return merged + left + right
"""


@dataclass(frozen=True)
class Sample:
    context: tuple[int, ...]
    continuation: tuple[int, ...]  # the tokens that are scored
    pieces: tuple[str, ...] | None = field(default=None, compare=False)  # every token's text
    where: str = field(default="", compare=False)

    def __len__(self) -> int:
        return len(self.context) + len(self.continuation)

    def piece(self, position: int) -> str:
        return self.pieces[position] if self.pieces else f"[{self.token(position)}]"

    def token(self, position: int) -> int:
        after = position - len(self.context)
        return self.context[position] if after < 0 else self.continuation[after]


def read_samples(prompts: Prompts, vocabulary: Vocabulary) -> list[Sample]:
    if isinstance(prompts, str | PathLike):
        records = read_records(prompts, "auto")
    else:
        records = [
            each if isinstance(each, Record) else Record(f"prompt {index}", each)
            for index, each in enumerate(as_batch(prompts))
        ]
    if not records:
        raise ValueError("There are no prompts.")
    samples = []
    for where, value in records:
        with blaming(where):
            context, continuation = _split(value, vocabulary)
        samples.append(Sample(context, continuation, where=where))
    return [spelt(sample, vocabulary) for sample in samples]


def spelt(sample: Sample, vocabulary: Vocabulary) -> Sample:
    pieces = sample.pieces or vocabulary.pieces(sample.context + sample.continuation)
    return replace(sample, pieces=pieces)


def default_prompts() -> list[str]:
    """A sum, a passage in which `nano`'s indexers must drop entries, some prose and some code."""
    problems = tasks.held_out_sums()[0], *tasks.held_out_recalls(1, length=400)
    return [*(f"Question: {x.question}\nAnswer: {x.reply}" for x in problems), PROSE, CODE]


def token_ids(name: str, given: Any) -> tuple[int, ...]:
    if not isinstance(given, list | tuple | np.ndarray):
        raise ValueError(f"{name} must be text or a list of token ids, not {given!r}.")
    for token in given:
        if isinstance(token, bool) or not isinstance(token, Integral):
            raise ValueError(f"{name} holds {token!r}, which is no token id.")
        if not 0 <= int(token) <= LARGEST_ID:
            raise ValueError(f"{name} holds {token}, which is out of range for a token id.")
    return tuple(map(int, given))


def _split(value: Any, vocabulary: Vocabulary) -> tuple[tuple[int, ...], tuple[int, ...]]:
    def read(name: str, given: Any, opens: bool) -> tuple[int, ...]:
        is_text = isinstance(given, str)
        return tuple(vocabulary.encode(given, opens)) if is_text else token_ids(name, given)

    fields = value if isinstance(value, Mapping) else {"prompt": value}
    if not (name := _one_of(ID_KEYS, fields) or _one_of(CONTEXT_KEYS, fields)):
        wanted = ", ".join((*CONTEXT_KEYS, *ID_KEYS))
        raise ValueError(f"A record needs one of the keys {wanted}; this has {[*fields]}.")
    head, tail = fields[name], fields.get(_one_of(CONTINUATION_KEYS, fields))
    if name == "messages":
        if tail is None and (tail := _last_reply(head)) is not None:
            head = head[:-1]
        head = vocabulary.render_chat(head)
    context = read(f"The {name}", head, opens=True)
    if tail is None:
        if len(context) < 2:
            raise ValueError("A prompt needs two tokens or more, since the first is not scored.")
        return context[:1], context[1:]
    if not (continuation := read("The continuation", tail, opens=False)) or not context:
        raise ValueError(f"The {'continuation' if context else name} is empty.")
    return context, continuation


def _one_of(keys: tuple[str, ...], fields: Mapping[str, Any]) -> str | None:
    present = [key for key in keys if fields.get(key) is not None]
    if len(present) > 1:
        raise ValueError(f"This record has both {present[0]} and {present[1]}. Keep one.")
    return next(iter(present), None)


def _last_reply(messages: Any) -> Any:
    match messages:
        case [_, *_, {"role": "assistant", "content": str(reply), **rest}]:
            if any(rest.get(key) for key in ("tool_calls", "reasoning_content")):
                raise ValueError("Only a plain reply can be scored; give this one as token ids.")
            return reply
    return None
