"""Writes a reply in the events of Anthropic's Messages."""

import uuid
from collections.abc import Iterator

from dsv4_jax import RequestOutput
from dsv4_jax.text.chat.arguments import parse_json
from dsv4_jax.text.chat.conversation import Delta
from dsv4_jax.text.formats import ChatPrompt
from serving.chat import Reply
from serving.rest.bodies import Json

STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# For each kind of text: the type of its block, that of its deltas, and the field that holds it.
BLOCKS = {
    "reasoning": ("thinking", "thinking_delta", "thinking"),
    "content": ("text", "text_delta", "text"),
    "arguments": ("tool_use", "input_json_delta", "partial_json"),
}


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
