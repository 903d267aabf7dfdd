"""Adapters in the engine: a request's bits depend on its own adapter, and on nothing else."""

import functools

import jax
import numpy as np
import pytest

from dsv4_jax import LLM, LoRARequest, SamplingParams, functional
from dsv4_jax.checkpoint.adapters.peft import write_adapter
from dsv4_jax.engine.warmup import Compilations
from dsv4_jax.parallel.layout import Layout
from dsv4_jax.research.probe.adapters import with_adapters as probe_adapters
from dsv4_jax.research.probe.rig import Rig
from tests.adapters.support import SIZES, random_adapter, tokens_for, with_adapters
from tests.engine.engines import gib_for, keywords_for
from tests.goldens import golden_folder

pytestmark = pytest.mark.slow
ONE_OF_EACH = pytest.mark.exhaustive(reason="each case compiles two engines, so CI runs one")
PARAMS = SamplingParams(max_tokens=6, logprobs=0, seed=1, ignore_eos=True)
PROMPT = tokens_for(21)


def run(llm, loras, prompt=PROMPT):
    outputs = llm.generate([prompt] * len(loras), PARAMS, lora_request=loras, use_tqdm=False)
    choices = (output.outputs[0] for output in outputs)
    return [
        [(x, row[x].logprob) for x, row in zip(c.token_ids, c.logprobs, strict=True)]
        for c in choices
    ]


@functools.cache
def mixture(name):
    """More adapters than there are slots, with ranks of one block and of two, and none."""
    config = with_adapters(name).engine.config
    return [None, *(random_adapter(config, seed, r) for seed, r in enumerate([4, 20, 7]))]


@functools.cache
def each_alone(name):
    return [run(with_adapters(name), [lora])[0] for lora in mixture(name)]


def test_a_mixed_batch_gives_each_request_its_own_bits_and_compiles_nothing():
    llm, loras, expected = with_adapters("window"), mixture("window"), each_alone("window")
    assert len({*map(tuple, expected)}) == len(loras)
    compilations = Compilations()
    for order in ([0, 1, 2, 3], [3, 2, 0, 2, 1, 3]):
        assert run(llm, [loras[i] for i in order]) == [expected[i] for i in order]
    assert compilations.count == 0


def test_a_request_without_an_adapter_has_the_base_model_s_bits():
    base = LLM(golden_folder("window"), **SIZES)
    assert run(base, [None]) == each_alone("window")[:1]
    with pytest.raises(ValueError, match="enable_lora"):
        run(base, mixture("window")[1:2])


def test_cached_pages_are_found_by_an_adapter_s_contents(tmp_path):
    llm, (_, first, second, _), tokens = with_adapters("window"), mixture("window"), tokens_for(135)
    write_adapter(first, tmp_path)

    def score(lora):
        return llm.score([tokens[:130]], [tokens[130:]], lora_request=lora, use_tqdm=False)[0]

    scores = [*map(score, [None, first, second, LoRARequest("renamed", 1, tmp_path), None])]
    assert [each.num_cached_tokens for each in scores] == [0, 0, 0, 128, 128]
    np.testing.assert_array_equal(scores[3].logprobs, scores[1].logprobs)


def test_a_folder_is_read_again_only_with_load_inplace(tmp_path):
    llm, loras, expected = with_adapters("window"), mixture("window"), each_alone("window")
    write_adapter(loras[1], folder := tmp_path / "adapter")
    assert run(llm, [LoRARequest("a", 1, folder)]) == expected[1:2]
    folder.rename(tmp_path / "old")
    write_adapter(loras[2], folder)
    requests = [LoRARequest("a", 1, folder, again) for again in (False, True, False)]
    assert [run(llm, [each])[0] for each in requests] == [expected[i] for i in (1, 2, 2)]


def test_a_bad_adapter_harms_no_other_request():
    llm, loras, expected = with_adapters("window"), mixture("window"), each_alone("window")
    stream = llm.stream(PROMPT, PARAMS, lora_request=loras[1])
    next(stream)
    with pytest.raises(ValueError, match="rank 21, but max_lora_rank is 20"):
        run(llm, [None, random_adapter(llm.engine.config, 0, 21)])
    assert [*stream][-1].outputs[0].token_ids == [token for token, _ in expected[1]]
    overflowing = jax.tree.map(lambda x: x * 1e30, loras[2])
    assert run(llm, [loras[1], overflowing, None]) == [expected[1], [], expected[0]]


def test_adapters_come_back_after_sleep():
    llm, expected = with_adapters("window"), each_alone("window")
    run(llm, loras := mixture("window")[1:3])
    llm.sleep()
    with pytest.raises(ValueError, match="asleep"):
        functional.frozen(llm)
    llm.wake_up()
    assert run(llm, loras) == expected[1:3]


SETUPS = {
    "mesh": ("deepseek_v2", keywords_for(Layout(2, 2, 2, expert_parallel=True))),
    "split": (
        "deepseek_v2",
        keywords_for(Layout(tensor=2, ffn=2)) | {"max_num_batched_tokens": 64},
    ),
    "grouped outputs": ("window", keywords_for(Layout(tensor=2))),
    "interleaved heads": ("qwen3_moe", keywords_for(Layout(tensor=2))),
    "drafts": ("window", {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}),
    "offloaded": ("window", {"cpu_offload_gb": 5}),
    "more room": ("window", {"max_loras": 3, "max_lora_rank": 40}),
    "upper layers": ("v41-short", {"max_num_batched_tokens": 64}),
}


@pytest.mark.parametrize(
    "setup", [x if x == "split" else pytest.param(x, marks=ONE_OF_EACH) for x in SETUPS]
)
def test_other_setups_give_the_same_bits(setup):
    name, keywords = SETUPS[setup]
    if jax.device_count() < 8 and "tensor_parallel_size" in keywords:
        pytest.skip("needs eight devices")
    if experts := keywords.get("cpu_offload_gb"):
        keywords = {"cpu_offload_gb": gib_for(name, experts)}
    assert run(with_adapters.__wrapped__(name, **keywords), mixture(name)) == each_alone(name)


def test_the_probe_has_cases_for_adapters():
    findings = [*probe_adapters(Rig(with_adapters("window"), 129, "probe"))]
    assert [finding.verdict for finding in findings] == ["pass", "pass"]
