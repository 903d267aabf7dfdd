"""Defines the text model of DeepSeek-V4.1."""

from dataclasses import replace
from functools import partial

from dsv4_jax.config import layers as arch
from dsv4_jax.config.fields import Fields
from dsv4_jax.config.layers import Compression, DSpark, Engram, Layer, Makes, ModelConfig
from dsv4_jax.config.speculation import Speculation
from dsv4_jax.families import deepseek_v4, parsing
from dsv4_jax.families.family import Family
from dsv4_jax.families.tensors import deepseek_names
from dsv4_jax.text.chat.deepseek import HIGH_EFFORTS, SYSTEM, V41
from dsv4_jax.text.chat.tool_grammar import Dsml
from dsv4_jax.text.formats import ChatFormat
from pallas_kernels.formats.rows import Fp4Rows, Fp8Rows, Nvfp4Rows

_RATIOS = (0, 1, 2)
_BLOCK_SIZES = (1, 2, 4, 8, 16, 32, 64)  # a page holds whole blocks

_CALLS = Dsml(" calls", " invoke", " parameter")
_EFFORTS = dict.fromkeys((None, *HIGH_EFFORTS), 75) | {"minimal": 50, "low": 50, "max": 100}
CHAT = ChatFormat(_CALLS, V41(_CALLS, _EFFORTS))


def parse_model(fields: Fields) -> ModelConfig:
    layers = _layers(fields)
    quantized = "quantization_config" in fields
    width, keys = fields.integer("head_dim"), fields.integer("index_head_dim")
    rows = Fp8Rows(width, group=32), Nvfp4Rows(width), Fp4Rows(keys, hadamard=False)
    return parsing.model(
        fields,
        layers=layers,
        attention=replace(parsing.multi_query(fields), quantizes_heads=True),
        formats=arch.RowFormats(*rows),
        engram=_engram(fields, sum(layer.engram for layer in layers)),
        release=arch.Release(block=parsing.release(fields).block if quantized else (32, 32)),
    )


def parse_draft(
    fields: Fields, config: ModelConfig, speculation: Speculation, original: Fields
) -> DSpark:
    if speculation.method != "dspark":
        raise fields.error("model_type", 'a model with an MTP head. Use the method "dspark"')
    block = parsing.draft_block(fields, config, "dspark_")
    blocks = (block,) * fields.integer("num_nextn_predict_layers")
    return parsing.dspark(fields, config, speculation, blocks, reads_outputs=False)


def _layers(fields: Fields) -> tuple[Layer, ...]:
    count = fields.integer("num_hidden_layers")
    ratios = list(map(int, fields.each_layer("compress_ratios", _RATIOS, count)))
    makes = _makes(fields, ratios)
    plain, scaled = parsing.rotaries(fields)
    selection = replace(parsing.selection(fields, plain.channels), keys=arch.Keys.ENTRIES)
    selections = dict.fromkeys(ratios, selection)
    source = fields.integer("candidate_source_layer_id", -1, least=-(2**31))
    confined = [layer for layer in range(count) if 0 <= source < layer and makes[layer]]
    if confined:
        if not makes[source] or {ratios[layer] for layer in confined} != {ratios[source]}:
            expected = "an index source with the ratio of all the index sources above it"
            raise fields.error("candidate_source_layer_id", expected)
        makes[source] |= Makes.CANDIDATES
        candidates = _candidates(fields, selection.top_k)
        selections[ratios[source]] = replace(selection, candidates=candidates)
    engram = fields.integers("engram_layer_ids", [])
    if engram != sorted(set(engram)):
        raise fields.error("engram_layer_ids", "layers in rising order")
    return tuple(
        Layer(
            window=fields.integer("sliding_window"),
            rotary=scaled if ratio else plain,
            compression=Compression(ratio, False, selections[ratio], False) if ratio else None,
            residual=replace(parsing.hyper_connections(fields), shifted=True),
            ffn=parsing.clamped_mixture(fields),
            makes=makes[layer],
            confined=layer in confined,
            engram=layer in engram,
        )
        for layer, ratio in enumerate(ratios)
    )


def _makes(fields: Fields, ratios: list[int]) -> list[Makes]:
    """Returns what each layer makes. The config may list layers that `hf_overrides` has cut off."""
    writers = fields.integers("kv_source_layer_ids")
    selectors = fields.integers("index_source_layer_ids")
    makes, ratio_below = [], 0
    for layer, ratio in enumerate(ratios):
        writes, selects = layer in writers, layer in selectors
        ratio_below = ratio if writes else ratio_below
        if (writes and not selects) or (selects and not ratio):
            expected = "every KV source, and no layer whose ratio is 0"
            raise fields.error("index_source_layer_ids", expected)
        if ratio not in (0, ratio_below):
            expected = f"the nearest one at or below layer {layer} to have its ratio, {ratio}"
            raise fields.error("kv_source_layer_ids", expected)
        borrowing = Makes.PICKS if selects else Makes.NOTHING
        makes.append(Makes.ENTRIES | Makes.INDEX if writes else borrowing)
    return makes


def _candidates(fields: Fields, top_k: int) -> arch.Candidates:
    size = int(fields.choice("candidate_block_size", _BLOCK_SIZES))
    blocks = fields.integer("candidate_topk_blocks")
    if (blocks - 1) * size + 1 < top_k:  # the newest block may hold a single entry
        raise fields.error("candidate_topk_blocks", f"enough blocks to pick {top_k} entries from")
    return arch.Candidates(blocks, size)


def _engram(fields: Fields, layers: int) -> Engram | None:
    if not layers:
        return None
    if len(rows := fields.integers("engram_num_embeddings")) < layers:
        raise fields.error("engram_num_embeddings", f"a count for each of {layers} Engram layers")
    return Engram(
        table_rows=tuple(rows[:layers]),
        longest=fields.integer("engram_max_ngram_size", least=2),
        heads=fields.integer("engram_n_heads"),
        head_dim=fields.integer("engram_head_dim"),
        least_prime=fields.integer("engram_vocab_size"),
        compressed_vocab_size=fields.integer("engram_compressed_vocab_size"),
        pad_token=parsing.token_id(fields, "engram_pad_token_id"),
    )


_FLASH = {
    **{key: value for key, value in deepseek_v4.RELEASED.items() if key != "num_hash_layers"},
    "architectures": ["DeepseekV41ForCausalLM"],
    "model_type": "deepseek_v41",
    "image_token_id": 129264,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]},
    "rms_norm_eps": 1e-20,
    "num_hidden_layers": 40,
    "compress_ratios": [0, 0, *[2] * 18, *[1] * 20],
    "kv_source_layer_ids": [2, 8, 14, 20],
    "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36],
    "hidden_size": 5120,
    "num_attention_heads": 64,
    "q_lora_rank": 1280,
    "o_groups": 8,
    "index_n_heads": 32,
    "index_topk": 512,
    "candidate_source_layer_id": 20,
    "candidate_topk_blocks": 2048,
    "candidate_block_size": 8,
    "n_routed_experts": 384,
    "moe_intermediate_size": 2304,
    "routed_scaling_factor": 1.5,
    "engram_layer_ids": [1, 14],
    "engram_num_embeddings": [384006168, 384016682],
    "engram_max_ngram_size": 4,
    "engram_n_heads": 8,
    "engram_head_dim": 256,
    "engram_vocab_size": 16000000,
    "engram_compressed_vocab_size": 99092,
    "engram_pad_token_id": 2,
    "num_nextn_predict_layers": 3,
    "dspark_target_layer_ids": [37, 38, 39],
    "dspark_markov_rank": 256,
    "dspark_n_routed_experts": 128,
    "dspark_num_experts_per_tok": 3,
}

FAMILY = Family(
    model_type="deepseek_v41",
    architecture="DeepseekV41ForCausalLM",
    parse_model=parse_model,
    parse_draft=parse_draft,
    describe_params=partial(deepseek_names.describe, markov_names=("embed", "head")),
    naming=lambda *_: deepseek_names.NAMING,
    chat_format=lambda _: CHAT,
    presets={"deepseek-v4.1-flash": _FLASH, "deepseek-v4.1-flash-1017": _FLASH},
    identifying_token=SYSTEM,
)
