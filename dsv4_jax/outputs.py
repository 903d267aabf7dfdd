"""Defines what a request returns, in vLLM's shapes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from typing import Any, Literal

import numpy as np


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int  # from 1; among equals, the lower id comes first
    decoded_token: str | None


Logprobs = Mapping[int, Logprob]  # at one position, by token id


class VocabularyLogprobs(Logprobs):
    """Maps every token, best first, to a `Logprob` that is made on demand.

    `array` [V] holds the float32 values.
    """

    def __init__(self, array: np.ndarray, decode: Callable[[int], str | None]) -> None:
        self.array = array
        self._decode = decode

    @cached_property
    def _ranks(self) -> np.ndarray:
        ranks = np.empty(len(self), np.int32)
        ranks[list(self)] = np.arange(1, len(self) + 1)
        return ranks

    def __getitem__(self, token: int) -> Logprob:
        if not isinstance(token, Integral) or not 0 <= token < len(self):
            raise KeyError(token)
        return Logprob(float(self.array[token]), int(self._ranks[token]), self._decode(token))

    def __iter__(self) -> Iterator[int]:
        return iter(np.argsort(-self.array, kind="stable").tolist())

    def __len__(self) -> int:
        return len(self.array)

    def __repr__(self) -> str:
        return f"VocabularyLogprobs({self.array!r})"


@dataclass(frozen=True)
class WeightVersionSpan:
    """Says that the weights called `version` gave a choice's tokens from `start` up to `end`."""

    version: str
    start: int
    end: int


@dataclass
class CompletionOutput:
    """Holds the output of one choice of a request."""

    index: int
    text: str
    token_ids: list[int]  # includes the token that stopped it
    cumulative_logprob: float | None
    logprobs: list[Logprobs] | None
    finish_reason: str | None  # "stop", "length", "error" or "abort"; None while it runs
    stop_reason: int | str | None  # the stop token or string; None for end-of-sequence
    # With "error": why a grammar or `bad_words` could not be followed, if that was the cause.
    constraint_error: str | None = field(default=None, compare=False, repr=False)
    # They cover all of the choice's tokens so far, in a delta too.
    weight_versions: list[WeightVersionSpan] = field(default_factory=list, compare=False)
    # Once it has finished, if enabled: a row for each token of the prompt and output but the last.
    routed_experts: np.ndarray | None = field(default=None, compare=False)  # [rows, layers, k]
    picks: dict[int, np.ndarray] | None = field(default=None, compare=False)  # as in `Trace`

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    """Holds a request's prompt and the outputs of its choices."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None  # None for the first token
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int = 0  # of the prompt, from the device or a tier
    # After a handoff, in the last output: what to give the server that will decode.
    kv_transfer_params: dict[str, Any] | None = None


@dataclass
class ChatOutput(RequestOutput):
    """Adds `messages`: each choice as a Chat Completions message, ready for the next turn."""

    messages: Sequence[dict[str, Any]] = ()


TraceLevel = bool | Literal["choices"]  # "choices" leaves out the hidden states


def check_trace_level(level: TraceLevel) -> None:
    if not isinstance(level, bool) and level != "choices":
        raise ValueError(f'trace must be True, False or "choices", got {level!r}.')


@dataclass(eq=False)
class Trace:
    """Records the model's experts, picks and hidden states, by layer.

    Row t belongs to token t, and predicts token t + 1. The rows start with the context, and the
    last token has none.
    """

    experts: dict[int, np.ndarray] = field(default_factory=dict)  # int32 [rows, k], best first
    picks: dict[int, np.ndarray] = field(default_factory=dict)  # int32 [rows, top_k], -1 at the end
    hidden_states: dict[int, np.ndarray] = field(default_factory=dict)  # float32 [rows, streams, D]


ReplayArg = Trace | Sequence[Trace | None] | None


def replays_for(replay: ReplayArg, count: int) -> Sequence[Trace | None]:
    """Checks `replay`, and returns a trace or None for each of `count` continuations."""
    if replay is None:
        return [None] * count
    traces = replay if isinstance(replay, Sequence) else [replay]
    if not all(isinstance(trace, Trace | None) for trace in traces):
        raise ValueError("replay must be a Trace, or a list of them.")
    if len(traces) != count:
        raise ValueError(f"There are {count} continuations but {len(traces)} traces to replay.")
    return traces


@dataclass(eq=False)
class Score:
    """Scores each token of a continuation, given all that precedes it. The arrays are [tokens]."""

    token_ids: np.ndarray  # int32
    logprobs: np.ndarray  # float32
    ranks: np.ndarray  # int32, as in `Logprob`
    num_cached_tokens: int  # of the context
    top_token_ids: np.ndarray | None = None  # int32 [tokens, top_logprobs], best first
    top_logprobs: np.ndarray | None = None  # float32 [tokens, top_logprobs]
    trace: Trace | None = None
    weight_version: str | None = None  # of the weights that scored every token


def best_of(position: Logprobs, count: int) -> list[tuple[int, Logprob]]:
    """Returns the `count` best tokens at a position, best first, or all of them for -1.

    The token that was sampled or scored there is left out unless it is among them.
    """
    ranked = sorted(position.items(), key=lambda item: item[1].rank)
    return ranked if count < 0 else ranked[:count]


def best_as_arrays(position: Logprobs, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ids and values of `best_of`, without an object for each of a whole vocabulary."""
    if isinstance(position, VocabularyLogprobs):
        tokens = np.argsort(-position.array, kind="stable").astype(np.int32)
        return tokens, position.array[tokens]
    ids, best = zip(*best_of(position, count), strict=True)
    return np.array(ids, np.int32), np.array([each.logprob for each in best], np.float32)


def extend(output: RequestOutput | None, delta: RequestOutput) -> RequestOutput:
    """Appends `delta` to `output` in place, or to a new output if None. `delta` is unchanged."""
    output = output or replace(delta, outputs=[])
    choices = {choice.index: choice for choice in output.outputs}
    for new in delta.outputs:
        if old := choices.get(new.index):
            old.text += new.text
            old.token_ids += new.token_ids
            if old.logprobs is not None:
                old.logprobs += new.logprobs or ()
            old.cumulative_logprob = new.cumulative_logprob
            old.finish_reason, old.stop_reason = new.finish_reason, new.stop_reason
            old.constraint_error, old.weight_versions = new.constraint_error, new.weight_versions
            old.routed_experts, old.picks = new.routed_experts, new.picks
        else:
            logprobs = None if new.logprobs is None else list(new.logprobs)
            choices[new.index] = replace(new, token_ids=list(new.token_ids), logprobs=logprobs)
    output.outputs = [choices[index] for index in sorted(choices)]
    output.finished, output.kv_transfer_params = delta.finished, delta.kv_transfer_params
    return output


def snapshot(output: RequestOutput) -> RequestOutput:
    """Returns a copy of `output` that later calls of `extend` on the original do not change."""
    return extend(None, output)
