"""Turns prompts, in any supported form, into the token ids that every side is asked to score."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any

from dsv4_jax.config.checks import error_context
from dsv4_jax.config.saving import File
from dsv4_jax.research import tasks
from dsv4_jax.research.records.chats import Chat, is_conversation
from dsv4_jax.research.records.examples import Example, as_example, fields_of
from dsv4_jax.research.records.files import records_of
from dsv4_jax.research.sources.vocabulary import Vocabulary
from dsv4_jax.text.prompts import as_batch

Prompts = File | Iterable[Any]  # a file, or its records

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
    """Holds one tokenised prompt. Samples are equal if their ids are."""

    context: tuple[int, ...]
    continuation: tuple[int, ...]  # the tokens that are scored
    pieces: tuple[str, ...] | None = field(default=None, compare=False)  # every token's text
    where: str = field(default="", compare=False)  # names the sample in messages

    def __len__(self) -> int:
        return len(self.context) + len(self.continuation)

    def piece(self, position: int) -> str:
        """Returns the text of the token at `position`, or its id in brackets if that is unknown."""
        return self.pieces[position] if self.pieces else f"[{self.token(position)}]"

    def token(self, position: int) -> int:
        offset = position - len(self.context)
        return self.context[position] if offset < 0 else self.continuation[offset]


def read_samples(prompts: Prompts, vocabulary: Vocabulary) -> list[Sample]:
    """Reads and tokenises a file of prompts, or a list of records."""
    if not isinstance(prompts, str | PathLike):
        prompts = [prompts] if is_conversation(prompts) else as_batch(prompts)
    samples = []
    for where, value in records_of(prompts, "prompt"):
        with error_context(where):
            context, continuation = _split(as_example(fields_of(value)), vocabulary)
        samples.append(Sample(context, continuation, where=where))
    return [spelt(sample, vocabulary) for sample in samples]


def spelt(sample: Sample, vocabulary: Vocabulary) -> Sample:
    """Returns the sample with each token's text filled in, if the vocabulary knows it."""
    pieces = sample.pieces or vocabulary.pieces(sample.context + sample.continuation)
    return replace(sample, pieces=pieces)


def default_prompts() -> list[str]:
    """Returns a sum, a passage in which `nano`'s indexers must drop entries, prose and code."""
    problems = tasks.held_out_sums()[0], *tasks.held_out_recalls(1, length=400)
    return [*(f"Question: {x.question}\nAnswer: {x.reply}" for x in problems), PROSE, CODE]


def _split(example: Example, vocabulary: Vocabulary) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the ids of the context, and those that are scored."""
    prompt, reply = example
    if isinstance(prompt, Chat):
        context = tuple(vocabulary.render_chat(prompt))
    else:
        context = tuple(vocabulary.encode(prompt) if isinstance(prompt, str) else prompt)
    if reply is None:
        if len(context) < 2:
            raise ValueError("A prompt needs two tokens or more, since the first is not scored.")
        return context[:1], context[1:]
    continuation = tuple(vocabulary.encode(reply, opens=False) if isinstance(reply, str) else reply)
    if not context or not continuation:
        raise ValueError(f"The {'continuation' if context else 'context'} is empty.")
    return context, continuation
