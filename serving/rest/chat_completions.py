"""Serves POST /v1/chat/completions."""

from typing import Annotated, Literal

from aiohttp import web
from pydantic import Field

from dsv4_jax import CompletionOutput, RequestOutput
from dsv4_jax.text.chat import Conversation
from dsv4_jax.text.chat.conversation import Delta, tool_call
from dsv4_jax.text.chat.messages import read_conversation, read_response_format
from dsv4_jax.text.chat.replies import as_message
from dsv4_jax.text.formats import ChatPrompt
from serving import limits
from serving.chat import Reply
from serving.errors import raise_if_failed
from serving.rest import answers, bodies, logprobs
from serving.rest.bodies import Json, Objects
from serving.rest.encoding import Array, Pieces, encode
from serving.service import Batch, Service


class Reasoning(bodies.Fields):
    """Holds the thinking options as gateways such as OpenRouter spell them."""

    enabled: bool | None = None
    effort: str | int | None = None


class Chat(bodies.Body):
    """Holds the fields of a request that shape its prompt."""

    messages: Objects
    tools: Objects | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool = True
    response_format: Json | None = None
    thinking: bool | bodies.Switch | None = None
    enable_thinking: bool | None = None
    reasoning: bool | Reasoning = Reasoning()
    reasoning_effort: str | int | None = None
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def conversation(self) -> Conversation:
        thinking, reasoning = self.thinking, self.reasoning
        reasoning = Reasoning(enabled=reasoning) if isinstance(reasoning, bool) else reasoning
        switch = thinking.on if isinstance(thinking, bodies.Switch) else thinking
        switches = switch, self.enable_thinking, reasoning.enabled
        on = next((it for it in switches if it is not None), None)
        effort = self.reasoning_effort or reasoning.effort
        return read_conversation(
            self.messages,
            self.tools,
            self.tool_choice,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            parallel_calls=self.parallel_tool_calls,
            answer=read_response_format(self.response_format),
            thinking=bodies.thinking(on, effort, self.chat_template_kwargs),
        )


class Body(Chat, bodies.Choices):
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    include_reasoning: bool = True
    modalities: Annotated[list[Literal["text"]], Field(fail_fast=True)] = ["text"]


async def complete(service: Service, request: web.Request) -> web.StreamResponse:
    service.check_room()
    body, batch, writer = await bodies.prepared(service, request, _prepare)
    async with service.generating(batch, streams=body.stream) as job:
        write = writer.events if body.stream else writer.whole
        written = service.replies.each(job, write, echoes=body.return_token_ids)
        if body.stream:
            return await answers.stream(request, written, named=False)
        (pieces,) = [response async for response in written]
        return await answers.whole(request, pieces)


def _prepare(service: Service, data: bytes) -> tuple[Body, Batch, "Writer"]:
    body = Body.parse(service, data)
    if body.top_logprobs and not body.logprobs:
        raise ValueError("top_logprobs needs logprobs to be true.")
    limits.check_logprobs("top_logprobs", body.top_logprobs, service.options.max_logprobs)
    limit = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    scored = body.top_logprobs if body.logprobs else None
    params = body.params(service, max_tokens=getattr(body, limit), logprobs=scored)
    prompt, batch = service.chat_batch(body.conversation(), params, body.cache_salt)
    bodies.check_context(limit, getattr(body, limit), batch, service)
    return body, batch, Writer(body, prompt, service)


class Writer:
    """Writes a chat's outputs as one response, or as server-sent events."""

    def __init__(self, body: Body, prompt: ChatPrompt, service: Service) -> None:
        self._body = body
        self._namer = logprobs.TokenNamer(service.tokenizer, body.return_tokens_as_token_ids)
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = answers.head("chatcmpl", kind, service.chosen_name)
        self._replies = [Reply(prompt, body.include_reasoning) for _ in range(body.n)]
        self._calls = [0] * body.n  # the number of tool calls that each choice has begun
        self._opened = False

    def whole(self, _: int, output: RequestOutput) -> Pieces:
        choices = []
        for choice in output.outputs:
            raise_if_failed(choice)
            reply = self._replies[choice.index]
            message = as_message(reply.push(choice))
            if "reasoning_content" in message:
                message["reasoning"] = message["reasoning_content"]  # vLLM's name
            written = _choice(choice.index, reply.finish_reason, message=message)
            choices.append(written | self._token_fields(choice))
        ending = {"choices": choices, "usage": self._usage(output)}
        return encode(self._head | ending | self._prompt_fields(output) | answers.handoff(output))

    def events(self, _: int, output: RequestOutput) -> Pieces:
        head, options = self._head, self._body.stream_options
        pieces = [piece for choice in output.outputs for piece in self._stream_choices(choice)]
        counted = {"usage": self._usage(output)} if options.continuous_usage_stats else {}
        events = [{**head, "choices": [piece], **counted} for piece in pieces]
        if not self._opened:
            events[0] |= self._prompt_fields(output)
        self._opened = True
        if output.finished:
            events[-1] |= answers.handoff(output)
        if output.finished and options.include_usage:
            events.append(head | {"choices": [], "usage": self._usage(output)})
        return answers.events(events, named=False)

    def _stream_choices(self, choice: CompletionOutput) -> list[Json]:
        """Returns the `choices` item of each event for a choice's new output.

        Tokens are reported as they come, even while the parser holds their text back.
        """
        raise_if_failed(choice)
        index, reply = choice.index, self._replies[choice.index]
        deltas: list[Json] = [] if reply.tokens else [{"role": "assistant", "content": ""}]
        deltas += [self._delta(index, it) for it in reply.push(choice) if it.kind != "end_call"]
        pieces = [_choice(index, None, delta=delta) for delta in deltas]
        token_fields = self._token_fields(choice)
        if reply.finish_reason or (token_fields and not pieces):
            pieces.append(_choice(index, reply.finish_reason, delta={"content": ""}))
        if token_fields:
            pieces[-1] |= token_fields
        return pieces

    def _delta(self, index: int, delta: Delta) -> Json:
        if delta.kind == "content":
            return {"content": delta.text}
        if delta.kind == "reasoning":
            return {"content": None, "reasoning_content": delta.text, "reasoning": delta.text}
        call: Json = {"function": {"arguments": delta.text}}
        if delta.kind == "call":
            self._calls[index] += 1
            call = tool_call(delta.call_id, delta.text, "")
        return {"tool_calls": [{"index": self._calls[index] - 1, **call}]}

    def _token_fields(self, choice: CompletionOutput) -> Json:
        fields: Json = {"stop_reason": choice.stop_reason} if choice.finish_reason else {}
        fields |= answers.provenance(choice)
        if choice.logprobs is not None:
            fields["logprobs"] = logprobs.chat_logprobs(
                choice.token_ids, choice.logprobs, self._body.top_logprobs, self._namer
            )
        if self._body.return_token_ids:
            fields["token_ids"] = choice.token_ids
        return fields

    def _prompt_fields(self, output: RequestOutput) -> Json:
        fields: Json = {}
        if output.prompt_logprobs is not None:
            fields["prompt_logprobs"] = logprobs.prompt_logprobs(output.prompt_logprobs)
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = Array(output.prompt_token_ids)
        return fields

    def _usage(self, output: RequestOutput) -> Json:
        generated = sum(reply.tokens for reply in self._replies)
        details = {"reasoning_tokens": sum(reply.reasoning_tokens for reply in self._replies)}
        usage = answers.usage(len(output.prompt_token_ids), output.num_cached_tokens, generated)
        return usage | {"completion_tokens_details": details}


def _choice(index: int, finish_reason: str | None, **fields: Json) -> Json:
    return {"index": index, **fields, "logprobs": None, "finish_reason": finish_reason}
