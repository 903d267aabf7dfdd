"""Writes a file whole or not at all, and never over another unless told to."""

import os
import secrets
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

File = str | os.PathLike[str]


def check_writable(file: File, overwrite: bool) -> Path:
    """Returns the real path of `file`, or raises ValueError if it may not be written.

    Commands call this before their work, so that none of it is lost.
    """
    path = Path(os.path.realpath(Path(file).expanduser()))
    if path.exists() and not path.is_file():
        raise ValueError(f"{file} is not a regular file.")
    if path.exists() and not overwrite:
        raise ValueError(f"{file} exists. Choose another name, or ask to overwrite it.")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"{file} cannot be written: its folder is missing or read-only.")
    return path


def copy_permissions(old: Path, new: Path) -> None:
    """Gives `new` the mode and access list of `old`, and its group and owner if we may."""
    status = old.stat()
    with suppress(OSError):
        os.chown(new, -1, status.st_gid)
        os.chown(new, status.st_uid, -1)
    shutil.copystat(old, new)
    os.utime(new)  # copystat also copied the times


def write_lines(file: File, lines: Iterable[str], overwrite: bool) -> None:
    """Writes UTF-8 text. A file that is replaced keeps its permissions."""
    path = check_writable(file, overwrite)
    partial = path.with_name(f".dsv4-{secrets.token_hex(4)}.partial")
    try:
        replaces = path.exists()
        partial.touch(0o600 if replaces else 0o666, exist_ok=False)
        with partial.open("w", encoding="utf-8", newline="\n") as stream:
            if replaces:
                copy_permissions(path, partial)
            stream.writelines(f"{line}\n" for line in lines)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(check_writable(file, overwrite))
    except OSError as error:
        raise ValueError(f"{file} cannot be written: {error.strerror}.") from error
    finally:
        partial.unlink(missing_ok=True)
