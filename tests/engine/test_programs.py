"""What the compiler makes of the step. Nothing here is run, so sizes can be real ones."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest

from dsv4_jax.backends.hopper import HOPPER
from dsv4_jax.backends.selection import build_model
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.config.settings import Settings
from dsv4_jax.config.speculation import Speculation
from dsv4_jax.runtime.compile.abstract import abstract_params, abstract_proposal, abstract_step
from dsv4_jax.runtime.compile.programs import programs
from dsv4_jax.runtime.fit.capacity import plan_capacity
from dsv4_jax.runtime.fit.scratch import scratch_bytes
from dsv4_jax.scheduler.capacity import TRACED_ROWS
from dsv4_jax.step.plan import SCORE_ROWS
from tests.compiling import UNOPTIMISED, bitcasts_between_widths, primitives, without_dead_code
from tests.pallas_kernels.cases import needs_mosaic

GIB = 2**30
# Each kernel is lowered alone at every model's sizes, so the other steps are only traced.
LOWERED = {("deepseek-v4-flash", TRACED_ROWS, False), ("glm-5.2-fp8", 8, True)}


@pytest.mark.slow
def test_scratch_stays_in_its_budget_with_the_longest_context_and_the_largest_step():
    """Scores for every row and entry would take 8 GiB, and a copy of the entries over 4."""
    one_indexed_layer = {"num_hidden_layers": 1, "compress_ratios": [4]}
    overrides = one_indexed_layer | {"max_position_embeddings": 2**20}
    config = open_checkpoint("nano", hf_overrides=overrides).config
    model = build_model(config, "auto", "auto", jax.devices()[0])
    capacity = plan_capacity(Settings(), model, free_bytes=10 * GIB)
    assert (capacity.max_model_len, capacity.buckets[-1]) == (2**20, 8192)
    mesh = model.layout.mesh(jax.devices()[:1])
    memory = (
        abstract_step(model, capacity, 8192, mesh).lower().compile(UNOPTIMISED).memory_analysis()
    )
    assert memory.alias_size_in_bytes > 7 * GIB
    assert memory.temp_size_in_bytes <= scratch_bytes(model, 8192, capacity.slots) < 2 * GIB


@pytest.mark.lowering
@needs_mosaic
@pytest.mark.parametrize(
    ("preset", "bucket", "speculation", "traced"),
    [
        *itertools.product(["deepseek-v4-flash", "deepseek-v4-pro"], [8, 8192], [None], [False]),
        ("deepseek-v4.1-flash", 8192, Speculation("dspark", 5), False),
        ("glm-5.2-fp8", 8, Speculation("mtp", 3), False),
        ("deepseek-v3.2", 8192, None, False),
        ("deepseek-v4-flash", 8, Speculation("mtp", 3), False),
        ("deepseek-v4-pro", 8192, Speculation("dspark", 5), False),
        ("deepseek-v4-flash", TRACED_ROWS, None, True),
    ],
)
def test_the_gpu_step_has_no_wait_sort_or_product_outside_kernels(
    preset, bucket, speculation, traced
):
    config = open_checkpoint(preset, load_format="dummy", speculation=speculation).config
    model = HOPPER.model(config)
    capacity = plan_capacity(Settings(), model, free_bytes=80 * GIB)
    assert capacity.max_model_len == config.max_positions
    upper_rows = capacity.upper_row_counts(bucket)[0]
    capacity = dataclasses.replace(capacity, offloaded=64 if speculation else 0)  # both kinds
    step = abstract_step(model, capacity, bucket, upper_rows=upper_rows, traced=traced, pinned=True)
    _, result, *_ = step.out_info
    streams = jax.ShapeDtypeStruct((SCORE_ROWS, *result.streams.shape[1:]), model.dtype)
    score = programs(model, model.layout.abstract_mesh()).score.trace(
        abstract_params(model), streams, np.zeros(SCORE_ROWS, np.int32)
    )
    proposals = [abstract_proposal(model, capacity, min(bucket, 256))] if speculation else []
    for program in (step, score, *proposals):
        jaxpr = program.jaxpr.jaxpr
        assert not {"cond", "while", "sort", "top_k"} & primitives(jaxpr)
        assert not bitcasts_between_widths(jaxpr)
        # DSpark's confidences decide no output, so XLA may compute them.
        if not (program in proposals and speculation.method == "dspark"):
            assert "dot_general" not in primitives(without_dead_code(jaxpr))
        if (preset, bucket, bool(speculation)) in LOWERED:
            text = program.lower(lowering_platforms=("cuda",)).as_text()
            assert "mosaic_gpu" in text
            assert "stablehlo.dot_general" not in text
