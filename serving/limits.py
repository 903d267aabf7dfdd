"""How much one request may ask for. Each limit is far above what clients send."""

from typing import Any

from dsv4_jax import SamplingParams
from dsv4_jax.sampling.params import WHOLE_VOCABULARY

BODY_BYTES = 32 << 20  # of an HTTP body or a gRPC message
NESTING = 100  # levels of JSON
CHOICES = 128  # `n`
SEQUENCES = 2048  # prompts times `n`, or continuations to score
STOP_STRINGS, STOP_CHARACTERS = 128, 1024
GRAMMAR_CHARACTERS = 1 << 20
TRACE_BYTES = 1 << 30  # of one call; a protobuf message ends at twice this


def check_at_most(name: str, value: int, limit: int) -> None:
    if value > limit:
        raise ValueError(f"{name} is {value}, but the limit is {limit}.")


def check_batch(sequences: int) -> None:
    check_at_most("The number of prompts, times n,", sequences, SEQUENCES)


def check_params(params: SamplingParams, max_logprobs: int) -> None:
    stops = params.stop or ()
    check_at_most("n", params.n, CHOICES)
    check_at_most("The number of stop strings", len(stops), STOP_STRINGS)
    check_at_most("The length of a stop string", max(map(len, stops), default=0), STOP_CHARACTERS)
    if params.structured_outputs:
        length = len(str(params.structured_outputs.constraint[1]))
        check_at_most("The length of structured_outputs", length, GRAMMAR_CHARACTERS)
    check_logprobs("logprobs", params.logprobs or 0, max_logprobs)
    check_logprobs("prompt_logprobs", params.prompt_logprobs or 0, max_logprobs)


def check_logprobs(name: str, count: int, max_logprobs: int) -> None:
    if max_logprobs != WHOLE_VOCABULARY and not 0 <= count <= max_logprobs:
        raise ValueError(f"{name} is {count}, but must be from 0 to {max_logprobs}.")


def check_nesting(name: str, value: Any) -> None:
    level = [value]
    for _ in range(NESTING + 1):
        containers = [each for each in level if isinstance(each, (dict, list))]
        if not containers:
            return
        level = [x for each in containers for x in (each.values() if type(each) is dict else each)]
    raise ValueError(f"{name} is nested more than {NESTING} levels deep.")
