"""Whatever a store does, no request is lost or changed, and the miss is counted."""

import errno
import threading
from concurrent import futures
from unittest.mock import Mock

import numpy as np
import pytest

from dsv4_jax.tiers import tier
from dsv4_jax.tiers.stores import open_store
from dsv4_jax.tiers.stores.directory import DirectoryStore
from dsv4_jax.tiers.values import HEADER
from tests.engine.simulated import cached, plain_output, simulated, submit
from tests.engine.support import prompt

TOKENS = prompt(3 * 128 + 1)


class Store:
    """Keeps all that it is given. A call named in `held` waits until `gate` is set."""

    name = "test"

    def __init__(self, values=()):
        self.values, self.held, self.failing = dict(values), set(), set()
        self.gate, self.entered = threading.Event(), threading.Event()

    def _enter(self, call):
        if call in self.failing:
            raise OSError(errno.ENOSPC, "No space left on device")
        if call in self.held:
            self.entered.set()
            assert self.gate.wait(60)

    def contains(self, keys):
        self._enter("contains")
        return [key in self.values for key in keys]

    def get(self, keys):
        self._enter("get")
        return [self.values.get(key) for key in keys]

    def put(self, values):
        self._enter("put")
        self.values.update(values)


@pytest.fixture
def store():
    """With the three entries pages of `TOKENS`, then their snapshot."""
    store = Store()
    assert cached(simulated(store), TOKENS) == [0]
    assert len(store.values) == 4
    yield store
    store.gate.set()


def counts(engine, index=0):
    return {outcome: n for outcome, n in engine.tiers.tiers[index].pages.items() if n}


def test_a_restart_hits_and_writes_nothing_again(store):
    engine = simulated(store)
    assert cached(engine, TOKENS) == [384]
    assert counts(engine) == {"read": 4}
    assert (engine.metrics.device_hits.value, engine.metrics.tier_hits.value) == (0, 384)


def test_a_second_pass_over_200_prompts_is_served_from_a_directory(tmp_path):
    lengths = np.random.default_rng(0).integers(1024, 4097, 200).tolist()
    prompts = [prompt(length, seed) for seed, length in enumerate(lengths)]
    sizes = {"slots": 16, "pages": 64, "step_tokens": 2048}
    first, second = (
        cached(simulated(open_store(f"dir:{tmp_path}", 1), **sizes), *prompts, outputs=3)
        for _ in range(2)
    )
    assert first == [0] * 200
    assert second == [(length - 1) // 128 * 128 for length in lengths]


def test_a_tier_adds_to_what_the_device_has(store):
    engine = simulated(store)
    cached(engine, TOKENS[:129])
    assert cached(engine, TOKENS) == [384]
    assert counts(engine)["read"] == 3
    assert (engine.metrics.device_hits.value, engine.metrics.tier_hits.value) == (128, 256)


DAMAGE = {
    "truncated": lambda value, other: value[:-4],
    "empty": lambda value, other: b"",
    "longer": lambda value, other: value + bytes(4),
    "one bit": lambda value, other: value[:-1] + bytes([value[-1] ^ 1]),
    "another version": lambda value, other: HEADER[:8] + b"\2" + value[9:],
    "another page": lambda value, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
@pytest.mark.parametrize("which", [0, 2, 3])
def test_a_damaged_value_is_a_miss_and_is_then_replaced(store, damage, which):
    keys = list(store.values)
    store.values[keys[which]] = damage(store.values[keys[which]], store.values[keys[1]])
    engine = simulated(store)
    assert cached(engine, TOKENS) == [0]
    assert counts(engine)["damaged"] == 1
    assert cached(simulated(store), TOKENS) == [384]


@pytest.mark.parametrize("which", [1, 3])
def test_without_one_kind_of_page_the_hit_falls_back_to_an_earlier_snapshot(store, which):
    cached(simulated(store), TOKENS[:129])
    del store.values[list(store.values)[which]]
    assert cached(simulated(store), TOKENS) == [128]


def test_a_later_tier_stands_in_for_a_damaged_one_and_mends_it(store):
    first = Store(store.values)
    first.values[next(iter(first.values))] = b"damaged"
    engine = simulated(first, store)
    assert cached(engine, TOKENS) == [384]
    assert counts(engine, 0) == {"read": 3, "damaged": 1, "written": 1}
    assert counts(engine, 1) == {"read": 1}
    assert first.values == store.values


@pytest.mark.parametrize("call", ["contains", "get"])
@pytest.mark.parametrize("cause", ["slow", "unreachable"])
def test_a_store_that_does_not_answer_is_a_miss_and_is_left_alone(store, monkeypatch, call, cause):
    monkeypatch.setattr(tier, "TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr(tier, "REST_SECONDS", 1000)
    (store.held if cause == "slow" else store.failing).add(call)
    engine = simulated(store)
    assert cached(engine, TOKENS) == [0]
    store.gate.set()
    store.failing.clear()
    engine.forget()
    assert cached(engine, TOKENS) == [0]
    assert counts(engine)[cause] == 6


def test_a_store_is_tried_again_after_its_rest(store, monkeypatch):
    monkeypatch.setattr(tier, "REST_SECONDS", 0)
    store.failing.add("contains")
    engine = simulated(store)
    assert cached(engine, TOKENS) == [0]
    store.failing.clear()
    engine.forget()
    assert cached(engine, TOKENS) == [384]


def test_a_full_disk_drops_writes_and_is_still_read(store):
    store.failing.add("put")
    engine = simulated(store)
    assert cached(engine, prompt(300, 1)) + cached(engine, TOKENS) == [0, 384]
    assert counts(engine) == {"absent": 2, "dropped": 3, "read": 4}


def test_a_slow_save_holds_no_page_and_survives_their_reuse(monkeypatch):
    monkeypatch.setattr(tier, "TIMEOUT_SECONDS", 0.2)
    store = Store()
    store.held.add("put")
    engine, prompts = simulated(store), [prompt(375), prompt(370, 1)]
    for tokens in prompts:
        engine.add(submit(engine, tokens, 30))
    engine.step()
    futures.wait(engine.scheduler.replicas[0].prefixes.fetching())  # so that they start together
    while not engine.idle:
        engine.step()
    assert engine.metrics.preemptions.value == 1
    cached(engine, prompt(700, 2))
    assert not store.values
    assert not engine.scheduler.replicas[0].entry_pages.ref_counts
    store.gate.set()
    engine.tiers.tiers[0]._last_write.result()
    assert cached(simulated(store), *prompts, outputs=30) == [256, 256]


def test_writes_beyond_the_backlog_are_dropped(monkeypatch):
    monkeypatch.setattr(tier, "TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr(tier, "BACKLOG_BYTES", 2 * 512)
    store = Store()
    store.held.add("put")
    engine = simulated(store)
    cached(engine, TOKENS)
    store.gate.set()
    assert counts(engine)["dropped"] == 2


def test_refreshes_behind_a_hung_write_stay_within_the_backlog(monkeypatch):
    monkeypatch.setattr(tier, "BACKLOG_BYTES", 5 * tier.QUEUED_CALL_BYTES)
    store = Store()
    store.held.add("put")
    store.contains = Mock()
    hung = tier.Tier(store)
    hung.put(dict, pages=1, size=1)
    for _ in range(100):
        hung.refresh(["a"])
    hung.put(dict, pages=1, size=1)
    store.gate.set()
    hung._last_write.result(60)
    assert store.contains.call_count == 4


def test_no_read_queues_behind_a_hung_one(store, monkeypatch):
    monkeypatch.setattr(tier, "TIMEOUT_SECONDS", 0.01)
    monkeypatch.setattr(tier, "REST_SECONDS", 0)
    store.held.add("contains")
    store.contains = Mock(wraps=store.contains)
    hung, names = tier.Tier(store), list(store.values)[:1]
    assert [hung.contains(names, [True]) for _ in range(5)] == [[False]] * 5
    store.gate.set()
    hung._overdue_read.result(60)
    monkeypatch.setattr(tier, "TIMEOUT_SECONDS", 60)
    assert hung.contains(names, [True]) == [True]
    assert store.contains.call_count == 2


def test_a_directory_that_hangs_at_the_start_is_refused(tmp_path, monkeypatch):
    assert tier.Tier.open(f"dir:{tmp_path}").store.name == f"dir:{tmp_path}"
    monkeypatch.setattr(tier, "OPEN_SECONDS", 0.01)
    gate = threading.Event()
    monkeypatch.setattr(DirectoryStore, "_make_folder", lambda _: gate.wait(60))
    with pytest.raises(ValueError, match=f"dir:{tmp_path}.*has not answered"):
        tier.Tier.open(f"dir:{tmp_path}")
    gate.set()


@pytest.mark.parametrize("aborted", [False, True])
def test_others_decode_during_a_slow_load(store, monkeypatch, aborted):
    monkeypatch.setattr(tier, "TIMEOUT_SECONDS", 60)
    store.held.add("get")
    engine = simulated(store)
    engine.add(loading := submit(engine, TOKENS))
    cached(engine, prompt(5, 1), outputs=50)
    assert store.entered.wait(60)
    assert not engine.scheduler.replicas[0].entry_pages.ref_counts
    if aborted:
        engine.abort(loading)
    store.gate.set()
    while not engine.idle:
        engine.step()
    expected = [] if aborted else plain_output(TOKENS, 1)
    assert loading.output().outputs[0].token_ids == expected
    assert not engine.scheduler.replicas[0].entry_pages.ref_counts
    assert not engine.scheduler.replicas[0].prefixes.fetching()


def test_what_the_device_loses_during_a_load_is_fetched_too(store, monkeypatch):
    monkeypatch.setattr(tier, "TIMEOUT_SECONDS", 60)
    engine = simulated(store, pages=8)
    cached(engine, TOKENS[:129])
    store.held.add("get")
    engine.add(loading := submit(engine, TOKENS))
    cached(engine, prompt(5, 1), outputs=8 * 128 - 5)
    store.gate.set()
    while not engine.idle:
        engine.step()
    assert loading.cached_tokens == 384


def test_a_prefix_that_is_busy_on_the_device_stays_in_a_small_tier():
    store, system = open_store("host:8KB", 1), prompt(256)  # room for 14 values
    engine = simulated(store, pages=100, snapshots=50)
    for seed in range(1, 30):
        cached(engine, last := system + prompt(129, seed))
    assert cached(simulated(store), last) == [384]


def test_a_branch_that_only_a_tier_has_seen_gets_its_snapshot():
    store, system = Store(), prompt(300)
    hits = [cached(simulated(store), system + prompt(200, seed))[0] for seed in (1, 2, 3)]
    assert hits == [0, 0, 256]
