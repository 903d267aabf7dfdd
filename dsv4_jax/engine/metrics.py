"""Counters, gauges and histograms, under vLLM's names where the meaning is the same."""

import bisect
import copy
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from dsv4_jax.engine.scheduler import Scheduler
from dsv4_jax.engine.tiers.tier import MISSES, MOVES, Tier

FINISH_REASONS = ("stop", "length", "abort", "error")
SECONDS = (*(digit * 10.0**power for power in range(-3, 3) for digit in (1, 2, 5)), math.inf)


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
    _counts: list[int] = field(default_factory=lambda: [0] * len(SECONDS), repr=False)

    @property
    def buckets(self) -> dict[str, int]:
        """How many values were at most each bound."""
        bounds = ("+Inf" if bound == math.inf else f"{bound:g}" for bound in SECONDS)
        return dict(zip(bounds, itertools.accumulate(self._counts), strict=True))

    def observe(self, seconds: float) -> None:
        self.count += 1
        self.sum += seconds
        self._counts[bisect.bisect_left(SECONDS, seconds)] += 1


class Metrics:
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
        names = "drafts", "draft_tokens", "accepted_tokens"
        self.drafting = [Counter(f"vllm:spec_decode_num_{name}") for name in names if drafts]
        self.accepted_at = [
            Counter("vllm:spec_decode_num_accepted_tokens_per_pos", {"position": str(position)})
            for position in range(drafts)
        ]

    def count_drafts(self, verified: int, accepted: int) -> None:
        for counter, more in zip(self.drafting, (1, verified, accepted), strict=True):
            counter.value += more
        for counter in self.accepted_at[:accepted]:
            counter.value += 1

    def count_experts(self, hits: int, misses: int) -> None:
        self.expert_hits.value += hits
        self.expert_misses.value += misses

    def snapshot(self, scheduler: Scheduler, tiers: Iterable[Tier]) -> list[Metric]:
        pools = [replica.entry_pages for replica in scheduler.replicas]
        usage = sum(1 - pages.free / pages.size for pages in pools) / len(pools)
        running, waiting = scheduler.counts
        return copy.deepcopy(
            [
                Gauge("vllm:num_requests_running", value=running),
                Gauge("vllm:num_requests_waiting", value=waiting),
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
            ]
        )


def _tier_counters(tier: Tier) -> Iterator[Counter]:
    labels = {"tier": tier.store.name}
    for cause in MISSES:
        yield Counter("dsv4:tier_misses", labels | {"cause": cause}, tier.pages[cause])
    for move in MOVES:
        yield Counter(f"dsv4:tier_pages_{move}", labels, tier.pages[move])
