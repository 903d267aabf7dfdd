import pytest

from dsv4_jax.checkpoint import open_checkpoint, released_tensors
from dsv4_jax.checkpoint.files import TensorType, read_header
from dsv4_jax.config.families import parse_config
from dsv4_jax.config.presets import PRESETS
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
