"""Reads a request of OpenAI's Responses into a conversation."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from dsv4_jax.text.chat import Conversation, Thinking
from dsv4_jax.text.chat.messages import objects, read_conversation, read_response_format, text
from dsv4_jax.text.chat.unknown import warn_ignored
from serving.rest import bodies
from serving.rest.bodies import Json, Objects

CUSTOM_INPUT = "input"  # a custom tool is shown as a function with this one string argument


class Reasoning(bodies.Fields):
    effort: str | int | None = None
    summary: str | None = None  # the reasoning itself is always sent


class Text(bodies.Fields):
    format: Json = {"type": "text"}


class Declared(NamedTuple):
    """Describes a tool both as the client knows it and as the model is shown it."""

    name: str
    namespace: str
    is_custom: bool
    shown: Json


class Body(bodies.Sampling):
    input: str | Objects
    instructions: str | None = None
    max_output_tokens: int | None = None
    stop: str | bodies.Strings | None = None
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    tools: Objects = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    include: bodies.Strings = []
    include_reasoning: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    chat_template_kwargs: Json = {}

    @functools.cached_property
    def declared(self) -> dict[str, Declared]:
        """Returns the tools that the client runs, by the names that the model calls them."""
        items = [] if isinstance(self.input, str) else self.input
        found = [tool for item in items for tool in objects(item.get("tools"), "input: tools")]
        return {_full_name(it.namespace, it.name): it for it in _declared([*self.tools, *found])}

    def conversation(self) -> Conversation:
        raw = self.input
        items: list[Json] = [{"role": "user", "content": raw}] if isinstance(raw, str) else raw
        if not (messages := _as_chat_messages(items)):
            raise ValueError("input: the conversation is empty.")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        last, form = messages[-1], self.text.format
        unfinished = items[-1].get("status") in ("in_progress", "incomplete")
        return read_conversation(
            system + messages,
            [tool.shown for tool in self.declared.values()],
            self._as_chat_choice(),
            continue_final_message=unfinished and last.get("tool_calls") == [],
            parallel_calls=self.parallel_tool_calls,
            answer=read_response_format(form | {"json_schema": form}),
            thinking=bodies.thinking(
                Thinking(None, self.reasoning.effort), self.chat_template_kwargs
            ),
        )

    def _as_chat_choice(self) -> Any:
        choice: Any = self.tool_choice
        match choice:
            case {"type": "function" | "custom", "name": str()}:
                return {"type": "function", "name": _called_name(choice)}
            case {"type": "allowed_tools", "mode": mode, "tools": list(allowed)}:
                return {"allowed_tools": {"mode": mode, "tools": self._allowed(allowed)}}
        return choice

    def _allowed(self, allowed: list[Any]) -> list[Json]:
        """Finds the tools that `allowed` names, singly or by their namespace."""
        listed = objects(allowed, "tool_choice: tools")
        names = {_called_name(tool) for tool in listed}
        return [
            declared.shown
            for name, declared in self.declared.items()
            if {name, declared.namespace} & names - {""}
        ]


def _as_chat_messages(items: Sequence[Json]) -> list[Json]:
    """Joins the items of one reply, which are its reasoning, text and calls, into one message."""
    messages: list[Json] = []

    def reply() -> Json:
        if not messages or "tool_calls" not in messages[-1]:
            messages.append({"role": "assistant", "content": [], "tool_calls": []})
        return messages[-1]

    for item in items:
        match kind := item.get("type") or "message":
            case "message" if item.get("role") == "assistant":
                content = item.get("content")
                reply()["content"] += content if isinstance(content, list) else [content]
            case "message":
                messages.append({"role": item.get("role"), "content": item.get("content")})
            case "reasoning":
                parts = objects(item.get("content") or item.get("summary"), "input: reasoning")
                thoughts = [{"type": "reasoning", "text": part.get("text")} for part in parts]
                reply()["content"] += thoughts
            case "function_call" | "custom_tool_call":
                custom = {CUSTOM_INPUT: item.get("input") or ""}
                arguments = item.get("arguments") if kind == "function_call" else custom
                function = {"name": _called_name(item), "arguments": arguments}
                reply()["tool_calls"].append({"id": item.get("call_id"), "function": function})
            case "function_call_output" | "custom_tool_call_output":
                result = {"tool_call_id": item.get("call_id"), "content": item.get("output")}
                messages.append({"role": "tool", **result})
            case "item_reference" | "compaction":
                raise ValueError(f"input: nothing is stored, so an item cannot be a {kind}.")
            case _:
                name = text(kind, "input: type")
                if name.startswith("input_") or any(
                    item.get(key) for key in ("text", "content", "output")
                ):
                    raise ValueError(f"input: the model cannot be shown an item of type {name!r}.")
                warn_ignored("kind of input item", name)
    return messages


def _declared(tools: Sequence[Mapping[str, Any]], namespace: str = "") -> Iterator[Declared]:
    for tool in tools:
        kind = text(tool.get("type", "function"), "tools: type")
        if kind == "function" and isinstance(tool.get("function"), dict):  # as in Chat Completions
            tool = tool["function"]
        name = text(tool.get("name"), "tools: name")
        if kind == "namespace":
            yield from _declared(objects(tool.get("tools"), "tools"), name)
        elif kind in ("function", "custom"):
            function = _as_function(tool) if kind == "custom" else tool
            shown = bodies.function_tool({**function, "name": name and _full_name(namespace, name)})
            yield Declared(name, namespace, kind == "custom", shown)
        else:
            warn_ignored("hosted tool", kind)


def _as_function(custom: Mapping[str, Any]) -> Json:
    if custom.get("name") == "apply_patch":
        return _apply_patch()
    argument = {"type": "string"}
    match custom.get("format"):
        case {"definition": str(grammar)}:
            argument["description"] = f"It must match this grammar:\n{grammar}"
    schema = {"type": "object", "properties": {CUSTOM_INPUT: argument}, "required": [CUSTOM_INPUT]}
    return {"description": custom.get("description"), "parameters": schema}


@functools.cache
def _apply_patch() -> Json:
    """Returns Codex's editing tool in the words with which DeepSeek shows it to its models."""
    import deepseek_recipe as recipe

    tools = [{"type": "custom", "name": "apply_patch"}]
    request = recipe.ResponsesRequest({"model": "DeepSeek-V4-Pro", "input": "Hi", "tools": tools})
    (tool,) = request.convert(recipe.ConversionOptions()).conversation.tools
    return {"description": tool.description, "parameters": tool.parameters}


def _called_name(item: Mapping[str, Any]) -> str:
    return _full_name(text(item.get("namespace"), "namespace"), text(item.get("name"), "name"))


def _full_name(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name
