"""An engine's memory and programs go with it."""

import os
import subprocess
import sys
import weakref
from pathlib import Path

import jax
import pytest

from dsv4_jax import SamplingParams
from tests.engine.support import fresh_llm, generate, prompt, worker

MANY = pytest.mark.exhaustive(
    reason="it takes 11 minutes, and a leak shows in the three that CI makes"
)
# In a process of its own, since the tests' engines share their programs.
MAKE_MANY_ENGINES = """
import sys, tempfile
from dsv4_jax import LLM, SamplingParams
from dsv4_jax.bench.synthetic import write_random_checkpoint

NARROW = {"num_hidden_layers": 1, "hidden_size": 128, "num_attention_heads": 2, "head_dim": 128}
NARROW |= {"q_lora_rank": 128, "o_groups": 1, "o_lora_rank": 128, "moe_intermediate_size": 128}

def mappings():
    return len(open("/proc/self/maps").readlines())

for number in range(int(sys.argv[1])):
    sizes = NARROW | {"vocab_size": 256 + 8 * number, "n_routed_experts": 8 + number}
    with tempfile.TemporaryDirectory() as folder:
        write_random_checkpoint(folder, "deepseek-v4-flash", sizes)
        llm = LLM(folder, max_num_seqs=1 + number % 8, max_model_len=256, max_num_batched_tokens=16)
    llm.generate([[5, 6, 7]], SamplingParams(max_tokens=2, logprobs=1), use_tqdm=False)
    held = mappings()
    if number % 2:
        del llm  # which the next engine's start must make up for
    else:
        llm.close()
    print(held, mappings())
"""


def test_closing_frees_the_pools_and_ends_an_open_stream():
    with fresh_llm() as llm:
        stream = llm.stream(prompt(5), SamplingParams(max_tokens=20, ignore_eos=True))
        next(stream)
        pool = weakref.ref(jax.tree.leaves(worker(llm).state.pools)[0])
        held = weakref.ref(worker(llm))
    assert (pool(), held()) == (None, None)
    assert [output.outputs[0].finish_reason for output in stream] == ["abort"]
    with pytest.raises(ValueError, match="has been closed"):
        generate(llm, [prompt(5)], SamplingParams())
    llm.close()  # twice does no harm


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("engines", [3, pytest.param(101, marks=MANY)])
def test_engines_of_ever_new_shapes_leave_no_memory_mappings_behind(engines):
    printed = subprocess.check_output(
        [sys.executable, "-c", MAKE_MANY_ENGINES, str(engines)],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"},
        text=True,
    )
    (held, first), *_, (_, last) = (map(int, line.split()) for line in printed.splitlines())
    assert held - first > 500, "the first engine held too little to tell"
    assert last - first < 100
