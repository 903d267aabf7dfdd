"""Process 0 of `test_on_a_gpu`. It takes the arguments of `lead` as a JSON list."""

import json
import sys

import numpy as np

from dsv4_jax import LLM
from dsv4_jax.bench.workload import resize


def lead(keywords, buckets, file):
    llm = LLM(**keywords, precompile=False)
    # Not before: importing this starts JAX, which the hosts must do together.
    from tests.engine.support import all_logprobs, generate, hitting, prompt, traced

    resize(llm, buckets=tuple(buckets), upper_buckets=(), snapshot_tokens=0)
    prompts = [prompt(2300), prompt(300, seed=1)]  # past 2,051, where top-k starts to drop entries
    cold = generate(llm, prompts, traced(max_tokens=8))
    (hit,) = generate(llm, prompts[:1], hitting(max_tokens=8))
    np.savez(
        file,
        cold=np.concatenate([all_logprobs(each) for each in cold]),
        hit=np.stack([row.array for row in hit.outputs[0].logprobs]),
        cached=hit.num_cached_tokens,
    )


if __name__ == "__main__":
    lead(*json.loads(sys.argv[1]))
