"""The benchmark of LoRA adapters, on a tiny model."""

from itertools import islice

import pytest

from dsv4_jax.bench.training import adapters
from dsv4_jax.bench.workload import Workload
from tests.adapters.support import with_adapters
from tests.engine.support import compilations

pytestmark = pytest.mark.slow


def test_the_requests_that_are_timed_take_the_adapters_in_turn():
    llm = with_adapters("llama")
    with Workload(llm, 8, adapters.random_adapters(llm, 2)).decoding(3):
        first, second, third = (each.adapter for each in llm.engine.scheduler.running)
    assert None is not first == third != second is not None


def test_training_keeps_the_sampler_s_bits_and_lowers_the_loss():
    results = adapters.train(with_adapters("llama"), 20, 4)
    found = {each.name: each.value for each in islice(results, 5)}
    with compilations() as compiled:  # the second round's times are those that count
        found |= {each.name: each.value for each in results}
    assert compiled == []
    assert [value for name, value in found.items() if "differ" in name] == [0, 0]
    assert found["second round: loss"] < found["first round: loss"]
    assert all(found[f"second round: {stage}"] > 0 for stage in ("sampling", "gradient", "update"))
