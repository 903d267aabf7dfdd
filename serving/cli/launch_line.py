"""Reads a command line in any of the spellings that `vllm serve` takes."""

import argparse
import json
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from dsv4_jax.config.checks import error_context
from dsv4_jax.config.text_files import decode_text
from dsv4_jax.config.vllm import check_argument, parse_value
from dsv4_jax.config.vllm.arguments import ARGUMENTS, SHORT_FLAGS
from serving.cli.flags import flag

_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)(?:\.([\w.-]+\+?))?(?:=(.*))?", re.DOTALL)


class Parser(argparse.ArgumentParser):
    """Accepts vLLM's other flags, and its spellings, in any command that has the flags of `LLM`.

    The spellings are short forms, underscores, dotted JSON keys and `--config`. They are rewritten
    before argparse sees them, so that `--help` lists only what has an effect.
    """

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = list(sys.argv[1:] if args is None else args)
        if "--tensor-parallel-size" in self._option_string_actions:
            end = words.index("--") if "--" in words else len(words)
            try:
                words[:end] = self._rewritten(self._with_config(words[:end]))
            except ValueError as error:
                self.error(str(error))
        return super().parse_known_args(words, namespace)

    def _with_config(self, words: list[str]) -> list[str]:
        """Puts the flags of any `--config` file before the others, which therefore win."""
        finder = argparse.ArgumentParser(self.prog, add_help=False, allow_abbrev=False)
        finder.add_argument("--config", action="append", default=[])
        found, words = finder.parse_known_args(words)
        values: dict[str, Any] = {}
        for file in found.config:
            values |= _read_config(file)
        first = next((i for i, word in enumerate(words) if _FLAG.fullmatch(word)), len(words))
        if first and self.get_default("model") is None:  # MODEL is given, in place of --model
            values.pop("model", None)
        from_config = [word for name, value in values.items() for word in self._words(name, value)]
        return [*words[:first], *from_config, *words[first:]]

    def _words(self, name: str, value: Any) -> list[str]:
        """Spells one entry of a config file as flags."""
        spelling, opposite = flag(name), flag(f"no_{name}")
        action = self._option_string_actions.get(spelling)
        if not (action or name.partition(".")[0] in ARGUMENTS or "." in name):
            raise ValueError(f"--config sets {name!r}, which is not a flag.")
        if value is None or value == []:
            return []
        if isinstance(value, bool) and "." not in name:
            negatable = opposite in self._option_string_actions or not action
            return [spelling] if value else [opposite] * negatable
        if isinstance(value, list) and action:
            if action.nargs == "+":
                return [spelling, *map(_as_text, value)]
            if isinstance(action, argparse._AppendAction):
                return [f"{spelling}={_as_text(each)}" for each in value]
        return [f"--{name}={_as_text(value)}"]

    def _rewritten(self, words: Iterable[str]) -> Iterator[str]:
        """Yields the words that are this parser's, after checking and dropping vLLM's others."""
        actions, rest = self._option_string_actions, deque(words)
        objects: dict[str, Any] = {}  # the JSON that each flag has been given so far
        while rest:
            word = _expanded(rest.popleft())
            match = _FLAG.fullmatch(word)
            if not match or (match[1] in actions and match[1] in SHORT_FLAGS):
                yield word
                continue
            head, path, value = match.groups()
            name = SHORT_FLAGS.get(head, head.removeprefix("--")).replace("-", "_")
            spelling = flag(name)
            if spelling not in actions and name.removeprefix("no_") not in ARGUMENTS:
                yield word  # an abbreviation, or an error for argparse to report
                continue
            if path:
                text = _next_value(word, rest) if value is None else value
                objects[name] = _with_key(objects.get(name), path, text)
                value = json.dumps(objects[name])
            elif value is not None or rest:
                objects[name] = parse_value(rest[0] if value is None else value)
            if spelling in actions:
                yield spelling if value is None else f"{spelling}={value}"
            else:
                _check_flag(name, value, rest)


def _check_flag(name: str, text: str | None, rest: deque[str]) -> None:
    """Consumes the values of one of vLLM's flags from `rest`, and refuses an unsupported one."""
    positive = name.removeprefix("no_")
    values = ARGUMENTS[positive].values
    if values == "0" or name != positive:
        value = name == positive if text is None else parse_value(text)
    else:
        value = parse_value(_next_value(flag(name), rest) if text is None else text)
        while values == "+" and text is None and rest and not _FLAG.fullmatch(rest[0]):
            value = [value, rest.popleft()]
    check_argument(positive, value, flag(name))


def _expanded(word: str) -> str:
    """Spells out vLLM's -O3, the one short form that may be joined to its value."""
    if word == "-O":
        return "--optimization-level"
    return re.sub(r"^-O=?(\d)$", r"--optimization-level=\1", word)


def _next_value(spelling: str, rest: deque[str]) -> str:
    if not rest or _FLAG.fullmatch(rest[0]):
        raise ValueError(f"{spelling} needs a value.")
    return rest.popleft()


def _with_key(whole: Any, path: str, text: str) -> dict[str, Any]:
    """Sets a nested key, such as `a.b`. With `a.b+`, it appends values that commas separate."""
    whole = whole if isinstance(whole, dict) else {}
    key, _, inner = path.partition(".")
    if inner:
        return whole | {key: _with_key(whole.get(key), inner, text)}
    if not key.endswith("+"):
        return whole | {key: parse_value(text)}
    earlier = whole.get(key[:-1])
    items = map(parse_value, text.split(","))
    return whole | {key[:-1]: [*(earlier if isinstance(earlier, list) else ()), *items]}


def _as_text(value: Any) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict | list | bool) else str(value)


def _read_config(file: str) -> dict[str, Any]:
    import yaml

    with error_context(f"--config {file} cannot be read", OSError, yaml.YAMLError, RecursionError):
        values = yaml.safe_load(decode_text(Path(file).expanduser().read_bytes(), file))
    if not isinstance(values, dict | None):
        raise ValueError(f"--config {file} must map the names of flags to their values.")
    return {str(key).lstrip("-").replace("-", "_"): value for key, value in (values or {}).items()}
