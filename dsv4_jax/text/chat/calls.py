"""Turns the keys and values of a call, as a model writes them, into its JSON arguments."""

import uuid
from collections.abc import Mapping
from typing import Any

from dsv4_jax.text.chat.arguments import Function, parse_json, to_json
from dsv4_jax.text.chat.conversation import Delta

WRAPPERS = "arguments", "input"  # a model may put all its arguments inside one of these


class CallWriter:
    """Writes one call's arguments as a JSON object. A string value is streamed as it arrives."""

    def __init__(self, name: str, functions: Mapping[str, Function]) -> None:
        self.opening = Delta("call", name, f"call_{uuid.uuid4().hex[:24]}")
        self._function = functions.get(name) or Function(name, {})
        self._written: dict[str, Any] = {}
        self._strays: list[str] = []
        self._value: list[str] = []
        self._streams = False

    def takes_text(self, key: str) -> bool:
        """Says whether the argument `key` may be a string."""
        return self._function.argument(key, self._written).is_text(True)

    def json_value(self, key: str, written: str) -> list[Delta]:
        """Takes a whole argument from a markup in which every value is JSON."""
        if (value := parse_json(written)) is None:  # not the string "null", whatever the schema
            return [self._member(key, None, "null")]
        is_text = isinstance(value, str) and self.takes_text(key)
        return self.begin(key, is_text) + self.extend(value if is_text else written) + self.end()

    def begin(self, key: str, is_string: bool | None) -> list[Delta]:
        """Starts the argument `key`. `is_string` is what the markup declares, if anything."""
        self._key, self._is_string = key, is_string
        self._argument = self._function.argument(key, self._written)
        self._may_wrap = key in WRAPPERS and not self._function.declares(key)
        self._streams = self._argument.is_text(is_string) and not self._may_wrap
        return [self._member(key, None, '"')] if self._streams else []

    def extend(self, text: str) -> list[Delta]:
        """Adds text to the current argument's value."""
        self._value.append(text)
        return [Delta("arguments", to_json(text)[1:-1])] if self._streams else []

    def end(self) -> list[Delta]:
        """Ends the current argument, and returns whatever of it has not been sent."""
        written, self._value = "".join(self._value), []
        if self._streams:
            self._written[self._key], self._streams = written, False
            return [Delta("arguments", '"')]
        inner = parse_json(written) if self._may_wrap else None
        if inner and isinstance(inner, dict) and all(map(self._function.declares, inner)):
            return self._members(inner)
        is_text = self._argument.is_text(self._is_string)
        spelt = to_json(written) if is_text else self._argument.as_json(written, self._is_string)
        return [self._member(self._key, parse_json(spelt), spelt)]

    def stray(self, text: str) -> list[Delta]:
        """Takes text outside any argument, which may be all of them as a JSON object."""
        if isinstance(arguments := parse_json(text), dict):
            return self._members(arguments)
        self._strays += [text] if text.strip() else []
        return []

    def close(self) -> list[Delta]:
        """Ends the call. Stray text from between its arguments follows as content."""
        closing = Delta("arguments", "}" if self._written else "{}")
        return [closing, Delta("end_call"), Delta("content", "".join(self._strays))]

    def cut_short(self) -> list[Delta]:
        """Returns the unsent part of a truncated argument, and leaves the JSON unclosed."""
        unsent = "" if self._streams else "".join(self._value)
        return [self._member(self._key, None, unsent)] if unsent else []

    def _members(self, arguments: Mapping[str, Any]) -> list[Delta]:
        deltas = []
        for key, value in arguments.items():
            spelt = self._function.argument(key, self._written).as_json(to_json(value), False)
            deltas.append(self._member(key, value, spelt))
        return deltas

    def _member(self, key: str, value: Any, spelt: str) -> Delta:
        lead = ", " if self._written else "{"
        self._written[key] = value
        return Delta("arguments", f"{lead}{to_json(key)}: {spelt}")
