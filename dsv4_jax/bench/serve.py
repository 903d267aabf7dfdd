"""Measures a server's overhead: times the same requests in process and through each protocol."""

import multiprocessing
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from dsv4_jax.bench import streams
from dsv4_jax.bench.cuts import FLASH_CUTS
from dsv4_jax.bench.results import Result, require_hopper
from dsv4_jax.bench.streams import Run, drive
from dsv4_jax.bench.workload import dummy_settings, room_for
from dsv4_jax.client import Client
from dsv4_jax.config.checks import check_integer
from dsv4_jax.engine.limits import random_prompts
from dsv4_jax.engine.metrics import Histogram
from dsv4_jax.engine.warmup import warm_up
from dsv4_jax.llm import LLM
from dsv4_jax.sampling.params import SamplingParams

TARGETS = {("flash-64", 64): 90}  # by model and streams: % of the in-process throughput
LATENCIES = "vllm:time_to_first_token_seconds", "vllm:inter_token_latency_seconds"


class Comparison:
    """Loads the model and times it in process on construction. `llm` is then free to be served."""

    def __init__(
        self, model: str, tokenizer: str | None, count: int, input_len: int, output_len: int
    ) -> None:
        self.llm = _load(model, tokenizer, count, input_len + output_len)
        check_integer("max_model_len", self.llm.max_model_len, least=input_len + output_len)
        rng, config = np.random.default_rng(0), self.llm.engine.config
        self._prompts = random_prompts(rng, config, count, input_len)
        self._options: streams.Options = {"max_tokens": output_len, "ignore_eos": True, "seed": 0}
        self._name, self._target = f"{model}, {count} streams", TARGETS.get((model, count))
        warm_up(self.llm.engine)
        self._alone = self._in_process()

    def measure(self, url: str, target: str) -> list[Result]:
        """Times each protocol of the server, whose HTTP is at `url` and gRPC at `target`.

        The server must allow admin calls, so that each protocol starts with an empty prefix cache.
        """
        protocols = {
            "gRPC, VllmEngine": (streams.over_vllm_engine, target),
            "gRPC, dsv4.v1": (streams.over_dsv4, target),
            "HTTP": (streams.over_http, url),
        }
        results = [*self._results("in process", self._alone)]
        # In this process, the callers would compete with the server for the GIL.
        process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with process, Client(target) as admin:
            for name, protocol in protocols.items():
                admin.reset_prefix_cache()
                run = process.submit(drive, *protocol, self._prompts, self._options).result()
                if run.tokens != self._alone.tokens:
                    raise RuntimeError(f"{name} gave other tokens, so the timing is void.")
                share = 100 * self._alone.seconds / run.seconds
                results += self._results(name, run)
                case = f"{self._name}, {name}"
                results.append(Result(case, share, "% of in process", at_least=self._target))
        return results

    def _in_process(self) -> Run:
        start = time.perf_counter()
        outputs = self.llm.generate(self._prompts, SamplingParams(**self._options), use_tqdm=False)
        seconds = time.perf_counter() - start
        histograms = {it.name: it for it in self.llm.get_metrics() if isinstance(it, Histogram)}
        latencies = (histograms[name] for name in LATENCIES)
        first_token, each_token = (it.sum / it.count for it in latencies)
        return Run(seconds, first_token, each_token, [out.outputs[0].token_ids for out in outputs])

    def _results(self, protocol: str, run: Run) -> Iterator[Result]:
        name = f"{self._name}, {protocol}"
        yield Result(f"{name}: first token", run.first_token * 1e3, "ms")
        yield Result(f"{name}: each token", run.each_token * 1e3, "ms")
        yield Result(f"{name}: throughput", sum(map(len, run.tokens)) / run.seconds, "tokens/s")


def _load(model: str, tokenizer: str | None, count: int, length: int) -> LLM:
    if model not in FLASH_CUTS:
        return LLM(model, tokenizer=tokenizer, max_num_seqs=count)
    require_hopper()
    return LLM(**dummy_settings(model), tokenizer=tokenizer, **room_for(count, length))
