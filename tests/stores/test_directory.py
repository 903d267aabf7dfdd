"""The directory store among other writers, other files and a failing disk."""

import os
import resource
import shutil
import time
from unittest import mock

import pytest

from dsv4_jax.tiers.stores.directory import ABANDONED_AFTER_SECONDS, DirectoryStore

VALUE = bytes(100)


def names(folder):
    return {path.name for path in folder.iterdir()}


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def test_values_their_order_and_the_limit_survive_a_restart(tmp_path):
    first = DirectoryStore(tmp_path, 300)
    first.put(dict.fromkeys("abc", VALUE))
    first.contains(["a"])
    second = DirectoryStore(tmp_path, 300)
    second.put({"d": VALUE})
    assert second.get(list("abcd")) == [VALUE, None, VALUE, VALUE]


@pytest.mark.parametrize("writers", [1, 3])
def test_each_further_writer_exceeds_the_limit_by_at_most_a_sixteenth(tmp_path, writers):
    stores = [DirectoryStore(tmp_path, 6400) for _ in range(writers)]
    for number in range(200):
        stores[number % writers].put({f"{number:x}": VALUE})
        assert size_of(tmp_path) <= 6400 + (writers - 1) * 400
    assert size_of(tmp_path) >= 6000


def test_the_folder_is_scanned_once_for_each_sixteenth_written(tmp_path):
    store = DirectoryStore(tmp_path, 16_000)
    with mock.patch("os.scandir", wraps=os.scandir) as scandir:
        for number in range(200):
            store.put({f"{number:x}": VALUE})
    assert scandir.call_count == 20


def test_other_files_are_neither_counted_nor_deleted(tmp_path):
    others = {"notes.txt", "0123abcd", "notes.dsv4", "0a.dsv4.bak", "0a.x.tmp"}
    for name in others:
        (tmp_path / name).write_bytes(bytes(1000))
        os.utime(tmp_path / name, (0, 0))
    (tmp_path / "0b.dsv4").symlink_to("notes.txt")
    DirectoryStore(tmp_path, 200).put(dict.fromkeys("abc", VALUE))
    assert names(tmp_path) == others | {"0b.dsv4", "b.dsv4", "c.dsv4"}


def test_a_killed_writers_file_is_removed_once_it_is_old(tmp_path):
    with mock.patch("os.replace"):  # as if it died just before the rename
        DirectoryStore(tmp_path, 1000).put({"a": VALUE})
    (left,) = tmp_path.iterdir()
    DirectoryStore(tmp_path, 1000).put({"b": VALUE})
    assert left.exists()
    os.utime(left, (0, time.time() - ABANDONED_AFTER_SECONDS - 1))
    DirectoryStore(tmp_path, 1000).put({"b": VALUE})
    assert names(tmp_path) == {"b.dsv4"}


def test_a_write_cut_short_leaves_the_old_value_and_nothing_else(tmp_path):
    store = DirectoryStore(tmp_path, 10**9)
    store.put({"a": VALUE})
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, before[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            store.put({"a": bytes(2_000_000)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert store.get(["a"]) == [VALUE]
    assert names(tmp_path) == {"a.dsv4"}


def test_files_that_cannot_be_deleted_do_not_lift_the_limit(tmp_path):
    store = DirectoryStore(tmp_path, 200)
    store.put(dict.fromkeys("ab", VALUE))
    with mock.patch("os.unlink", side_effect=PermissionError), pytest.raises(OSError, match="full"):
        store.put({"c": VALUE})
    assert size_of(tmp_path) == 200


def test_a_deleted_folder_is_empty_and_is_made_again_in_private(tmp_path):
    folder = tmp_path / "kv"
    store = DirectoryStore(folder, 10_000)
    store.put({"a": VALUE})
    shutil.rmtree(folder)
    assert (store.contains(["a"]), store.get(["a"])) == ([False], [None])
    store.put({"b": VALUE})
    assert store.get(["b"]) == [VALUE]
    assert [path.stat().st_mode & 0o077 for path in (folder, folder / "b.dsv4")] == [0, 0]


def test_a_folder_out_of_reach_is_an_error(tmp_path):
    store = DirectoryStore(tmp_path / "kv", 1000)
    (tmp_path / "kv").rmdir()
    (tmp_path / "kv").touch()
    for call in (store.contains, store.get):
        with pytest.raises(NotADirectoryError):
            call(["a"])


def test_other_things_in_a_keys_place_spare_the_rest_of_the_batch(tmp_path):
    store = DirectoryStore(tmp_path, 1000)
    (tmp_path / "a.dsv4").mkdir()
    os.mkfifo(tmp_path / "b.dsv4")
    with pytest.raises(IsADirectoryError):
        store.put({"a": VALUE, "c": VALUE})
    assert store.contains(list("abc")) == [False, False, True]
    assert store.get(list("abc")) == [None, None, VALUE]
    assert names(tmp_path) == {"a.dsv4", "b.dsv4", "c.dsv4"}
