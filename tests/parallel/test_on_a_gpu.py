"""Full-width cuts of each family give one device's bits on meshes, with the GPU's kernels."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.parallel.layout import ONE_DEVICE, Layout
from pallas_kernels.formats.rows import Fp4Rows, Fp8Rows
from pallas_kernels.send_rows.reference import Stored
from pallas_kernels.synthetic import Synthetic
from tests.engine.engines import keywords_for
from tests.engine.test_hopper_families import GLM, SMALL, V41
from tests.pallas_kernels.cases import needs_mosaic
from tests.parallel import one_card
from tests.parallel.meshes import label

CUTS = {
    "v4": ("deepseek-v4-flash", SMALL | {"num_hidden_layers": 4}),
    "v41": ("deepseek-v4.1-flash", V41),
    "glm": ("glm-5.2-fp8", GLM),
    "v32": ("deepseek-v3.2", SMALL | {"num_hidden_layers": 2, "first_k_dense_replace": 1}),
}
SIZES = {
    "load_format": "dummy",
    "max_model_len": 4096,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 1024,
    "num_gpu_blocks_override": 64,
    "gpu_memory_utilization": 0.2,  # a limit: a process takes only what it needs
}
OPTIONS = {
    "plain": {},
    "drafts": {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}},
    "offloaded": {"cpu_offload_gb": 0.1},
}
MESHES_AT_ONCE = 8  # most of their time goes on compiling


class Case(NamedTuple):
    family: str
    layout: Layout = ONE_DEVICE
    option: str = "plain"

    def __str__(self):
        return f"{self.family}-{label(self.layout)}-{self.option}"


spread = partial(Layout, expert_parallel=True)
CASES = [
    Case("v4", spread(context=2)),
    Case("v4", Layout(tensor=2), "offloaded"),
    Case("v4", spread(data=2, context=2)),
    Case("v4", Layout(ffn=1)),
    Case("v4", Layout(data=2, ffn=2), "offloaded"),
    Case("v41", spread(data=2)),
    Case("v41", spread(context=2, tensor=2)),
    Case("glm", Layout(tensor=2)),
    Case("glm", spread(context=4), "drafts"),
    Case("v32", Layout(context=2)),
    Case("v32", spread(data=2, tensor=2)),
]


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    """Starts the selected cases side by side, each after one device's run of its family."""
    folder = tmp_path_factory.mktemp("meshes")
    tests = (item for item in request.session.items if "results" in item.fixturenames)
    cases = [item.callspec.params["case"] for item in tests if item.module is request.module]

    def run(case):
        (preset, overrides), layout = CUTS[case.family], case.layout
        keywords = {"model": preset, "hf_overrides": overrides, **SIZES, **keywords_for(layout)}
        processes, file = layout.devices + layout.ffn, folder / f"{case}.npz"
        return one_card.run(keywords | OPTIONS[case.option], processes, file)

    with ThreadPoolExecutor(MESHES_AT_ONCE) as pool:
        needed = dict.fromkeys(each for case in cases for each in (Case(case.family), case))
        yield {case: pool.submit(run, case) for case in needed}


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=str)
def test_processes_on_one_card_give_one_device_s_bits(case, results):
    ours, plain = results[case].result(), results[Case(case.family)].result()
    assert ours["cached"] == plain["cached"] == 2176
    for name in ("cold", "hit"):
        assert np.isfinite(plain[name]).all()
        assert plain[name].std() > 0.1
        np.testing.assert_array_equal(ours[name].view(np.uint32), plain[name].view(np.uint32))


SOURCES = {
    "activations": lambda draw: draw.normal(40, 4096),
    "entries": lambda draw: Stored(draw.paged_rows(Fp8Rows(512, 64), 2, 3, 32, layers=2)),
    "odd rows": lambda draw: Stored(draw.paged_rows(Fp4Rows(128), 2, 3, 32, layers=2)),
    "pages": lambda draw: Stored(draw.paged_rows(Fp8Rows(576, 64), 2, 3, 128, layers=2), True),
}


@partial(jax.jit, static_argnames="kind")
def taken_and_wanted(seed, kind):
    from pallas_kernels.send_rows.gpu import take_rows

    draw, counts = Synthetic(seed), jnp.array([50, 0, 7])
    source = SOURCES[kind](draw)
    lists, is_used = draw.integers(0, len(source), 3, 50), jnp.arange(50) < counts[:, None]
    both = take_rows(source, lists, counts, usual=2), source[lists]
    return [jnp.where(is_used[..., None], x.reshape(3, 50, -1), 0) for x in both]


@pytest.mark.lowering
@needs_mosaic
@pytest.mark.parametrize("kind", SOURCES)
def test_taking_rows_lowers_for_cuda(kind):
    lowered = taken_and_wanted.trace(0, kind).lower(lowering_platforms=("cuda",))
    assert "mosaic_gpu" in lowered.as_text()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", SOURCES)
def test_the_listed_rows_are_taken_however_many_are_usual(kind):
    np.testing.assert_array_equal(*taken_and_wanted(0, kind))
