"""The step against DeepSeek's own program, layer by layer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.model.model import Model
from pallas_kernels.ops import Ops
from pallas_kernels.store import reference as store
from tests.model.driver import GOLDENS, PREFILL_ROWS, Driver, golden, golden_tokens

BY_A_TRACE = pytest.mark.exhaustive(reason="CI holds the engine's trace to this golden")
both_goldens = pytest.mark.parametrize("name", [pytest.param("mtp", marks=BY_A_TRACE), "dspark"])


@functools.cache
def exact_run(name):
    outputs = Driver(*golden(name, jnp.float32)).prefill(golden_tokens(name), PREFILL_ROWS)
    return outputs, np.load(GOLDENS / name / "expected.npz")


@both_goldens
def test_logits_and_last_streams_match_in_float32(name):
    outputs, expected = exact_run(name)
    last = expected[f"exact.streams.{len(outputs.choices) - 1}"]
    assert np.abs(outputs.logits - expected["exact.logits"]).max() < 1e-4
    assert np.abs(outputs.streams[expected["probe_positions"]] - last).max() < 1e-4


@both_goldens
def test_every_layer_chooses_the_same_experts(name):
    outputs, expected = exact_run(name)
    for layer, chosen in enumerate(outputs.choices):
        np.testing.assert_array_equal(np.sort(chosen.experts), expected[f"exact.experts.{layer}"])


@both_goldens
def test_every_indexer_picks_the_same_entries(name):
    outputs, expected = exact_run(name)
    for layer, chosen in enumerate(outputs.choices):
        assert (chosen.picks is not None) == (f"exact.index.{layer}" in expected)
        if chosen.picks is not None:
            assert np.isfinite(expected[f"exact.index_margin.{layer}"]).any(), "none was dropped"
            np.testing.assert_array_equal(chosen.picks, expected[f"exact.index.{layer}"])


def positions_that_round_otherwise(name) -> set[int]:
    """Of the probe positions below 64, those where a bit of the first layer's outputs differs."""
    written = []

    def noting(op):
        def write(streams, y, *rest, **constants):
            jax.debug.callback(lambda y: written.append(np.array(y, np.float32)), y, ordered=True)
            return op(streams, y, *rest, **constants)

        return write

    ops = Ops(pass_streams=noting(Ops.pass_streams), write_streams=noting(Ops.write_streams))
    checkpoint = open_checkpoint(GOLDENS / name, hf_overrides={"num_hidden_layers": 1})
    model = Model(checkpoint.config, jnp.bfloat16, ops)
    Driver(model, checkpoint.load(jnp.bfloat16)).prefill(golden_tokens(name)[:64], 64)
    jax.effects_barrier()
    sublayers = written[1:3]  # the loop starts with a write of nothing

    expected = np.load(GOLDENS / name / "expected.npz")
    probes = expected["probe_positions"]
    assert (probes < 64).sum() == 7
    return {
        int(position)
        for ours, kind in zip(sublayers, ["attn_out", "ffn_out"], strict=True)
        for position, theirs in zip(probes, expected[f"rounded.{kind}.0"], strict=True)
        if position < 64 and (ours[position] != theirs).any()
    }


def test_a_compressed_layer_rounds_bit_for_bit_as_the_publisher_does():
    assert positions_that_round_otherwise("dspark") == set()


def test_a_window_layer_rounds_bit_for_bit_as_the_publisher_does(monkeypatch):
    """Two values lie within one float32 step of a bfloat16 tie.

    One is in the window row of token 0, which all later tokens see. XLA's approximate `rsqrt`
    tips it over, so that norm is done in NumPy. The other is in the attention output at position
    31, where the order of the softmax's sum decides.
    """

    def normalize(x, eps):
        def factor(x):
            return 1 / np.sqrt(np.square(x).mean(-1, keepdims=True) + np.float32(eps))

        return x * jax.pure_callback(factor, jax.ShapeDtypeStruct((len(x), 1), x.dtype), x)

    monkeypatch.setattr(store, "normalize", normalize)
    assert positions_that_round_otherwise("mtp") <= {31}
