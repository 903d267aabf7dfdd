"""The Valkey store against a real server that fills up, hangs and goes away."""

import signal

import pytest
import valkey

from dsv4_jax.tiers.stores import open_store


@pytest.fixture
def admin(valkey_server):
    with valkey.Valkey.from_url(valkey_server.url) as client:
        yield client


def calls(store):
    return [lambda: store.contains(["a"]), lambda: store.get(["a"]), lambda: store.put({"a": b"1"})]


def test_it_opens_without_a_server_and_works_whenever_there_is_one(valkey_server):
    valkey_server.stop()
    store = open_store(valkey_server.url, 30)
    for _ in range(2):
        for call in calls(store):
            with pytest.raises(OSError, match=valkey_server.url):
                call()
        valkey_server.start()
        store.put({"a": b"1"})
        assert store.get(["a"]) == [b"1"]
        valkey_server.stop()


def test_a_hung_server_times_out_and_its_late_replies_are_not_misread(valkey_server):
    store = open_store(valkey_server.url, 0.5)
    store.put({"a": b"1", "b": b"2"})
    valkey_server.process.send_signal(signal.SIGSTOP)
    with pytest.raises(TimeoutError):
        store.get(["a"])
    valkey_server.process.send_signal(signal.SIGCONT)
    assert store.get(["b"]) == [b"2"]


def test_a_full_server_refuses_writes_and_still_serves_reads(valkey_server, admin):
    store = open_store(valkey_server.url, 30)
    store.put({"a": b"1"})
    admin.config_set("maxmemory", 1)
    with pytest.raises(OSError, match="maxmemory") as raised:
        store.put({"b": b"private"})
    assert "private" not in str(raised.value)
    assert store.contains(["a", "b"]) == [True, False]
    assert store.get(["a", "b"]) == [b"1", None]


def test_contains_counts_as_a_use_on_the_server(valkey_server, admin):
    admin.set("seed", b"text")  # keys that hold the same small number would share one clock
    for name in ("dsv4:a", "dsv4:b"):
        admin.restore(name, 0, admin.dump("seed"), idletime=10_000)
    open_store(valkey_server.url, 30).contains(["a"])
    assert admin.object("idletime", "dsv4:a") < 5000 < admin.object("idletime", "dsv4:b")


def test_the_user_password_and_database_are_used_and_the_password_is_not_shown(
    valkey_server, admin
):
    admin.execute_command("ACL", "SETUSER", "kv", "on", ">p@ss/word", "~dsv4:*", "+@all")
    address = f"127.0.0.1:{valkey_server.port}"
    store = open_store(f"redis://kv:p%40ss%2Fword@{address}/3", 30)
    store.put({"a": b"1"})
    assert store.name == f"redis://{address}/3"
    assert list(admin.info("keyspace")) == ["db3"]
    with pytest.raises(OSError, match="password") as raised:
        open_store(f"redis://kv:hunter2@{address}", 30).get(["a"])
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("scheme", ["valkeys", "rediss"])
def test_a_tls_url_does_not_talk_to_a_plain_server(valkey_server, scheme):
    with pytest.raises(OSError, match=scheme):
        open_store(f"{scheme}://127.0.0.1:{valkey_server.port}", 0.2).get(["a"])
