"""Writes a reply in the events of OpenAI's Responses."""

import itertools
import time
import uuid
from collections.abc import Iterator
from typing import Any

from dsv4_jax import RequestOutput, SamplingParams
from dsv4_jax.text.chat.arguments import parse_json
from dsv4_jax.text.chat.conversation import Delta
from dsv4_jax.text.formats import ChatPrompt
from serving.chat import Reply
from serving.rest.bodies import Json
from serving.rest.encoding import Array
from serving.rest.responses.request import Body

ECHOED = "temperature", "top_p", "presence_penalty", "frequency_penalty"
# For each type of item: the prefix of its id, the name of its events, and the field of its text.
ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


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
