"""Parses a reply into its reasoning, its content and its tool calls, as the text arrives.

The result is the same wherever the text is cut, and each character is read a bounded number of
times. Markup that is slightly wrong is repaired, and text that fits nowhere becomes content.
"""

import functools
import re
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

from dsv4_jax.text.chat import tool_grammar as glm
from dsv4_jax.text.chat.arguments import Function
from dsv4_jax.text.chat.calls import CallWriter
from dsv4_jax.text.chat.conversation import Delta, tool_call
from dsv4_jax.text.chat.json_calls import JsonCallReader
from dsv4_jax.text.chat.tool_grammar import Dsml, JsonCalls, Markup
from dsv4_jax.text.tokenizer import END_OF_THOUGHT, START_OF_THOUGHT, TOOL_MARK

STOP = "\ud800"  # stands for the model's end token; decoded text never holds a lone surrogate
BLOCK_NAMES = "tool_calls", "function_calls", " calls", "toolcalls", "tool"  # as DSML gets written


class State(Enum):
    """Names the part of a reply that the parser is in."""

    THOUGHT = auto()
    DRAFT = auto()  # calls inside a thought, which count only if the thought is never closed
    TEXT = auto()
    NAME = auto()
    CALL = auto()  # between its arguments
    KEY = auto()
    GAP = auto()  # between a key and its value
    VALUE = auto()
    JSON = auto()  # a call that is one JSON object


class Tags:
    """Matches the tags that end a state, and maps each to the state that it leads to."""

    def __init__(self, leads_to: dict[str, State]) -> None:
        self.leads_to = leads_to = leads_to | {STOP: State.TEXT}
        self.whole = re.compile("|".join(map(re.escape, leads_to)))
        beginnings = {tag[:end] for tag in leads_to for end in range(1, len(tag))}
        self.begun = re.compile(f"(?:{'|'.join(map(re.escape, beginnings))}|)\\Z")
        self.longest = max(map(len, leads_to))


@functools.cache
def _tags(markup: Markup | None, own_lines: bool) -> dict[State, Tags]:
    """Returns the parser's transitions for `markup`. With None, it recognises no tool calls."""
    text: dict[str, State] = {}
    table: dict[State, dict[str, State]] = {}
    if isinstance(markup, Dsml):
        invoke, parameter = TOOL_MARK + markup.invoke, TOOL_MARK + markup.parameter
        blocks = {f"<{end}{TOOL_MARK}{it}>": State.TEXT for it in BLOCK_NAMES for end in ("", "/")}
        text = blocks | {f'<{invoke} name="': State.NAME}
        call = text | {f'<{parameter} name="': State.KEY, f"</{invoke}>": State.TEXT}
        call |= dict.fromkeys([f"</{parameter}>", f"</{TOOL_MARK}>"], State.CALL)
        value = {tag: to for tag, to in call.items() if tag not in text}
        value[f"</{TOOL_MARK}{markup.block}>{STOP}"] = State.TEXT
        table = {State.NAME: call, State.CALL: call, State.VALUE: value}
        table[State.KEY] = call | {'">': State.VALUE}
        text = text | {f"\n\n{tag}": to for tag, to in text.items()}
    elif isinstance(markup, JsonCalls):
        text = {glm.CALL: State.JSON, "\n" + glm.CALL: State.JSON}
        table = {State.JSON: {glm.CALL: State.JSON, glm.END_CALL: State.TEXT}}
    elif markup:
        text = {glm.CALL: State.NAME}
        call = text | {glm.KEY: State.KEY, glm.END_CALL: State.TEXT}
        table = {
            State.NAME: call,
            State.CALL: call,
            State.KEY: {glm.END_KEY: State.GAP, glm.VALUE: State.VALUE, glm.END_CALL: State.TEXT},
            State.GAP: call | {glm.VALUE: State.VALUE, glm.END_VALUE: State.CALL},
            State.VALUE: {glm.END_VALUE: State.CALL, glm.END_CALL + STOP: State.TEXT},
        }
    table[State.TEXT] = text
    table[State.DRAFT] = dict.fromkeys(
        [END_OF_THOUGHT, "\n" * own_lines + END_OF_THOUGHT], State.TEXT
    )
    table[State.THOUGHT] = table[State.DRAFT] | dict.fromkeys(text, State.DRAFT)
    return {state: Tags(leads_to) for state, leads_to in table.items()}


class ReplyParser:
    """Parses one choice. Without `functions`, the markup of calls is mere text.

    `thinks` is whether the prompt leaves a thought open. With None, the reply may open one. With
    `own_lines`, the line breaks around a thought's tags belong to them.
    """

    def __init__(
        self,
        markup: Markup | None,
        functions: Sequence[Function],
        thinks: bool | None,
        opened: bool,  # the prompt has begun the block of calls
        own_lines: bool,
    ) -> None:
        self._is_dsml = isinstance(markup, Dsml)
        self._tags = _tags(markup if functions else None, own_lines)
        self._own_lines, self._skips_line_breaks = own_lines, False
        self._functions = {function.name: function for function in functions}
        self._state, self._may_think = State.THOUGHT if thinks else State.TEXT, thinks is None
        self._held = ""  # may yet turn out to begin a tag
        self._gathered: list[str] = []  # since the last tag, and not yet sent
        self._after_markup = opened  # where white space alone is no content
        self._opener = self._key = ""  # the tag that began the open call, and its latest key
        self._call: CallWriter | None = None
        self._json: JsonCallReader | None = None
        self._deltas: list[Delta] = []

    def push(self, text: str, finish_reason: str | None = None) -> list[Delta]:
        """Parses more text, and returns the new deltas.

        A call that `max_tokens` cuts short stays open, so that it cannot pass for complete.
        """
        text = self._held + text
        if self._may_think:
            if START_OF_THOUGHT.startswith(text) and not finish_reason:
                self._held = text
                return []
            if text.startswith(START_OF_THOUGHT):
                self._state, text = State.THOUGHT, text.removeprefix(START_OF_THOUGHT)
                self._skips_line_breaks = self._own_lines
            self._may_think = False
        self._scan(text + STOP * (finish_reason == "stop"))
        if finish_reason not in (None, "stop"):
            self._cut_short()
        deltas, self._deltas = self._deltas, []
        return [delta for delta in deltas if delta.text or delta.kind == "end_call"]

    def _scan(self, text: str) -> None:
        offset = 0
        while found := (tags := self._tags[self._state]).whole.search(text, offset):
            self._take_text(text[offset : found.start()])
            self._cross_tag(found[0], tags.leads_to[found[0]])
            offset = found.end()
        begun = tags.begun.search(text, max(offset, len(text) - tags.longest))
        assert begun
        self._take_text(text[offset : begun.start()])
        self._held = begun[0]

    def _take_text(self, text: str) -> None:
        """Sends on text that holds no tag, or keeps it until the next tag tells what it is."""
        if self._skips_line_breaks:
            text = text.lstrip("\n")
            self._skips_line_breaks = not text
        if self._json:
            self._deltas += self._json.push(text)
        elif self._state is State.THOUGHT:
            self._deltas.append(Delta("reasoning", text))
        elif self._state is State.TEXT and (text.strip() or not self._after_markup):
            self._after_markup = False
            self._deltas.append(Delta("content", self._release() + text))
        elif self._state is State.VALUE and self._call:
            self._deltas += self._call.extend(text)
        else:
            self._gathered.append(text)

    def _release(self) -> str:
        gathered, self._gathered = "".join(self._gathered), []
        return gathered

    def _cross_tag(self, tag: str, following: State) -> None:
        """Moves to the state after `tag`, and settles the text that was gathered before it."""
        if self._json and self._json.in_string and tag != STOP:
            self._take_text(tag)
            return
        state, self._state, gathered = self._state, following, self._release()
        self._skips_line_breaks = self._own_lines and tag.endswith(END_OF_THOUGHT)
        if self._json:
            self._deltas += self._json.close()
            self._json = None
        elif state is State.THOUGHT:
            self._gathered = [tag] * (following is State.DRAFT)
        elif state is State.DRAFT:
            ends_in_call = re.search(f"(?:{TOOL_MARK}[ \\w]*>|{glm.END_CALL})\\s*\\Z", gathered)
            if tag == STOP and ends_in_call:
                self._scan(gathered + STOP)
            else:
                self._deltas.append(Delta("reasoning", gathered))
        elif state is State.TEXT:
            self._opener, self._after_markup = tag, True
        else:
            self._cross_tag_in_call(state, gathered, following)
            self._opener = tag
        if following is State.JSON:
            self._json = JsonCallReader(self._functions, tag)

    def _cross_tag_in_call(self, state: State, gathered: str, following: State) -> None:
        if state is State.NAME:
            name, gathered = self._split_name(gathered)
            if not name:
                self._deltas.append(Delta("content", self._opener + gathered))
                self._state = following if following is State.NAME else State.TEXT
                return
            self._call = CallWriter(name, self._functions)
            self._deltas.append(self._call.opening)
        call = self._call
        assert call
        if state is State.KEY and following is State.GAP:
            self._key = gathered.strip()
        elif state is State.KEY and following is State.VALUE:
            key, _, declared = gathered.partition('" string="')
            is_string = {"true": True, "false": False}.get(declared.lower())
            self._deltas += call.begin(key if self._is_dsml else key.strip(), is_string)
        elif state is State.GAP and (following is State.VALUE or gathered.strip()):
            self._deltas += call.begin(self._key, None)
            if following is not State.VALUE:  # its opening tag was left out
                self._deltas += call.extend(gathered) + call.end()
            else:
                self._deltas += call.stray(gathered)
        elif state is State.VALUE:
            self._deltas += call.end()
        else:
            self._deltas += call.stray(gathered)
        if following in (State.TEXT, State.NAME):
            self._deltas += call.close()
            self._call = None

    def _split_name(self, gathered: str) -> tuple[str, str]:
        """Returns a call's name, and whatever stands between it and the first argument."""
        found = re.match(r'([^"]*)"?\s*>?' if self._is_dsml else r"\s*([^\n{]*)", gathered)
        assert found
        return found[1].strip(), gathered[found.end() :]

    def _cut_short(self) -> None:
        self._take_text(self._held)
        self._held, gathered = "", self._release()
        if self._state is State.DRAFT:
            self._deltas.append(Delta("reasoning", gathered))
        elif self._state is State.NAME:
            self._deltas.append(Delta("content", self._opener + gathered))
        elif call := self._call or self._json:
            self._deltas += call.cut_short()


def as_message(deltas: Sequence[Delta]) -> dict[str, Any]:
    """Joins a reply's deltas into a message of Chat Completions."""
    texts: dict[str, list[str]] = {"reasoning": [], "content": []}
    calls: list[tuple[Delta, list[str]]] = []
    for delta in deltas:
        if delta.kind == "call":
            calls.append((delta, []))
        else:
            (texts[delta.kind] if delta.kind in texts else calls[-1][1]).append(delta.text)
    message: dict[str, Any] = {"role": "assistant", "content": "".join(texts["content"])}
    if texts["reasoning"]:
        message["reasoning_content"] = "".join(texts["reasoning"])
    if calls:
        joined = (tool_call(call.call_id, call.text, "".join(pieces)) for call, pieces in calls)
        message["tool_calls"] = list(joined)
    return message
