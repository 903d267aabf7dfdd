"""Limits how much one request may ask for. Each limit is far above what clients send."""

from collections.abc import Mapping, Sized
from typing import Any

from dsv4_jax import SamplingParams
from dsv4_jax.sampling.params import WHOLE_VOCABULARY

BODY_BYTES = 32 << 20  # of an HTTP body or a gRPC message
BODY_SECONDS = 300  # for an HTTP body to arrive
HELD_BYTES = 1 << 30  # the bodies of all open calls
LEAST_HELD_BYTES = 16 << 10  # the least that a body counts as, which bounds their number too
SMALL_BODY_BYTES = 64 << 10  # such a body is parsed in about a millisecond
NUMBERS = 1 << 23  # in a request that may hold token ids
FIELDS = 1 << 20  # in a gRPC request, with each item of a list of strings or messages
KEYS = 256  # of a body, or of an object of options in it
LABEL_CHARACTERS = 1024  # of a cache_salt, a request's id or a checkpoint's name
MESSAGES, TOOLS = 1 << 16, 4096
CHOICES = 128  # `n`
SEQUENCES = 2048  # prompts times `n`, or continuations to score
STOP_STRINGS, STOP_CHARACTERS = 128, 1024
STOP_TOKENS = 1024
BAD_WORDS, BAD_WORD_CHARACTERS = 4096, 256
LISTED_TOKENS = 1 << 18  # in `logit_bias` or `allowed_token_ids`: more than any vocabulary has
GRAMMAR_CHARACTERS = 1 << 20
GRAMMAR_CHOICES = 1 << 16
ABORTED_IDS = 1 << 16  # in one call
DETOKENIZE_TOKENS = 1 << 21  # to detokenise
PROMPT_LOGPROBS = 1 << 23  # of one call, with their alternatives
TRACE_BYTES = 1 << 30  # of one call; a protobuf message ends at twice this

# Maps a list's path, in a JSON body or a gRPC message, to its name in errors and its limit.
LISTS = {
    "messages": ("messages", MESSAGES),
    "input": ("items of input", MESSAGES),
    "tools": ("tools", TOOLS),
    "chat_template_kwargs": ("chat_template_kwargs", KEYS),
    "structured_outputs": ("keys in structured_outputs", KEYS),
    "stop_sequences": ("stop strings", STOP_STRINGS),
    "stop": ("stop strings", STOP_STRINGS),
    "stop_token_ids": ("stop_token_ids", STOP_TOKENS),
    "bad_words": ("bad_words", BAD_WORDS),
    "logit_bias": ("tokens in logit_bias", LISTED_TOKENS),
    "allowed_token_ids": ("allowed_token_ids", LISTED_TOKENS),
    "structured_outputs.choice": ("strings in choice", GRAMMAR_CHOICES),
    "structured_outputs.choice.values": ("strings in choice", GRAMMAR_CHOICES),
    "choice.choices": ("strings in choice", GRAMMAR_CHOICES),
}


def check_at_most(name: str, value: int, limit: int) -> None:
    if value > limit:
        raise ValueError(f"{name} is {value}, but the limit is {limit}.")


def check_label(name: str, text: str) -> None:
    check_at_most(f"The length of {name}", len(text), LABEL_CHARACTERS)


def check_batch(sequences: int) -> None:
    check_at_most("The number of prompts, times n,", sequences, SEQUENCES)


def check_lists(options: Any) -> None:
    """Refuses a list that is too long, without reading any of its items.

    `options` is a JSON body or a protobuf message as it came, or `SamplingParams`.
    """
    for path, (items, limit) in LISTS.items():
        value = options
        for name in path.split("."):
            value = value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)
        if isinstance(value, Sized) and not isinstance(value, str):
            check_at_most(f"The number of {items}", len(value), limit)


def check_params(params: SamplingParams, max_logprobs: int) -> None:
    """Refuses sampling parameters that exceed any of the limits."""
    check_lists(params)
    check_at_most("n", params.n, CHOICES)
    for name, texts, limit in (
        ("a stop string", params.stop, STOP_CHARACTERS),
        ("a word in bad_words", params.bad_words, BAD_WORD_CHARACTERS),
    ):
        check_at_most(f"The length of {name}", max(map(len, texts or ()), default=0), limit)
    if params.structured_outputs:
        kind, value = params.structured_outputs.constraint
        length = sum(map(len, value)) + len(value) if kind == "choice" else len(str(value))
        check_at_most("The length of structured_outputs", length, GRAMMAR_CHARACTERS)
    check_logprobs("logprobs", params.logprobs or 0, max_logprobs)
    check_logprobs("prompt_logprobs", params.prompt_logprobs or 0, max_logprobs)


def check_logprobs(name: str, count: int, max_logprobs: int) -> None:
    if max_logprobs != WHOLE_VOCABULARY and not 0 <= count <= max_logprobs:
        raise ValueError(f"{name} is {count}, but must be from 0 to {max_logprobs}.")
