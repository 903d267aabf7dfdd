import json

import pytest

from dsv4_jax.config.fields import ConfigError
from dsv4_jax.config.layers import Compression, Selection
from dsv4_jax.config.rotary import Rotary, Yarn
from dsv4_jax.families.registry import PRESETS, parse_config

FLASH, PRO = PRESETS["deepseek-v4-flash"], PRESETS["deepseek-v4-pro"]
SPARSE, HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"


def users(config):
    return {compression.ratio: layers for compression, layers in config.compressions.items()}


def test_flash_has_two_window_layers_and_then_alternates():
    config = parse_config(FLASH)
    assert users(config) == {4: [*range(2, 43, 2)], 128: [*range(3, 42, 2)]}
    assert [layer.ffn.hashed for layer in config.layers] == [True] * 3 + [False] * 40
    assert config.layers[1].rotary == Rotary(64, 10_000)
    assert config.layers[2].rotary == Rotary(64, 160_000, Yarn(16, 65_536, 32, 1))
    assert config.layers[2].compression == Compression(4, True, Selection(64, 128, 512))
    assert config.layers[3].compression == Compression(128, False, None)


def test_pro_compresses_in_every_layer():
    assert users(parse_config(PRO)) == {4: [*range(2, 61, 2)], 128: [0, 1, *range(3, 60, 2)]}


@pytest.mark.parametrize("values", [FLASH, PRO])
@pytest.mark.parametrize("draft_blocks", [1, 3])
def test_the_ratios_of_draft_blocks_make_no_layers(values, draft_blocks):
    ratios = values["compress_ratios"] + [0] * draft_blocks
    assert parse_config(values | {"compress_ratios": ratios}) == parse_config(values)


def test_transformers_spelling_gives_the_same_table():
    dropped = {"compress_ratios", "num_hash_layers", "rope_scaling", "qk_rope_head_dim"}
    yarn = FLASH["rope_scaling"] | {"rope_type": "yarn", "attention_factor": 1.0}
    respelled = {key: value for key, value in FLASH.items() if key not in dropped} | {
        "layer_types": ["sliding_attention"] * 2 + [SPARSE, HEAVY] * 20 + [SPARSE],
        "compress_rates": {SPARSE: 4, HEAVY: 128},
        "mlp_layer_types": ["hash_moe"] * 3 + ["moe"] * 40,
        "partial_rotary_factor": 0.125,
        "rope_parameters": {
            "main": {"rope_type": "default", "rope_theta": 10000},
            "compress": yarn | {"rope_theta": 160000},
        },
    }
    assert parse_config(respelled) == parse_config(FLASH)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("architectures", ["DeepseekV3ForCausalLM"]),
        ("model_type", "deepseek_v3"),
        ("scoring_func", "sigmoid"),
        ("hidden_act", "gelu"),
        ("tie_word_embeddings", True),
        ("n_shared_experts", 2),
        ("hidden_size", None),
        ("hidden_size", "4096"),
        ("hidden_size", 40.5),
        ("hidden_size", True),
        ("sliding_window", 0),
        ("swiglu_limit", float("nan")),
        ("o_groups", 7),
        ("n_routed_experts", 5),
        ("index_head_dim", 96),
        ("qk_rope_head_dim", 63),
        ("eos_token_id", [1, 129280]),
        ("compress_ratios", [0, 8] + [4] * 41),
        ("compress_ratios", [0, 0, 4]),
        ("layer_types", ["full_attention"] * 43),
        ("mlp_layer_types", ["dense"] * 43),
        ("compress_rates", {HEAVY: 4}),
    ],
)
def test_an_unknown_value_is_refused(key, value):
    with pytest.raises(ConfigError) as error:
        parse_config(FLASH | {key: value}, "config.json")
    found = "missing" if value is None else json.dumps(value)[:100]
    assert str(error.value).startswith(f'config.json: "{key}" is {found}')


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("rope_scaling", "type", "linear"),
        ("rope_scaling", "type", None),
        ("rope_scaling", "attention_factor", 1.277),
        ("compress_rates", HEAVY, 96),
        ("quantization_config", "quant_method", "awq"),
        ("quantization_config", "weight_block_size", [64]),
    ],
)
def test_an_unknown_nested_value_is_refused(section, key, value):
    with pytest.raises(ConfigError, match=f'"{section}.{key}" is'):
        parse_config(FLASH | {section: FLASH.get(section, {}) | {key: value}})


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (FLASH | {"quantization_config": {"moe_quant_algo": "INT4"}}, 'expected "NVFP4"'),
        ({"dim": 4096, "n_layers": 43}, "inference/ program"),
        ({}, '"model_type" is missing'),
    ],
)
def test_a_foreign_config_is_refused(values, cause):
    with pytest.raises(ConfigError, match=cause):
        parse_config(values)


def test_overrides_cut_the_model():
    config = parse_config(FLASH, overrides={"num_hidden_layers": 16, "n_routed_experts": 64})
    assert [layer.ffn.experts for layer in config.layers] == [64] * 16


def test_an_override_that_would_do_nothing_is_refused():
    with pytest.raises(ConfigError, match=r"'num_experts'.*n_routed_experts"):
        parse_config(FLASH, overrides={"num_experts": 64})
