"""A row's bits depend on its request's tokens alone, and pools are updated where they lie."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.cache.pages import Lifetime
from dsv4_jax.cache.pools import PageTables, describe_pools, pool_shapes
from dsv4_jax.checkpoint.dummy import make_params
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.model.attention import selection
from dsv4_jax.model.attention.metadata import attention_metadata
from dsv4_jax.model.layer import Rows, bind
from dsv4_jax.model.model import Model
from pallas_kernels.formats.rows import Float32Rows, PagedRows
from pallas_kernels.ops import Ops
from tests.compiling import UNOPTIMISED
from tests.model.driver import PREFILL_ROWS, Driver, golden, golden_tokens, join, step

TOKENS = golden_tokens("dspark")[:300]  # past the window, top-k and two heavy entries

THROUGH_THE_ENGINE = pytest.mark.exhaustive(reason="CI tests rounded steps through the engine")
both_modes = pytest.mark.parametrize(
    "dtype", [jnp.float32, pytest.param(jnp.bfloat16, marks=THROUGH_THE_ENGINE)]
)


@functools.cache
def prefilled(dtype):
    return Driver(*golden("dspark", dtype)).prefill(TOKENS, PREFILL_ROWS)


def assert_same_bits(actual, expected):
    assert np.isfinite(expected.logits).all()
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(ours.view(np.uint8), theirs.view(np.uint8))


@both_modes
def test_decoding_equals_prefill(dtype):
    assert_same_bits(Driver(*golden("dspark", dtype)).prefill(TOKENS, 1), prefilled(dtype))


@both_modes
def test_chunks_neighbours_padding_and_row_counts_change_nothing(dtype):
    driver, rng = Driver(*golden("dspark", dtype)), np.random.default_rng(0)
    sizes = itertools.cycle([(3, 5), (1, 0), (7, 9), (1, 2), (45, 70)])
    parts = []
    while (done := driver.lengths[1]) < len(TOKENS):
        own, others = next(sizes)
        chunks = {0: rng.integers(256, size=others), 1: TOKENS[done : done + own]}
        parts.append(driver.step(chunks, PREFILL_ROWS if others else 1)[1])
    assert_same_bits(join(parts), prefilled(dtype))


@both_modes
def test_a_step_of_padding_changes_no_pool(dtype):
    driver = Driver(*golden("dspark", dtype))
    driver.prefill(TOKENS, PREFILL_ROWS)
    before = {name: np.array(pool).view(np.uint32) for name, pool in driver.pools.items()}
    # Position 127 would complete an entry of every kind.
    padding = Rows(*np.repeat(np.int32([[5], [-1], [127]]), PREFILL_ROWS, axis=1))
    pools, outputs = step(driver.model, driver.params, driver.pools, driver.tables, padding)
    assert all((chosen.experts == -1).all() for chosen in outputs.choices)
    for name, pool in pools.items():
        np.testing.assert_array_equal(np.asarray(pool).view(np.uint32), before[name], name)


def test_scoring_the_index_a_few_rows_at_a_time_picks_the_same(monkeypatch):
    layer = bind(*golden("dspark", jnp.float32), 1)
    normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    keys = PagedRows(
        jnp.array(normal((1, 3, 32, 128))), 0, jnp.array([[2, 0, 1]]), Float32Rows(128)
    )
    queries, weights, position = normal((37, 4, 128)), normal((37, 4)), jnp.arange(300, 337)
    tables = PageTables(keys.table, keys.table)
    metadata = attention_metadata(layer.model.layout, layer.spec, tables, 0 * position, position)

    def picks():
        select = functools.partial(selection.select, layer, queries, weights, keys, metadata)
        return jax.jit(lambda: select(None, None)[0].indices)()

    at_once = picks()
    monkeypatch.setattr(selection, "INDEX_SCORE_BYTES", 4 * keys.capacity * 16)
    np.testing.assert_array_equal(picks(), at_once)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_no_pool_and_no_layer_of_experts_is_copied(dtype):
    """Only compiled, so the sizes cost nothing."""
    sizes = {"hidden_size": 256, "num_attention_heads": 8, "moe_intermediate_size": 128}
    sizes |= {"q_lora_rank": 128, "o_lora_rank": 128, "vocab_size": 256, "num_hidden_layers": 4}
    sizes |= {"n_routed_experts": 4096, "compress_ratios": [4, 128] * 2}
    config = open_checkpoint("deepseek-v4-flash", load_format="dummy", hf_overrides=sizes).config
    params = jax.eval_shape(functools.partial(make_params, config), np.uint32(0))
    pools = pool_shapes(describe_pools(config, dtype), dict.fromkeys(Lifetime, 1 << 17))
    tables, rows = PageTables(*np.zeros((2, 4, 64), np.int32)), Rows(*np.zeros((3, 16), np.int32))

    lowered = step.lower(Model(config, dtype, Ops()), params, pools, tables, rows)

    memory = lowered.compile(UNOPTIMISED).memory_analysis()
    pool_bytes = [4 * pool.size for pool in pools.values()]
    assert memory.alias_size_in_bytes == sum(pool_bytes)
    one_layer = min(4 * x.size // len(x) for x in [*pools.values(), params.moe.down.words])
    assert memory.temp_size_in_bytes < one_layer
