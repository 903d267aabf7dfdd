"""Parses the parts of a `config.json` that several families spell alike."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dsv4_jax.config import layers as arch
from dsv4_jax.config.fields import Fields, is_whole
from dsv4_jax.config.layers import DSpark, Layer, Mixture, Mlp, ModelConfig, Release
from dsv4_jax.config.rotary import Rotary
from dsv4_jax.config.speculation import MOST_DRAFTS, Speculation
from dsv4_jax.families.rope_settings import yarn

# Settings of which only one value is implemented.
_FIXED = {"attention_bias": False, "hidden_act": "silu", "is_causal": True, "mlp_bias": False}


def model(fields: Fields, **particular: Any) -> ModelConfig:
    """Builds a `ModelConfig` from the keys that all families share, and the `particular` fields."""
    for key, value in _FIXED.items():
        fields.only(key, value)
    if "tied_embeddings" not in particular:
        fields.only("tie_word_embeddings", False)
    bos = token_ids(fields, "bos_token_id")
    return ModelConfig(
        family=fields.values["model_type"],
        vocab_size=fields.integer("vocab_size"),
        hidden_size=fields.integer("hidden_size"),
        norm_eps=fields.number("rms_norm_eps", 1e-6),
        max_positions=fields.integer("max_position_embeddings"),
        bos_token_id=bos[0] if bos else None,
        eos_token_ids=token_ids(fields, "eos_token_id"),
        **particular,
    )


def dense_attention_layers(
    fields: Fields, rotary: Rotary, ffns: Sequence[Mixture | Mlp]
) -> tuple[Layer, ...]:
    """Returns a layer for each of `ffns`, which attends to every token and has a plain residual."""
    if "layer_types" in fields:
        fields.each_layer("layer_types", ["full_attention"], len(ffns))
    fields.absent("attention_chunk_size")
    return tuple(Layer(0, rotary, arch.EVERY_TOKEN, None, ffn, arch.Makes.ENTRIES) for ffn in ffns)


def multi_query(fields: Fields) -> arch.MultiQuery:
    """Parses the attention of V4 or V4.1, with one KV head and a grouped output projection."""
    fields.only("num_key_value_heads", 1)
    heads, groups = fields.integer("num_attention_heads"), fields.integer("o_groups")
    if heads % groups:
        raise fields.error("o_groups", f"a divisor of the {heads} attention heads")
    head_dim, query_rank = fields.integer("head_dim"), fields.integer("q_lora_rank")
    return arch.MultiQuery(heads, head_dim, query_rank, groups, fields.integer("o_lora_rank"))


def release(fields: Fields) -> Release:
    """Parses `quantization_config`.

    Loading tells formats from the tensors, so this refuses only those that it could mistake for a
    supported one.
    """
    if "quantization_config" not in fields:
        return Release("bf16", "bf16")
    section = fields.section("quantization_config")
    if section.choice("quant_method", ["fp8", "modelopt"], "fp8") == "modelopt":
        section.choice("quant_algo", ["NVFP4", "MIXED_PRECISION"], "NVFP4")
        return Release("bf16", "nvfp4")
    section.only("fmt", "e4m3")
    section.only("activation_scheme", "dynamic")
    section.only("moe_quant_algo", "NVFP4")
    block = section.integers("weight_block_size", [128, 128])
    if len(block) != 2 or not all(block):
        raise section.error("weight_block_size", "two positive sizes")
    return Release("fp8", "fp8", (block[0], block[1]))


def token_ids(fields: Fields, key: str) -> tuple[int, ...]:
    """Returns the token id or ids under `key`, or none if the key is absent."""
    vocab_size = fields.integer("vocab_size")

    def listed(x: Any) -> list[Any]:
        return x if isinstance(x, list) else [x]

    def valid(x: Any) -> bool:
        return all(is_whole(token) and 0 <= token < vocab_size for token in listed(x))

    return tuple(map(int, listed(fields.get(key, f"token ids below {vocab_size}", valid, []))))


def token_id(fields: Fields, key: str) -> int:
    return int(fields.get(key, "a token id", range(fields.integer("vocab_size")).__contains__))


def hyper_connections(fields: Fields) -> arch.HyperConnections:
    return arch.HyperConnections(
        streams=fields.integer("hc_mult"),
        sinkhorn_rounds=fields.integer("hc_sinkhorn_iters"),
        eps=fields.number("hc_eps", 1e-6),
    )


def selection(fields: Fields, rotary_channels: int) -> arch.Selection:
    return arch.Selection(
        heads=fields.integer("index_n_heads"),
        head_dim=fields.integer("index_head_dim", least=rotary_channels),
        top_k=fields.integer("index_topk"),
    )


def mixture(fields: Fields, limit: float, prefix: str = "") -> Mixture:
    """Parses an MoE FFN with SwiGLU clamped at `limit`. `prefix` selects a draft head's keys."""
    fields.only("norm_topk_prob", True)
    fields.only("topk_method", "noaux_tc")
    per_token = fields.integer(prefix + "num_experts_per_tok")
    width = fields.integer("moe_intermediate_size")
    return Mixture(
        experts=fields.integer(prefix + "n_routed_experts", least=per_token),
        experts_per_token=per_token,
        width=width,
        shared_width=width * fields.integer("n_shared_experts", 1),
        scale=fields.number("routed_scaling_factor"),
        swiglu_limit=limit,
    )


def in_groups(fields: Fields, ffn: Mixture, least_size: int) -> Mixture:
    """Confines each token of `ffn` to its best groups of experts, if the config has groups."""
    groups, top_groups = fields.integer("n_group", 1), fields.integer("topk_group", 1)
    if top_groups >= groups:
        return ffn
    if ffn.experts % groups or ffn.experts < least_size * groups:
        expected = f"equal groups of at least {least_size} of the {ffn.experts} experts"
        raise fields.error("n_group", expected)
    if top_groups * ffn.experts // groups < ffn.experts_per_token:
        expected = f"enough groups to choose {ffn.experts_per_token} experts from"
        raise fields.error("topk_group", expected)
    return replace(ffn, groups=(groups, top_groups))


def clamped_mixture(fields: Fields, prefix: str = "") -> Mixture:
    """Parses the MoE FFN of V4 or V4.1, which has sqrt-softplus scores and a SwiGLU limit."""
    fields.only("scoring_func", "sqrtsoftplus")
    fields.only("n_shared_experts", 1)
    return mixture(fields, fields.number("swiglu_limit"), prefix)


def draft_block(fields: Fields, config: ModelConfig, prefix: str = "") -> Layer:
    """Parses a block of a draft head of V4 or V4.1, which attends only to its window."""
    last, (plain, _) = config.layers[-1], rotaries(fields)
    return Layer(last.window, plain, None, last.residual, clamped_mixture(fields, prefix))


def dspark(
    fields: Fields,
    config: ModelConfig,
    speculation: Speculation,
    blocks: tuple[Layer, ...],
    *,
    reads_outputs: bool,  # whether it reads the listed layers' outputs, or else their inputs
) -> DSpark:
    count = len(config.layers)

    def are_layers(x: Any) -> bool:
        return isinstance(x, list | tuple) and bool(x) and all(i in range(count) for i in x)

    size = fields.integer("dspark_block_size")
    noise = token_id(fields, "dspark_noise_token_id")
    tapped = fields.get("dspark_target_layer_ids", f"a list of layers below {count}", are_layers)
    return DSpark(
        blocks=blocks,
        tokens=min(size, speculation.tokens or MOST_DRAFTS["dspark"]),
        block_size=size,
        noise_token=noise,
        tapped=tuple(sorted({int(layer) + reads_outputs for layer in tapped})),
        markov_rank=fields.integer("dspark_markov_rank"),
    )


def rotaries(fields: Fields) -> tuple[Rotary, Rotary]:
    """Returns the RoPE settings of window-only layers, and those of layers with entries."""
    channels = _rotary_channels(fields)
    settings = fields.section("rope_parameters" if "rope_parameters" in fields else "rope_scaling")
    for section in (settings, settings.section("main"), settings.section("compress")):
        section.only("attention_factor", 1)
    if "main" in settings or "compress" in settings:
        main, compress = settings.section("main"), settings.section("compress")
        plain = Rotary(channels, main.number("rope_theta"), yarn(main))
        return plain, Rotary(channels, compress.number("rope_theta"), yarn(compress))
    plain = Rotary(channels, fields.number("rope_theta"))
    return plain, Rotary(channels, fields.number("compress_rope_theta"), yarn(settings))


def _rotary_channels(fields: Fields) -> int:
    head_dim = fields.integer("head_dim")
    if "partial_rotary_factor" in fields:  # it wins in transformers too
        key = "partial_rotary_factor"
        channels = int(head_dim * fields.number(key))
    else:
        key = "qk_rope_head_dim"
        channels = fields.integer(key)
    if channels % 2 or not 0 < channels < head_dim:
        raise fields.error(key, f"an even number of rotary channels, fewer than {head_dim}")
    return channels
