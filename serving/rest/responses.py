"""Serves POST /v1/responses. Nothing is stored, so each request brings its whole conversation."""

import functools
import itertools
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from dsv4_jax import RequestOutput, SamplingParams
from dsv4_jax.sampling.params import WHAT_FITS
from dsv4_jax.text.chat import Conversation
from dsv4_jax.text.chat.arguments import parse_json
from dsv4_jax.text.chat.conversation import Delta
from dsv4_jax.text.chat.messages import objects, read_conversation, read_response_format, text
from dsv4_jax.text.chat.unknown import warn_ignored
from dsv4_jax.text.formats import ChatPrompt
from serving.chat import Reply
from serving.rest import bodies, single
from serving.rest.bodies import Json, Objects
from serving.rest.encoding import Array
from serving.service import Service

CUSTOM_INPUT = "input"  # a custom tool is shown as a function with this one string argument

ECHOED = "temperature", "top_p", "presence_penalty", "frequency_penalty"
# For each type of item: the prefix of its id, the name of its events, and the field of its text.
ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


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
            thinking=bodies.thinking(None, self.reasoning.effort, self.chat_template_kwargs),
        )

    def _as_chat_choice(self) -> Any:
        choice: Any = self.tool_choice
        match choice:
            case {"type": "function" | "custom", "name": str()}:
                return {"type": "function", "name": _called_name(choice)}
            case {"type": "allowed_tools", "mode": mode, "tools": list(allowed)}:
                names = {_called_name(it) for it in objects(allowed, "tool_choice: tools")} - {""}
                tools = self.declared.items()  # which are named singly, or by their namespace
                named = [tool.shown for name, tool in tools if {name, tool.namespace} & names]
                return {"allowed_tools": {"mode": mode, "tools": named}}
        return choice


def prepare(service: Service, data: bytes) -> single.Prepared:
    body = Body.parse(service, data)
    if "message.output_text.logprobs" in body.include:
        raise ValueError("include: only Completions and Chat Completions give log-probabilities.")
    kept = WHAT_FITS if body.truncation == "auto" else None
    limit = body.max_output_tokens
    params = body.params(service, max_tokens=limit, stop=body.stop, truncate_prompt_tokens=kept)
    prompt, batch = service.chat_batch(body.conversation(), params, body.cache_salt)
    bodies.check_context("max_output_tokens", limit, batch, service)
    return batch, Writer(body, prompt, params, service.chosen_name), body.stream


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
                if name.startswith("input_") or any(map(item.get, ("text", "content", "output"))):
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


class Writer:
    """Implements `single.Writer` with output items, of which one is open at a time."""

    def __init__(self, body: Body, prompt: ChatPrompt, params: SamplingParams, model: str) -> None:
        self.reply = Reply(prompt, body.include_reasoning)
        self.whole: Json = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            "store": False,
            "metadata": {},
            **dict.fromkeys(["error", "incomplete_details", "previous_response_id", "usage"]),
            **{name: getattr(params, name) for name in ECHOED},
            **body.model_dump(include={"instructions", "max_output_tokens", "reasoning", "text"}),
            **body.model_dump(include={"tool_choice", "parallel_tool_calls", "truncation"}),
            "tools": Array(body.tools),
        }
        self._declared, self._numbers = body.declared, itertools.count()
        self._items: list[Json] = []  # those that have ended
        self._open: Json | None = None
        self._pieces: list[str] = []  # of the open item

    def begin(self, output: RequestOutput) -> Iterator[Json]:
        self._prompt_tokens, self._cached = len(output.prompt_token_ids), output.num_cached_tokens
        yield self._event("created", response=dict(self.whole))
        yield self._event("in_progress", response=dict(self.whole))

    def add(self, delta: Delta) -> Iterator[Json]:
        if delta.kind == "call":
            yield from self._start(self._call(delta))
        elif delta.kind == "end_call":
            yield from self._stop("completed")
        else:
            kind = {"reasoning": "reasoning", "content": "message"}.get(delta.kind)
            if kind and (not self._open or self._open["type"] != kind):
                more: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
                yield from self._start({"type": kind, "content": [], **more})
            self._pieces.append(delta.text)
            if self._open and self._open["type"] != "custom_tool_call":  # which is sent only whole
                yield self._text_event("delta", delta=delta.text)

    def end(self) -> Iterator[Json]:
        reply = self.reply
        status = "incomplete" if reply.finish_reason == "length" else "completed"
        yield from self._stop(status)
        usage = {
            "input_tokens": self._prompt_tokens,
            "input_tokens_details": {"cached_tokens": self._cached, "cache_write_tokens": 0},
            "output_tokens": reply.tokens,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": self._prompt_tokens + reply.tokens,
        }
        self.whole |= {"status": status, "output": self._items, "usage": usage}
        if status == "incomplete":
            self.whole["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            self.whole["completed_at"] = int(time.time())
        yield self._event(status, response=self.whole)

    def _call(self, delta: Delta) -> Json:
        tool = self._declared.get(delta.text)
        kind = "custom_tool_call" if tool and tool.is_custom else "function_call"
        item = {"type": kind, "call_id": delta.call_id, "name": tool.name if tool else delta.text}
        namespace = {"namespace": tool.namespace} if tool and tool.namespace else {}
        return item | namespace | {ITEMS[kind][2]: ""}

    def _start(self, item: Json) -> Iterator[Json]:
        yield from self._stop("completed")
        item |= {"id": f"{ITEMS[item['type']][0]}_{uuid.uuid4().hex}", "status": "in_progress"}
        self._open, self._pieces = item, []
        yield self._event("output_item.added", output_index=len(self._items), item=item)
        if "content" in item:
            yield self._item_event("content_part.added", part=_part(item, ""))

    def _stop(self, status: str) -> Iterator[Json]:
        if not (item := self._open):
            return
        text, field = "".join(self._pieces), ITEMS[item["type"]][2]
        if item["type"] == "custom_tool_call":
            text = _custom_input(text)
            yield self._text_event("delta", delta=text)
        named = {"name": item["name"]} if item["type"] == "function_call" else {}
        yield self._text_event("done", **{field: text}, **named)
        filled: Json = {field: text}
        if "content" in item:
            filled = {"content": [_part(item, text)]}
            yield self._item_event("content_part.done", part=_part(item, text))
        done = item | filled | {"status": status}
        yield self._event("output_item.done", output_index=len(self._items), item=done)
        self._items.append(done)
        self._open = None

    def _text_event(self, stage: str, **fields: Any) -> Json:
        assert self._open
        scored: Json = {"logprobs": []} if self._open["type"] == "message" else {}
        return self._item_event(f"{ITEMS[self._open['type']][1]}.{stage}", **fields, **scored)

    def _item_event(self, kind: str, **fields: Any) -> Json:
        assert self._open
        location = {"item_id": self._open["id"], "output_index": len(self._items)}
        part = {"content_index": 0} if "content" in self._open else {}
        return self._event(kind, **location, **part, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", **fields, "sequence_number": next(self._numbers)}


def _part(item: Json, text: str) -> Json:
    if item["type"] == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _custom_input(arguments: str) -> str:
    """Returns the call's one string, whatever the model named it, or else all that it wrote."""
    parsed = parse_json(arguments)
    values = list(parsed.values()) if isinstance(parsed, dict) else []
    return values[0] if len(values) == 1 and isinstance(values[0], str) else arguments
