"""PEFT makes adapters that we read, and reads those that we write."""

import importlib.util

import numpy as np
import pytest

from dsv4_jax import LoRARequest
from dsv4_jax.checkpoint.adapters.modules import module_shapes
from dsv4_jax.checkpoint.adapters.peft import read_adapter, write_adapter
from tests.adapters.support import random_adapter, tokens_for, with_adapters
from tests.goldens import golden_folder

pytestmark = [
    pytest.mark.notebooks,
    pytest.mark.skipif(not importlib.util.find_spec("peft"), reason="needs peft"),
]
TOKENS = tokens_for(48)


def their_base(name):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(golden_folder(name))
    if quantization := getattr(config, "quantization_config", None):
        quantization["dequantize"] = True
    options = {"config": config, "dtype": torch.float32, "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(golden_folder(name), **options).float()


def their_logprobs(model):
    import torch

    with torch.no_grad():
        logits = model.eval()(torch.tensor([TOKENS]), use_cache=False).logits[0, :-1]
    return logits.log_softmax(1).numpy()[np.arange(len(logits)), TOKENS[1:]]


@pytest.mark.parametrize("name", ["mtp", "glm", "qwen3_moe"])
def test_adapters_match_peft_in_both_directions(name, tmp_path):
    import peft
    import torch

    llm = with_adapters(name, dtype="float32")
    config = llm.engine.config

    def assert_near(theirs, lora):
        plain, adapted = llm.score([TOKENS[:1]], [TOKENS[1:]] * 2, lora_request=[None, lora])
        print(name, "differs by", np.abs(adapted.logprobs - theirs).max())
        assert np.abs(adapted.logprobs - theirs).max() < 1e-4
        assert np.abs(plain.logprobs - theirs).max() > 0.1

    # PEFT can merge an adapter of V4's grouped projection, but cannot run one unmerged.
    modules = [module for module in module_shapes(config) if not module.endswith("o_a_proj")]
    options = {
        "rank_pattern": {r"1\.self_attn\.q_(b_)?proj": 20},
        "alpha_pattern": {"o_(b_)?proj": 1},
    }
    options |= {"target_modules": modules, "use_rslora": name != "glm"}
    torch.manual_seed(0)
    made = peft.get_peft_model(their_base(name), peft.LoraConfig(r=3, lora_alpha=4, **options))
    for key, parameter in made.named_parameters():
        if "lora_B" in key:
            torch.nn.init.normal_(parameter, std=0.05)
    made.save_pretrained(tmp_path / "theirs")
    theirs = read_adapter(config, tmp_path / "theirs")
    assert (theirs.factors.keys(), {*theirs.ranks.values()}) == ({*modules}, {3, 20})
    assert_near(their_logprobs(made), LoRARequest("theirs", 1, tmp_path / "theirs"))

    ours = random_adapter(config, 0, use_rslora=theirs.use_rslora)
    alphas = dict(ours.alphas) | dict(theirs.alphas)
    ours = ours.replace(factors=ours.factors | theirs.factors, alphas=tuple(alphas.items()))
    write_adapter(ours, tmp_path / "ours")
    loaded = peft.PeftModel.from_pretrained(their_base(name), tmp_path / "ours")
    assert_near(their_logprobs(loaded.merge_and_unload() if name == "mtp" else loaded), ours)
