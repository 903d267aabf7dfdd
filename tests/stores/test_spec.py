"""The text that names a store."""

import sys
import traceback

import pytest

from dsv4_jax.tiers.stores import open_store


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))


@pytest.mark.parametrize(
    ("size", "limit"),
    [("7B", 7), ("8GiB", 8 << 30), ("1.5 kib", 1536), ("4.1MB", 4_100_000), (".5tb", 5 * 10**11)],
)
def test_sizes(size, limit):
    assert open_store(f"host:{size}", 1).limit == limit
    assert open_store(f"dir:kv:{size}", 1).limit == limit


@pytest.mark.parametrize(
    ("spec", "folder", "limit"),
    [
        ("dir:a/b", "a/b", 64 << 30),
        ("dir:~/kv:1KB", "home/kv", 1000),
        ("dir:a:b", "a:b", 64 << 30),
        ("dir:a:2GB:1KB", "a:2GB", 1000),
        ("dir:12:30/", "12:30", 64 << 30),
    ],
)
def test_directories(tmp_path, spec, folder, limit):
    store = open_store(spec, 1)
    assert (store.name, store.limit) == (f"dir:{tmp_path / folder}", limit)
    assert (tmp_path / folder).is_dir()


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ("", "kind"),
        ("/var/kv", "kind"),
        ("host", "size"),
        ("host:8", "size"),
        ("host:0GB", "size"),
        ("host:-1GB", "size"),
        ("dir:", "empty"),
        ("dir::1GB", "empty"),
        ("dir:kv:100G", "size"),
        ("dir:file", "not a directory"),
        ("dir:file/kv", "cannot be created"),
        ("valkey://", "host or port"),
        ("valkey://127.0.0.1:99999", "host or port"),
        ("valkey://127.0.0.1/kv", "database"),
    ],
)
def test_a_bad_spec_is_named_with_the_reason_and_the_forms(tmp_path, spec, reason):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match=f"'{spec}': .*{reason}.*host:SIZE, dir:PATH"):
        open_store(spec, 1)


@pytest.mark.parametrize(
    "spec",
    [
        "valky://me:hunter2@127.0.0.1",
        "me:hunter2@127.0.0.1",
        "redis://:hunter2@127.0.0.1:port",
        "redis://me:hunter2/hunter2@127.0.0.1",
        "redis://me:hunter2?hunter2@127.0.0.1",
        "redis://127.0.0.1?password=hunter2",
        "redis://127.0.0.1?password=hunter2@hunter2",
    ],
)
def test_a_bad_spec_does_not_show_its_password(spec):
    with pytest.raises(ValueError, match=r"\*\*\*") as raised:
        open_store(spec, 1)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


def test_a_missing_client_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "valkey", None)
    with pytest.raises(ValueError, match=r"pip install 'dsv4-jax\[valkey\]'"):
        open_store("valkey://127.0.0.1", 1)
