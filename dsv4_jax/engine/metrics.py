"""Defines the engine's metrics, under vLLM's names where the meaning is the same."""

import copy
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

import prometheus_client as prometheus

from dsv4_jax.engine.request import Choice
from dsv4_jax.scheduler.scheduler import Scheduler
from dsv4_jax.tiers.tier import MISSES, MOVES, Tier

FINISH_REASONS = ("stop", "length", "abort", "error")
SECONDS = [digit * 10.0**power for power in range(-3, 3) for digit in (1, 2, 5)]
COUNTS = [*(digit * 10**power for power in range(6) for digit in (1, 2, 5)), 10**6]


@dataclass
class Metric:
    name: str
    labels: dict[str, str] = field(default_factory=dict)


@dataclass
class Counter(Metric):
    value: int = 0


@dataclass
class Gauge(Metric):
    value: float = 0


@dataclass
class Histogram(Metric):
    count: int = 0
    sum: float = 0
    buckets: dict[str, int] = field(default_factory=dict)  # how many values were at most each bound


class Metrics:
    """Holds an engine's counters, which are plain integers, and its registry of histograms."""

    def __init__(self, buckets: tuple[int, ...], drafts: int) -> None:
        self._counters: list[Counter] = []
        self._histograms = prometheus.CollectorRegistry()
        histogram = partial(prometheus.Histogram, documentation="", registry=self._histograms)
        seconds, counts = partial(histogram, buckets=SECONDS), partial(histogram, buckets=COUNTS)

        def counter(name: str, **labels: str) -> Counter:
            self._counters.append(Counter(name, labels))
            return self._counters[-1]

        self.prompt_tokens = counter("vllm:prompt_tokens")
        self.generation_tokens = counter("vllm:generation_tokens")
        self.preemptions = counter("vllm:num_preemptions")
        self.device_queries = counter("vllm:prefix_cache_queries")
        self.device_hits = counter("vllm:prefix_cache_hits")
        self.tier_queries = counter("vllm:external_prefix_cache_queries")
        self.tier_hits = counter("vllm:external_prefix_cache_hits")
        self.finished = {
            reason: counter("vllm:request_success", finished_reason=reason)
            for reason in FINISH_REASONS
        }
        self.steps = {bucket: counter("dsv4:steps", bucket=str(bucket)) for bucket in buckets}
        self.skipped = counter("dsv4:decoder_skipped_tokens")
        self.expert_hits = counter("dsv4:expert_cache_hits")
        self.expert_misses = counter("dsv4:expert_cache_misses")
        self.in_queue = seconds("vllm:request_queue_time_seconds")
        self.in_prefill = seconds("vllm:request_prefill_time_seconds")
        self.in_decode = seconds("vllm:request_decode_time_seconds")
        self.first_token = seconds("vllm:time_to_first_token_seconds")
        self.between_tokens = seconds("vllm:inter_token_latency_seconds")
        self.whole_request = seconds("vllm:e2e_request_latency_seconds")
        self.in_inference = seconds("vllm:request_inference_time_seconds")
        self.per_token = seconds("vllm:request_time_per_output_token_seconds")
        self.prompt_length = counts("vllm:request_prompt_tokens")
        self.output_length = counts("vllm:request_generation_tokens")
        self.longest_output = counts("vllm:request_max_num_generation_tokens")
        self.choices = counts("vllm:request_params_n")
        self.step_tokens = counts("vllm:iteration_tokens_total")
        self.loading_seconds = 0.0  # how long the weights took to load
        self.held = 0  # sequences not yet in the scheduler, such as those behind a weight update
        names = "drafts", "draft_tokens", "accepted_tokens"
        self.drafting = [counter(f"vllm:spec_decode_num_{name}") for name in names if drafts]
        self.accepted_at = [
            counter("vllm:spec_decode_num_accepted_tokens_per_pos", position=str(position))
            for position in range(drafts)
        ]

    def count_lookup(self, queried: int, on_device: int, fetched: int, tiered: bool) -> None:
        self.device_queries.value += queried
        self.device_hits.value += on_device
        self.tier_queries.value += queried - on_device if tiered else 0
        self.tier_hits.value += fetched

    def count_token(self, choice: Choice) -> None:
        now, first = time.monotonic(), choice.generated == 1
        self.generation_tokens.value += 1
        (self.first_token if first else self.between_tokens).observe(now - choice.last_token_time)
        choice.last_token_time = now
        if first:
            choice.first_token_time = now
            self.prompt_tokens.value += choice.sequence.prompt_length
            self.in_prefill.observe(now - choice.admission_time)

    def count_end(self, choice: Choice) -> None:
        assert choice.finish_reason
        request = choice.request
        self.finished[choice.finish_reason].value += 1
        self.whole_request.observe(time.monotonic() - request.arrival_time)
        self.prompt_length.observe(choice.sequence.prompt_length)
        self.output_length.observe(choice.generated)
        if choice.first_token_time:
            decoding = choice.last_token_time - choice.first_token_time
            self.in_decode.observe(decoding)
            self.per_token.observe(decoding / max(1, choice.generated - 1))
            self.in_inference.observe(choice.last_token_time - choice.admission_time)
        if request.finished:
            self.choices.observe(len(request.choices))
            self.longest_output.observe(max(each.generated for each in request.choices))

    def count_drafts(self, verified: int, accepted: int) -> None:
        for counter, increment in zip(self.drafting, (1, verified, accepted), strict=True):
            counter.value += increment
        for counter in self.accepted_at[:accepted]:
            counter.value += 1

    def count_experts(self, hits: int, misses: int) -> None:
        self.expert_hits.value += hits
        self.expert_misses.value += misses

    def snapshot(self, scheduler: Scheduler, tiers: Iterable[Tier]) -> list[Metric]:
        """Returns a copy of every metric, with gauges for the scheduler's present state."""
        pools = [replica.entry_pages for replica in scheduler.replicas]
        usage = sum(1 - pages.free / pages.size for pages in pools) / len(pools)
        running, waiting = scheduler.counts
        return [
            Gauge("vllm:num_requests_running", value=running),
            Gauge("vllm:num_requests_waiting", value=waiting + self.held),
            Gauge("vllm:kv_cache_usage_perc", value=usage),
            Gauge("dsv4:weight_loading_seconds", value=self.loading_seconds),
            *copy.deepcopy(self._counters),
            *(counter for tier in tiers for counter in _tier_counters(tier)),
            *map(_read_histogram, self._histograms.collect()),
        ]


def _read_histogram(family: prometheus.Metric) -> Histogram:
    histogram = Histogram(family.name)
    for sample in family.samples:
        if bound := sample.labels.get("le"):
            key = bound if bound == "+Inf" else f"{float(bound):.7g}"  # "1", and not "1.0"
            histogram.buckets[key] = histogram.count = int(sample.value)  # the last holds them all
        elif sample.name == f"{family.name}_sum":
            histogram.sum = sample.value
    return histogram


def _tier_counters(tier: Tier) -> Iterator[Counter]:
    labels = {"tier": tier.store.name}
    for cause in MISSES:
        yield Counter("dsv4:tier_misses", labels | {"cause": cause}, tier.pages[cause])
    for move in MOVES:
        yield Counter(f"dsv4:tier_pages_{move}", labels, tier.pages[move])
