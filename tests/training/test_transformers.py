"""Gradients in float32 against PyTorch's, through transformers."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from dsv4_jax import functional
from dsv4_jax.checkpoint.files import read_json
from dsv4_jax.checkpoint.masters.saving import released_tensors
from dsv4_jax.checkpoint.writer import write_checkpoint
from dsv4_jax.families.tensors.spec import Storage
from tests.compiling import quick_jit
from tests.engine.support import prompt
from tests.goldens import golden_folder
from tests.training.support import assert_close, loaded

torch = pytest.importorskip("torch", reason="needs the extra `transformers`")
transformers = pytest.importorskip("transformers", reason="needs the extra `transformers`")
pytestmark = pytest.mark.exhaustive(
    reason="CI compares gradients with the plain model's, and that model with transformers"
)


def in_transformers(name, tree, folder):
    """Loads parameters, or their gradients, unrounded. So both get its names and its layout."""
    formats = tree.formats
    storages = {x: y if y is Storage.INTEGER else Storage.F32 for x, y in formats.storages.items()}
    unrounded = tree.replace(formats=replace(formats, storages=storages))
    config = read_json(golden_folder(name) / "config.json")
    config.pop("quantization_config", None)
    write_checkpoint(folder, config, released_tensors(unrounded))
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model


@pytest.mark.parametrize("name", ["mtp", "qwen3_moe"])
def test_gradients_match_pytorch_s(name, tmp_path):
    (model, params), tokens = loaded(name), np.array(prompt(280))

    def loss(params, tokens):
        return -functional.token_logprobs(model, params, tokens, dtype="float32").mean()

    value, slopes = quick_jit(jax.value_and_grad(loss))(params, tokens)
    theirs, ids = in_transformers(name, params, tmp_path / "weights"), torch.tensor(tokens[None])
    their_value = torch.nn.functional.cross_entropy(
        theirs(ids, use_cache=False).logits[0, :-1], ids[0, 1:]
    )
    their_value.backward()
    assert float(value) == pytest.approx(their_value.item(), abs=1e-5)

    ours = dict(in_transformers(name, slopes, tmp_path / "slopes").named_parameters())
    expected = {
        x: torch.zeros_like(y) if y.grad is None else y.grad for x, y in theirs.named_parameters()
    }
    assert sum(bool(x.any()) for x in expected.values()) > 0.8 * len(expected)
    assert_close({name: x.detach() for name, x in ours.items()}, expected, 1e-4)
