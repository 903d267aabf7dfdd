"""Reads messages and tools in the form of Chat Completions. Other protocols are put in it first.

Whatever an agent may have in its history is taken. Only what has no meaning, or what the model
cannot read, is refused.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic_core import from_json

from dsv4_jax.config.checks import error_context
from dsv4_jax.text.bounded_json import Budget
from dsv4_jax.text.chat import Conversation, Message, Tool
from dsv4_jax.text.chat.arguments import Function
from dsv4_jax.text.chat.conversation import AnswerFormat, Call, ChatMessage, Ending, ToolChoice
from dsv4_jax.text.chat.unknown import warn_ignored
from dsv4_jax.text.workers import check_cancelled

ROLES = "system", "developer", "latest_reminder", "user", "assistant", "tool"
MEDIA = re.compile("image|audio|video|file|document|screenshot|embeds|upload")
THOUGHTS = "thinking", "reasoning", "reasoning_text"  # kinds of content
NOT_IN_A_NAME = re.compile(r'["<>\n]')  # these would end a tool's name in a call's markup


def read_conversation(
    messages: Sequence[Message],
    tools: Sequence[Tool] | None = None,
    tool_choice: Any = None,
    *,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    **fields: Any,
) -> Conversation:
    """Validates a chat and returns its `Conversation`, whose other fields are `fields`."""
    parsed = read_messages(messages)
    if any(message.get("prefix") for message in messages[:-1]):
        raise ValueError("messages: only the last message can have prefix set.")
    ending: Ending = "reply" if add_generation_prompt else "closed"
    if continue_final_message or (messages and messages[-1].get("prefix")):
        ending = "continue"
    functions, choice = read_tools(tools), read_tool_choice(tool_choice)
    return Conversation(_with_instructions(parsed), functions, choice, ending=ending, **fields)


def read_messages(messages: Any) -> list[ChatMessage]:
    if not isinstance(messages, Sequence) or not all(isinstance(m, Mapping) for m in messages):
        raise ValueError('A conversation is a list of messages: {"role": ..., "content": ...}.')
    budget = Budget()  # for the arguments of all the calls
    with error_context("messages"):
        return [_message(message, budget) for message in messages]


def read_tools(tools: Any) -> list[Function]:
    """Reads the function tools, leaving out those that a host would run, such as a web search."""
    with error_context("tools"):
        functions = []
        for tool in objects(plain_json(tools), "tools"):
            if tool.get("type") in (None, "function"):
                functions.append(_function(tool.get("function", tool)))
            elif tool["type"] == "custom":
                raise ValueError("a custom tool needs the Responses protocol.")
            else:
                warn_ignored("hosted tool", text(tool["type"], "type"))
        return functions


def read_tool_choice(choice: Any) -> ToolChoice:
    match choice:
        case None | "auto" | "none" | "required":
            return ToolChoice(choice or "auto")
        case {"function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            return ToolChoice("required", frozenset([name]))
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": allowed}}:
            return ToolChoice(mode, frozenset(tool.name for tool in read_tools(allowed)))
    raise ValueError(
        f'tool_choice: it is "auto", "none", "required" or one of the functions, not {choice!r}. '
        "This server runs no tool itself."
    )


def read_response_format(form: Any) -> AnswerFormat:
    match form:
        case None | {"type": "text"}:
            return AnswerFormat()
        case {"type": "json_object"}:
            return AnswerFormat({"type": "object"}, shown={"type": "json_object"})
        case {"type": "json_schema", "json_schema": {"schema": dict() | bool() as schema}}:
            return AnswerFormat(schema, shown=schema)
        case {"type": "regex", "regex": str(regex)}:
            return AnswerFormat(regex=regex)
    raise ValueError("response_format: it is text, json_object, or json_schema with a schema.")


def text_parts(content: Any, *, is_result: bool = False) -> Iterator[str]:
    """Yields the text of each part of `content` that has any. Media are refused.

    In a tool's result, an object that is no known kind of part is data, and is written as JSON.
    """
    for part in content if isinstance(content, list | tuple) else [content]:
        match part:
            case None:
                pass
            case str():
                yield part
            case {"type": "document", "source": {"type": "text" | "content"} as source}:
                yield from text_parts([part.get("title"), part.get("context")])
                yield from text_parts(source.get("data", source.get("content")))
            case {"type": "search_result"}:
                yield from text_parts([part.get("title"), part.get("source")])
                yield from text_parts(part.get("content"))
            case {"type": str(kind)} if MEDIA.search(kind):
                raise ValueError(f"The model reads only text, not {kind!r} content.")
            case {"type": kind} if kind in THOUGHTS:
                pass
            case {"text": value} | {"refusal": value}:
                yield text(value, "text")
            case {"type": "tool_reference", "tool_name": value}:
                yield text(value, "text")
            case {"type": "json", "json": value}:
                yield _as_json(value)
            case dict() if is_result and not str(part.get("type")).endswith("text"):
                yield _as_json(part)
            case {"type": str(), "content": inner} | {"type": str(), "output": inner} if inner:
                # Such as the result of a tool that another host has run.
                yield from text_parts(inner, is_result=isinstance(inner, dict))
            case {"type": str(kind)} if not kind.endswith("text"):
                warn_ignored("kind of content", kind)
            case _:
                raise ValueError("content is text, or a list of parts that hold text.")


def _as_json(value: Any) -> str:
    return json.dumps(plain_json(value), ensure_ascii=False)


def text(value: Any, name: str) -> str:
    """Returns a field that must be a string. Null is an empty one."""
    if not isinstance(value, str | None):
        raise ValueError(f"{name} must be a string.")
    return value or ""


def objects(value: Any, name: str) -> Sequence[Mapping[str, Any]]:
    """Returns a field that must be a list of objects. Null is an empty one."""
    if value is None:
        return ()
    if not isinstance(value, list | tuple) or not all(isinstance(it, Mapping) for it in value):
        raise ValueError(f"{name} must be a list of objects.")
    return value


def plain_json(value: Any) -> Any:
    """Copies `value` as JSON would, which leaves no Python object and bounds the nesting."""
    try:
        return from_json(json.dumps(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"A chat is given only what JSON can hold: {error}.") from error


def _message(message: Message, budget: Budget) -> ChatMessage:
    check_cancelled()
    role = "tool" if message.get("role") == "function" else message.get("role")
    if role not in ROLES:
        raise ValueError(f"a message's role is one of {', '.join(ROLES)}; not {role!r}.")
    if media := [name for name in ("images", "audio") if message.get(name)]:
        raise ValueError(f"The model reads only text, not a message's {media[0]}.")
    content, name = message.get("content"), text(message.get("name"), "name")
    if role == "tool" and isinstance(content, dict) and "type" not in content:
        content = _as_json(content)
    if role != "assistant":
        call_id = text(message.get("tool_call_id"), "tool_call_id")
        parts = list(text_parts(content, is_result=role == "tool"))
        return ChatMessage(role, parts, call_id=call_id, name=name)

    thoughts = [
        text(part.get("thinking", part.get("text")), "thinking")
        for part in (content if isinstance(content, list | tuple) else ())
        if isinstance(part, Mapping) and part.get("type") in THOUGHTS
    ]
    reasoning = text(message.get("reasoning_content") or message.get("reasoning"), "reasoning")
    calls = objects(message.get("tool_calls"), "tool_calls")
    if not calls and message.get("function_call"):
        calls = [{"function": message["function_call"]}]
    parts = list(text_parts(content or message.get("refusal")))
    reasoning = reasoning or "\n\n".join(thoughts)
    return ChatMessage(role, parts, reasoning, [_call(call, budget) for call in calls], name=name)


def _call(call: Mapping[str, Any], budget: Budget) -> Call:
    match call:
        case {"function": {"name": str(name)} as function}:
            arguments = _arguments(function.get("arguments"), budget)
            return Call(text(call.get("id"), "id"), name, arguments)
    raise ValueError('tool_calls is a list of {"function": {"name": ..., "arguments": ...}}.')


def _arguments(raw: Any, budget: Budget) -> dict[str, Any]:
    """Returns a call's arguments as a dict.

    Anything that is not a JSON object, as after a truncated call, is wrapped in one, as in
    DeepSeek's code.
    """
    value = raw = plain_json(raw) if not isinstance(raw, str) else raw
    if raw is None or raw == "":
        return {}
    for _ in range(2):  # some clients encode them twice
        if not isinstance(value, str):
            break
        budget.spend("the JSON of the calls' arguments", value)
        try:
            value = from_json(value.encode())
        except ValueError:
            break
    return value if isinstance(value, dict) else {"arguments": raw}


def _function(function: Any) -> Function:
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        raise ValueError('a tool is {"type": "function", "function": {"name": ...}}.')
    if not name.strip() or NOT_IN_A_NAME.search(name):
        raise ValueError(f'the name {name!r} is empty, or holds ", <, > or a line break.')
    if not isinstance(schema := function.get("parameters"), dict | None):
        raise ValueError(f"the parameters of {name} must be a JSON schema.")
    return Function(name, schema or {}, function.get("strict") is True, function)


def _with_instructions(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Makes the developer's opening messages part of the system prompt, as OpenAI means them."""
    opening: list[ChatMessage] = []
    parts: list[str] = []
    for index, message in enumerate(messages):
        if message.role not in ("system", "developer"):
            return opening + messages[index:]
        if message.role == "system" or not opening:
            opening.append(replace(message, role="system", parts=(parts := [])))
        parts += message.parts
    return opening
