"""The real TPU compiler, on chips that are not there."""

import math
import re

import jax
import numpy as np
import pytest

from dsv4_jax.bench import slices
from dsv4_jax.bench.planning import plan
from dsv4_jax.config.cards import Slice
from dsv4_jax.config.settings import Settings
from pallas_kernels.formats.tpu import arranged
from pallas_kernels.synthetic import Synthetic
from tests.tpu.support import CASES, WITHOUT_A_TPU, kernel, needs_libtpu, quick

pytestmark = [*WITHOUT_A_TPU, needs_libtpu]

FLASH = "deepseek-v4-flash"
FEW = {"max_num_seqs": 8}  # a sampler of many rows doubles the time that a step takes to compile
SHARDED = FEW | {"tensor_parallel_size": 4, "enable_expert_parallel": True}
SERVED = {
    "flash-v6e": (FLASH, "v6e:4x4", {}),
    "v41-v7x": ("deepseek-v4.1-flash", "v7x:2x2x1", FEW),
    "flash-v7x-context": (FLASH, "v7x:2x2x1", SHARDED | {"decode_context_parallel_size": 2}),
    "glm-v7x": ("glm-5.2-fp8", "v7x:2x2x2", FEW),
    "flash-v6e-context": (FLASH, "v6e:4x4", SHARDED | {"decode_context_parallel_size": 4}),
    "flash-v7x": (FLASH, "v7x:2x2x1", FEW),
}
# The step in CI has V4's kernels for a v6e. These have each other format and kernel for a v7x.
IN_CI = [
    "flash-attention-all",
    "flash-grouped_linear-8bit-8",
    "flash-index_scores-decode",
    "glm-attention_part-16-heads",
    "glm-experts-4bit-40",
    "glm-index_scores-decode",
    "glm-top_k-1048576",
    "v41-attention-picked",
    "v41-index_scores-prefill-blocks",
    "v41-linear-8x5120to1792",
]
RELEASED = [name for name in CASES if not name.startswith("tiny")]


@pytest.mark.parametrize(
    "topology", ["v7x:2x2x1", pytest.param("v6e:2x2", marks=pytest.mark.exhaustive)]
)
@pytest.mark.parametrize("name", quick(RELEASED, *IN_CI))
def test_kernel_compiles(name, topology):
    case, devices = CASES[name], slices.absent_devices(Slice.parse(topology))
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
    compile_step = jax.stages.Lowered.compile

    def checked(lowered):
        compiled = compile_step(lowered)
        if (text := compiled.as_text()).startswith("HloModule jit_step"):
            held = set(re.findall(r"%(?:param|state)\S* = (\w+\[\d+,\d+,[\d,]+\])", entry(text)))
            large = {x for x in held if math.prod(map(int, re.findall(r"\d+", x)[1:])) > 1 << 25}
            assert large
            assert not large & set(re.findall(r"= (\w+\[[\d,]+\])\S* (?:copy|transpose)\(", text))
        return compiled

    def entry(text):
        return text[text.index("\nENTRY") :]

    monkeypatch.setattr(jax.stages.Lowered, "compile", checked)


def test_flash_decodes_on_a_v6e():
    check("flash-v6e", max_num_batched_tokens=8)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", SERVED)
def test_a_released_model_decodes_and_prefills_within_its_estimate(name):
    estimate, compiled = check(name)
    assert estimate == pytest.approx(compiled, rel=0.1)
