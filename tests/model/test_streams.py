"""Streams whose writes wait for the next read, as they do beside the kernels that fuse the two."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.families.registry import PRESETS, parse_config
from dsv4_jax.model import streams
from dsv4_jax.model.model import Model
from pallas_kernels.formats.weights import Split
from pallas_kernels.hyper_connection.reference import Connection
from pallas_kernels.ops import Ops
from pallas_kernels.synthetic import Synthetic


def two_sublayers(preset, ops, seed):
    model, draw = Model(parse_config(PRESETS[preset]), jnp.bfloat16, ops), Synthetic(seed)
    count, connection = model.config.streams, draw.floats(2, 16)
    if count > 1:
        projection = Split.pack(draw.floats(2, 24, count * 16))
        connection = Connection(projection, draw.floats(2, 3), draw.floats(2, 24), connection)
    state, inputs = streams.start_loop(model, draw.normal(3, count, 16)), []
    for layer in range(2):
        x, state = streams.read(model, connection, layer, state)
        state, inputs = streams.defer(model, state, draw.normal(3, 16)), [*inputs, x]
    return state.pending is not None, jnp.stack([*inputs, streams.end(model, state)[:, 0]])


@pytest.mark.parametrize(
    ("preset", "op"),
    [("qwen3-30b-a3b", "add_and_norm"), ("deepseek-v4.1-flash", "write_and_sum_streams")],
)
def test_an_output_that_waits_for_the_next_read_changes_no_bit(preset, op):
    tables = Ops(), Ops(**{op: partial(getattr(Ops, op))})  # not the reference itself
    plain, fused = (jax.jit(partial(two_sublayers, preset, ops))(0) for ops in tables)
    assert (plain[0], fused[0]) == (False, True)
    np.testing.assert_array_equal(fused[1], plain[1])
