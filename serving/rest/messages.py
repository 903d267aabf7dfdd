"""POST /v1/messages and /v1/messages/count_tokens, as Anthropic has them."""

import asyncio
import time
import uuid
from typing import Literal

import deepseek_recipe as recipe
from aiohttp import web
from pydantic import Field

from dsv4_jax.text.chat import Thinking, check_text_only
from serving.chat import Demands, Reply, Turn, take_strict
from serving.rest import answers, bodies, single
from serving.rest.bodies import Json, Objects
from serving.service import Service

TEXT_BLOCKS = "text", "thinking", "tool_use", "tool_result"


class Switch(bodies.Strict):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = (
        None  # a target that the protocol demands; `max_tokens` is the limit
    )
    display: Literal["summarized"] | None = None


class Format(bodies.Strict):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(bodies.Strict):
    effort: str | None = None
    format: Format | None = None


class Conversation(bodies.Body):
    messages: Objects
    system: str | Objects | None = None
    tools: Objects | None = None
    tool_choice: Json = {}
    thinking: Switch | None = None
    output_config: OutputConfig = OutputConfig()
    cache_control: Json | None = None  # every prefix is cached

    def turn(self, service: Service) -> Turn:
        for content in (self.system, *(message.get("content") for message in self.messages)):
            check_text_only(content, TEXT_BLOCKS)
        if self.messages and self.messages[-1].get("role") == "assistant":
            raise ValueError(
                "messages cannot end with the assistant's. To continue one, use Chat Completions "
                "with prefix set to true in that message."
            )
        on = self.thinking.type != "disabled" if self.thinking else None
        tools, strict = take_strict(self.tools)
        fields = self.given("messages", "system", "tool_choice") | {"tools": tools}
        form = self.output_config.format
        demands = Demands(
            one_call=bool(self.tool_choice.get("disable_parallel_tool_use")),
            some_call=self.tool_choice.get("type") in ("any", "tool"),
            schema=form.schema_ if form else None,
            strict_tools=strict,
        )
        asked = Thinking(on, None if on is False else self.output_config.effort)
        return service.chats.read(recipe.MessagesRequest, fields, asked, demands)


class Body(Conversation, bodies.Sampling):
    max_tokens: int
    stop_sequences: bodies.Strings | None = None


async def respond(service: Service, request: web.Request) -> web.StreamResponse:
    service.check_room()
    body = await Body.read(request, service)
    params = body.params(max_tokens=body.max_tokens, stop=body.stop_sequences)
    turn = await asyncio.to_thread(body.turn, service)
    name = f"msg_{uuid.uuid4().hex}"
    reply = Reply(turn, recipe.MessagesRequest.chunk_generator(turn.converted, name, service.name))

    def amend(event: Json) -> Json:
        ending = event.get("delta", event)
        if ending.get("stop_reason") and reply.stop_string:
            ending |= {"stop_reason": "stop_sequence", "stop_sequence": reply.stop_string}
        return event

    prompts, params = [turn.prompt(body.cache_salt)], turn.constrain(params)
    async with service.generating(prompts, params, streams=body.stream) as job:
        response = recipe.MessagesResponse(name, service.name, int(time.time()), 0, 0)
        return await single.answer(request, job, reply, response, amend)


async def count_tokens(service: Service, request: web.Request) -> web.Response:
    body = await Conversation.read(request, service)
    turn = await asyncio.to_thread(body.turn, service)
    return answers.whole({"input_tokens": len(turn.tokens)})
