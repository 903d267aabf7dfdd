"""Defines a source that is opened on demand, and how an open one generates."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import grpc

import dsv4_jax
from dsv4_jax.client import Client
from dsv4_jax.config.settings import Settings
from dsv4_jax.sampling.params import SamplingParams
from dsv4_jax.text.formats import ChatEncoder
from dsv4_jax.text.tokenizer import Tokenizer
from dsv4_jax.tiers.daemons import DaemonExecutor

CONNECTIONS = 16  # requests that a server gets at once


class Reply(NamedTuple):
    """Holds generated text, and whether the token limit cut it off."""

    text: str
    truncated: bool


@dataclass
class Source:
    """Describes a model or a server, and how to open it.

    Two models may not fit a device together, so each is loaded only while it is in use.
    """

    name: str
    make: Callable[[bool], Any]  # its argument says whether traces will be wanted
    tokenizer: Callable[[], Tokenizer | None] = lambda: None
    server: Any = None  # a remote source's client, which has `tokenize` and `detokenize`
    settings: Settings | None = None  # of an `LLM` that `make` will load
    chat_encoder: Callable[[Tokenizer], ChatEncoder] | None = None  # if this engine runs it

    @contextmanager
    def open(self, traces: bool, tokenizer: Tokenizer | None) -> Iterator[Any]:
        """Yields the loaded model or the server's client, able to trace if `traces` is set.

        An HTTP server may name tokens by their text, and `tokenizer` then finds their ids.
        """
        gc.collect()  # reference cycles would keep the previous engine's weights on the device
        opened = self.make(traces)
        if hasattr(opened, "spelt_with"):
            opened = opened.spelt_with(tokenizer)
        with connection_errors(self.name):
            yield opened


@contextmanager
def connection_errors(name: str) -> Iterator[None]:
    """Turns a gRPC error into a ConnectionError that names the source."""
    try:
        yield
    except grpc.RpcError as error:
        raise ConnectionError(f"{name}: {error.code().name}: {error.details()}") from error


def completer_of(opened: Any) -> Callable[[list[list[int]], int, Sequence[str]], list[Reply]]:
    """Returns a function that decodes greedily, given prompts, a token limit and stop strings."""

    def generate(prompts: list[list[int]], max_tokens: int, stop: Sequence[str]) -> list[Reply]:
        greedy = partial(SamplingParams, temperature=0, stop=list(stop))
        if is_llm(opened):
            limits = (fitting(max_tokens, prompt, opened.max_model_len) for prompt in prompts)
            per_prompt = [greedy(max_tokens=limit) for limit in limits]
            outputs = opened.generate(prompts, per_prompt, use_tqdm=False)
        else:
            params = greedy(max_tokens=max_tokens)
            outputs = concurrently(lambda prompt: opened.generate(prompt, params), prompts)
        choices = [output.outputs[0] for output in outputs]
        if any(choice.finish_reason == "error" for choice in choices):
            raise FloatingPointError("The model gave NaN or infinity.")
        return [Reply(choice.text, choice.finish_reason == "length") for choice in choices]

    if isinstance(opened, Client) or is_llm(opened):
        return generate
    if not hasattr(opened, "complete"):
        raise ValueError(f"A {type(opened).__name__} can score, but not generate.")
    return opened.complete


def fitting(max_tokens: int, prompt: Sequence[int], max_model_len: int | None) -> int:
    """Shortens a reply's limit to what the context holds, since a longer one may be refused."""
    return max(1, min(max_tokens, max_model_len - len(prompt))) if max_model_len else max_tokens


def concurrently(call: Callable[..., Any], *columns: Sequence[Any]) -> list[Any]:
    """Maps `call` on threads. After an error or Ctrl-C, calls that have not begun are dropped."""
    return list(DaemonExecutor(CONNECTIONS, "dsv4-request").map(call, *columns))


def is_llm(source: Any) -> bool:
    """Says whether `source` is an `LLM`. It tests for `engine` first, since `LLM` imports JAX."""
    return hasattr(source, "engine") and isinstance(source, dsv4_jax.LLM)
