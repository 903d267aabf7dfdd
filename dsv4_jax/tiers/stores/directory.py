"""Stores a file for each key, in a directory that outlives the process and may be shared.

The files are the only state: a file's modification time is its last use. A writer scans the folder,
evicts until a sixteenth of the limit is free, and writes that much before it scans again. So one
writer stays within the limit, and each further writer can exceed it by a sixteenth.
"""

import os
import re
import stat
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

SCANS_PER_LIMIT = 16
ABANDONED_AFTER_SECONDS = 3600  # no live writer takes this long over one file

_VALUE_NAME = re.compile(r"[0-9a-f]+\.dsv4")
_TEMPORARY_NAME = re.compile(r"[0-9a-f]+\.\w+\.dsv4-tmp")


class DirectoryStore:
    def __init__(self, folder: Path, limit: int) -> None:
        self.name = f"dir:{folder}"
        self.limit = limit
        self._folder = folder
        self._room = 0  # the bytes that may be written before the next scan
        self._make_folder()

    def contains(self, keys: Sequence[str]) -> list[bool]:
        found = []
        for path in map(self._path, keys):
            found.append(_is_readable(path))
            if found[-1]:
                with suppress(OSError):  # a read-only folder still serves its files
                    _mark_used(path)
        return found

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return [_read(self._path(key)) for key in keys]

    def put(self, values: Mapping[str, bytes]) -> None:
        self._make_folder()
        failures = []
        for key, value in values.items():
            if len(value) > self.limit:
                continue
            if len(value) > self._room:
                self._make_room(max(len(value), self.limit // SCANS_PER_LIMIT))
            try:
                self._write(key, value)
            except OSError as error:  # it may concern this key alone
                failures.append(error)
            else:
                self._room -= len(value)
        if failures:
            raise failures[0]

    def _path(self, key: str) -> str:
        return f"{self._folder}/{key}.dsv4"

    def _make_folder(self) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _write(self, key: str, value: bytes) -> None:
        descriptor, temporary = tempfile.mkstemp(".dsv4-tmp", f"{key}.", self._folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(value)
            _mark_used(temporary)
            os.replace(temporary, self._path(key))
        except BaseException:
            _remove(temporary)
            raise

    def _make_room(self, room: int) -> None:
        files = sorted(self._scan(), reverse=True)
        excess = sum(size for _, size, _ in files) + room - self.limit
        while excess > 0:
            if not files:
                raise OSError(f"{self.name} is full of files that cannot be deleted")
            _, size, name = files.pop()
            if _remove(f"{self._folder}/{name}"):
                excess -= size
        self._room = room

    def _scan(self) -> list[tuple[int, int, str]]:
        """Returns each value's last use, size and file name, and deletes killed writers' files."""
        files = []
        stale = time.time() - ABANDONED_AFTER_SECONDS
        with os.scandir(self._folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):  # another process has just deleted it
                    if not entry.is_file(follow_symlinks=False):
                        continue
                    if _VALUE_NAME.fullmatch(entry.name):
                        status = entry.stat()
                        files.append((status.st_mtime_ns, status.st_size, entry.name))
                    elif _TEMPORARY_NAME.fullmatch(entry.name) and entry.stat().st_mtime < stale:
                        _remove(entry.path)
        return files


def _is_readable(path: str) -> bool:
    """Returns whether `path` is a readable plain file, since a pipe would block.

    Raises OSError if the folder itself is out of reach.
    """
    try:
        return stat.S_ISREG(os.lstat(path).st_mode) and os.access(path, os.R_OK)
    except FileNotFoundError:
        return False


def _read(path: str) -> bytes | None:
    if _is_readable(path):
        with suppress(OSError), open(path, "rb") as file:
            return file.read()
    return None


def _mark_used(path: str) -> None:
    # The kernel's own stamps move in ticks of milliseconds, which would lose a batch's order.
    now = time.time_ns()
    os.utime(path, ns=(now, now))


def _remove(path: str) -> bool:
    """Deletes a file, and returns whether it is gone."""
    try:
        os.unlink(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True
