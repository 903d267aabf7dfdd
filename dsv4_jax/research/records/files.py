"""Reads a file of records: JSON, JSON Lines, CSV, TSV or text, gzipped or not."""

import gzip
import io
import json
import os
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from dsv4_jax.config.saving import File
from dsv4_jax.config.text_files import decode_text
from dsv4_jax.research.records import Record, unique_keys
from dsv4_jax.research.records.chats import is_conversation
from dsv4_jax.research.records.keys import MAIN_KEYS, plain_key
from dsv4_jax.research.records.spreadsheets import opens_with_header, table_records

SUFFIX_FORMS = {".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "csv"}
UNREAD_SUFFIXES = ".parquet", ".arrow", ".xlsx", ".xls", ".zip", ".tar", ".zst", ".bz2", ".xz"
MOST_UNZIPPED_BYTES = 256 << 20
GZIP_MAGIC = b"\x1f\x8b"
_JSON_OPENING = re.compile(r'\s*(\{\s*"|\[\s*(["{\[]|\d+\s*,))')  # prose may open with a bare [
_JSON_GAP = re.compile(r"[\s,]*")
_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys)


def read_records(file: File, form: str = "auto") -> list[Record]:
    """Reads `file`, or standard input for "-". `form` is "json", "csv", "text" or "auto"."""
    name = "standard input" if file == "-" else os.fspath(file)
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    if form == "auto" and suffix in UNREAD_SUFFIXES:
        raise ValueError(f"{name}: {suffix} files are not read. Save it as JSON Lines or CSV.")
    text = decode_text(_read_bytes(file, name), name)
    if form == "auto":
        form = SUFFIX_FORMS.get(suffix) or _form_of(name, text)
    text = text.replace("\n\ufeff", "\n")  # files that were joined keep their byte-order marks
    readers = {"json": _json_records, "csv": table_records, "text": _line_records}
    if not (records := readers[form](name, text) if text.strip() else []):
        raise ValueError(f"{name} holds no records.")
    return records


def records_of(file_or_values: File | Iterable[Any], noun: str) -> list[Record]:
    """Reads a file, or numbers the values of a list. `noun` is what an error calls one of them."""
    if isinstance(file_or_values, str | os.PathLike):
        return read_records(file_or_values)
    if not (values := list(enumerate(file_or_values))):
        raise ValueError(f"There are no {noun}s.")
    return [x if isinstance(x, Record) else Record(f"{noun} {index}", x) for index, x in values]


def stored_fields(record: Record, kind: str, newest: int) -> dict[str, Any]:
    """Checks a record of one of our own formats. Another program may leave out which it is."""
    if not isinstance(fields := record.value, dict):
        raise ValueError(f"A record of {kind} is a JSON object, not {type(fields).__name__}.")
    if fields.get("format", kind) != kind:
        raise ValueError(f"This is a record of {fields['format']}, where {kind} is needed.")
    if (version := fields.get("version", 1)) not in range(1, newest + 1):
        raise ValueError(f"This is version {version!r} of {kind}; this release reads to {newest}.")
    return fields


def _read_bytes(file: File, name: str) -> bytes:
    try:
        data = sys.stdin.buffer.read() if file == "-" else Path(file).expanduser().read_bytes()
    except OSError as error:
        raise ValueError(f"{name} cannot be read: {error.strerror}.") from error
    if not data.startswith(GZIP_MAGIC):
        return data
    try:
        data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MOST_UNZIPPED_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"{name} is a damaged gzip file: {error}.") from error
    if len(data) > MOST_UNZIPPED_BYTES:
        limit = f"{MOST_UNZIPPED_BYTES >> 20} MiB"
        raise ValueError(f"{name} unzips to more than {limit}. Unzip it yourself first.")
    return data


def _form_of(name: str, text: str) -> str:
    if _JSON_OPENING.match(text):
        return "json"
    return "csv" if opens_with_header(name, text) else "text"


def _line_records(name: str, text: str) -> list[Record]:
    lines = enumerate(text.split("\n"), start=1)
    return [Record(f"{name}, line {number}", line) for number, line in lines if line.strip()]


def _json_records(name: str, text: str) -> list[Record]:
    """Returns a record for each value, unless the only value is a list of records or wraps one."""
    records = list(_json_values(name, text))
    match [record.value for record in records]:
        case [listed] if _lists_records(listed):
            return list(_json_values(name, text.replace("[", " ", 1).rstrip(", \t\n")[:-1]))
        case [dict(wrapper)] if listed := _wrapped(wrapper):
            return [Record(f"{name}, record {n}", each) for n, each in enumerate(listed, start=1)]
    return records


def _json_values(name: str, text: str) -> Iterator[Record]:
    """Reads JSON and JSON Lines alike, as values that follow one another."""
    line, start, end = 1, 0, 0
    while (gap := _JSON_GAP.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        where = f"{name}, line {line}"
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(f"{where}: this record is not valid JSON ({error}).") from error
        except RecursionError as error:
            raise ValueError(f"{where}: this record is nested too deeply.") from error
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from error
        yield Record(where, value)


def _lists_records(value: Any) -> bool:
    """Says whether `value` is a list of records. A list of ids or messages is a single record."""
    match value:
        case [str() | list() | dict(), *_]:
            return not is_conversation(value)
    return False


def _wrapped(fields: dict[str, Any]) -> list[Any] | None:
    """Finds the records in {"prompts": [...]}, or in {"version": 1, "data": [{...}]}."""
    lists = [value for value in fields.values() if _lists_records(value)]
    if len(lists) == 1 and len(fields) == 1 and "messages" not in fields:
        return lists[0]
    if len(lists) != 1 or not isinstance(lists[0][0], dict):
        return None
    if MAIN_KEYS.intersection(map(plain_key, fields)):
        return None
    # A key beside the list, such as `system`, is meant for each record.
    shared = {key: value for key, value in fields.items() if value is not lists[0]}
    return [shared | each if isinstance(each, dict) else each for each in lists[0]]
