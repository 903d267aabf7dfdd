"""Prints the CPU time that the host's thread spends on launching a step.

The arguments are the model and engine flags of `dsv4`. Time spent waiting is not counted.
"""

import argparse
import functools
import statistics
import time
from collections import defaultdict
from typing import Any

from dsv4_jax import LLM, SamplingParams
from dsv4_jax.runtime.runner import worker_of
from serving.cli import flags


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    flags.add_settings(parser)
    llm = LLM(**flags.settings_from(parser.parse_args()))
    worker, seconds = worker_of(llm.engine.runner), defaultdict[int, list[float]](list)
    step = worker.step

    @functools.wraps(step)
    def timed(packed: Any, ngrams: Any, forced: Any, bucket: int, *rest: Any) -> Any:
        start = time.thread_time()
        result = step(packed, ngrams, forced, bucket, *rest)
        seconds[bucket].append(time.thread_time() - start)
        return result

    worker.step = timed  # type: ignore[method-assign]
    prompt = [5] * (20 * llm.engine.capacity.step_tokens)
    llm.generate(prompt[: llm.max_model_len - 20], SamplingParams(max_tokens=20, ignore_eos=True))
    for bucket, times in sorted(seconds.items()):
        print(f"{bucket} rows: {statistics.median(times) * 1e3:.2f} ms, the median of {len(times)}")


if __name__ == "__main__":
    main()
