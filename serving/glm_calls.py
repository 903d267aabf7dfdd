"""Respells GLM's tool calls in DeepSeek's markup, from which the recipe writes every protocol."""

import json
import uuid
from collections.abc import Sequence
from enum import Enum, unique

import deepseek_recipe as recipe

from dsv4_jax.text.arguments import Function
from dsv4_jax.text.tokenizer import END_OF_THOUGHT
from dsv4_jax.text.tool_grammar import CALL, END_CALL, END_KEY, END_VALUE, KEY, VALUE

MARK = uuid.uuid4().hex  # in place of DeepSeek's, which GLM may write as mere text
DSML_TOKENS = recipe.SpecialTokens(dsml=MARK)
END_PARAMETER, END_INVOKE = f"</{MARK}parameter>\n", f"</{MARK}invoke>\n"


@unique
class In(Enum):
    """Where a reply is, and the tags that lead on from there."""

    THOUGHT = END_OF_THOUGHT, CALL
    MUSING = (END_OF_THOUGHT,)  # calls inside a thought, which count only if it is never closed
    TEXT = (CALL,)  # after a call it is dropped, as the recipe drops it
    NAME = KEY, END_CALL
    ARG_KEY = (END_KEY,)
    GAP = VALUE, END_CALL
    ARG_VALUE = (END_VALUE,)
    ARGUMENTS = END_CALL, KEY


class GlmCalls:
    """Its output is the same wherever the text is cut. A string argument streams as it comes."""

    def __init__(self, functions: Sequence[Function], thinks: bool) -> None:
        self._functions = {function.name: function for function in functions}
        self._place = In.THOUGHT if thinks else In.TEXT
        self._streams = True  # or else the text up to the next tag is needed whole
        self._called = False
        self._held, self._gathered = "", list[str]()

    def push(self, text: str, finish_reason: str | None = None) -> str:
        self._held += text
        written = []
        while found := [
            (at, tag) for tag in self._place.value if (at := self._held.find(tag)) >= 0
        ]:
            at, tag = min(found)
            before, self._held = self._held[:at], self._held[at + len(tag) :]
            written += [self._take(before), self._pass(tag)]
        start = self._held.rfind("<")
        begins_tag = start >= 0 and any(t.startswith(self._held[start:]) for t in self._place.value)
        safe = start if begins_tag and not finish_reason else len(self._held)
        written.append(self._take(self._held[:safe]))
        self._held = self._held[safe:]
        return "".join(written) + (self._finish(finish_reason) if finish_reason else "")

    def _take(self, text: str) -> str:
        if self._streams:
            return text
        self._gathered.append(text)
        return ""

    def _go(self, place: In, *, streams: bool = False) -> str:
        """Returns what was gathered in the place that it leaves."""
        gathered, self._gathered = "".join(self._gathered), []
        self._place, self._streams = place, streams
        return gathered

    def _pass(self, tag: str) -> str:
        match self._place:
            case In.THOUGHT if tag == CALL:
                self._go(In.MUSING)
                return self._take(tag)
            case In.THOUGHT | In.MUSING:
                return self._go(In.TEXT, streams=True) + tag
            case In.TEXT:
                self._go(In.NAME)
            case In.NAME:
                name = self._go(In.ARGUMENTS).strip().replace('"', "")
                self._function = self._functions.get(name) or Function(name, {}, strict=False)
                block = "" if self._called else f"\n\n<{MARK}tool_calls>\n"
                self._called = True
                return f'{block}<{MARK}invoke name="{name}">\n{self._pass(tag)}'
            case In.ARGUMENTS | In.GAP if tag == END_CALL:
                self._go(In.TEXT)
                return END_INVOKE
            case In.ARGUMENTS:
                self._go(In.ARG_KEY)
            case In.ARG_KEY:
                self._key = self._go(In.GAP).strip()
                self._argument = self._function.argument(self._key)
            case In.GAP:
                self._go(In.ARG_VALUE, streams=self._argument.is_text)
                return self._parameter(is_text=True) if self._streams else ""
            case In.ARG_VALUE:
                return self._value() + END_PARAMETER
        return ""

    def _finish(self, reason: str) -> str:
        """A call that is cut short stays open, so that it cannot pass for a whole one."""
        match self._place:
            case In.MUSING:
                musing = self._go(In.TEXT, streams=True)
                called = reason == "stop" and musing.rstrip().endswith(END_CALL)
                return END_OF_THOUGHT + self.push(musing, reason) if called else musing
            case In.TEXT if self._called:
                return f"</{MARK}tool_calls>"
            case In.NAME if not self._called:
                return CALL + self._go(In.TEXT)
            case In.ARG_VALUE:
                return self._value()
        return ""

    def _value(self) -> str:
        streamed, written = self._streams, self._go(In.ARGUMENTS)
        if streamed:
            return ""
        is_json = self._argument.is_json(written)
        return self._parameter(is_text=not is_json) + (written.strip() if is_json else written)

    def _parameter(self, *, is_text: bool) -> str:
        return f'<{MARK}parameter name={_quoted(self._key)} string="{json.dumps(is_text)}">'


def _quoted(key: str) -> str:
    """The recipe reads up to a quotation mark, and puts what it has read into JSON as it is."""
    return '"' + json.dumps(key, ensure_ascii=False)[1:-1].replace('\\"', "\\u0022") + '"'
