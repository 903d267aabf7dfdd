"""Every form of every family's step has consistent shapes on meshes. Nothing is compiled."""

from itertools import product

import jax.numpy as jnp
import pytest

from dsv4_jax.config.settings import Settings
from dsv4_jax.model.model import Model
from dsv4_jax.parallel.layout import Layout
from dsv4_jax.runtime.compile.abstract import abstract_proposal, abstract_step
from dsv4_jax.runtime.fit.capacity import plan_capacity
from dsv4_jax.runtime.startup import open_model
from pallas_kernels.ops import Ops
from tests.engine.engines import HEADS
from tests.goldens import golden_folder
from tests.parallel.meshes import label

ROWS, UPPER_ROWS = 64, 16
DRAFTING = "mtp", "dspark", "v41-short", "glm", "v32"
MODELS = [*product(DRAFTING, [False, True])]
MODELS += product(["llama", "qwen3", "qwen3_moe", "deepseek_v2"], [False])
ALL = Layout(data=2, context=2, tensor=2)
LAYOUTS = ALL, Layout(context=3), Layout(tensor=2), Layout(data=2, expert_parallel=True)
IN_CI = {("v41-short", False, ALL), ("v41-short", True, ALL), ("dspark", True, ALL)}
FURTHER = pytest.mark.exhaustive(reason="CI runs the others' steps on meshes, or ones like them")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "drafts", "layout"),
    [
        pytest.param(
            *case,
            id=f"{case[0]}-{'drafts' if case[1] else 'plain'}-{label(case[2])}",
            marks=[FURTHER] * (case not in IN_CI),
        )
        for case in ((*model, layout) for layout in LAYOUTS for model in MODELS)
    ],
)
def test_plain_traced_and_skipping_steps_return_every_replica_s_rows(name, drafts, layout):
    drafting = {"method": HEADS[name], "num_speculative_tokens": 2} if drafts else None
    settings = Settings(model=golden_folder(name), speculative_config=drafting, max_num_seqs=3)
    config = open_model(settings).config
    model = Model(config, jnp.bfloat16, Ops(), layout)
    capacity, forms = plan_capacity(settings, model, None), [{}, {"traced": True}]
    forms += [{"upper_rows": UPPER_ROWS}] * (config.first_upper_layer is not None)
    for form in forms:
        _, result = abstract_step(model, capacity, ROWS, **form).out_info
        by_row = [result.streams, *(result.layers[1] if "traced" in form else [])]
        assert {x.shape[0] for x in by_row} == {layout.data * ROWS}
    if drafts:
        _, proposed = abstract_proposal(model, capacity, 3).out_info
        assert proposed.shape == (layout.data * 3, 2)
