"""Serves POST /v1/completions."""

import codecs
import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from aiohttp import web
from pydantic import Field

from dsv4_jax import CompletionOutput, RequestOutput, SamplingParams, StructuredOutputsParams
from serving import limits
from serving.errors import raise_if_failed
from serving.rest import answers, bodies, logprobs
from serving.rest.bodies import Choices, Json, Strings, TokenIds, check_context
from serving.rest.encoding import Array, Pieces, Text, encode
from serving.service import Batch, Service


class Body(Choices):
    most_values = limits.NUMBERS

    prompt: str | TokenIds | Strings | Annotated[list[TokenIds], Field(fail_fast=True)]
    max_tokens: int = 16
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True

    @property
    def only_echoes(self) -> bool:
        return self.echo and self.max_tokens == 0

    def sampling(self, service: Service) -> SamplingParams:
        overrides: Json = {"logprobs": self.logprobs, "max_tokens": self.max_tokens}
        if self.only_echoes:
            overrides["max_tokens"] = 1  # the engine needs one token, which the reply drops
        if self.echo and self.logprobs is not None and self.prompt_logprobs is None:
            overrides["prompt_logprobs"] = self.logprobs
        if structure := _format_structure(self.response_format or {"type": "text"}):
            if self.structured_outputs:
                raise ValueError("Give response_format or structured_outputs, not both.")
            overrides["structured_outputs"] = structure
        return self.params(service, **overrides)


async def complete(service: Service, request: web.Request) -> web.StreamResponse:
    service.check_room()
    body, batch = await bodies.prepared(service, request, _prepare)
    writer, echoes = Writer(body, service, len(batch.prompts)), body.echo or body.return_token_ids
    async with service.generating(batch, streams=body.stream) as job:
        if body.stream:
            events = service.replies.each(job, writer.events, echoes=echoes)
            return await answers.stream(request, events, named=False)
        written = service.replies.each(job, writer.choices, echoes=echoes)
        return await answers.whole(request, writer.whole(dict([pair async for pair in written])))


def _prepare(service: Service, data: bytes) -> tuple[Body, Batch]:
    body = Body.parse(service, data)
    raw: Any = body.prompt
    raw_prompts = raw if isinstance(raw, list) and raw and type(raw[0]) is not int else [raw]
    limits.check_batch(len(raw_prompts))
    key = "prompt" if isinstance(raw_prompts[0], str) else "prompt_token_ids"
    prompts = [{key: prompt, "cache_salt": body.cache_salt} for prompt in raw_prompts]
    batch = service.batch(prompts, body.sampling(service), body.add_special_tokens)
    check_context("max_tokens", body.max_tokens, batch, service)
    return body, batch


def _format_structure(form: Json) -> StructuredOutputsParams | None:
    match form:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return StructuredOutputsParams(json_object=True)
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return StructuredOutputsParams(json=schema)
    raise ValueError("response_format must be text, json_object, or json_schema with a schema.")


@dataclass
class Offsets:
    """Tracks where each token starts in a choice's text, in characters."""

    characters: int = 0
    partial: bytes = b""  # of a character that the next token may complete

    def take(self, spelling: bytes) -> int:
        """Returns the offset of the token with these bytes, and advances past it."""
        start, data = self.characters, self.partial + spelling
        text, used = codecs.utf_8_decode(data, "replace", False)
        self.characters, self.partial = start + len(text), data[used:]
        return max(start, 0)


@dataclass
class Opening:
    """Holds what a prompt adds to the first output of each of its choices, serialised once."""

    text: Text = field(default_factory=Text)
    logprobs: dict[str, Array] = field(default_factory=dict)
    offsets: Offsets = field(default_factory=Offsets)  # at its end
    fields: Json = field(default_factory=dict)


class Writer:
    """Writes a completion's outputs as one response, or as server-sent events."""

    def __init__(self, body: Body, service: Service, prompts: int) -> None:
        self._body, self._tokenizer = body, service.tokenizer
        self._namer = logprobs.TokenNamer(service.tokenizer, body.return_tokens_as_token_ids)
        self._head = answers.head("cmpl", "text_completion", service.chosen_name)
        self._openings: dict[int, Opening] = {}  # by prompt
        self._offsets: dict[int, Offsets] = {}  # by choice, once it has begun
        self._unfinished = prompts
        self._prompt_tokens = self._cached = self._generated = 0
        self._handoff: Json = {}  # of all the prompts: one that failed, if any did

    def choices(self, prompt_index: int, output: RequestOutput) -> tuple[int, Array]:
        return prompt_index, Array(self._choices(prompt_index, output))

    def whole(self, by_prompt: dict[int, Array]) -> Pieces:
        choices = Array.joining(by_prompt[index] for index in sorted(by_prompt))
        return encode(self._head | {"choices": choices, "usage": self._usage()} | self._handoff)

    def events(self, prompt_index: int, output: RequestOutput) -> Pieces:
        options, choices = self._body.stream_options, list(self._choices(prompt_index, output))
        counted = {"usage": self._usage()} if options.continuous_usage_stats else {}
        events = [{**self._head, "choices": [choice], **counted} for choice in choices]
        self._unfinished -= output.finished
        if not self._unfinished:
            events[-1] |= self._handoff
        if options.include_usage and not self._unfinished:
            events.append(self._head | {"choices": [], "usage": self._usage()})
        return answers.events(events, named=False)

    def _usage(self) -> Json:
        return answers.usage(self._prompt_tokens, self._cached, self._generated)

    def _choices(self, prompt_index: int, output: RequestOutput) -> Iterator[Json]:
        if prompt_index not in self._openings:
            self._openings[prompt_index] = self._open(output)
            self._prompt_tokens += len(output.prompt_token_ids)
            self._cached += output.num_cached_tokens
        if (params := output.kv_transfer_params) and ("error" in params or not self._handoff):
            self._handoff = answers.handoff(output)
        for choice in output.outputs:
            raise_if_failed(choice)
            if self._body.only_echoes:
                reason = "abort" if choice.finish_reason == "abort" else "length"
                ending: Json = {"finish_reason": reason, "stop_reason": None, "weight_versions": []}
                choice = replace(choice, text="", token_ids=[], logprobs=[], **ending)
            self._generated += len(choice.token_ids)
            index = prompt_index * self._body.n + choice.index
            opening = None if index in self._offsets else self._openings[prompt_index]
            yield self._choice(index, choice, opening)

    def _open(self, output: RequestOutput) -> Opening:
        body, opening = self._body, Opening()
        tokens, positions = output.prompt_token_ids, output.prompt_logprobs or ()
        text = output.prompt or ""
        if body.echo and output.prompt is None and self._tokenizer:
            text = self._tokenizer.decode(tokens)
        if body.echo:
            opening.text = Text(text)
        if body.echo and body.logprobs is not None:
            spelt = b"".join(map(self._namer.spelling, tokens)).decode(errors="replace")
            if spelt.endswith(text):  # a BOS or a space that the tokenizer has added takes no room
                opening.offsets.characters = len(text) - len(spelt)
            opening.logprobs = self._logprobs(tokens, positions, opening.offsets, False)
        if body.return_token_ids:
            opening.fields["prompt_token_ids"] = Array(tokens)
        if body.prompt_logprobs is not None:
            opening.fields["prompt_logprobs"] = logprobs.prompt_logprobs(positions)
        return opening

    def _choice(self, index: int, choice: CompletionOutput, opening: Opening | None) -> Json:
        """Returns the JSON of a choice's output. `opening` is given only with its first."""
        body, scored = self._body, None
        if opening:
            self._offsets[index] = copy.copy(opening.offsets)
        if body.logprobs is not None:
            skips, offsets = body.skip_special_tokens is not False, self._offsets[index]
            scored = self._logprobs(choice.token_ids, choice.logprobs or (), offsets, skips)
            for name, echoed in opening.logprobs.items() if opening else ():
                scored[name] = Array.joining([echoed, scored[name]])
        written: Json = {
            "index": index,
            "text": opening.text.followed_by(choice.text) if opening else choice.text,
            "logprobs": scored,
            "finish_reason": choice.finish_reason,
            "stop_reason": choice.stop_reason,
            **answers.provenance(choice),
        }
        if body.return_token_ids:
            written["token_ids"] = choice.token_ids
        return written | opening.fields if opening else written

    def _logprobs(
        self, tokens: Sequence[int], positions: logprobs.Positions, offsets: Offsets, skips: bool
    ) -> dict[str, Array]:
        """Returns `logprobs`, and advances `offsets`. With `skips`, special tokens have no text."""
        spellings = (self._namer.spelling(token, skips) for token in tokens)
        starts = {"text_offset": Array(map(offsets.take, spellings))}
        return logprobs.completion_logprobs(tokens, positions, self._namer) | starts
