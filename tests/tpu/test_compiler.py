"""The real TPU compiler, on chips that are not there."""

import math
import re

import jax
import numpy as np
import pytest

from dsv4_jax.config.cards import Slice
from dsv4_jax.config.settings import Settings
from dsv4_jax.planning import tpu_slices
from dsv4_jax.planning.estimate import plan
from pallas_kernels.formats.tpu import arranged
from pallas_kernels.synthetic import Synthetic
from tests.tpu.released import IN_CI, RELEASED, SERVED
from tests.tpu.support import CASES, OTHER_SIZES, WITHOUT_A_TPU, kernel, needs_libtpu, quick

pytestmark = [*WITHOUT_A_TPU, needs_libtpu]


@pytest.mark.parametrize("topology", ["v7x:2x2x1", pytest.param("v6e:2x2", marks=OTHER_SIZES)])
@pytest.mark.parametrize("name", quick(RELEASED, *IN_CI))
def test_kernel_compiles(name, topology):
    case, devices = CASES[name], tpu_slices.topology_devices(Slice.parse(topology))
    placed = jax.NamedSharding(jax.sharding.Mesh(np.array(devices[:1]), "x"), jax.P())
    args = jax.eval_shape(lambda: arranged(case.make(Synthetic(0))))
    compiled = jax.jit(kernel(case), in_shardings=placed).lower(*args).compile()
    assert "tpu_custom_call" in compiled.as_text()


def check(name, **changes):
    """Returns the estimate of a device's memory, and the compiler's for the largest step."""
    model, topology, mesh = SERVED[name]
    settings = Settings(model=model, **mesh, **changes)
    found = plan(settings, Slice.parse(topology), 1, 8192, compiles=True)
    assert found.problem is None
    assert found.compiled
    memory = found.memory_bytes
    pools = memory["entries"] + memory["windows"] + memory["tails"]
    for step in found.compiled:
        print(name, step, memory)
        assert step.total <= found.usable_bytes
        assert step.in_place >= pools
        # The arrays take their own size, with no padding, and the rest fits the estimate.
        assert step.arguments - step.in_place == pytest.approx(memory["weights"], rel=0.01)
        assert step.in_place - pools + step.scratch + step.code <= memory["scratch"]
    return sum(memory.values()), found.compiled[-1].total


@pytest.fixture(autouse=True)
def no_weight_or_pool_is_copied(monkeypatch):
    """In each step that is compiled, nothing makes a second array of the shape of a large one."""
    compile_step, steps = jax.stages.Lowered.compile, []

    def checked(lowered):
        compiled = compile_step(lowered)
        if (text := compiled.as_text()).startswith("HloModule jit_step"):
            held = set(re.findall(r"%(?:param|state)\S* = (\w+\[\d+,\d+,[\d,]+\])", entry(text)))
            large = {x for x in held if math.prod(map(int, re.findall(r"\d+", x)[1:])) > 1 << 25}
            assert large
            steps.append(compiled)
            assert not large & set(re.findall(r"= (\w+\[[\d,]+\])\S* (?:copy|transpose)\(", text))
        return compiled

    def entry(text):
        return text[text.index("\nENTRY") :]

    monkeypatch.setattr(jax.stages.Lowered, "compile", checked)
    yield
    assert steps, "No program was recognised as a step."


def test_flash_decodes_on_a_v6e():
    check("flash-v6e", max_num_batched_tokens=8)


@pytest.mark.exhaustive(reason="each compiles for minutes; CI has Flash's decode step")
@pytest.mark.parametrize("name", SERVED)
def test_a_released_model_decodes_and_prefills_within_its_estimate(name):
    estimate, compiled = check(name)
    assert estimate == pytest.approx(compiled, rel=0.1)
