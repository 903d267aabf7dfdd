"""Serves POST /v1/messages and /v1/messages/count_tokens, as Anthropic has them."""

import itertools
import re
import uuid
from collections.abc import Iterator
from typing import Any

from aiohttp import web

from dsv4_jax import RequestOutput
from dsv4_jax.text.chat import Conversation, Message
from dsv4_jax.text.chat.arguments import parse_json
from dsv4_jax.text.chat.conversation import AnswerFormat, Delta
from dsv4_jax.text.chat.messages import objects, read_conversation, text, text_parts
from dsv4_jax.text.formats import ChatPrompt
from serving.chat import Reply
from serving.rest import answers, bodies, single
from serving.rest.bodies import Json, Objects
from serving.service import Service

# The first line of Claude Code's system prompt. It differs each time, so would defeat the cache.
BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header.*\n?")

STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# For each kind of text: the type of its block, that of its deltas, and the field that holds it.
BLOCKS = {
    "reasoning": ("thinking", "thinking_delta", "thinking"),
    "content": ("text", "text_delta", "text"),
    "arguments": ("tool_use", "input_json_delta", "partial_json"),
}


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
        on = self.thinking.on if self.thinking else None
        return read_conversation(
            messages + turns,
            [_as_chat_tool(tool) for tool in self.tools],
            _as_chat_choice(self.tool_choice),
            continue_final_message=turns[-1]["role"] == "assistant" and not turns[-1]["tool_calls"],
            parallel_calls=not self.tool_choice.get("disable_parallel_tool_use"),
            answer=_answer_format(self.output_config.format or self.output_format),
            thinking=bodies.thinking(on, self.output_config.effort, self.chat_template_kwargs),
        )


class Body(Chat, bodies.Sampling):
    max_tokens: int
    stop_sequences: bodies.Strings | None = None


async def count_tokens(service: Service, request: web.Request) -> web.Response:
    return answers.small({"input_tokens": await bodies.prepared(service, request, _count)})


def prepare(service: Service, data: bytes) -> single.Prepared:
    body = Body.parse(service, data)
    params = body.params(service, max_tokens=body.max_tokens, stop=body.stop_sequences)
    prompt, batch = service.chat_batch(body.conversation(), params, body.cache_salt)
    return batch, Writer(prompt, service.chosen_name), body.stream


def _count(service: Service, data: bytes) -> int:
    return len(service.chat_tokens(Chat.parse(service, data).conversation()))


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


class Writer:
    """Implements `single.Writer` with content blocks, of which one is open at a time."""

    def __init__(self, prompt: ChatPrompt, model: str) -> None:
        self.reply = Reply(prompt)
        self.whole: Json = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "model": model}
        self._blocks: list[Json] = []  # those that have ended
        self._open: Json | None = None
        self._pieces: list[str] = []  # of the open block

    def begin(self, output: RequestOutput) -> Iterator[Json]:
        usage = {
            "input_tokens": len(output.prompt_token_ids) - output.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": output.num_cached_tokens,
            "output_tokens": 0,
            "service_tier": "standard",
        }
        self.whole |= {"role": "assistant", "content": [], "usage": usage}
        self.whole |= {"stop_reason": None, "stop_sequence": None}
        yield {"type": "message_start", "message": dict(self.whole)}

    def add(self, delta: Delta) -> Iterator[Json]:
        if delta.kind == "call":
            call = {"type": "tool_use", "id": delta.call_id, "name": delta.text, "input": {}}
            yield from self._start(call)
        elif delta.kind == "end_call":
            yield from self._stop()
        else:
            kind, delta_kind, field = BLOCKS[delta.kind]
            if not self._open or self._open["type"] != kind:
                signed = {"signature": ""} if kind == "thinking" else {}
                yield from self._start({"type": kind, field: "", **signed})
            self._pieces.append(delta.text)
            yield self._event("delta", delta={"type": delta_kind, field: delta.text})

    def end(self) -> Iterator[Json]:
        yield from self._stop()
        reply = self.reply
        reason = "stop_sequence" if reply.stop_string else STOP_REASONS[reply.finish_reason or ""]
        ending = {"stop_reason": reason, "stop_sequence": reply.stop_string}
        usage = self.whole["usage"] | {"output_tokens": reply.tokens}
        self.whole |= {"content": self._blocks, "usage": usage, **ending}
        yield {"type": "message_delta", "delta": ending, "usage": usage}
        yield {"type": "message_stop"}

    def _start(self, block: Json) -> Iterator[Json]:
        yield from self._stop()
        self._open, self._pieces = block, []
        yield self._event("start", content_block=block)

    def _stop(self) -> Iterator[Json]:
        if not (block := self._open):
            return
        text, kind = "".join(self._pieces), block["type"]
        filled: Json = {kind: text}
        if kind == "tool_use":  # one that was cut short has no input
            filled = {"input": parsed if isinstance(parsed := parse_json(text), dict) else {}}
        elif kind == "thinking":  # clients send back only a thought that is signed
            filled["signature"] = signature = self.whole["id"]
            yield self._event("delta", delta={"type": "signature_delta", "signature": signature})
        yield self._event("stop")
        self._blocks.append(block | filled)
        self._open = None

    def _event(self, stage: str, **fields: Json) -> Json:
        return {"type": f"content_block_{stage}", "index": len(self._blocks), **fields}
