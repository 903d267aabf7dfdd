"""Writes a file whole or not at all, and never over another unless told to."""

import os
import secrets
from collections.abc import Iterable
from pathlib import Path

from dsv4_jax.research.records import File


def check_writable(file: File, overwrite: bool) -> Path:
    """Commands ask before the work, so that none of it is lost."""
    path = Path(os.path.realpath(Path(file).expanduser()))
    if path.exists() and not path.is_file():
        raise ValueError(f"{file} is not a regular file.")
    if path.exists() and not overwrite:
        raise ValueError(f"{file} exists. Choose another name, or ask to overwrite it.")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"{file} cannot be written: its folder is missing or read-only.")
    return path


def write_lines(file: File, lines: Iterable[str], overwrite: bool) -> None:
    path = check_writable(file, overwrite)
    partial = path.with_name(f".dsv4-{secrets.token_hex(4)}.partial")
    try:
        with partial.open("x", encoding="utf-8", newline="\n") as stream:
            stream.writelines(f"{line}\n" for line in lines)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(check_writable(file, overwrite))
    except OSError as error:
        raise ValueError(f"{file} cannot be written: {error.strerror}.") from error
    finally:
        partial.unlink(missing_ok=True)
