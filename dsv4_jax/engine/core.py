"""Runs the engine's loop, which launches the next step and then processes the one before it."""

import dataclasses
import itertools
import math
import random
import time
from collections import abc
from collections.abc import Generator, Hashable, Iterable, Iterator
from concurrent import futures
from functools import cache, partial
from typing import Any

from absl import logging

from dsv4_jax.cache.keys import extend_page_hashes
from dsv4_jax.cache.pages import PAGE_TOKENS
from dsv4_jax.config.checks import check_integer
from dsv4_jax.config.kv_transfer import NEEDS_A_TIER
from dsv4_jax.engine import limits
from dsv4_jax.engine.compiled_params import CompiledParams, compile_params
from dsv4_jax.engine.drafting import DraftPolicy
from dsv4_jax.engine.handoffs import Handoffs
from dsv4_jax.engine.mask_maker import MaskMaker
from dsv4_jax.engine.metrics import Metrics
from dsv4_jax.engine.request import Choice, Request
from dsv4_jax.engine.routing import split_choices
from dsv4_jax.engine.sleep import Sleep
from dsv4_jax.model.replay import Returned
from dsv4_jax.outputs import Trace, TraceLevel, check_trace_level
from dsv4_jax.runtime.adapters import PackedAdapter
from dsv4_jax.runtime.device import Batch, ChunkResult, Device, LaunchedStep
from dsv4_jax.runtime.recording import blank_trace, checked_replay
from dsv4_jax.sampling.params import WHOLE_VOCABULARY, SamplingParams
from dsv4_jax.sampling.sampler import FAILED
from dsv4_jax.scheduler.capacity import Capacity
from dsv4_jax.scheduler.scheduler import Scheduler
from dsv4_jax.scheduler.sequence import Chunk, Hit, Sequence
from dsv4_jax.text.prompts import Joined, Prompt
from dsv4_jax.text.tokenizer import Tokenizer
from dsv4_jax.text.workers import check_cancelled
from dsv4_jax.tiers import Tiers

IDLE_SECONDS = 0.01  # the longest that a step with nothing to compute waits for a tier or a mask
FIRST_VERSION = "default"  # vLLM's name for the weights that were loaded at the start


class Engine:
    """Prepares requests, schedules them, runs their steps on a `Device`, and collects the output.

    `capacity` may ask for less than the runner was built for: fewer pages, or smaller steps.
    """

    scheduler: Scheduler  # made anew by `forget`

    def __init__(
        self,
        runner: Device,
        capacity: Capacity,
        tiers: Tiers,
        tokenizer: Tokenizer | None,
        seed: int,
    ) -> None:
        self.runner, self.capacity, self.tiers, self.tokenizer = runner, capacity, tiers, tokenizer
        self.config = runner.config
        self.weight_version, self._updates = FIRST_VERSION, 0
        self._versions = {FIRST_VERSION}  # every name that weights have had
        self.sleep = Sleep(runner)
        self.metrics = Metrics(capacity.buckets, capacity.drafts)
        self._choices: dict[Sequence, Choice] = {}  # those that have not finished
        self._launched: LaunchedStep | None = None
        self._held: list[Chunk] = []  # the chunks of `_launched` that have yet to be sampled
        self._masks, self._drafting = MaskMaker(), DraftPolicy(capacity)
        self._handoffs = Handoffs(self.metrics, self.config.window)
        self._decode_token = cache(tokenizer.token_text) if tokenizer else lambda token: None
        self._request_ids = map(str, itertools.count())
        self._seeds = random.Random(int(seed))
        self.forget()

    @property
    def idle(self) -> bool:
        return not self._choices and not self._handoffs.pending

    def compile(self, params: SamplingParams) -> CompiledParams:
        return compile_params(params, self.tokenizer, self._decode_token, self.config)

    def prepare(self, prompt: Prompt, params: SamplingParams | CompiledParams) -> Request:
        """Checks a request, and raises ValueError if it is bad. Nothing is queued yet."""
        compiled = self.compile(params) if isinstance(params, SamplingParams) else params
        if compiled.transfer.do_remote_decode and not self.tiers.shared:
            raise ValueError(f"do_remote_decode needs kv_tiers to have {NEEDS_A_TIER}.")
        kept_length = limits.kept_length(len(prompt.tokens), compiled.params, self.capacity)
        if kept_length < len(prompt.tokens):
            prompt = dataclasses.replace(prompt, tokens=prompt.tokens[-kept_length:], text=None)
        max_length = limits.final_length(kept_length, compiled.params, self.capacity)
        hashes = self._check_and_hash(prompt.tokens, prompt.salt, compiled.adapter_digest)
        seed = self._seeds.getrandbits(64) if compiled.params.seed is None else compiled.params.seed
        request = Request(next(self._request_ids), prompt, compiled, seed, max_length, hashes)
        if any(returned := Returned(*self.capacity.returned)):
            request.record_routing(partial(split_choices, config=self.config, returned=returned))
        return request

    def prepare_scoring(
        self, prompt: Prompt, *, trace: TraceLevel = False, replay: Trace | None = None
    ) -> Request:
        """Prepares a prompt from which nothing is generated."""
        return self.prepare_all_scoring([prompt], 0, trace, [replay])[0]

    def prepare_all_scoring(
        self,
        prompts: list[Prompt],
        top_logprobs: int,
        trace: TraceLevel,
        replays: Iterable[Trace | None],
        adapters: abc.Sequence[PackedAdapter | None] = (),  # of each prompt, if any has one
    ) -> list[Request]:
        """Prepares prompts to be scored. A shared context is checked and hashed only once."""
        check_integer("top_logprobs", top_logprobs, least=WHOLE_VOCABULARY)
        lengths = [limits.scored_length(len(prompt.tokens), self.capacity) for prompt in prompts]
        params = SamplingParams(prompt_logprobs=top_logprobs, detokenize=False)
        requests, common, hashes = [], self.compile(params), {}
        each = [*map(common.with_adapter, adapters)] or [common] * len(prompts)
        for prompt, length, replay, compiled in zip(prompts, lengths, replays, each, strict=True):
            check_cancelled()
            context = prompt.tokens
            if isinstance(context, Joined):
                limits.check_prompt(context.tail, self.config)
                context = context.head
            if (key := (id(context), prompt.salt, compiled.adapter_digest)) not in hashes:
                hashes[key] = self._check_and_hash(context, *key[1:])
            check_trace_level(trace)
            forced = None if replay is None else checked_replay(self.config, length - 1, replay)
            if (trace or forced) and not self.capacity.traces:
                raise ValueError("Traces and replay need a model loaded with enable_traces.")
            blank = blank_trace(self.config, length - 1, trace is True) if trace else None
            name = next(self._request_ids)
            requests.append(Request(name, prompt, compiled, 0, length, hashes[key], forced, blank))
        return requests

    def add(self, request: Request, caller: Hashable = None) -> None:
        """Queues a request. Those with the same `caller` get one fair share of slots and rows."""
        for choice in request.choices:
            choice.sequence.caller = caller
            self.scheduler.add(choice.sequence)
            self._choices[choice.sequence] = choice

    def abort(self, request: Request) -> None:
        for choice in request.choices:
            if choice.sequence in self._choices:
                choice.finish("abort")
                self._retire(choice)
        self._handoffs.fail(request, "The request was aborted.")

    def step(self) -> list[Request]:
        """Launches the next step, then takes in the results of the one before it.

        So the device always has work queued while the host detokenises and schedules. Returns the
        requests that have new output.
        """
        updated = self._sample_held() if self._held or self._masks.pending else []
        previous_step = self._launched
        batch = self._schedule()
        self._launched = self._launch(batch) if batch else None
        if previous_step:
            updated += self._process_results(previous_step)
        elif not batch:
            self._wait_for_work()
        if self._held:
            self._start_masks()
        updated += self._handoffs.collect(self.tiers, self.scheduler)
        return list(dict.fromkeys(updated))

    def settle(self) -> list[Request]:
        """Takes in the step that is in flight, and returns the requests that have new output."""
        updated = self._sample_held()
        launched, self._launched = self._launched, None
        updated += self._process_results(launched) if launched else ()
        return list(dict.fromkeys(updated))

    def run(self, requests: list[Request]) -> Generator[list[Request], None, None]:
        """Steps until `requests` have finished, and yields the requests that each step updated."""
        self.sleep.check_awake()
        try:
            for request in requests:
                self.add(request)
            for request in requests:
                while not request.finished:
                    yield self.step()
        except GeneratorExit:
            for request in requests:
                self.abort(request)
            raise
        except BaseException:  # Ctrl-C too, which can leave the engine between any two lines
            self.reset()
            raise
        self.tiers.flush()

    def forget(self) -> None:
        """Empties the pools, and so the device's prefix cache. The engine must be idle or settled.

        Unfinished sequences start again from their tokens, as they would after a preemption.
        """
        for sequence in self._choices:
            self.scheduler.remove(sequence)
        self.scheduler = Scheduler(self.capacity, self.config.window, self.tiers)
        self._launched, self._held = None, []
        for sequence in self._choices:
            self.scheduler.add(sequence)

    def fall_asleep(self, level: int) -> None:
        """Frees the device's memory, pools and all. The engine must be idle or settled."""
        try:
            self.sleep.begin(level)
        finally:  # Ctrl-C may come once the pools have gone
            if self.sleep.tags:
                self.forget()

    def note_update(self, tiers: Tiers, weight_version: str | None) -> None:
        """Drops what the old weights had cached. Without a name, the new ones are numbered."""
        self._updates += 1
        numbers = (x for x in map(str, itertools.count(self._updates)) if x not in self._versions)
        self.tiers, self.weight_version = tiers, weight_version or next(numbers)
        self._versions.add(self.weight_version)
        self.forget()
        for choice in self._choices.values():
            choice.request.restart_prompt()

    def reset(self) -> None:
        """Aborts every request. It rebuilds the scheduler, so it is safe after any exception."""
        choices, self._choices = self._choices, {}
        self.forget()
        for choice in list(self._masks.pending):
            self._masks.cancel(choice)
        for request in list(self._handoffs.pending):
            self.abort(request)
        for choice in choices.values():
            choice.finish("abort")
        self.metrics.finished["abort"].value += len(choices)
        if not self.sleep.tags:
            self.runner.recover()

    def _check_and_hash(
        self, tokens: abc.Sequence[int], salt: str | None, adapter: bytes | None
    ) -> tuple[bytes, ...]:
        """Checks a prompt's ids and hashes its pages, so that the stepping thread need not."""
        limits.check_prompt(tokens, self.config)
        hashes: list[bytes] = []
        if self.capacity.caches_prefixes:
            extend_page_hashes(hashes, tokens, (len(tokens) - 1) // PAGE_TOKENS, salt, adapter)
        return tuple(hashes)

    def _schedule(self) -> Batch | None:
        """Returns the next step's batch, or None if no sequence can run now."""
        chunks, least_chance = self._drafting.schedule(self.scheduler)
        for replica in self.scheduler.replicas:
            self.metrics.preemptions.value += replica.preemptions
            replica.preemptions = 0
        if not any(chunks):
            return None
        inputs = {c.sequence: self._choices[c.sequence].inputs for c in itertools.chain(*chunks)}
        if any(sequence.traced for sequence in inputs):
            return Batch(chunks, self.capacity.traced_bucket, inputs, least_chance)
        rows = max(sum(len(chunk.tokens) for chunk in of_replica) for of_replica in chunks)
        bucket = next(size for size in self.capacity.buckets if size >= rows)
        return Batch(chunks, bucket, inputs, least_chance)

    def _launch(self, batch: Batch) -> LaunchedStep:
        chunks = list(itertools.chain(*batch.chunks))
        self.metrics.steps[batch.bucket].value += 1
        self.metrics.step_tokens.observe(sum(len(chunk.tokens) for chunk in chunks))
        for chunk in chunks:
            if chunk.held:
                self._held.append(chunk)
            if chunk.floor:
                self.metrics.skipped.value += chunk.skipped
            if chunk.admitted:
                self._count_admission(self._choices[chunk.sequence], chunk.start, chunk.admitted)
        return self.runner.launch(batch)

    def _wait_for_work(self) -> None:
        """Waits briefly for a tier or a mask, which are all that can unblock a waiting sequence."""
        replicas = self.scheduler.replicas
        fetches = [fetch for replica in replicas for fetch in replica.prefixes.fetching()]
        awaited: list[futures.Future[Any]] = [*fetches, *self._masks.pending.values()]
        awaited += self._handoffs.checks()
        futures.wait(awaited, IDLE_SECONDS, futures.FIRST_COMPLETED)

    def _process_results(self, launched: LaunchedStep) -> Iterator[Request]:
        """Waits for a step, and yields the request of each chunk that it has computed."""
        hits, misses = launched.expert_counts()
        self.metrics.expert_hits.value += hits
        self.metrics.expert_misses.value += misses
        for result in launched.results():
            # A sequence that has ended may have had one more row planned. That row is dropped.
            if choice := self._choices.get(result.chunk.sequence):
                self._process_chunk(choice, result)
                yield choice.request

    def _count_admission(self, choice: Choice, cached: int, hit: Hit) -> None:
        """Records queue time and cache hits, on a sequence's first admission only.

        What a preempted sequence finds in the cache is its own earlier work.
        """
        if choice.admission_time:
            return
        choice.admission_time = time.monotonic()
        self.metrics.in_queue.observe(choice.admission_time - choice.request.arrival_time)
        if not self.capacity.caches_prefixes or choice.sequence.traced:
            return
        if choice.request.cached_tokens is None:
            choice.request.cached_tokens = cached
        queried = choice.sequence.prompt_length
        self.metrics.count_lookup(queried, cached - hit.fetched, hit.fetched, bool(self.tiers))

    def _process_chunk(self, choice: Choice, result: ChunkResult) -> None:
        if choice.sequence.awaits_mask and result.chunk.held:
            result = result._replace(chunk=result.chunk.before_sampling())
        chunk, sequence = result.chunk, choice.sequence
        has_nan = any(math.isnan(score.logprob) for score in result.prompt_scores)
        if has_nan or result.tokens[:1] == [FAILED]:
            self._fail(choice)
        else:
            self.scheduler.replica_of(sequence).commit(sequence, len(chunk.tokens) - chunk.drafts)
            choice.request.add_prompt_scores(result.prompt_scores, self.weight_version)
            choice.add_routing(result)
            if chunk.samples:
                sequence.in_flight -= 1
                self._add_tokens(choice, result)
            elif chunk.end == sequence.max_length - 1:  # it was only scored
                self.metrics.prompt_tokens.value += sequence.prompt_length
                choice.finish("length")
        if choice.finish_reason:
            self._retire(choice)

    def _add_tokens(self, choice: Choice, result: ChunkResult) -> None:
        """Appends a chunk's new tokens to `choice`.

        Accepted drafts are added one at a time, so that the output and the cache end just where
        plain decoding would end them.
        """
        if drafts := result.chunk.drafts:
            self.metrics.count_drafts(drafts, accepted := len(result.tokens) - 1)
            self._drafting.note_accepted(choice.sequence, drafts, accepted)
        for depth, (token, score) in enumerate(zip(result.tokens, result.scores, strict=False)):
            if token == FAILED:
                self._fail(choice)
            else:
                if depth:
                    self.scheduler.replica_of(choice.sequence).accept_draft(choice.sequence)
                choice.add_token(token, score, self.weight_version)
                self.metrics.count_token(choice)
            if choice.finish_reason:
                break
        if result.chunk.held:
            choice.inputs.masks = []

    def _start_masks(self) -> None:
        """Starts on the masks of the step in flight. The tokens before it have all come back."""
        assert self._launched
        for chunk in self._held:
            if (choice := self._choices.get(chunk.sequence)) and not choice.inputs.masks:
                self._masks.start(choice, self._launched.drafts(chunk))

    def _sample_held(self) -> list[Request]:
        """Hands the step in flight its masks. Returns the requests in which a grammar failed."""
        failed = self._masks.collect(self._launched, len(self._choices))
        for choice in failed:
            self._retire(choice)
        held, self._held = self._held, []
        if held and self._launched:
            self._launched = self.runner.sample_held(self._launched)
        for sequence in (chunk.sequence for chunk in held):
            if sequence in self._choices and not self._choices[sequence].inputs.masks:
                self.scheduler.replica_of(sequence).await_mask(sequence)
        return [choice.request for choice in failed]

    def _fail(self, choice: Choice) -> None:
        logging.error("Request %s failed: the model gave NaN or infinity.", choice.request.id)
        choice.finish("error")

    def _retire(self, choice: Choice) -> None:
        self._masks.cancel(choice)
        self.scheduler.remove(choice.sequence)
        del self._choices[choice.sequence]
        self.metrics.count_end(choice)
        if choice.request.finished:
            self._handoffs.after_last_choice(choice.request, self.tiers)
