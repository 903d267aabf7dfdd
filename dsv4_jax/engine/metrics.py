"""Defines the engine's metrics, under vLLM's names where the meaning is the same."""

import bisect
import copy
import itertools
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from dsv4_jax.engine.request import Choice
from dsv4_jax.scheduler.scheduler import Scheduler
from dsv4_jax.tiers.tier import MISSES, MOVES, Tier

FINISH_REASONS = ("stop", "length", "abort", "error")
SECONDS = (*(digit * 10.0**power for power in range(-3, 3) for digit in (1, 2, 5)), math.inf)
COUNTS = (*(digit * 10**power for power in range(6) for digit in (1, 2, 5)), 10**6, math.inf)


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
    bounds: tuple[float, ...] = field(default=SECONDS, repr=False)

    def __post_init__(self) -> None:
        self._counts = [0] * len(self.bounds)

    @property
    def buckets(self) -> dict[str, int]:
        """Returns, for each bound, how many values were at most that bound."""
        bounds = ("+Inf" if bound == math.inf else f"{bound:.7g}" for bound in self.bounds)
        return dict(zip(bounds, itertools.accumulate(self._counts), strict=True))

    def observe(self, value: float) -> None:
        self.count += 1
        self.sum += value
        self._counts[bisect.bisect_left(self.bounds, value)] += 1


class Metrics:
    """Holds an engine's counters and histograms."""

    def __init__(self, buckets: tuple[int, ...], drafts: int) -> None:
        self.prompt_tokens = Counter("vllm:prompt_tokens")
        self.generation_tokens = Counter("vllm:generation_tokens")
        self.preemptions = Counter("vllm:num_preemptions")
        self.device_queries = Counter("vllm:prefix_cache_queries")
        self.device_hits = Counter("vllm:prefix_cache_hits")
        self.tier_queries = Counter("vllm:external_prefix_cache_queries")
        self.tier_hits = Counter("vllm:external_prefix_cache_hits")
        self.finished = {
            reason: Counter("vllm:request_success", {"finished_reason": reason})
            for reason in FINISH_REASONS
        }
        self.steps = {bucket: Counter("dsv4:steps", {"bucket": str(bucket)}) for bucket in buckets}
        self.skipped = Counter("dsv4:decoder_skipped_tokens")
        self.expert_hits = Counter("dsv4:expert_cache_hits")
        self.expert_misses = Counter("dsv4:expert_cache_misses")
        self.in_queue = Histogram("vllm:request_queue_time_seconds")
        self.in_prefill = Histogram("vllm:request_prefill_time_seconds")
        self.in_decode = Histogram("vllm:request_decode_time_seconds")
        self.first_token = Histogram("vllm:time_to_first_token_seconds")
        self.between_tokens = Histogram("vllm:inter_token_latency_seconds")
        self.whole_request = Histogram("vllm:e2e_request_latency_seconds")
        self.in_inference = Histogram("vllm:request_inference_time_seconds")
        self.per_token = Histogram("vllm:request_time_per_output_token_seconds")
        self.prompt_length = Histogram("vllm:request_prompt_tokens", bounds=COUNTS)
        self.output_length = Histogram("vllm:request_generation_tokens", bounds=COUNTS)
        self.longest_output = Histogram("vllm:request_max_num_generation_tokens", bounds=COUNTS)
        self.choices = Histogram("vllm:request_params_n", bounds=COUNTS)
        self.step_tokens = Histogram("vllm:iteration_tokens_total", bounds=COUNTS)
        self.held = 0  # sequences not yet in the scheduler, such as those behind a weight update
        names = "drafts", "draft_tokens", "accepted_tokens"
        self.drafting = [Counter(f"vllm:spec_decode_num_{name}") for name in names if drafts]
        self.accepted_at = [
            Counter("vllm:spec_decode_num_accepted_tokens_per_pos", {"position": str(position)})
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
        return copy.deepcopy(
            [
                Gauge("vllm:num_requests_running", value=running),
                Gauge("vllm:num_requests_waiting", value=waiting + self.held),
                Gauge("vllm:kv_cache_usage_perc", value=usage),
                self.prompt_tokens,
                self.generation_tokens,
                self.preemptions,
                self.device_queries,
                self.device_hits,
                self.tier_queries,
                self.tier_hits,
                *(counter for tier in tiers for counter in _tier_counters(tier)),
                *self.drafting,
                *self.accepted_at,
                *self.finished.values(),
                *self.steps.values(),
                self.skipped,
                self.expert_hits,
                self.expert_misses,
                self.first_token,
                self.between_tokens,
                self.whole_request,
                self.in_queue,
                self.in_prefill,
                self.in_decode,
                self.in_inference,
                self.per_token,
                self.prompt_length,
                self.output_length,
                self.longest_output,
                self.choices,
                self.step_tokens,
            ]
        )


def _tier_counters(tier: Tier) -> Iterator[Counter]:
    labels = {"tier": tier.store.name}
    for cause in MISSES:
        yield Counter("dsv4:tier_misses", labels | {"cause": cause}, tier.pages[cause])
    for move in MOVES:
        yield Counter(f"dsv4:tier_pages_{move}", labels, tier.pages[move])
