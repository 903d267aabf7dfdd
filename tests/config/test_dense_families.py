"""The layer tables of Llama, Qwen3, its mixtures and DeepSeek-V2."""

import math

import jax.numpy as jnp
import pytest

from dsv4_jax.cache.pages import PAGE_TOKENS, Lifetime
from dsv4_jax.cache.pools import describe_pools, unit_bytes
from dsv4_jax.checkpoint.files import read_json
from dsv4_jax.config.fields import ConfigError
from dsv4_jax.config.rotary import LinearScaling, Rotary
from dsv4_jax.config.speculation import Speculation
from dsv4_jax.families.registry import PRESETS, parse_config, released_tensors
from dsv4_jax.parallel.layout import Layout
from dsv4_jax.planning.floor import decode_bytes
from tests.goldens import golden_folder

MOE, LITE = PRESETS["qwen3-30b-a3b"], PRESETS["deepseek-v2-lite"]
LLAMA, QWEN3 = (read_json(golden_folder(name) / "config.json") for name in ("llama", "qwen3"))
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


@pytest.mark.parametrize(
    ("values", "parameters", "token_bytes"),
    [(MOE, 30_532_122_624, 98_304), (LITE, 15_706_484_224, 31_104)],
)
def test_a_preset_has_the_size_of_its_release(values, parameters, token_bytes):
    config = parse_config(values)
    assert sum(math.prod(x.shape) for x in released_tensors(config).values()) == parameters
    pools = describe_pools(config, jnp.bfloat16)
    assert unit_bytes(pools, Lifetime.ENTRIES) == token_bytes * PAGE_TOKENS


def test_tensor_shards_share_out_the_kv_heads_but_not_a_latent():
    def share(values):
        whole, part = (describe_pools(parse_config(values), jnp.bfloat16, n) for n in (1, 4))
        return unit_bytes(part, Lifetime.ENTRIES) / unit_bytes(whole, Lifetime.ENTRIES)

    assert (share(MOE), share(LITE)) == (1 / 4, 1)
    with pytest.raises(ValueError, match="does not divide the model's 4 groups of heads"):
        Layout(tensor=8).check(parse_config(MOE))


def test_a_decode_step_reads_a_tied_embedding_whole():
    tied, apart = (parse_config(LLAMA | {"tie_word_embeddings": x}) for x in (True, False))
    assert decode_bytes(tied, 1, 100) == decode_bytes(apart, 1, 100)


@pytest.mark.parametrize(
    ("keys", "rotated", "all_dim"),
    [({}, 0.707, 0.707), ({"mscale": None}, 1, 0.707), ({"mscale_all_dim": None}, 0.707, 0)],
)
def test_v2_s_yarn_scales_are_deepseek_s(keys, rotated, all_dim):
    config = parse_config(LITE | {"rope_scaling": LITE["rope_scaling"] | keys})
    rotated, all_dim = (1 + 0.1 * m * math.log(40) for m in (rotated, all_dim))
    assert config.attention.scale == pytest.approx(192**-0.5 * all_dim**2)
    assert config.layers[0].rotary.scaling.magnitude == pytest.approx(rotated / all_dim)


@pytest.mark.parametrize(
    ("asked", "top_k", "expected"),
    [(False, 6, (False, 16)), (True, 6, (True, 1)), (True, 1, (False, 16))],
)
def test_v2_normalises_its_routing_weights_or_scales_them(asked, top_k, expected):
    keys = {"norm_topk_prob": asked, "num_experts_per_tok": top_k, "routed_scaling_factor": 16}
    ffn = parse_config(LITE | keys).layers[1].ffn
    assert (ffn.normalize, ffn.scale) == expected


def test_a_rope_scaling_that_a_user_adds_counts_and_lengthens_the_context():
    assert parse_config(MOE, overrides={"rope_scaling": YARN}).max_positions == 131_072
    config = parse_config(QWEN3, overrides={"rope_scaling": {"type": "linear", "factor": 2}})
    assert config.layers[0].rotary == Rotary(12, 500, LinearScaling(2))
    assert config.max_positions == 2 * QWEN3["max_position_embeddings"]


def test_an_override_of_the_rope_neither_loses_its_base_nor_is_passed_over():
    config = parse_config(QWEN3, overrides={"rope_scaling": YARN, "rope_theta": 7000})
    assert config.layers[0].rotary.theta == 7000
    with pytest.raises(ConfigError, match=r'"rope_parameters\.rope_theta" is missing'):
        parse_config(QWEN3, overrides={"rope_parameters": YARN})
    with pytest.raises(ConfigError, match="'rope_parameters', which has no effect"):
        parse_config(LITE, overrides={"rope_parameters": YARN})  # its `rope_scaling` wins


def test_qwen3_s_dense_layers():
    keys = {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
    assert list(parse_config(MOE | keys).mixtures) == [1, 5]


@pytest.mark.parametrize(
    ("values", "key", "value"),
    [
        (LLAMA, "attention_bias", True),
        (LLAMA, "mlp_bias", True),
        (LLAMA, "hidden_act", "gelu"),
        (LLAMA, "sliding_window", 4096),
        (LLAMA, "attention_chunk_size", 8192),
        (LLAMA, "is_causal", False),
        (LLAMA, "rope_interleaved", True),
        (LLAMA, "partial_rotary_factor", 0.5),
        (LLAMA, "num_key_value_heads", 3),
        (LLAMA, "head_dim", 7),
        (LLAMA, "rope_scaling", {"type": "dynamic", "factor": 2}),
        (LLAMA, "rope_scaling", {"rope_type": "longrope"}),
        (LLAMA, "quantization_config", {"quant_method": "awq"}),
        (QWEN3, "use_sliding_window", True),
        (QWEN3, "layer_types", ["full_attention", "sliding_attention", "full_attention"]),
        (MOE, "rope_scaling", YARN | {"truncate": False}),
        (MOE, "dual_chunk_attention_config", {"chunk_size": 131072}),
        (MOE, "num_experts", 4),
        (LITE, "scoring_func", "sigmoid"),
        (LITE, "topk_method", "noaux_tc"),
        (LITE, "moe_layer_freq", 2),
        (LITE, "use_mla", False),
        (LITE | {"topk_method": "group_limited_greedy"}, "n_group", 7),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(values, key, value):
    with pytest.raises(ConfigError, match=rf'"{key}(\.\w+)?" is'):
        parse_config(values | {key: value})


def test_speculation_is_refused():
    with pytest.raises(ConfigError, match="qwen3_moe has no draft head"):
        parse_config(MOE, speculation=Speculation("mtp", 1))
