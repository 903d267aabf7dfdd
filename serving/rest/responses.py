"""POST /v1/responses. Nothing is stored, so each request brings its whole conversation."""

import asyncio
import time
import uuid
from typing import Any, Literal

import deepseek_recipe as recipe
from aiohttp import web

from dsv4_jax.text.chat import Thinking, check_text_only, recipe_errors, recipe_request
from serving.chat import Demands, Reply, Turn, take_strict
from serving.protocols import OPTIONS
from serving.rest import bodies, single
from serving.rest.bodies import Json, Objects
from serving.service import Service

TEXT_PARTS = "input_text", "output_text", "text", "reasoning_text"
ITEMS = (
    "message",
    "reasoning",
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
)
TOOLS = "function", "custom", "namespace"  # those that the client runs
ECHOED = "temperature", "top_p", "presence_penalty", "frequency_penalty", "max_output_tokens"


class Reasoning(bodies.Strict):
    effort: str | None = None
    summary: str | None = None  # the reasoning itself is always sent


class Text(bodies.Strict):
    format: Json | None = None
    verbosity: Literal["medium"] | None = None


class Body(bodies.Sampling):
    input: str | Objects
    instructions: str | None = None
    max_output_tokens: int | None = None
    stop: str | bodies.Strings | None = None
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    tools: Objects = []
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool = True
    include: list[Literal["reasoning.encrypted_content"]] = []
    background: Literal[False] = False
    store: Literal[False] = False
    top_logprobs: Literal[0] = 0
    truncation: Literal["disabled"] = "disabled"


async def respond(service: Service, request: web.Request) -> web.StreamResponse:
    service.check_room()
    body = await Body.read(request, service)
    params = body.params(max_tokens=body.max_output_tokens, stop=body.stop)
    name = f"resp_{uuid.uuid4().hex}"
    turn, reply = await asyncio.to_thread(_read, body, name, service)
    bodies.check_context("max_output_tokens", params.max_tokens, len(turn.tokens), service)

    def amend(event: Json) -> Json:
        response = event.get("response", event)
        if response.get("object") == "response":
            response |= body.given(*ECHOED, "parallel_tool_calls")
        if usage := response.get("usage"):
            usage["input_tokens_details"]["cache_write_tokens"] = 0
            usage["output_tokens_details"]["reasoning_tokens"] = reply.reasoning_tokens
        return event

    prompts, params = [turn.prompt(body.cache_salt)], turn.constrain(params)
    async with service.generating(prompts, params, streams=body.stream) as job:
        response = recipe.ResponsesResponse(name, service.name, int(time.time()), 0, 0)
        return await single.answer(request, job, reply, response, amend)


def _read(body: Body, name: str, service: Service) -> tuple[Turn, Reply]:
    _check_kinds(body)
    asked = Thinking(effort=body.reasoning.effort)
    fields = body.given("input", "instructions", "tools", "tool_choice")
    fields["text"] = body.text.model_dump(exclude_none=True)
    tools, strict = take_strict(body.tools)
    effort = service.chats.thinking(asked).effort
    settings = fields | {"input": "", "reasoning": {"effort": effort}}
    echoed = recipe_request(recipe.ResponsesRequest, settings)
    declared = recipe_request(recipe.ResponsesRequest, settings | {"tools": tools})
    with recipe_errors():
        echo, namespaces = echoed.echo(), declared.namespace_tool_map(OPTIONS)
    demands = Demands(one_call=not body.parallel_tool_calls, strict_tools=strict)
    turn = service.chats.read(recipe.ResponsesRequest, fields | {"tools": tools}, asked, demands)
    generator = recipe.ResponsesRequest.chunk_generator(turn.converted, name, service.name)
    return turn, Reply(turn, generator.with_namespace_tool_map(namespaces).with_echo(echo))


def _check_kinds(body: Body) -> None:
    """The recipe passes over what it does not know."""

    def check(field: str, kind: Any, known: tuple[str, ...]) -> None:
        if kind not in known:
            raise ValueError(f"{field} may hold {', '.join(known)}; but not {kind!r}.")

    for item in () if isinstance(body.input, str) else body.input:
        check("input", item.get("type") or "message", ITEMS)
        check_text_only(item.get("content"), TEXT_PARTS)
        check_text_only(item.get("output"), TEXT_PARTS)
    for tool in body.tools:
        check("tools", tool.get("type"), TOOLS)
        if tool["type"] == "custom" and tool.get("name") != "apply_patch":
            raise ValueError("tools: the only custom tool that the model knows is apply_patch.")
