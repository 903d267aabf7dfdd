"""Holds what HTTP and gRPC share: the engine, the limits, the bounded queue, and draining."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from http import HTTPStatus
from typing import Any, NamedTuple, TypeVar

from dsv4_jax import LLM, AsyncLLM, SamplingParams, Score, __version__
from dsv4_jax.config.checks import error_context
from dsv4_jax.engine.adapters import Lora
from dsv4_jax.engine.errors import ContextOverflow
from dsv4_jax.engine.job import Job
from dsv4_jax.engine.limits import final_length, kept_length, scored_length
from dsv4_jax.engine.warmup import Compilations, warm_up
from dsv4_jax.outputs import ReplayArg, TraceLevel
from dsv4_jax.runtime.recording import trace_bytes
from dsv4_jax.sampling.params import WHOLE_VOCABULARY
from dsv4_jax.text.chat import Conversation, Thinking
from dsv4_jax.text.formats import ChatEncoder, ChatPrompt
from dsv4_jax.text.tokenizer import Tokenizer
from dsv4_jax.text.workers import check_cancelled
from serving import calls, limits, logs
from serving.adapters import ServedAdapters
from serving.errors import ApiError, overflow
from serving.options import Options
from serving.replies import Replies

T = TypeVar("T")
Prompt = Mapping[str, Any]  # as `LLM.generate` takes it
Encode = Callable[[Tokenizer, str], list[int]]


class Batch(NamedTuple):
    """Holds prompts that are tokenised and within the limits. `Service.batch` makes one."""

    prompts: list[Prompt]
    params: SamplingParams


class Scoring(NamedTuple):
    """Holds the arguments of `LLM.score`."""

    contexts: Sequence[Prompt]
    continuations: Sequence[Prompt]
    top_logprobs: int
    trace: TraceLevel
    replay: ReplayArg


class Service:
    """Admits requests from every protocol to the engine. Making one compiles all it will run.

    Work that grows with a request goes through `prepare`, as do the methods here that say so.
    """

    def __init__(self, llm: LLM, options: Options) -> None:
        self.options, self.settings = options, llm.settings
        self.name = options.served_model_name or llm.settings.model
        self.names = list(dict.fromkeys([self.name, *options.aliases]))
        self.config, self.capacity = llm.engine.config, llm.engine.capacity
        self.tokenizer = tokenizer = llm.engine.tokenizer
        self.default_sampling = llm.default_sampling
        self._longest_token = tokenizer.longest_token if tokenizer else None
        self._thinking = Thinking.from_options(options.default_chat_template_kwargs)
        self._chats = llm.chat_encoder if tokenizer else None
        if self._chats:
            self._chats.check(self._thinking)

        self.adapters = ServedAdapters(llm.adapters, self.names)
        for name, path in options.lora_modules.items():
            self.adapters.add(self.adapters.read(name, path))

        with logs.stage("Compiling and warming up"):
            warm_up(llm.engine)
        self.compilations = Compilations()
        self.llm = AsyncLLM(llm)
        self.llm.thread.watch(options.step_timeout)
        self.calls, self.replies = calls.Calls(options), Replies()
        self.version = __version__
        self.started = time.time()
        self.in_flight = 0  # sequences, from before they are tokenised until they have been sent
        self._draining = False
        self._empty = asyncio.Event()

    @property
    def chats(self) -> ChatEncoder:
        if self._chats is None:
            raise ValueError(f"{self.name} has no tokenizer, so it cannot chat.")
        return self._chats

    def check_health(self) -> None:
        """Raises if the engine has stopped or the server is draining."""
        self.llm.thread.check()
        if self._draining:
            raise ApiError(HTTPStatus.SERVICE_UNAVAILABLE, "The server is shutting down.")

    def check_room(self) -> None:
        """Refuses a request if the server is unhealthy or its queue is full.

        A batch that finds any room is taken whole, so that a large one is not refused for ever.
        """
        self.check_health()
        if self.in_flight >= self.options.max_num_queued_reqs:
            message = f"The queue is full, with {self.in_flight} requests. Try again later."
            raise ApiError(HTTPStatus.TOO_MANY_REQUESTS, message)

    def check_admin(self) -> None:
        if not self.options.enable_admin:
            raise ApiError(HTTPStatus.FORBIDDEN, "Admin calls need --enable-admin.")
        self.check_health()
        calls.current.get().is_admin = True

    @property
    def chosen_name(self) -> str:
        """Returns the name that the current call's reply carries: its adapter's, or the model's."""
        return adapter.name if (adapter := calls.current.get().adapter) else self.name

    def choose_model(self, model: str | None) -> None:
        """Checks the name that the current call gives, and notes any adapter that it stands for."""
        adapters = self.adapters.by_name
        if model in adapters:
            calls.current.get().adapter = adapters[model]
        elif model and model not in self.names:
            known = ", ".join(map(repr, [*self.names, *adapters]))
            message = f"The model {model!r} does not exist. This server has {known}."
            raise ApiError(HTTPStatus.NOT_FOUND, message, "model")

    def check_text(self, text: str, params: SamplingParams | None = None) -> None:
        """Refuses a text that cannot fit, before tokenising, unless `params` will truncate it."""
        if not self._longest_token or (params and params.truncate_prompt_tokens):
            return
        size, limit = len(text), self.llm.max_model_len
        if (fewest := -(-size // self._longest_token)) > limit:
            note = f"A prompt of {size} characters exceeds max_model_len, by at least that much."
            raise overflow(ContextOverflow(fewest, 0, limit), note=note)

    async def prepare(self, function: Callable[..., T], *args: Any) -> T:
        """Calls `function` off the event loop, and drops it if the caller leaves."""
        call = calls.current.get()
        # As one caller, large bodies get only half of the threads, and hold up no small one.
        is_large = call.body_bytes > limits.SMALL_BODY_BYTES
        caller = call.caller or ("large bodies" if is_large else None)
        return await self.llm.preparing(calls.within, call, function, *args, caller=caller)

    def chat_batch(
        self, conversation: Conversation, params: SamplingParams, cache_salt: str | None
    ) -> tuple[ChatPrompt, Batch]:
        """Renders and tokenises a chat, and adds its grammar to `params`. Run it in `prepare`."""
        check = partial(self.check_text, params=params)
        prompt = self.chats.prepare(conversation, self._thinking, check)
        return prompt, self.batch([prompt.as_prompt(cache_salt)], prompt.constrain(params))

    def chat_tokens(self, conversation: Conversation) -> list[int]:
        """Returns a chat's token ids, even if too many: agents count them before compacting."""
        return self.chats.prepare(conversation, self._thinking).tokens

    def batch(
        self, prompts: Sequence[Prompt], params: SamplingParams, add_special_tokens: bool = True
    ) -> Batch:
        """Checks a request against the limits, and tokenises its texts. Run it in `prepare`."""
        limits.check_params(params, self.options.max_logprobs)
        limits.check_batch(len(prompts) * params.n)
        encode = partial(Tokenizer.encode, add_special_tokens=add_special_tokens)
        tokenized = [self._tokenized(prompt, params, encode) for prompt in prompts]
        if params.prompt_logprobs is not None:
            kept = (kept_length(_length(prompt), params, self.capacity) for prompt in tokenized)
            self._check_scored(sum(kept), params.prompt_logprobs)
        if self.settings.enable_return_picks:
            self._check_picks(tokenized, params)
        return Batch(tokenized, params)

    @asynccontextmanager
    async def generating(
        self, batch: Batch, name: str | None = None, *, streams: bool
    ) -> AsyncIterator[Job]:
        """Submits a batch and yields its job, which counts as in flight until the context ends."""
        call, params = calls.current.get(), batch.params
        if self.options.enable_log_requests:
            described = logs.describe_params(params)
            logs.log.info("Request id=%s prompts=%d %s", call.id, len(batch.prompts), described)
        with self._queued(len(batch.prompts) * params.n):
            async with self.llm.generating(
                self._salted(batch.prompts),
                params,
                name,
                streams=streams,
                caller=call.caller,
                lora_request=_lora(call),
            ) as job:
                yield job

    async def score(self, scoring: Scoring) -> list[Score]:
        """Checks, tokenises and scores continuations after their contexts."""
        call = calls.current.get()
        with self._queued(len(scoring.continuations)):
            scoring = await self.prepare(self._checked_scoring, scoring)
            scoring = scoring._replace(contexts=self._salted(scoring.contexts))
            scores = await self.llm.score(
                **scoring._asdict(), lora_request=_lora(call), caller=call.caller
            )
        call.tokens["scored"] = sum(len(score.token_ids) for score in scores)
        return scores

    async def update_weights(
        self,
        weights: str | Mapping[str, Any],
        weight_version: str | None = None,
        mode: Any = "wait",
    ) -> None:
        """Swaps in a checkpoint or tensors, for a caller that has passed `check_admin`."""
        limits.check_label("weight_version", weight_version or "")
        if isinstance(weights, str):
            if not weights:
                raise ValueError("checkpoint is empty.")
            limits.check_label("checkpoint", weights)
        source = logs.quoted(weights) if isinstance(weights, str) else f"{len(weights)} tensors"
        stage = logs.stage(f"Updating the weights from {source}")
        with error_context("checkpoint cannot be read", OSError), stage:
            await self.llm.update_weights(weights, weight_version, mode=mode)

    async def load_adapter(self, name: str, path: str, replaces: bool) -> None:
        """Offers the adapter in a folder, for a caller that has passed `check_admin`."""
        self.adapters.add(await self.prepare(self.adapters.read, name, path), replaces=replaces)
        logs.log.info("Loaded the adapter %s from %s.", logs.quoted(name), logs.quoted(path))

    def detokenize(self, tokens: Sequence[int], skip_special_tokens: bool = False) -> str:
        """Returns the text of `tokens`. Run it in `prepare`."""
        limits.check_at_most("The number of tokens", len(tokens), limits.DETOKENIZE_TOKENS)
        if not all(0 <= token < self.config.vocab_size for token in tokens):
            raise ValueError(f"tokens must be ids from 0 to {self.config.vocab_size - 1}.")
        return self.llm.get_tokenizer().decode(tokens, skip_special_tokens)

    async def drain(self) -> None:
        """Refuses new requests, and returns when the others have ended."""
        self._draining = True
        while self.in_flight:
            self._empty.clear()
            await self._empty.wait()

    def _tokenized(self, prompt: Prompt, params: SamplingParams | None, encode: Encode) -> Prompt:
        check_cancelled()
        limits.check_label("cache_salt", prompt.get("cache_salt") or "")
        if (text := prompt.get("prompt")) is None:
            return prompt
        self.check_text(text, params)
        return {**prompt, "prompt_token_ids": encode(self.llm.get_tokenizer(), text)}

    def _salted(self, prompts: Sequence[Prompt]) -> list[Any]:
        """Adds the tenant to each prompt's cache salt, so that none hits another tenant's pages."""
        salt = partial(self.options.cache_salt, calls.current.get().tenant)
        return [{**prompt, "cache_salt": salt(prompt.get("cache_salt"))} for prompt in prompts]

    def _checked_scoring(self, scoring: Scoring) -> Scoring:
        limits.check_logprobs("top_logprobs", scoring.top_logprobs, self.options.max_logprobs)
        contexts = [self._tokenized(it, None, Tokenizer.encode) for it in scoring.contexts]
        continuing = Tokenizer.encode_continuation
        continuations = [self._tokenized(it, None, continuing) for it in scoring.continuations]
        rows = sum(
            scored_length(_length(context) + _length(continuation), self.capacity) - 1
            for context, continuation in zip(itertools.cycle(contexts), continuations)
        )
        self._check_scored(sum(map(_length, continuations)), scoring.top_logprobs)
        if scoring.trace:
            size = trace_bytes(self.config, rows, scoring.trace)
            limits.check_at_most("The size of the traces, in bytes,", size, limits.TRACE_BYTES)
        return scoring._replace(contexts=contexts, continuations=continuations)

    def _check_picks(self, prompts: list[Prompt], params: SamplingParams) -> None:
        kept = (kept_length(_length(prompt), params, self.capacity) for prompt in prompts)
        ends = (final_length(length, params, self.capacity) for length in kept)
        rows = sum(max(0, end - params.routed_experts_prompt_start) for end in ends) * params.n
        name = "The size of the picks up to max_tokens, in bytes,"
        limits.check_at_most(name, trace_bytes(self.config, rows, "choices"), limits.TRACE_BYTES)

    def _check_scored(self, tokens: int, alternatives: int) -> None:
        if self.options.max_logprobs != WHOLE_VOCABULARY:
            name = "The number of log-probabilities of given tokens, with their alternatives,"
            limits.check_at_most(name, tokens * (1 + alternatives), limits.PROMPT_LOGPROBS)

    @contextmanager
    def _queued(self, sequences: int) -> Iterator[None]:
        self.check_room()
        self.in_flight += sequences
        try:
            yield
        finally:
            self.in_flight -= sequences
            if not self.in_flight:
                self._empty.set()


def _lora(call: calls.Call) -> Lora:
    return call.adapter.packed if call.adapter else None


def _length(prompt: Prompt) -> int:
    return len(prompt["prompt_token_ids"])
