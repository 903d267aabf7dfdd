"""Reads a file of records: JSON, JSON Lines, CSV, TSV or text, gzipped or not."""

import gzip
import io
import os
import sys
import zlib
from pathlib import Path
from typing import Any

from dsv4_jax.config.saving import File
from dsv4_jax.config.text_files import decode_text
from dsv4_jax.research.records.json_values import json_records, opens_as_json
from dsv4_jax.research.records.record import Record
from dsv4_jax.research.records.spreadsheets import opens_with_header, table_records

FORMATS_BY_SUFFIX = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
}
UNREAD_SUFFIXES = ".parquet", ".arrow", ".xlsx", ".xls", ".zip", ".tar", ".zst", ".bz2", ".xz"
MOST_UNZIPPED_BYTES = 256 << 20
GZIP_MAGIC = b"\x1f\x8b"


def read_records(file: File, form: str = "auto") -> list[Record]:
    """Reads `file`, or standard input for "-". `form` is "json", "csv", "text" or "auto"."""
    name = "standard input" if file == "-" else os.fspath(file)
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    if form == "auto" and suffix in UNREAD_SUFFIXES:
        raise ValueError(f"{name}: {suffix} files are not read. Save it as JSON Lines or CSV.")
    text = decode_text(_read_bytes(file, name), name)
    if form == "auto":
        form = FORMATS_BY_SUFFIX.get(suffix) or _form_of(name, text)
    text = text.replace("\n\ufeff", "\n")  # files that were joined keep their byte-order marks
    readers = {"json": json_records, "csv": table_records, "text": _line_records}
    if not (records := readers[form](name, text) if text.strip() else []):
        raise ValueError(f"{name} holds no records.")
    return records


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
    return "json" if opens_as_json(text) else "csv" if opens_with_header(name, text) else "text"


def _line_records(name: str, text: str) -> list[Record]:
    lines = enumerate(text.split("\n"), start=1)
    return [Record(f"{name}, line {number}", line) for number, line in lines if line.strip()]
