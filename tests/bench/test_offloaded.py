"""The benchmark of the whole of V4-Flash: its skewing of routers, and its arithmetic."""

from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.bench.offloading import whole_model
from dsv4_jax.bench.offloading.skew import TOLERANCE, Skew
from dsv4_jax.bench.workload import Workload
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.engine.metrics import Counter
from pallas_kernels.router.reference import route
from tests.engine.engines import SMALL, WHOLE
from tests.engine.support import fresh_llm, steps, worker

EXPERTS, FAVOURED, RESIDENT = 64, 16, 24


def choices(routing, vocab_size):
    """[layers, tokens, k], for logits like those of a dummy router."""
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((512, routing.bias.shape[1]), np.float32)
    tokens = rng.integers(vocab_size, size=512, dtype=np.int32)
    layers = range(len(routing.bias))
    return np.stack([route(logits, tokens, routing, layer, scale=1)[0] for layer in layers])


@pytest.fixture(scope="module")
def dummy():
    overrides = {"n_routed_experts": EXPERTS, "num_hidden_layers": 4}
    checkpoint = open_checkpoint("nano", load_format="dummy", hf_overrides=overrides)
    held = SimpleNamespace(params=checkpoint.load(jnp.bfloat16))
    return held, lambda: choices(held.params.moe.routing, checkpoint.config.vocab_size)


def test_a_full_skew_moves_hashed_and_scored_layers_and_can_be_undone(dummy):
    held, chosen = dummy
    assert {-1, 0} <= set(held.params.moe.routing.table_of_layer.tolist())
    skew, before = Skew(held), chosen()
    skew.favour(before.shape[-1])
    assert (np.sort(chosen()) == np.arange(before.shape[-1])).all()
    skew.undo()
    np.testing.assert_array_equal(chosen(), before)


@pytest.mark.parametrize("wanted", whole_model.SKEWS.values())
def test_calibration_reaches_a_miss_rate(dummy, wanted):
    held, chosen = dummy

    def miss_rate():
        return (chosen() >= RESIDENT).mean()

    skew = Skew(held)
    skew.calibrate(FAVOURED, wanted, miss_rate(), miss_rate)
    assert miss_rate() == pytest.approx(wanted, rel=TOLERANCE)
    skew.undo()


def test_one_batch_is_timed_under_each_routing_and_the_routers_are_restored(monkeypatch):
    llm = fresh_llm(step_tokens=WHOLE)
    even, names = worker(llm).params.moe.routing, ("hits", "misses")
    counted = SimpleNamespace(
        engine=llm.engine,
        get_metrics=lambda: [
            Counter(f"dsv4:expert_cache_{name}", value=each * steps(llm, SMALL))
            for name, each in zip(names, (9, 1), strict=True)
        ],
    )
    monkeypatch.setattr("dsv4_jax.bench.workload.TIMED_STEPS", 1)
    for name in ("FEWEST_STEPS", "SETTLING_TOKENS", "COUNTED_TOKENS"):
        monkeypatch.setattr(whole_model, name, 1)
    results = whole_model.decode(Workload(counted, context=8), 1, 2_000_000, profile=False)
    found = {each.name: each.value for each in results}
    for routing in (whole_model.EVEN, *whole_model.SKEWS, whole_model.NO_MISS):
        name = f"flash, decode, batch 1, {routing}"
        assert (found[f"{name}: hits"], found[f"{name}: missed"]) == pytest.approx((90, 2))
    np.testing.assert_array_equal(worker(llm).params.moe.routing.bias, even.bias)


def test_each_target_is_judged_if_its_own_measures_arrived():
    found = {
        "flash-64, decode, batch 1: step": 6,
        "flash, decode, batch 1, even routing: step": 33,
        "flash, decode, batch 1, even routing: missed": 960,
        "flash, decode, batch 1, no miss: step": 6.5,
        "flash, decode, batch 8, even routing: step": 100,
        "flash-64, prefill: speed": 20_000,
        "flash, prefill: speed": 8000,
        whole_model.CHUNK: 20_000,
        whole_model.OFFLOADED: 100e9 / 2**30,
        whole_model.FETCH: 40,
        whole_model.STREAM: 50,
    }

    def judged():
        results = whole_model.against_targets(found, [1, 8])
        return [(round(each.value, 6), each.met) for each in results if each.target]

    assert judged() == [(1.1, True), (0.5, False), (1.25, True)]
    del found[whole_model.FETCH], found[whole_model.STREAM]
    assert judged() == [(0.5, False)]
