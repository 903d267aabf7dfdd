"""Scores on any server of OpenAI's `/v1/completions` that can echo a prompt's log-probabilities."""

import copy
import http.client
import json
import re
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from dsv4_jax.outputs import Score
from dsv4_jax.research.sources.source import Reply, concurrently, fitting
from dsv4_jax.text.tokenizer import Tokenizer

# What a request leaves out, a server may take from the model's generation_config.json.
GREEDY = {"temperature": 0, "presence_penalty": 0, "frequency_penalty": 0}
# These are vLLM's fields, and not OpenAI's. A strict server refuses them, and then gets none.
GREEDY_EXTRAS = {"repetition_penalty": 1, "skip_special_tokens": True}
ECHO_EXTRAS = {"return_tokens_as_token_ids": True}  # SGLang ignores it
UNKNOWN = -1  # for a token whose name fits no id or several, and to fill a short list
LONGEST_QUOTE = 300


class Endpoint:
    """Wraps an HTTP server as a source. `url` may end in the host, `/v1` or `/v1/completions`."""

    def __init__(
        self,
        url: str,
        *,
        model: str | None = None,
        api_key: str | None = None,
        timeout: float = 600,
    ) -> None:
        if not re.match(r"https?://[^/@]+(/|$)", url):
            raise ValueError("A URL is http:// or https:// and a host. A key goes in api_key.")
        if api_key and not (api_key.isascii() and api_key.split() == [api_key]):
            raise ValueError("The API key must be ASCII without spaces.")
        self.name = url
        self._root = re.sub(r"(/v1(/completions)?)?/*$", "", url, count=1)
        self._given_model, self._key, self._timeout = model, api_key, timeout
        self._tokenizer: Tokenizer | None = None
        self._is_strict = False

    def score(
        self,
        contexts: Sequence[Sequence[int]],
        continuations: Sequence[Sequence[int]],
        *,
        top_logprobs: int = 0,
        trace: Any = False,
        replay: Any = None,
    ) -> list[Score]:
        """Scores ids as `LLM.score` does. A rank is 0 where the server's list lacks the token."""
        if trace or replay:
            raise ValueError("/v1/completions carries no traces. Reach a dsv4 server by grpc://.")
        if top_logprobs < 0:
            raise ValueError("/v1/completions cannot list the whole vocabulary.")
        return concurrently(partial(self._score, top_logprobs), contexts, continuations)

    def complete(self, prompts: list[list[int]], limit: int, stop: Sequence[str]) -> list[Reply]:
        """Decodes a reply of up to `limit` tokens to each prompt, greedily."""
        context = self._max_model_len

        def one(prompt: list[int]) -> Reply:
            options = {"max_tokens": fitting(limit, prompt, context), "stop": list(stop) or None}
            with self._expecting("a completion"):
                choice, _ = self._with_extras(prompt, options, GREEDY_EXTRAS)
                return Reply(choice["text"] + "", choice.get("finish_reason") == "length")

        return concurrently(one, prompts)

    def tokenize(self, text: str) -> list[int]:
        body = {"model": self._model, "prompt": text, "add_special_tokens": False}
        with self._expecting("tokens"):
            return [int(token) for token in self._call("/tokenize", body)["tokens"]]

    def detokenize(self, tokens: Sequence[int]) -> str:
        with self._expecting("text"):
            reply = self._call("/detokenize", {"model": self._model, "tokens": tokens})
            return str(reply["prompt"] if "prompt" in reply else reply["text"])

    def spelt_with(self, tokenizer: Tokenizer | None) -> Self:
        """Returns a copy that uses `tokenizer` to find the ids of tokens named by their text."""
        other = copy.copy(self)
        other._tokenizer = tokenizer
        vars(other).pop("_ids", None)
        return other

    def _score(self, count: int, context: Sequence[int], continuation: Sequence[int]) -> Score:
        tokens = [*map(int, context), *map(int, continuation)]
        with self._expecting("the prompt's log-probabilities"):
            # SGLang echoes none for `logprobs=0`, and must generate a token.
            options = {"max_tokens": 1, "echo": True, "logprobs": max(1, count)}
            choice, generated = self._with_extras(tokens, options, ECHO_EXTRAS)
            echoed, scored = choice["logprobs"], slice(len(context), len(tokens))
            values, names = echoed["token_logprobs"], echoed["tokens"]
            if not len(values) == len(names) == len(tokens) + generated:
                raise ValueError(
                    f"{len(tokens)} tokens were sent and {generated} generated, but "
                    f"{len(values)} log-probabilities came back. The server must honour `echo`, "
                    "and add no token of its own."
                )
            for position, (token, name) in enumerate(zip(tokens, names, strict=False)):
                if name.startswith("token_id:") and name != f"token_id:{token}":
                    raise ValueError(f"Token {position} was sent as {token}, and echoed as {name}.")
            if None in values[scored]:
                raise ValueError("The server left out the log-probability of a token.")
            logprobs = np.array(values[scored], np.float32)
            ranks = np.zeros_like(logprobs, np.int32)
            score = Score(np.array(continuation, np.int32), logprobs, ranks, 0)
            if count and echoed.get("top_logprobs"):
                self._add_best(score, names[scored], echoed["top_logprobs"][scored], count)
            return score

    def _add_best(self, score: Score, names: list[str], lists: list[Any], count: int) -> None:
        """Fills in the score's top tokens and ranks from the server's `top_logprobs` lists."""
        score.top_token_ids = ids = np.full((len(names), count), UNKNOWN, np.int32)
        score.top_logprobs = values = np.full((len(names), count), -np.inf, np.float32)
        for row, (sent_name, listed) in enumerate(zip(names, lists, strict=True)):
            best, sent = [], (sent_name, score.logprobs[row])
            for name, value in (listed or {}).items():
                is_sent = (name, np.float32(value)) == sent
                best.append((-value, score.token_ids[row] if is_sent else self._id(name)))
            for column, (negated, token) in enumerate(sorted(best)[:count]):
                ids[row, column], values[row, column] = token, -negated
                if token == score.token_ids[row]:
                    score.ranks[row] = column + 1

    def _id(self, name: str) -> int:
        spelt_as_id = re.fullmatch(r"token_id:(\d+)", name)
        return int(spelt_as_id[1]) if spelt_as_id else self._ids.get(name, UNKNOWN)

    @cached_property
    def _ids(self) -> dict[str, int]:
        """Maps each token's text to its id, or to `UNKNOWN` if several tokens share the text.

        SGLang spells part of a character in Latin-1, so names may collide.
        """
        ids: dict[str, int] = {}
        for token, spelling in self._tokenizer.spellings() if self._tokenizer else ():
            try:
                name = spelling.decode()
            except UnicodeDecodeError:
                name = spelling.decode("latin-1")
            ids[name] = UNKNOWN if name in ids else token
        return ids

    def _with_extras(
        self, prompt: list[int], options: dict[str, Any], extras: dict[str, Any]
    ) -> tuple[Any, int]:
        """Asks for a completion with the `extras`, unless the server refuses one by its name."""
        if not self._is_strict:
            try:
                return self._completion(prompt, **options, **extras)
            except ValueError as error:
                if not any(name in str(error) for name in extras):
                    raise
                self._is_strict = True
        return self._completion(prompt, **options)

    def _completion(self, prompt: list[int], **options: Any) -> tuple[Any, int]:
        """Returns the reply's choice, and how many tokens it generated."""
        body = {"model": self._model, "prompt": prompt} | GREEDY | options
        reply = self._call("/v1/completions", body)
        usage = reply.get("usage") or {}
        if (counted := usage.get("prompt_tokens", len(prompt))) != len(prompt):
            raise ValueError(f"{len(prompt)} tokens were sent, but the server counted {counted}.")
        return reply["choices"][0], usage.get("completion_tokens", 1)

    @cached_property
    def _model(self) -> str:
        if self._given_model:
            return self._given_model
        with self._expecting("a list of models"):
            names = [each["id"] for each in self._call("/v1/models", None)["data"]]
        if len(names) != 1:
            raise ValueError(f"{self.name} serves {names}. Choose one with the option model.")
        return names[0]

    @cached_property
    def _max_model_len(self) -> int | None:
        """Returns the context length if the server lists it, as vLLM, SGLang and ours do."""
        with suppress(ConnectionError, ValueError), self._expecting("max_model_len"):
            cards = {each["id"]: each for each in self._call("/v1/models", None)["data"]}
            return int(cards[self._model]["max_model_len"])
        return None

    def _call(self, path: str, body: dict[str, Any] | None) -> Any:
        fields = {key: value for key, value in (body or {}).items() if value is not None}
        url, data = self._root + path, json.dumps(fields).encode() if body else None
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        if self._key:
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        try:
            with urllib.request.urlopen(request, timeout=self._timeout) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            with error:
                excerpt = error.read(LONGEST_QUOTE).decode(errors="replace")
            kind = ValueError if error.code < 500 and error.code != 429 else ConnectionError
            raise kind(f"{url} answered {error.code}: {excerpt}") from error
        except (OSError, http.client.HTTPException) as error:
            raise ConnectionError(f"{url} did not answer: {error}") from error
        except ValueError as error:
            raise ValueError(f"{url} did not answer in JSON: {error}") from error

    @contextmanager
    def _expecting(self, what: str) -> Iterator[None]:
        """Turns the errors from reading a malformed reply into a ValueError that names `what`."""
        try:
            yield
        except (AttributeError, LookupError, TypeError) as error:
            raise ValueError(f"The server's reply does not hold {what}: {error!r}.") from error
