"""One process of `test_hosts`. A leader evaluates each line that it reads, and prints JSON."""

import json
import os
import sys
from collections import Counter

import numpy as np
from jax._src import compilation_cache, compiler

from dsv4_jax import LLM, SamplingParams, StructuredOutputsParams
from dsv4_jax.checkpoint.files import StoredTensor
from serving.cli import main

bytes_read, read_into = Counter(), StoredTensor.read_into


def counted(tensor, out, first_row=0):
    bytes_read[tensor.name] += out.nbytes
    read_into(tensor, out, first_row)


def keep_program(key, seconds, name, backend, program, callbacks=()):
    """On a CPU each process has cache keys of its own, and JAX writes only the first's entries."""
    if not callbacks:  # which belong to one process
        compilation_cache.put_executable_and_time(key, name, program, backend, int(seconds))


def converse(llm):
    """Both replicas, every program, and a hit on the device and in a tier."""
    prompts = [np.random.default_rng(n).integers(2, 250, n).tolist() for n in (260, 1, 131)]
    options = {"seed": 0, "max_tokens": 4, "ignore_eos": True, "logprobs": -1}
    params = SamplingParams(frequency_penalty=1, logprobs_mode="processed_logprobs", **options)
    outputs = llm.generate(prompts, params, use_tqdm=False)
    outputs += llm.generate(prompts[2:], SamplingParams(**options), use_tqdm=False)
    llm.reset_prefix_cache()
    outputs += llm.generate(prompts[:1], SamplingParams(**options), use_tqdm=False)
    rows = [[row.array.view(np.uint32).tolist() for row in x.outputs[0].logprobs] for x in outputs]
    return {"cached": [each.num_cached_tokens for each in outputs], "bits": rows}


def follow_a_grammar(llm):
    """Two choices with a grammar and a free request, which are spread over the replicas."""
    options = {"seed": 1, "max_tokens": 24, "logprobs": 0}
    sums = StructuredOutputsParams(regex=r"Ones: [0-9] \+ [0-9] = [ -~]{12}")
    params = [SamplingParams(structured_outputs=sums, n=2, **options), SamplingParams(**options)]
    question = [{"role": "user", "content": "What is 47 + 38?"}]
    outputs = llm.chat([question] * 2, params, use_tqdm=False)
    return [[x.token_ids, x.cumulative_logprob] for output in outputs for x in output.outputs]


def lead(keywords):
    llm = LLM(**keywords)

    def talk(tokens, first=lambda: None):
        stream = llm.stream([5], SamplingParams(max_tokens=tokens, ignore_eos=True))
        next(stream)
        first()
        return len(list(stream)[-1].outputs[0].token_ids)

    names = {"llm": llm, "talk": talk, "converse": converse, "np": np, "os": os}
    names |= {"bytes_read": bytes_read, "follow_a_grammar": follow_a_grammar}
    for line in sys.stdin:
        try:
            answer = eval(line, names)
        except (ValueError, ConnectionError) as error:
            answer = f"{type(error).__name__}: {error}"
        print("answer:", json.dumps(answer), flush=True)


if __name__ == "__main__":
    StoredTensor.read_into = counted
    if sys.argv[1] == "follow":
        compiler._cache_write = keep_program
        status = main(sys.argv[1:])
        print("answer:", json.dumps(bytes_read), flush=True)
        sys.exit(status)
    lead(json.loads(sys.argv[1]))
