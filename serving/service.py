"""What the fronts share: the engine, the limits, the bounded queue, and draining."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from http import HTTPStatus
from typing import Any

from dsv4_jax import LLM, AsyncLLM, SamplingParams, Score
from dsv4_jax.engine.job import Job
from dsv4_jax.engine.limits import ContextOverflow
from dsv4_jax.engine.outputs import EachReplay, TraceLevel
from dsv4_jax.engine.recording import trace_bytes
from dsv4_jax.engine.warmup import Compilations, warm_up
from dsv4_jax.text.chat import Conversation, Thinking
from dsv4_jax.text.formats import ChatEncoder, ChatPrompt
from dsv4_jax.text.prompts import read_pairs
from serving import limits
from serving.errors import Refusal, overflow
from serving.options import Options

Prompts = Sequence[Mapping[str, Any]]  # each as `LLM.generate` takes it


class Service:
    """Making one compiles all that it will run."""

    def __init__(self, llm: LLM, options: Options) -> None:
        self.options, self.settings = options, llm.settings
        self.name = options.served_model_name or llm.settings.model
        self.config, self.capacity = llm.engine.config, llm.engine.capacity
        self.tokenizer = tokenizer = llm.engine.tokenizer
        self.default_sampling = llm.default_sampling
        self._longest_token = tokenizer.longest_token if tokenizer else None
        self._thinking = Thinking.from_options(options.default_chat_template_kwargs)
        self._chats = llm.chat_encoder if tokenizer else None
        if self._chats:
            self._chats.check(self._thinking)

        warm_up(llm.engine)
        self.compilations = Compilations()
        self.llm = AsyncLLM(llm)
        self.llm.thread.watch(options.step_timeout)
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
        self.llm.thread.check()
        if self._draining:
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "The server is shutting down.")

    def check_room(self) -> None:
        """A batch that finds any room is taken whole, so none is refused for ever."""
        self.check_health()
        if self.in_flight >= self.options.max_num_queued_reqs:
            message = f"The queue is full, with {self.in_flight} requests. Try again later."
            raise Refusal(HTTPStatus.TOO_MANY_REQUESTS, message)

    def check_admin(self) -> None:
        if not self.options.enable_admin:
            raise Refusal(HTTPStatus.FORBIDDEN, "Admin calls need --enable-admin.")
        self.check_health()

    def check_name(self, model: str | None) -> None:
        if model not in (None, self.name):
            message = f"The model {model!r} does not exist. This server has {self.name!r}."
            raise Refusal(HTTPStatus.NOT_FOUND, message, "model")

    def check_text(self, text: str, params: SamplingParams | None = None) -> None:
        """Spares the tokenizer a text that cannot fit, unless `params` will truncate it."""
        if not self._longest_token or (params and params.truncate_prompt_tokens):
            return
        fewest, limit = -(-len(text) // self._longest_token), self.llm.max_model_len
        if fewest > limit:
            note = (
                f"A prompt of {len(text)} characters exceeds max_model_len, by at least that much."
            )
            raise overflow(ContextOverflow(fewest, 0, limit), note=note)

    def prepare_chat(
        self, conversation: Conversation, params: SamplingParams
    ) -> tuple[ChatPrompt, SamplingParams]:
        """Renders and tokenises a chat, and adds its grammar to `params`. It may take a while."""
        prompt = self.chats.prepare(
            conversation, self._thinking, lambda text: self.check_text(text, params)
        )
        return prompt, prompt.constrain(params)

    def chat_tokens(self, conversation: Conversation) -> list[int]:
        """Returns a chat's prompt, even one that is too long: an agent counts it to compact it."""
        return self.chats.prepare(conversation, self._thinking).tokens

    @asynccontextmanager
    async def generating(
        self, prompts: Prompts, params: SamplingParams, name: str | None = None, *, streams: bool
    ) -> AsyncIterator[Job]:
        limits.check_params(params, self.options.max_logprobs)
        with self._queued(prompts, len(prompts) * params.n, params):
            async with self.llm.generating(list(prompts), params, name, streams=streams) as job:
                yield job

    async def score(
        self,
        contexts: Prompts,
        continuations: Prompts,
        top_logprobs: int,
        trace: TraceLevel,
        replay: EachReplay,
    ) -> list[Score]:
        limits.check_logprobs("top_logprobs", top_logprobs, self.options.max_logprobs)
        with self._queued([*contexts, *continuations], len(continuations)):
            if trace:
                await asyncio.to_thread(self._check_trace, contexts, continuations, trace)
            return await self.llm.score(
                contexts, continuations, top_logprobs=top_logprobs, trace=trace, replay=replay
            )

    async def tokenize(self, text: str) -> list[int]:
        return await asyncio.to_thread(self.llm.get_tokenizer().encode, text)

    async def detokenize(self, tokens: Sequence[int], skip_special_tokens: bool = False) -> str:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.config.vocab_size:
            raise ValueError(f"tokens must be ids from 0 to {self.config.vocab_size - 1}.")
        return await asyncio.to_thread(self.llm.get_tokenizer().decode, tokens, skip_special_tokens)

    async def drain(self) -> None:
        """Refuses new requests, and returns when the others have ended."""
        self._draining = True
        while self.in_flight:
            self._empty.clear()
            await self._empty.wait()

    def _check_trace(self, contexts: Prompts, continuations: Prompts, level: TraceLevel) -> None:
        prompts = read_pairs(contexts, continuations, self.llm.get_tokenizer)
        size = trace_bytes(self.config, sum(len(each.tokens) - 1 for each in prompts), level)
        limits.check_at_most("The size of the traces, in bytes,", size, limits.TRACE_BYTES)

    @contextmanager
    def _queued(
        self, prompts: Prompts, sequences: int, params: SamplingParams | None = None
    ) -> Iterator[None]:
        limits.check_batch(sequences)
        for prompt in prompts:
            self.check_text(prompt.get("prompt") or "", params)
        self.check_room()
        self.in_flight += sequences
        try:
            yield
        finally:
            self.in_flight -= sequences
            if not self.in_flight:
                self._empty.set()
