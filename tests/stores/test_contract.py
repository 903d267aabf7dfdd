"""What all three stores promise."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from dsv4_jax.tiers.stores import open_store


def open_kind(request, size):
    if request.param == "valkey":
        return open_store(request.getfixturevalue("valkey_server").url, timeout=30)
    folder = request.getfixturevalue("tmp_path")
    return open_store({"host": f"host:{size}", "dir": f"dir:{folder}:{size}"}[request.param], 30)


@pytest.fixture(params=["host", "dir", "valkey"])
def store(request):
    return open_kind(request, "64MB")


@pytest.fixture(params=["host", "dir"])
def small_store(request):
    return open_kind(request, "400B")


def test_values_come_back_in_the_order_asked(store):
    large = random.Random(0).randbytes(6_000_000)
    store.put({"0a": large, "0b": b"\r\n\0\xff"})
    keys = ["0b", "ff", "0a", "0b"]
    assert store.contains(keys) == [True, False, True, True]
    assert store.get(keys) == [b"\r\n\0\xff", None, large, b"\r\n\0\xff"]


def test_put_overwrites(store):
    store.put({"0a": b"the first value"})
    store.put({"0a": b"second"})
    assert store.get(["0a"]) == [b"second"]


def test_empty_batches(store):
    store.put({})
    assert store.contains([]) == store.get([]) == []


def test_long_batches(store):
    keys = [f"{number:032x}" for number in range(16_000)]
    values = {key: key.encode() for key in keys[::97]}
    store.put(values)
    assert store.contains(keys) == [key in values for key in keys]
    assert store.get(keys[:1000]) == [values.get(key) for key in keys[:1000]]


def test_a_reader_sees_only_whole_values_while_a_writer_runs(store):
    versions = [bytes([number]) * 300_000 for number in range(40)]
    store.put({"0a": versions[0]})
    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(lambda: [store.put({"0a": value}) for value in versions])
        while not writer.done():
            assert store.contains(["0a"]) == [True]
            assert store.get(["0a"])[0] in versions
        writer.result()
    assert store.get(["0a"]) == versions[-1:]


def kept(store):
    return "".join(key for key in "abcdef" if store.get([key]) != [None])


def test_put_orders_its_values_by_use(small_store):
    small_store.put(dict.fromkeys("fbdcea", bytes(100)))
    assert kept(small_store) == "acde"


def test_contains_orders_its_keys_by_use(small_store):
    small_store.put(dict.fromkeys("abcd", bytes(100)))
    small_store.contains(["c", "b", "a"])
    small_store.put({"e": bytes(200)})
    assert kept(small_store) == "abe"


def test_an_overwritten_value_is_counted_once(small_store):
    small_store.put({"a": bytes(100)})
    for _ in range(5):
        small_store.put({"b": bytes(100)})
    assert kept(small_store) == "ab"


def test_a_value_over_the_limit_is_dropped_and_evicts_nothing(small_store):
    small_store.put({"a": bytes(100), "b": bytes(401), "c": bytes(100)})
    assert kept(small_store) == "ac"
    small_store.put({"d": bytes(400)})
    assert kept(small_store) == "d"
