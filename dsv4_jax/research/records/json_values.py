"""Reads JSON and JSON Lines alike, as values that follow one another."""

import json
import re
from collections.abc import Iterator
from typing import Any

from dsv4_jax.research.records.chats import is_conversation
from dsv4_jax.research.records.keys import MAIN_KEYS, plain_key
from dsv4_jax.research.records.record import Record, unique_keys

_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys)
_GAP = re.compile(r"[\s,]*")


def opens_as_json(text: str) -> bool:
    """Tells JSON from prose, which may open with a bracket too, but not with these."""
    return bool(re.match(r'\s*(\{\s*"|\[\s*(["{\[]|\d+\s*,))', text))


def json_records(name: str, text: str) -> list[Record]:
    """Returns a record for each value, unless the only value is a list of records or wraps one."""
    records = list(_values(name, text))
    match [record.value for record in records]:
        case [listed] if _lists_records(listed):
            return list(_values(name, text.replace("[", " ", 1).rstrip(", \t\n")[:-1]))
        case [dict(wrapper)] if listed := _wrapped(wrapper):
            return [Record(f"{name}, record {n}", each) for n, each in enumerate(listed, start=1)]
    return records


def _values(name: str, text: str) -> Iterator[Record]:
    line, start, end = 1, 0, 0
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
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
