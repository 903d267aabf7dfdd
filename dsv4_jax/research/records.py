"""Files of records as people save them: JSON, JSON Lines or text. Each record knows its line."""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

File = str | os.PathLike[str]  # "-" is standard input

JSON_SUFFIXES = ".json", ".jsonl", ".ndjson"
_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte-order marks
_WRAPPER = re.compile(r'\{\s*"(?!messages")[^"]*"\s*:\s*(?=\[\s*["\[{])')  # as {"prompts": [
_DECODER = json.JSONDecoder()


class Record(NamedTuple):
    where: str
    value: Any


@contextmanager
def blaming(where: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from error


def read_records(file: File, form: str = "json") -> list[Record]:
    """`form` is "json", which covers JSON Lines, "text", with a record a line, or "auto"."""
    name, text = _read(file)
    if form == "auto":
        form = "json" if name.lower().endswith(JSON_SUFFIXES) or _opens_as_json(text) else "text"
    if form == "text":
        lines = enumerate((line.removeprefix("\ufeff") for line in text.split("\n")), start=1)
        records = [Record(f"{name}, line {n}", line) for n, line in lines if line.strip()]
    else:
        records = _Json(name, text).records()
    if not records:
        raise ValueError(f"{name} holds no records.")
    return records


def stored_fields(record: Record, kind: str, newest: int) -> dict[str, Any]:
    """Of a record of one of our own formats. Another program may leave out which it is."""
    if not isinstance(fields := record.value, dict):
        raise ValueError(f"A record of {kind} is a JSON object, not {type(fields).__name__}.")
    if fields.get("format", kind) != kind:
        raise ValueError(f"This is a record of {fields['format']}, where {kind} is needed.")
    if (version := fields.get("version", 1)) not in range(1, newest + 1):
        raise ValueError(f"This is version {version!r} of {kind}; this release reads to {newest}.")
    return fields


def _read(file: File) -> tuple[str, str]:
    name = "standard input" if file == "-" else os.fspath(file)
    try:
        data = sys.stdin.buffer.read() if file == "-" else Path(file).expanduser().read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ValueError(f"{name} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{name}, line {line}: this is not UTF-8. Save it as that.") from error
    return name, re.sub("\r\n?", "\n", text)


def _opens_as_json(text: str) -> bool:
    """Prose may open with a bracket too, but not with these."""
    return bool(re.match(r'[\s\ufeff]*(\{\s*"|\[\s*(["{\[]|\d+\s*,))', text))


class _Json:
    """Values one after another. One that stands alone and lists records is opened up."""

    def __init__(self, name: str, text: str) -> None:
        self._name, self._text, self._at = name, text, 0
        self._line, self._counted = 1, 0

    def records(self) -> list[Record]:
        self._take("")
        if listed := self._listed():
            return listed
        records = []
        while self._at < len(self._text):
            records.append(self._record())
        return records

    def _listed(self) -> list[Record]:
        """Nothing, and no move, unless the whole text is a list of records or wraps one."""
        start = self._at, self._line, self._counted
        if wrapper := _WRAPPER.match(self._text, self._at):
            self._at = wrapper.end()
        if self._take("[") and not re.match(r"[-\d\]]", self._text[self._at : self._at + 1]):
            records = [self._record()]
            while self._take(","):
                records.append(self._record())
            if not self._take("]"):
                raise ValueError(f"{self._where()}: a comma or a closing bracket is missing.")
            if (not wrapper or self._take("}")) and self._at == len(self._text):
                return records
        self._at, self._line, self._counted = start
        return []

    def _record(self) -> Record:
        where = self._where()
        try:
            value, self._at = _DECODER.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            raise ValueError(f"{where}: this record is not valid JSON ({error}).") from error
        except RecursionError as error:
            raise ValueError(f"{where}: this record is nested too deeply.") from error
        self._take("")
        return Record(where, value)

    def _take(self, mark: str) -> bool:
        if found := self._text.startswith(mark, self._at):
            space = _SPACE.match(self._text, self._at + len(mark))
            assert space
            self._at = space.end()
        return found

    def _where(self) -> str:
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return f"{self._name}, line {self._line}"
