"""A single residual stream whose additions wait for the next norm, as they do beside kernels."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from dsv4_jax.families.registry import PRESETS, parse_config
from dsv4_jax.model import streams
from dsv4_jax.model.model import Model
from pallas_kernels.ops import Ops
from pallas_kernels.synthetic import Synthetic


def two_sublayers(ops, seed):
    model, draw = Model(parse_config(PRESETS["qwen3-30b-a3b"]), jnp.bfloat16, ops), Synthetic(seed)
    state, gains, inputs = streams.start_loop(model, draw.normal(3, 1, 16)), draw.floats(2, 16), []
    for layer in range(2):
        x, state = streams.read(model, gains, layer, state)
        state, inputs = streams.defer(model, state, draw.normal(3, 16)), [*inputs, x]
    return state.pending is not None, jnp.stack([*inputs, streams.end(model, state)[:, 0]])


def test_an_output_that_waits_for_the_next_norm_changes_no_bit():
    tables = Ops(), Ops(add_and_norm=partial(Ops.add_and_norm))  # not the reference itself
    plain, fused = (jax.jit(partial(two_sublayers, ops))(0) for ops in tables)
    assert (plain[0], fused[0]) == (False, True)
    np.testing.assert_array_equal(fused[1], plain[1])
