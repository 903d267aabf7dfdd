"""The three chat protocols, read by `deepseek-recipe` and put in the terms of Chat Completions."""

from collections.abc import Sequence
from typing import Any

import deepseek_recipe as recipe

from dsv4_jax.text.chat import Thinking, recipe_errors, recipe_request

Json = dict[str, Any]

OPTIONS = recipe.ConversionOptions(responses_web_search=recipe.WebSearchBehavior.Reject)


def convert(protocol: Any, fields: Json, thinking: Thinking) -> recipe.ConversationRequest:
    """`protocol` is one of the recipe's three kinds of request."""
    if protocol is recipe.ChatCompletionRequest:
        fields = fields | thinking.as_fields()
    elif thinking.on:
        name = "reasoning" if protocol is recipe.ResponsesRequest else "output_config"
        fields = fields | {name: {"effort": thinking.effort}}
    request = recipe_request(protocol, fields)
    with recipe_errors():
        return request.convert(OPTIONS.with_default_thinking_mode(bool(thinking.on)))


def chat_messages(protocol: Any, fields: Json) -> list[Json]:
    if protocol is recipe.ChatCompletionRequest:
        return fields["messages"]
    # The recipe keeps earlier thoughts only while thinking. Their fate is the template's to decide.
    unforced = {name: value for name, value in fields.items() if name != "tool_choice"}
    conversation = convert(protocol, unforced, Thinking(on=True)).conversation
    return list(map(_chat_message, conversation.messages))


def chat_tools(callable_: Sequence[recipe.ToolDefinition], given: Sequence[Json]) -> list[Json]:
    """A template spells a tool key by key, so one that was `given` in this form is kept whole."""
    by_name = {tool["function"]["name"]: tool for tool in given}
    return [by_name.get(tool.name) or _chat_tool(tool) for tool in callable_]


def _chat_message(message: recipe.Message) -> Json:
    calls = [
        {"id": it.id, "type": "function", "function": {"name": it.name, "arguments": it.arguments}}
        for it in message.tool_calls or ()
    ]
    return {
        "role": "system" if message.role == "latest_reminder" else message.role,
        "content": message.content,
        "reasoning_content": message.reasoning_content or None,
        "tool_calls": calls or None,
        "tool_call_id": message.tool_call_id,
    }


def _chat_tool(tool: recipe.ToolDefinition) -> Json:
    fields = {name: getattr(tool, name) for name in ("name", "description", "parameters")}
    function = {name: value for name, value in fields.items() if value is not None}
    return {"type": "function", "function": function}
