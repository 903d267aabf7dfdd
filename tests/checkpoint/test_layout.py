import math
from collections import Counter

import pytest

from dsv4_jax.checkpoint.files import read_header
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.config.speculation import Speculation
from dsv4_jax.families.registry import PRESETS, describe_params, parse_config, released_tensors
from dsv4_jax.families.tensors.dtypes import TensorType
from dsv4_jax.families.tensors.spec import Placement, by_name, specs_of
from tests.model.driver import GOLDENS


@pytest.mark.parametrize("name", ["mtp", "dspark"])
def test_the_table_is_what_deepseeks_converter_wrote(name):
    stored = {
        tensor.name: TensorType(tensor.dtype, tensor.shape)
        for shard in (GOLDENS / name).glob("*.safetensors")
        for tensor in read_header(shard)
        if not tensor.name.startswith("mtp.")
    }
    assert released_tensors(open_checkpoint(GOLDENS / name).config) == stored


@pytest.mark.parametrize(
    ("preset", "count", "total_bytes"),
    [("deepseek-v4-flash", 69_187, 159_609_485_896), ("deepseek-v4-pro", 145_116, 864_704_792_696)],
)
def test_a_preset_and_its_draft_block_add_up_to_the_release(preset, count, total_bytes):
    # The draft block is one more window layer, with inputs and a head of its own.
    values = PRESETS[preset]
    ratios, hidden = [*values["compress_ratios"], 0], values["hidden_size"]
    longer = values | {"compress_ratios": ratios, "num_hidden_layers": len(ratios)}
    table = released_tensors(parse_config(longer))
    norms = [table["norm.weight"]] * 3
    head = [table[f"hc_head_{part}"] for part in ("fn", "base", "scale")]
    inputs = [TensorType("F8_E4M3", (hidden,) * 2), TensorType("F8_E8M0", (hidden // 128,) * 2)] * 2
    tensors = [*table.values(), *norms, *head, *inputs]
    assert (len(tensors), sum(tensor.nbytes for tensor in tensors)) == (count, total_bytes)


def preset_tensors(name, method):
    return released_tensors(parse_config(PRESETS[name], speculation=Speculation(method, None)))


def total(table, measure, *marks):
    """Over the tensors that have all the marks in their names."""
    return sum(measure(x) for name, x in table.items() if all(mark in name for mark in marks))


def size(tensor):
    return tensor.nbytes


def elements(tensor):
    return math.prod(tensor.shape)


def test_v41_adds_up_to_the_release_without_its_vision():
    table = preset_tensors("deepseek-v4.1-flash", "dspark")
    assert (len(table), total(table, size)) == (96_085 - 309, 510_286_023_000 - 970_599_936)
    parts = ("layers.", ".experts."), ("engram.embed",), ("mtp.",)
    assert [round(total(table, size, *marks) / 1e9, 1) for marks in parts] == [288.8, 202.8, 7.9]


def test_glm_adds_up_to_the_release():
    table = preset_tensors("glm-5.2", "mtp")
    head = total(table, elements, "layers.78.")
    experts = total(table, elements, ".experts.") - total(table, elements, "78.mlp.experts.")
    assert round((total(table, elements) - head) / 1e9, 1) == 743.4
    assert (round(experts / 1e9, 1), round(head / 1e9, 2)) == (724.8, 9.95)


def test_glm_in_nvfp4_quantises_only_the_routed_experts_of_the_backbone():
    table = preset_tensors("glm-5.2-nvfp4", "mtp")
    assert Counter(x.dtype for x in table.values())["U8"] == 75 * 256 * 3
    assert table["model.layers.77.mlp.experts.0.up_proj.weight_scale"].shape == (2048, 384)


def test_v32_adds_up_to_the_release():
    table = preset_tensors("deepseek-v3.2", "mtp")
    copies = [table["model.embed_tokens.weight"], table["lm_head.weight"]]  # in the MTP head
    tensors = [*table.values(), *copies]
    assert (len(tensors), sum(map(elements, tensors))) == (92_425, 685_396_921_376)
    assert sum(size(x) for x in tensors if x.dtype == "F8_E4M3") == 681_408_069_632


@pytest.mark.parametrize("preset", PRESETS)
def test_no_release_needs_finer_scales_than_it_has(preset):
    """The kernels would not take them."""
    config = parse_config(PRESETS[preset])
    specs = specs_of(describe_params(config))
    packed = [x for x in specs if x.released.name == "FP8" and not x.band]
    assert {x.block for x in packed} <= {config.release.block}


@pytest.mark.parametrize(
    ("preset", "method"),
    [("deepseek-v4-flash", "mtp"), ("deepseek-v4.1-flash", "dspark"), ("glm-5.2", "mtp")],
)
def test_names_are_distinct_and_only_the_backbones_experts_are_offloaded(preset, method):
    config = parse_config(PRESETS[preset], speculation=Speculation(method, None))
    description = describe_params(config, offload=True)
    assert list(by_name(description).values()) == specs_of(description)
    banked = [x.name for x in specs_of(description) if x.placement is Placement.EXPERT_BANK]
    assert banked == ["ffn.experts.w1_w3", "ffn.experts.w2"]
    assert {x.placement for x in specs_of(describe_params(config))} == {Placement.DEVICE}
