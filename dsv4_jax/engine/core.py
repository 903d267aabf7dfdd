"""The loop: launch the next step, then digest the one before it."""

import dataclasses
import itertools
import math
import random
import time
from collections.abc import Generator
from concurrent import futures

from absl import logging

from dsv4_jax.config.checks import check_integer
from dsv4_jax.engine import limits
from dsv4_jax.engine.capacity import Capacity
from dsv4_jax.engine.metrics import Metrics
from dsv4_jax.engine.outputs import Trace, TraceLevel
from dsv4_jax.engine.recording import recordings_of, start_recording
from dsv4_jax.engine.request import Choice, Request
from dsv4_jax.engine.runner import ChunkResult, Launched, Runner
from dsv4_jax.engine.scheduler import Scheduler
from dsv4_jax.engine.sequence import Chunk, Hit, Recording, Sequence
from dsv4_jax.engine.tiers import Tiers
from dsv4_jax.sampling.params import WHOLE_VOCABULARY, SamplingParams
from dsv4_jax.sampling.sampler import FAILED
from dsv4_jax.text.grammar import start_guide
from dsv4_jax.text.prompts import Prompt
from dsv4_jax.text.tokenizer import Tokenizer

IDLE_SECONDS = 0.01  # the longest that a step with nothing to compute waits for a tier


class Engine:
    """`capacity` may ask for less than the runner was built for: fewer pages, or smaller steps."""

    def __init__(
        self,
        runner: Runner,
        capacity: Capacity,
        tiers: Tiers,
        tokenizer: Tokenizer | None,
        seed: int,
    ) -> None:
        self.runner, self.capacity, self.tiers, self.tokenizer = runner, capacity, tiers, tokenizer
        self.config = runner.model.config
        self.metrics = Metrics(capacity.buckets, capacity.drafts)
        self._choices: dict[Sequence, Choice] = {}  # those that have not finished
        self._launched: Launched | None = None
        self._request_ids = itertools.count()
        self._seeds = random.Random(int(seed))
        self.forget()

    @property
    def idle(self) -> bool:
        return not self._choices

    def prepare(self, prompt: Prompt, params: SamplingParams) -> Request:
        """Checks a request, and raises ValueError if it is bad. Nothing is queued yet."""
        params = dataclasses.replace(params)  # checked again, and safe from later changes
        if (kept := limits.kept_length(len(prompt.tokens), params, self.capacity)) < len(
            prompt.tokens
        ):
            prompt = dataclasses.replace(prompt, tokens=prompt.tokens[-kept:], text=None)
        max_length = limits.final_length(len(prompt.tokens), params, self.capacity)
        if params.stop and not self.tokenizer:
            raise ValueError("stop strings need a tokenizer, and this checkpoint has none.")
        return self._request(prompt, params, max_length)

    def prepare_scoring(
        self,
        prompt: Prompt,
        top_logprobs: int = 0,
        trace: TraceLevel = False,
        replay: Trace | None = None,
    ) -> Request:
        """The same, for a prompt from which nothing is generated."""
        check_integer("top_logprobs", top_logprobs, least=WHOLE_VOCABULARY)
        params = SamplingParams(prompt_logprobs=top_logprobs, detokenize=False, seed=0)
        length = limits.scored_length(len(prompt.tokens), self.capacity)
        recording = start_recording(self.config, length - 1, trace, replay)
        if recording and not self.capacity.traces:
            raise ValueError("Traces and replay need a model that was loaded with enable_traces.")
        return self._request(prompt, params, length, recording)

    def add(self, request: Request) -> None:
        for choice in request.choices:
            self.scheduler.add(choice.sequence)
            self._choices[choice.sequence] = choice

    def abort(self, request: Request) -> None:
        for choice in request.choices:
            if choice.sequence in self._choices:
                choice.finish("abort")
                self._retire(choice)

    def step(self) -> list[Request]:
        """Returns the requests that moved on. Their results lag one step behind the device."""
        chunks, replicas = self.scheduler.schedule(), self.scheduler.replicas
        for replica in replicas:
            self.metrics.preemptions.value += replica.preemptions
            replica.preemptions = 0
        earlier, self._launched = self._launched, self._launch(chunks) if any(chunks) else None
        if not self._launched and not earlier:
            fetches = [fetch for replica in replicas for fetch in replica.prefixes.fetching()]
            futures.wait(fetches, IDLE_SECONDS, futures.FIRST_COMPLETED)
        if earlier:
            self.metrics.count_experts(*earlier.expert_counts())
        moved: dict[Request, None] = {}
        for result in earlier.results() if earlier else ():
            # A sequence that has ended may have had one more row planned. That row is dropped.
            if choice := self._choices.get(result.chunk.sequence):
                self._digest(choice, result)
                moved[choice.request] = None
        return list(moved)

    def run(self, requests: list[Request]) -> Generator[list[Request], None, None]:
        """Steps until `requests` have finished, and yields what moved on in each step."""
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
        """Empties the pools, and so the device's prefix cache. The engine must be idle."""
        self.scheduler = Scheduler(self.capacity, self.config.window, self.tiers)
        self._launched = None

    def reset(self) -> None:
        """Aborts everything. Safe after an exception at any point, since it trusts no books."""
        choices, self._choices = self._choices, {}
        self.forget()
        for choice in choices.values():
            choice.finish("abort")
        self.metrics.finished["abort"].value += len(choices)
        self.runner.recover()

    def _request(
        self,
        prompt: Prompt,
        params: SamplingParams,
        max_length: int,
        recording: Recording | None = None,
    ) -> Request:
        limits.check_tokens(prompt.tokens, params, self.config)
        structure = params.structured_outputs
        guide = (
            start_guide(structure, prompt.tokens, self.tokenizer, self.config)
            if structure
            else None
        )
        return Request(
            str(next(self._request_ids)),
            prompt,
            params,
            seed=self._seeds.getrandbits(64) if params.seed is None else params.seed,
            max_length=max_length,
            eos_ids=self.config.eos_token_ids,
            tokenizer=self.tokenizer,
            guide=guide,
            recording=recording,
        )

    def _launch(self, chunks: list[list[Chunk]]) -> Launched:
        rows = max(sum(len(chunk.tokens) for chunk in own) for own in chunks)
        bucket = next(bucket for bucket in self.capacity.buckets if bucket >= rows)
        if recordings_of(chunks):
            bucket = self.capacity.traced_bucket
        self.metrics.steps[bucket].value += 1
        for chunk in itertools.chain(*chunks):
            if chunk.floor:
                self.metrics.skipped.value += chunk.skipped
            if chunk.admitted:
                self._count_admission(self._choices[chunk.sequence], chunk.start, chunk.admitted)
        return self.runner.launch(chunks, bucket)

    def _count_admission(self, choice: Choice, cached: int, hit: Hit) -> None:
        """Only the first admission counts: what a preempted sequence finds is its own work."""
        if choice.admission_time:
            return
        choice.admission_time = time.monotonic()
        self.metrics.in_queue.observe(choice.admission_time - choice.request.arrival_time)
        if not self.capacity.caches_prefixes or choice.sequence.recording:
            return
        if choice.request.cached_tokens is None:
            choice.request.cached_tokens = cached
        metrics, asked, on_device = (
            self.metrics,
            choice.sequence.prompt_length,
            cached - hit.fetched,
        )
        metrics.device_queries.value += asked
        metrics.device_hits.value += on_device
        metrics.tier_queries.value += asked - on_device if self.tiers else 0
        metrics.tier_hits.value += hit.fetched

    def _digest(self, choice: Choice, result: ChunkResult) -> None:
        chunk, sequence = result.chunk, choice.sequence
        spoiled = any(math.isnan(each.logprob) for each in result.prompt_scores)
        if spoiled or result.tokens[:1] == [FAILED]:
            self._fail(choice)
        else:
            self.scheduler.replica_of(sequence).commit(sequence, len(chunk.tokens) - chunk.drafts)
            choice.request.add_prompt_scores(result.prompt_scores)
            if chunk.samples:
                sequence.in_flight -= 1
                self._add_tokens(choice, result)
            elif chunk.end == sequence.max_length - 1:  # it was only scored
                self.metrics.prompt_tokens.value += sequence.prompt_length
                choice.finish("length")
        if choice.finish_reason:
            self._retire(choice)

    def _add_tokens(self, choice: Choice, result: ChunkResult) -> None:
        """One at a time, so that output and cache end just where plain decoding would end them."""
        if drafts := result.chunk.drafts:
            self.metrics.count_drafts(drafts, accepted=len(result.tokens) - 1)
        for depth, (token, score) in enumerate(zip(result.tokens, result.scores, strict=False)):
            if token == FAILED:
                self._fail(choice)
            else:
                if depth:
                    self.scheduler.replica_of(choice.sequence).accept_draft(choice.sequence)
                choice.add_token(token, score)
                self._count_token(choice)
            if choice.finish_reason:
                break

    def _fail(self, choice: Choice) -> None:
        logging.error("Request %s failed: the model gave NaN or infinity.", choice.request.id)
        choice.finish("error")

    def _count_token(self, choice: Choice) -> None:
        metrics, now, first = self.metrics, time.monotonic(), choice.generated == 1
        metrics.generation_tokens.value += 1
        metrics.prompt_tokens.value += choice.sequence.prompt_length if first else 0
        waits = metrics.first_token if first else metrics.between_tokens
        waits.observe(now - choice.last_token_time)
        choice.last_token_time = now
        if first:
            choice.first_token_time = now
            metrics.in_prefill.observe(now - choice.admission_time)

    def _retire(self, choice: Choice) -> None:
        assert choice.finish_reason
        self.scheduler.remove(choice.sequence)
        del self._choices[choice.sequence]
        self.metrics.finished[choice.finish_reason].value += 1
        if choice.first_token_time:
            self.metrics.in_decode.observe(choice.last_token_time - choice.first_token_time)
        self.metrics.whole_request.observe(time.monotonic() - choice.request.arrival_time)
