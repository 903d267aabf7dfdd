import jax.numpy as jnp
import numpy as np

from dsv4_jax.cache.pools import PageTables
from dsv4_jax.families.registry import PRESETS, parse_config
from dsv4_jax.model.attention.metadata import attention_metadata
from dsv4_jax.model.attention.rope import frequencies
from dsv4_jax.parallel.layout import ONE_DEVICE

WINDOW, _, SPARSE, HEAVY = parse_config(PRESETS["deepseek-v4-flash"]).layers[:4]
PAIR = np.arange(32)


def test_window_layers_turn_at_the_plain_frequencies():
    np.testing.assert_allclose(frequencies(WINDOW.rotary), 10_000 ** (-PAIR / 32), rtol=1e-6)


def test_compressed_layers_slow_down_between_pairs_15_and_25():
    slowed = np.interp(PAIR, [15, 25], [1, 1 / 16]) * 160_000 ** (-PAIR / 32)
    for layer in (SPARSE, HEAVY):
        np.testing.assert_allclose(frequencies(layer.rotary), slowed, rtol=1e-6)


def test_a_token_sees_the_entry_that_it_completes_and_no_later_one():
    position = jnp.array([-1, 0, 126, 127, 128, 255])
    tables = PageTables(None, None)  # one device's metadata only passes them on
    places = attention_metadata(ONE_DEVICE, HEAVY, tables, jnp.zeros_like(position), position)
    assert places.entry_count.tolist() == [0, 0, 0, 1, 1, 2]
    assert places.new_entry.tolist() == [-1, -1, -1, 0, -1, 1]
    assert places.window_start.tolist() == [0, 0, 0, 0, 1, 128]
    assert places.window_count.tolist() == [0, 1, 127, 128, 128, 128]
