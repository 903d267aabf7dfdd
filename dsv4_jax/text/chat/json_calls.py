"""Reads a tool call that is one JSON object, with a name and arguments, as its text arrives."""

import json
import re
from collections.abc import Mapping
from enum import Enum, auto

from dsv4_jax.text.chat.arguments import NOT_JSON, Function, parse_json, python_literal
from dsv4_jax.text.chat.calls import CallWriter
from dsv4_jax.text.chat.conversation import Delta

PIECES = re.compile(r'["\\{}\[\],:]|[^"\\{}\[\],:]+')  # one that gives structure, or a run of none
HEAD = re.compile(r'\s*\{\s*"name"\s*:\s*("[^"]*")\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')
ESCAPE = re.compile(r"\\ud[89ab][\da-f]{2}\\ud[c-f][\da-f]{2}|\\u[\da-f]{4}|\\.?", re.I | re.S)
LONGEST_ESCAPE = 12  # a surrogate pair
AMONG_ARGUMENTS = 2  # the depth inside the call's object and that of its arguments


class Part(Enum):
    """Names the part of a call that is being read."""

    HEAD = auto()  # up to the brace that opens the arguments
    KEY = auto()
    VALUE = auto()
    STRING = auto()  # a value that is streamed
    TAIL = auto()  # after the arguments
    WHOLE = auto()  # a call that begins in another way, and is read only at its end


class JsonCallReader:
    """Turns the text between a call's tags into deltas. `opener` is the tag that began it."""

    def __init__(self, functions: Mapping[str, Function], opener: str) -> None:
        self.in_string = False
        self._functions, self._opener = functions, opener
        self._part, self._depth, self._escaped = Part.HEAD, 0, False
        self._gathered: list[str] = []  # of the current part, and not yet sent
        self._key = ""

    def push(self, text: str) -> list[Delta]:
        deltas = [delta for piece in PIECES.findall(text) for delta in self._take(piece)]
        return deltas + (self._stream(final=False) if self._part is Part.STRING else [])

    def close(self) -> list[Delta]:
        """Ends the call, and supplies what the model has left out."""
        if self._part in (Part.HEAD, Part.WHOLE):
            return self._whole(self._release())
        deltas = self._end_value() if self._part in (Part.VALUE, Part.STRING) else []
        stray = self._release().strip(", \n").removeprefix("}").strip()
        return [*deltas, *self._writer.close(), Delta("content", stray)]

    def cut_short(self) -> list[Delta]:
        """Returns what has not been sent of a truncated call, and leaves its JSON unclosed."""
        if self._part in (Part.HEAD, Part.WHOLE):
            return [Delta("content", self._opener + self._release())]
        if self._part is Part.VALUE:
            self._writer.begin(self._key, False)
            self._writer.extend(self._release().strip())
        return self._stream(final=True) if self._part is Part.STRING else self._writer.cut_short()

    def _take(self, piece: str) -> list[Delta]:
        """Takes one of `PIECES`."""
        part, depth = self._part, self._depth
        if self.in_string:
            self.in_string = piece != '"' or self._escaped
            self._escaped = piece == "\\" and not self._escaped
            if part is Part.STRING and not self.in_string:
                return self._end_value()
            self._gathered.append(piece)
            return []
        self.in_string = piece == '"'
        self._depth += (piece in ("{", "[")) - (piece in ("}", "]"))
        if part in (Part.KEY, Part.VALUE) and depth == AMONG_ARGUMENTS:
            if piece in (",", "}"):
                deltas = self._end_value() if part is Part.VALUE else []
                self._part = Part.KEY if piece == "," else Part.TAIL
                return deltas + self._writer.stray(self._release())
            if part is Part.KEY and piece == ":":
                key = parse_json(written := self._release().strip())
                self._key = key if isinstance(key, str) else written.strip("\"'")
                self._part = Part.VALUE
                return []
            opens = part is Part.VALUE and self.in_string and not self._gathered
            if opens and self._writer.takes_text(self._key):
                self._part = Part.STRING
                return self._writer.begin(self._key, True)
        if part is not Part.VALUE or self._gathered or piece.strip():
            self._gathered.append(piece)
        return self._end_head() if part is Part.HEAD and self._depth == AMONG_ARGUMENTS else []

    def _end_head(self) -> list[Delta]:
        head = HEAD.fullmatch("".join(self._gathered))
        name = parse_json(head[1]) if head else None
        if not (isinstance(name, str) and name.strip()):
            self._part = Part.WHOLE
            return []
        self._part, self._gathered = Part.KEY, []
        return [self._begin_call(name)]

    def _begin_call(self, name: str) -> Delta:
        self._writer = CallWriter(name.strip(), self._functions)
        return self._writer.opening

    def _end_value(self) -> list[Delta]:
        part, self._part = self._part, Part.KEY
        if part is Part.STRING:
            return self._stream(final=True) + self._writer.end()
        written = self._release().strip()
        return self._writer.json_value(self._key, written) if written else []

    def _stream(self, *, final: bool) -> list[Delta]:
        """Sends on a string's text. Unless `final`, an escape that may be incomplete is held."""
        written = self._release()
        starts = () if final else (escape.start() for escape in ESCAPE.finditer(written))
        held = next((at for at in starts if at + LONGEST_ESCAPE > len(written)), len(written))
        self._gathered = [written[held:]] if written[held:] else []
        return self._writer.extend(ESCAPE.sub(_unescaped, written[:held]))

    def _whole(self, written: str) -> list[Delta]:
        """Reads a complete call in any order of keys. Anything else is content."""
        call = parse_json(written)
        call = python_literal(written) if call is NOT_JSON else call
        if isinstance(call, dict) and isinstance(name := call.get("name"), str) and name.strip():
            arguments = call.get("arguments", call.get("parameters")) or {}
            arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
            if isinstance(arguments, dict):
                deltas = [self._begin_call(name)]
                for key, value in arguments.items():
                    deltas += self._writer.json_value(key, json.dumps(value, ensure_ascii=False))
                return deltas + self._writer.close()
        return [Delta("content", self._opener + written)]

    def _release(self) -> str:
        gathered, self._gathered = "".join(self._gathered), []
        return gathered


def _unescaped(escape: re.Match[str]) -> str:
    """Returns what an escape stands for. One that JSON lacks, such as `\\d`, is kept as it is."""
    text = parse_json(f'"{escape[0]}"')
    return text if isinstance(text, str) else escape[0]
