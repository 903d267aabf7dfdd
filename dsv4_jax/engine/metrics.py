"""Defines the engine's metrics, under vLLM's names where the meaning is the same."""

import bisect
import copy
import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from dsv4_jax.engine.request import Choice
from dsv4_jax.scheduler.scheduler import Scheduler
from dsv4_jax.tiers.tier import MISSES, MOVES, Tier

FINISH_REASONS = ("stop", "length", "abort", "error")
HANDOFF_OUTCOMES = ("stored", "failed", "received", "missed")  # two of prefill, two of decode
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


class Tally:
    """Counts values by bucket, for one `Histogram` of one engine.

    A histogram of prometheus_client would not do: if PROMETHEUS_MULTIPROC_DIR is set, it keeps its
    values in a file that all histograms of that name in the process share.
    """

    def __init__(self, name: str, bounds: Sequence[float]) -> None:
        self._name, self._bounds = name, bounds
        self._counts, self._sum = [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += 1
        self._sum += value

    def read(self) -> Histogram:
        bounds = [*(f"{bound:.7g}" for bound in self._bounds), "+Inf"]
        buckets = dict(zip(bounds, itertools.accumulate(self._counts), strict=True))
        return Histogram(self._name, count=buckets["+Inf"], sum=self._sum, buckets=buckets)


class Metrics:
    """Holds an engine's counters and histograms."""

    def __init__(self, buckets: tuple[int, ...], drafts: int) -> None:
        self._counters: list[Counter] = []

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
        finished = partial(counter, "vllm:request_success")
        self.finished = {reason: finished(finished_reason=reason) for reason in FINISH_REASONS}
        self.steps = {bucket: counter("dsv4:steps", bucket=str(bucket)) for bucket in buckets}
        self.handoffs = {it: counter("dsv4:handoffs", outcome=it) for it in HANDOFF_OUTCOMES}
        self.skipped = counter("dsv4:decoder_skipped_tokens")
        self.expert_hits = counter("dsv4:expert_cache_hits")
        self.expert_misses = counter("dsv4:expert_cache_misses")
        self.in_queue = Tally("vllm:request_queue_time_seconds", SECONDS)
        self.in_prefill = Tally("vllm:request_prefill_time_seconds", SECONDS)
        self.in_decode = Tally("vllm:request_decode_time_seconds", SECONDS)
        self.first_token = Tally("vllm:time_to_first_token_seconds", SECONDS)
        self.between_tokens = Tally("vllm:inter_token_latency_seconds", SECONDS)
        self.whole_request = Tally("vllm:e2e_request_latency_seconds", SECONDS)
        self.in_inference = Tally("vllm:request_inference_time_seconds", SECONDS)
        self.per_token = Tally("vllm:request_time_per_output_token_seconds", SECONDS)
        self.prompt_length = Tally("vllm:request_prompt_tokens", COUNTS)
        self.output_length = Tally("vllm:request_generation_tokens", COUNTS)
        self.longest_output = Tally("vllm:request_max_num_generation_tokens", COUNTS)
        self.choices = Tally("vllm:request_params_n", COUNTS)
        self.step_tokens = Tally("vllm:iteration_tokens_total", COUNTS)
        self.loading_seconds = 0.0  # how long the weights took to load
        self.held = 0  # sequences not yet in the scheduler, such as those behind a weight update
        names = "drafts", "draft_tokens", "accepted_tokens"
        self.drafting = [counter(f"vllm:spec_decode_num_{name}") for name in names if drafts]
        accepted_at = partial(counter, "vllm:spec_decode_num_accepted_tokens_per_pos")
        self.accepted_at = [accepted_at(position=str(position)) for position in range(drafts)]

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
            *(tally.read() for tally in vars(self).values() if isinstance(tally, Tally)),
        ]


def _tier_counters(tier: Tier) -> Iterator[Counter]:
    labels = {"tier": tier.store.name}
    for cause in MISSES:
        yield Counter("dsv4:tier_misses", labels | {"cause": cause}, tier.pages[cause])
    for move in MOVES:
        yield Counter(f"dsv4:tier_pages_{move}", labels, tier.pages[move])
