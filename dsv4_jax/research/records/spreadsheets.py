"""Reads CSV and TSV: a header that names the keys, and then a record in each row."""

import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

from dsv4_jax.config.checks import error_context
from dsv4_jax.research.records import Record, keys, unique_keys

SEPARATORS = ",", "\t", ";", "|"
NO_SEPARATOR = "\0"  # for a single column, whose commas spreadsheets and people leave unquoted
MOST_TITLE_LINES = 20
JSON_COLUMNS = frozenset(
    (*keys.ID_KEYS, *keys.REPLY_ID_KEYS, *keys.MASK_KEYS, *keys.CHAT_KEYS, *keys.CHAT_OPTION_KEYS)
) - {"system", "reasoning_effort"}
# Any other column holds text, unless it lists messages, as `prompt` may, or numbers, as `labels`.
_NUMBERS = re.compile(r"\[-?\d+(, ?-?\d+)*\]")
_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content|from)["']""")
_UNCLEAR_NUMBER = re.compile(
    r"""-?\d+,(\d\d?|\d{4,}) | -?\d+(\.\d{3})+(,\d+|\.\d{3})  # 2,5 and 1.234,5
    | -?\d+([\s']\d{3})+([.,]\d+)?                          # 1 234
    | \([\d.,]+\) | [\d.,]+-                                # negative, to an accountant
    | nan | \#n/a | \#[\w/]+[!?]                            # a formula that failed""",
    re.VERBOSE | re.IGNORECASE,
)


def opens_with_header(name: str, text: str) -> bool:
    """Tells a table from prose such as "Text, images and sound", where no suffix does."""
    titles, separator, header = _find_header(text.lstrip())
    known = len(keys.MAIN_KEYS.intersection(map(keys.plain_key, header)))
    only_names = known == 1 and all(re.fullmatch(r"\w*", each) for each in header)
    if titles and known == 1 and separator == "\t" and not only_names:
        raise ValueError(
            f"{name} may be text, or a table with titles above the header {header}. If it is a "
            "table, name it .tsv. For prompts, --prompts-format also says which."
        )
    return known > 1 or separator == "\t" or (only_names and not titles)


def table_records(name: str, text: str) -> list[Record]:
    """Returns a record for each row, skipping titles, empty rows and repeats of the header."""
    if text.lstrip().startswith("```"):
        raise ValueError(f"{name} is inside a Markdown code fence. Remove the lines of ```.")
    titles, separator, header = _find_header(text)
    if not header:
        raise ValueError(
            f"{name} has no header that names a column such as prompt, text, messages, question "
            f"or answer. It starts with {text.strip()[:60]!r}."
        )
    records = []
    for where, cells in _rows(name, f"{text}\n".split("\n", titles + 1), separator):
        if any(map(str.strip, cells)) and cells != header:
            with error_context(where):
                records.append(Record(where, _fields(header, cells, separator)))
    return records


def _find_header(text: str) -> tuple[int, str, list[str]]:
    """Returns the number of lines above the header, its separator, and its columns if any.

    The header is the first line with a known column, split so that it has the most of them.
    """
    for titles, line in enumerate(text.split("\n", MOST_TITLE_LINES + 1)[: MOST_TITLE_LINES + 1]):
        best, most = None, 0
        for separator in (NO_SEPARATOR, *SEPARATORS):
            with suppress(csv.Error):
                columns = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                if (known := sum(keys.plain_key(x) in keys.MAIN_KEYS for x in columns)) > most:
                    best, most = (titles, separator, columns), known
        if best:
            return best
    return 0, NO_SEPARATOR, []


def _rows(name: str, parts: list[str], separator: str) -> Iterator[tuple[str, list[str]]]:
    """Yields each row's location and cells. `parts` are the titles, the header and the rest."""
    *above, body = parts
    csv.field_size_limit(max(csv.field_size_limit(), len(body)))  # 128 kB is a short prompt
    padded = f"{separator} " in above[-1]  # as in "question, answer"
    rows = csv.reader(io.StringIO(body), delimiter=separator, skipinitialspace=padded, strict=True)
    while True:
        where = f"{name}, line {len(above) + rows.line_num + 1}"
        try:
            yield where, next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            raise ValueError(
                f"{where}: a cell that opens with a quote must end with one, and have the quotes "
                f"inside it doubled ({error})."
            ) from error


def _fields(header: list[str], cells: list[str], separator: str) -> dict[str, Any]:
    named = max(number for number, column in enumerate(header, start=1) if column.strip())
    if len(cells) < named or any(map(str.strip, cells[named:])):
        raise ValueError(
            f"this row has {len(cells)} cells, and the header names {named}. "
            f"A cell that holds {separator!r} or a line break needs quotes."
        )
    pairs = zip(map(keys.plain_key, header), cells, strict=False)
    return unique_keys((key, _cell(key, cell, separator)) for key, cell in pairs if key)


def _answer(key: str, cell: str, separator: str) -> str:
    """Undoes a spreadsheet's exponent, and refuses a number that depends on its locale."""
    shown = cell.strip()
    if re.fullmatch(r"-?\d(\.\d+)?[eE][-+]\d\d", shown):
        return f"{Decimal(shown).normalize():f}"
    # Semicolons separate cells where the comma is the decimal mark.
    either_mark = separator == ";" and re.fullmatch(r"-?[1-9]\d{0,2}[.,]\d{3}", shown)
    if either_mark or _UNCLEAR_NUMBER.fullmatch(shown):
        raise ValueError(
            f"the {key} {shown!r} is not a plain number, such as -1234.5. Write it so, or save "
            "the file as JSON Lines, where it is taken as it stands."
        )
    return cell


def _cell(key: str, cell: str, separator: str) -> Any:
    if key in keys.ANSWER_KEYS:
        return _answer(key, cell, separator)
    if key in JSON_COLUMNS and not cell.strip():
        return None
    is_listed = _MESSAGES.match(cell) if key in keys.MAIN_KEYS else _NUMBERS.fullmatch(cell)
    if key not in JSON_COLUMNS and not is_listed:
        return cell
    try:
        return json.loads(cell.lower() if cell.isalpha() else cell)  # spreadsheets write TRUE
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{key} must hold JSON ({error}).") from error
