"""The layer tables of V4.1, GLM-5.2 and V3.2."""

import math

import jax.numpy as jnp
import pytest

from dsv4_jax.cache.pages import PAGE_TOKENS, Lifetime
from dsv4_jax.cache.pools import describe_pools, unit_bytes
from dsv4_jax.config.fields import ConfigError
from dsv4_jax.config.layers import Makes
from dsv4_jax.config.speculation import Speculation
from dsv4_jax.families.registry import PRESETS, overridden, parse_config

V41, GLM, V32 = (PRESETS[name] for name in ("deepseek-v4.1-flash", "glm-5.2", "deepseek-v3.2"))


def making(config, made):
    return [index for index, layer in enumerate(config.layers) if made in layer.makes]


def test_v41_s_sources_and_decoder():
    config = parse_config(V41)
    assert making(config, Makes.ENTRIES) == making(config, Makes.KEYS) == [2, 8, 14, 20]
    assert making(config, Makes.PICKS) == [2, 8, 14, 20, 24, 28, 32, 36]
    assert making(config, Makes.CANDIDATES) == [20]
    assert [i for i, layer in enumerate(config.layers) if layer.confined] == [24, 28, 32, 36]
    assert (config.engram_layers, config.first_upper_layer, config.upper_reach) == (
        [1, 14],
        20,
        19 * 127,
    )


def test_only_borrowed_entries_make_a_decoder():
    others = [values for values in PRESETS.values() if values != V41]
    assert {parse_config(values).first_upper_layer for values in others} == {None}


@pytest.mark.parametrize(
    ("changes", "full"),
    [
        ({}, [0, 1, 2, *range(6, 78, 4)]),
        ({"index_topk_pattern": "FS" * 39}, [*range(0, 78, 2)]),
        ({"index_topk_pattern": "FS" * 39, "indexer_types": ["full"] + ["shared"] * 77}, [0]),
        ({"index_topk_freq": None, "index_skip_topk_offset": None}, [*range(78)]),
    ],
)
def test_glm_s_indexers(changes, full):
    config = parse_config(GLM | changes)
    assert making(config, Makes.INDEX) == full
    assert (making(config, Makes.ENTRIES), list(config.mlps)) == ([*range(78)], [0, 1, 2])


def test_softmax_scales():
    assert parse_config(GLM).attention.scale == 1 / 16
    config = parse_config(V32)
    assert config.attention.scale == pytest.approx(192**-0.5 * (1 + 0.1 * math.log(40)) ** 2)
    assert config.layers[0].rotary.scaling.magnitude == 1


@pytest.mark.parametrize(("values", "size"), [(V41, 890), (GLM, 53_940)])
def test_cache_bytes_a_token(values, size):
    specs = describe_pools(parse_config(values), jnp.bfloat16)
    assert unit_bytes(specs, Lifetime.ENTRIES) == size * PAGE_TOKENS


@pytest.mark.parametrize(
    "cut", [{"num_hidden_layers": 10}, {"text_config": {"num_hidden_layers": 10}}]
)
def test_overrides_reach_a_nested_config(cut):
    outer = {key: V41[key] for key in ("architectures", "model_type", "quantization_config")}
    text = {key: value for key, value in V41.items() if key not in outer}
    nested = outer | {"text_config": text | {"model_type": "deepseek_v41_text"}}
    config = parse_config(nested, overrides=cut)
    assert config == parse_config(V41 | {"num_hidden_layers": 10})
    assert config == parse_config(overridden(nested, cut))
    assert (config.engram.table_rows, config.first_upper_layer) == ((384006168,), 8)


@pytest.mark.parametrize(
    ("values", "key", "value"),
    [
        (V41, "compress_ratios", [4] * 40),
        (V41, "kv_source_layer_ids", [8, 14, 20]),
        (V41, "kv_source_layer_ids", [2, 8, 14]),
        (V41, "index_source_layer_ids", [2, 8, 20]),
        (V41, "index_source_layer_ids", [0, 2, 8, 14, 20]),
        (V41, "candidate_source_layer_id", 21),
        (V41, "candidate_source_layer_id", 14),
        (V41, "candidate_topk_blocks", 64),
        (V41, "candidate_block_size", 12),
        (V41, "engram_layer_ids", [14, 1]),
        (V41, "engram_num_embeddings", [5]),
        (GLM, "indexer_types", ["shared"] * 78),
        (GLM, "index_topk_pattern", "FSX" * 26),
        (GLM, "scoring_func", "softmax"),
        (GLM, "rope_interleave", False),
        (GLM, "q_lora_rank", None),
        (GLM, "model_type", "glm5_next"),
        (V32, "n_group", 7),
    ],
)
def test_a_config_that_describes_no_model_is_refused(values, key, value):
    with pytest.raises(ConfigError, match=f'"{key}" is'):
        parse_config(values | {key: value})


@pytest.mark.parametrize(
    ("values", "method", "other"), [(V41, "mtp", "dspark"), (GLM, "dspark", "mtp")]
)
def test_the_wrong_draft_head_is_refused(values, method, other):
    with pytest.raises(ConfigError, match=f'Use the method "{other}"'):
        parse_config(values, speculation=Speculation(method, 1))
