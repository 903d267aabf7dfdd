"""Computes the same tokens in many ways, and compares each way with the plain run.

Each case also checks that what it tests, such as a preemption, really took place.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dsv4_jax.cache.pages import PAGE_TOKENS
from dsv4_jax.engine.request import Request
from dsv4_jax.outputs import Trace
from dsv4_jax.research.probe.rig import OUTPUTS, Finding, Reading, Rig, reusable_tokens
from dsv4_jax.text.prompts import Prompt
from dsv4_jax.tiers import Tier

MOST_CHUNKS = 260  # a case leaves out the prompts that it would cut into more
CHUNK_SIZES = 1, 3, PAGE_TOKENS - 1, PAGE_TOKENS + 1
LONG_OUTPUT, DRAFTED_OUTPUT = 2 * PAGE_TOKENS + 3, 48


def within_one_process(rig: Rig, tiers: Sequence[str]) -> Iterator[Finding]:
    yield rig.compare("alone, again", rig.read_alone(rig.engine(), rig.prompts), reached=True)
    yield batched(rig)
    for bucket in rig.capacity.buckets:
        yield in_bucket(rig, bucket)
    for size in sorted({*CHUNK_SIZES, rig.capacity.step_tokens - 1}):
        if 0 < size < min(rig.capacity.step_tokens, len(rig.prompts[-1])):
            yield in_chunks(rig, size)
    if rig.capacity.replicas > 1:
        yield on_every_replica(rig)
    yield from decoding_against_prefill(rig)
    if rig.capacity.snapshot_tokens:
        yield skipping_upper_layers(rig)
    yield from hits(rig, tiers)
    yield preempted(rig, caching=False)
    yield preempted(rig, caching=True)
    if rig.capacity.drafts:
        yield from with_drafts(rig)
    if rig.capacity.traces:
        yield from with_traces(rig)


def between_processes(rig: Rig, readings: list[Reading], their_tier: str) -> Iterator[Finding]:
    """Compares a second process's readings, and a hit on the pages that it left in a tier."""
    yield rig.compare("in a second process", readings, reached=True)
    yield _tier_hit(rig, "a hit on a second process's pages", Tier.open(their_tier))


def against(rig: Rig, case: str, theirs: list[Reading], their_tier: str | None = None) -> Finding:
    """Runs the prompts of another engine's readings, from its pages if `their_tier` has them.

    Prompts that are too long for this engine are left out.
    """
    theirs = [each for each in theirs if len(each.tokens) <= rig.capacity.max_model_len]
    engine = rig.engine([Tier.open(their_tier)], caching=True) if their_tier else rig.engine()
    prompts = [each.tokens[: each.prompt_length] for each in theirs]
    ours = rig.read(engine, prompts, allow_hits=bool(their_tier))
    return Finding.of(
        case, zip(ours, theirs, strict=True), reached=not their_tier or _all_hit(ours)
    )


def batched(rig: Rig) -> Finding:
    engine, sizes = rig.engine(), list[int]()

    def watch() -> None:
        sizes.extend(len(replica.running) for replica in engine.scheduler.replicas)

    readings = rig.read(engine, rig.prompts, after_step=watch)
    return rig.compare("in one batch", readings, reached=max(sizes) > 1)


def on_every_replica(rig: Rig) -> Finding:
    """Runs each prompt on every data replica, by sending that many copies of it together."""
    engine, copies, used = rig.engine(), rig.capacity.replicas, set[tuple[int, int]]()

    def watch() -> None:
        used.update((each.prompt_length, each.replica) for each in engine.scheduler.running)

    readings = []
    for tokens in rig.prompts:
        readings += rig.read(engine, [tokens] * copies, after_step=watch)
    return rig.compare("on every data replica", readings, reached=len(used) == len(readings))


def in_bucket(rig: Rig, bucket: int) -> Finding:
    size = min(bucket, rig.capacity.step_tokens)
    engine = rig.engine(buckets=(bucket,), step_tokens=size)
    readings = rig.read(engine, reversed(_short_enough(rig, size)))
    reached = engine.metrics.steps[bucket].value > 0
    return rig.compare(f"in the bucket of {bucket} rows", readings, reached=reached)


def in_chunks(rig: Rig, size: int) -> Finding:
    engine = rig.engine(step_tokens=size)
    prompts = [tokens for tokens in _short_enough(rig, size) if len(tokens) > size]
    readings = rig.read_alone(engine, prompts)
    steps = sum(counter.value for counter in engine.metrics.steps.values())
    cuts = sum((len(tokens) - 1) // size for tokens in prompts)
    reached = steps == cuts + OUTPUTS * len(prompts)
    return rig.compare(f"in chunks of {size}", readings, reached=reached)


def decoding_against_prefill(rig: Rig) -> Iterator[Finding]:
    """Compares decoded tokens with the same tokens prefilled, and checks a hit on decoded pages.

    The last token is drawn again, with the same noise, so both runs end at one position.
    """
    outputs = min(LONG_OUTPUT, rig.capacity.max_model_len - 1)
    engine = rig.engine(caching=True)
    (turn,) = rig.read(engine, rig.prompts[:1], outputs=outputs)
    (next_turn,) = rig.read(engine, [turn.tokens[:-1]], outputs=1, allow_hits=True)
    turns = [*rig.plain.values(), turn]
    prefilled = rig.read(rig.engine(), [reading.tokens[:-1] for reading in turns], outputs=1)
    yield Finding.of("decoded against prefilled", zip(turns, prefilled, strict=True), reached=True)
    pair = next_turn, prefilled[-1]
    yield Finding.of("a hit on decoded pages", [pair], reached=_all_hit([next_turn]))


def skipping_upper_layers(rig: Rig) -> Finding:
    """Runs with the upper layers skipped for all but the end of each prompt.

    The steps are the largest in which the longest prompt can skip them, and also hold the other
    prompts' decodes.
    """
    skippable = reusable_tokens(len(rig.prompts[-1])) - rig.capacity.snapshot_tokens
    engine = rig.engine(step_tokens=max(1, min(skippable, rig.capacity.step_tokens)))
    readings = rig.read(engine, rig.prompts, allow_hits=True)
    reached = engine.metrics.skipped.value > 0
    return rig.compare("with the upper layers skipped", readings, reached=reached)


def hits(rig: Rig, specs: Sequence[str]) -> Iterator[Finding]:
    """Checks a prefix cache miss, a hit on the device, and a hit from each tier in `specs`."""
    tiers = [Tier.open(spec) for spec in specs]
    engine = rig.engine(tiers, caching=True)
    twice = [tokens for tokens in rig.prompts for _ in range(2)]
    readings = rig.read_alone(engine, twice, allow_hits=True)
    cold, warm = readings[::2], readings[1::2]
    missed = engine.capacity.caches_prefixes and not any(each.cached_tokens for each in cold)
    yield rig.compare("a miss", cold, reached=missed)
    reached = _all_hit(warm) and engine.metrics.tier_hits.value == 0
    yield rig.compare("a hit on the device", warm, reached=reached)
    for tier in tiers:
        kind = tier.store.name.partition(":")[0]
        yield _tier_hit(rig, f"a hit from the {kind} tier", tier)


def _tier_hit(rig: Rig, case: str, tier: Tier) -> Finding:
    prompts = [tokens for tokens in rig.prompts if reusable_tokens(len(tokens))]
    readings = rig.read(rig.engine([tier], caching=True), prompts, allow_hits=True)
    return rig.compare(case, readings, reached=_all_hit(readings))


def preempted(rig: Rig, *, caching: bool) -> Finding:
    """Preempts each sequence once, after its first output token."""
    engine = rig.engine(caching=caching)
    stopped, resumed_at = set(), dict[object, int]()

    def preempt_once() -> None:
        for sequence in list(engine.scheduler.running):
            if sequence in stopped:
                resumed_at.setdefault(sequence, sequence.committed)
            elif len(sequence.tokens) > sequence.prompt_length:
                stopped.add(sequence)
                engine.scheduler.replica_of(sequence).preempt(sequence)

    readings = rig.read_alone(engine, rig.prompts, after_step=preempt_once)
    reached = len(resumed_at) == len(readings) and any(resumed_at.values()) == caching
    case = "preempted, then resumed from its pages" if caching else "preempted, then recomputed"
    return rig.compare(case, readings, reached=reached)


def with_drafts(rig: Rig) -> Iterator[Finding]:
    """Checks speculative decoding: alone, after a prefix cache hit, and with preemption.

    The outputs are long, so that some drafts are accepted, some rejected, and one crosses a page.
    """
    starts = [tokens for tokens in rig.prompts if len(tokens) <= 2 * PAGE_TOKENS + 1]
    prompts = [starts[0], *(tokens for tokens in starts[1:] if len(tokens) >= PAGE_TOKENS - 1)]
    prompts.reverse()  # those that can hit come first, before the others evict their pages
    outputs = min(DRAFTED_OUTPUT, rig.capacity.max_model_len - len(prompts[0]))
    plain = rig.read(rig.engine(), prompts, outputs=outputs)
    engine = rig.engine(caching=True, drafts=rig.capacity.drafts)
    _, verified, accepted = engine.metrics.drafting
    stopped = set()

    def preempt_once() -> None:
        for sequence in engine.scheduler.running:
            generated = len(sequence.tokens) - sequence.prompt_length
            if generated > 1 and sequence.in_flight and sequence not in stopped:
                stopped.add(sequence)
                engine.scheduler.replica_of(sequence).preempt(sequence)

    def run(case: str, reached: Callable[[list[Reading]], bool], **options: Any) -> Finding:
        verified.value = accepted.value = 0
        readings = rig.read(engine, prompts, outputs=outputs, **options)
        judged = 0 < accepted.value < verified.value
        pairs = zip(readings, plain, strict=True)
        return Finding.of(case, pairs, reached=judged and reached(readings))

    yield run("with drafts", lambda _: True)
    rig.read(engine, [tokens for tokens in prompts if reusable_tokens(len(tokens))], outputs=1)
    yield run("with drafts, after a hit", _all_hit, allow_hits=True)
    yield run("with drafts, preempted", lambda _: bool(stopped), after_step=preempt_once)


def with_traces(rig: Rig) -> Iterator[Finding]:
    """Checks that tracing, replaying and sharing a step with a traced request change no bit."""
    plain = [rig.plain[len(tokens)] for tokens in _short_enough(rig, rig.capacity.traced_bucket)]
    engine = rig.engine()

    def rescore(case: str, replay: Sequence[Trace | None]) -> tuple[Finding, list[Trace | None]]:
        requests = [
            engine.prepare_scoring(Prompt(reading.tokens), trace="choices", replay=forced)
            for reading, forced in zip(plain, replay, strict=True)
        ]
        list(engine.run(requests))
        scores = [request.score() for request in requests]
        pairs = ((each.rescored(score), each) for each, score in zip(plain, scores, strict=True))
        traces = [score.trace for score in scores]
        reached = all(t and all((x >= 0).all() for x in t.experts.values()) for t in traces)
        return Finding.of(case, pairs, reached=reached), traces

    traced, traces = rescore("traced", [None] * len(plain))
    yield traced
    yield rescore("replaying its own trace", traces)[0]

    guests: list[Request] = []

    def send_guest() -> None:
        guests.append(engine.prepare_scoring(Prompt([0, 0]), trace=True))
        engine.add(guests[-1])

    prompts = [reading.tokens[: reading.prompt_length] for reading in plain]
    readings = rig.read_alone(engine, prompts, after_step=send_guest)
    reached = rig.capacity.slots > 1 and guests[0].finished
    yield rig.compare("beside a traced request", readings, reached=reached)


def _short_enough(rig: Rig, chunk: int) -> list[list[int]]:
    return [tokens for tokens in rig.prompts if len(tokens) <= MOST_CHUNKS * chunk]


def _all_hit(readings: list[Reading]) -> bool:
    """Says whether there were prefix cache hits, and every reading's was as long as possible."""
    cached = [each.cached_tokens for each in readings]
    return any(cached) and cached == [reusable_tokens(each.prompt_length) for each in readings]
