"""The families with dense attention beside transformers itself: more options, and real weights."""

import importlib.util

import numpy as np
import pytest

from dsv4_jax import LLM, SamplingParams, functional
from tests.compiling import quick_jit
from tests.text.pretrained import SMOLLM2, hub_tokenizer

pytestmark = [
    pytest.mark.slow,
    pytest.mark.notebooks,
    pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers"),
]

QUESTIONS = "What is the capital of France?", "Write a short poem about the sea."
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
VARIANTS = {
    "as many KV heads as heads, linear RoPE": (
        "llama",
        {
            "num_key_value_heads": 4,
            "tie_word_embeddings": False,
            "rope_parameters": PLAIN_ROPE | {"rope_type": "linear", "factor": 3.0},
        },
    ),
    "one KV head, dense layers between, raw weights": (
        "qwen3_moe",
        {"num_key_value_heads": 1, "decoder_sparse_step": 2, "norm_topk_prob": False},
    ),
    "a query rank, no groups, no shared expert": (
        "deepseek_v2",
        {
            "q_lora_rank": 20,
            "topk_method": "greedy",
            "n_shared_experts": 0,
            "rope_parameters": PLAIN_ROPE,
        },
    ),
}


@pytest.mark.parametrize(("family", "changes"), VARIANTS.values(), ids=VARIANTS)
def test_a_float32_checkpoint_that_transformers_saves_gives_its_logits(tmp_path, family, changes):
    from scripts.make_dense_goldens import expectations, random_model

    theirs = random_model(family, seed=0, **changes)
    theirs.save_pretrained(tmp_path)
    expected, _ = expectations(theirs)
    ours = quick_jit(functional.forward)(*functional.load(tmp_path), expected["tokens"]).logits
    assert np.abs(ours[expected["positions"]] - expected["logits"]).max() < 1e-4


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v2"])
def test_transformers_weighs_replayed_experts_as_its_own(family):
    from dsv4_jax.research.sources.hugging_face import Transformers
    from tests.goldens import golden_arrays, golden_folder

    source, tokens = Transformers(golden_folder(family)), golden_arrays(family)["tokens"][:20]
    logits, trace = source._run(tokens, 1, True, None)
    assert trace.experts
    np.testing.assert_allclose(source._run(tokens, 1, False, trace)[0], logits, atol=1e-5)


def test_smollm2_gives_the_log_probabilities_and_greedy_replies_of_transformers():
    import torch
    from transformers import AutoModelForCausalLM

    hub_tokenizer(SMOLLM2)  # skips the test if the hub cannot be reached
    llm = LLM(SMOLLM2, dtype="float32", max_num_batched_tokens=16, num_gpu_blocks_override=4)
    params = SamplingParams(temperature=0, max_tokens=24, logprobs=-1, prompt_logprobs=-1)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    outputs = llm.chat(chats, params, use_tqdm=False)
    assert "Paris" in outputs[0].outputs[0].text

    theirs = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    for output in outputs:
        prompt, (reply,) = torch.tensor([output.prompt_token_ids]), output.outputs
        with torch.inference_mode():
            tokens = theirs.generate(prompt, do_sample=False, max_new_tokens=params.max_tokens)
            expected = theirs(tokens).logits[0, :-1].log_softmax(-1).numpy()
        assert tokens[0].tolist() == output.prompt_token_ids + reply.token_ids
        ours = np.stack([row.array for row in output.prompt_logprobs[1:] + reply.logprobs])
        assert np.abs(ours - expected).max() < 1e-3
