"""Reads a request of Anthropic's Messages into a conversation."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from dsv4_jax.text.chat import Conversation, Message, Thinking
from dsv4_jax.text.chat.conversation import AnswerFormat
from dsv4_jax.text.chat.messages import objects, read_conversation, text, text_parts
from serving.rest import bodies
from serving.rest.bodies import Json, Objects

# The first line of Claude Code's system prompt. It differs each time, so would defeat the cache.
BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header.*\n?")


class OutputConfig(bodies.Fields):
    effort: str | int | None = None
    format: Json | None = None


class Chat(bodies.Body):
    """Holds the fields of a request that shape its prompt."""

    messages: Objects
    system: str | Objects | None = None
    tools: Objects = []
    tool_choice: Json = {"type": "auto"}
    thinking: bodies.Switch | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Json | None = None  # the earlier place of `output_config.format`
    chat_template_kwargs: Json = {}

    def conversation(self) -> Conversation:
        system = _system_parts(self.system)
        messages: list[Message] = [{"role": "system", "content": system}] if any(system) else []
        turns = [turn for message in self.messages for turn in _as_chat_messages(message)]
        if not turns:
            raise ValueError("messages: the conversation is empty.")
        requested = Thinking(self.thinking.on if self.thinking else None, self.output_config.effort)
        return read_conversation(
            messages + turns,
            [_as_chat_tool(tool) for tool in self.tools],
            _as_chat_choice(self.tool_choice),
            continue_final_message=turns[-1]["role"] == "assistant" and not turns[-1]["tool_calls"],
            parallel_calls=not self.tool_choice.get("disable_parallel_tool_use"),
            answer=_answer_format(self.output_config.format or self.output_format),
            thinking=bodies.thinking(requested, self.chat_template_kwargs),
        )


class Body(Chat, bodies.Sampling):
    max_tokens: int
    stop_sequences: bodies.Strings | None = None


def _system_parts(content: Any) -> list[str]:
    parts = ((part, BILLING_HEADER.sub("", part)) for part in text_parts(content))
    return [rest for part, rest in parts if rest or not part]


def _as_chat_messages(message: Json) -> Iterator[Message]:
    role, content = message.get("role"), message.get("content")
    is_text = isinstance(content, str)
    blocks = objects([{"text": content}] if is_text else content, "messages: content")
    if role == "assistant":
        calls = [
            {"id": it.get("id"), "function": {"name": it.get("name"), "arguments": it.get("input")}}
            for it in blocks
            if it.get("type") == "tool_use"
        ]
        others = [block for block in blocks if block.get("type") != "tool_use"]
        yield {"role": role, "content": others, "tool_calls": calls}
        return
    if role == "system":
        yield {"role": role, "content": _system_parts(blocks)}
        return
    if not blocks:
        yield {"role": role}
    for are_results, run in itertools.groupby(blocks, lambda it: it.get("type") == "tool_result"):
        if are_results:
            for block in run:
                call_id = text(block.get("tool_use_id"), "messages: tool_use_id")
                yield {"role": "tool", "tool_call_id": call_id, "content": block.get("content")}
        else:
            yield {"role": role, "content": list(run)}


def _as_chat_tool(tool: Json) -> Json:
    """Converts a tool to the form of Chat Completions.

    Anthropic's built-in tools, which have a versioned type and no schema to show, are returned
    unchanged.
    """
    if tool.get("type") not in (None, "custom") and "input_schema" not in tool:
        return tool
    return bodies.function_tool(tool | {"parameters": tool.get("input_schema")})


def _as_chat_choice(choice: Json) -> Any:
    match choice:
        case {"type": "auto" | "none" as mode}:
            return mode
        case {"type": "any"}:
            return "required"
        case {"type": "tool", "name": str(name)}:
            return {"type": "function", "name": name}
    raise ValueError("tool_choice: its type is auto, none, any, or tool with a name.")


def _answer_format(form: Json | None) -> AnswerFormat:
    match form:
        case None:
            return AnswerFormat()
        case {"type": "json_schema", "schema": dict(schema)}:
            return AnswerFormat(schema)
    raise ValueError("output_config.format must be json_schema with a schema.")
