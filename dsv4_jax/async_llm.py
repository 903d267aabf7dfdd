"""`AsyncLLM`: one engine for many coroutines."""

import asyncio
import os
import uuid
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

from dsv4_jax.engine.job import Job
from dsv4_jax.engine.outputs import (
    EachReplay,
    RequestOutput,
    Score,
    TraceLevel,
    each_replay,
    extend,
    snapshot,
)
from dsv4_jax.engine.request import Request
from dsv4_jax.engine.thread import Chore, EngineThread
from dsv4_jax.llm import LLM
from dsv4_jax.sampling.params import SamplingParams
from dsv4_jax.text.prompts import PromptType, read_pairs, read_prompt


class AsyncLLM:
    """Takes the arguments of `LLM`, or an `LLM` that nothing else uses meanwhile.

    Requests are batched as they come. Cancelling a call, or closing its iterator, aborts it.
    """

    def __init__(self, model: str | os.PathLike[str] | LLM = "nano", **keywords: Any) -> None:
        if isinstance(model, LLM) and keywords:
            raise TypeError(f"The LLM is made already, so {', '.join(keywords)} cannot apply.")
        self._llm = llm = model if isinstance(model, LLM) else LLM(model, **keywords)
        self.max_model_len = llm.max_model_len
        self.render_chat = llm.render_chat
        self.get_tokenizer = llm.get_tokenizer
        self.get_metrics = llm.get_metrics
        self.thread = EngineThread(llm.engine)
        self._jobs: set[Job] = set()
        self._finalizer = weakref.finalize(self, self.thread.shut_down)

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        deltas: bool = False,
    ) -> AsyncGenerator[RequestOutput, None]:
        """The output so far, whenever it has grown. With `deltas`, only what is new."""
        params = SamplingParams() if sampling_params is None else sampling_params
        if not isinstance(params, SamplingParams):
            raise ValueError("sampling_params must be a SamplingParams.")
        so_far = None
        async with self.generating([prompt], params, request_id, streams=True) as job:
            async for _, news in job:
                yield news if deltas else snapshot(so_far := extend(so_far, news))

    async def score(
        self,
        contexts: PromptType | Iterable[PromptType],
        continuations: PromptType | Iterable[PromptType],
        *,
        top_logprobs: int = 0,
        trace: TraceLevel = False,
        replay: EachReplay = None,
    ) -> list[Score]:
        """As `LLM.score`."""

        def prepare() -> list[Request]:
            prompts = read_pairs(contexts, continuations, self.get_tokenizer)
            return [
                self._llm.engine.prepare_scoring(prompt, top_logprobs, trace, forced)
                for prompt, forced in zip(prompts, each_replay(replay, len(prompts)), strict=True)
            ]

        async with self._job(prepare, None, streams=False) as job:
            return await job.scores()

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Ends requests with the reason "abort". An id that is not running is passed over."""
        names = {request_id} if isinstance(request_id, str) else set(request_id)
        for job in list(self._jobs):
            if job.name in names:
                self.thread.abort(job)

    async def reset_prefix_cache(self) -> bool:
        """Once the requests before it have finished. Later ones wait."""
        return await self._when_idle(self._llm.reset_prefix_cache)

    async def update_weights(self, weights: Any) -> None:
        """As `LLM.update_weights`, once the requests before it have finished. Later ones wait."""
        await self._when_idle(lambda: self._llm.update_weights(weights))

    async def check_health(self) -> None:
        """Raises EngineError if the engine has failed or was shut down."""
        self.thread.check()

    def shutdown(self) -> None:
        """Stops the engine's thread. Calls that are still open raise EngineError."""
        self._finalizer()

    def generating(
        self,
        prompts: list[PromptType],
        params: SamplingParams,
        request_id: str | None,
        *,
        streams: bool,
    ) -> AbstractAsyncContextManager[Job]:
        """Queues all of `prompts` or none, and aborts what is left of them on the way out."""

        def prepare() -> list[Request]:
            read = (read_prompt(prompt, self.get_tokenizer) for prompt in prompts)
            return [self._llm.engine.prepare(prompt, params) for prompt in read]

        return self._job(prepare, request_id, streams=streams)

    @asynccontextmanager
    async def _job(
        self, prepare: Callable[[], list[Request]], name: str | None, *, streams: bool
    ) -> AsyncIterator[Job]:
        job = Job(name or uuid.uuid4().hex, streams=streams)
        self._jobs.add(job)
        try:
            job.requests = await asyncio.to_thread(prepare)  # tokenising may take a while
            for request in job.requests:
                request.id = job.name
            self.thread.submit(job)
            yield job
        finally:
            self._jobs.remove(job)
            self.thread.release(job)

    async def _when_idle(self, call: Callable[[], Any]) -> Any:
        chore = Chore(call, Future())
        try:
            self.thread.submit(chore)
            return await asyncio.wrap_future(chore.result)
        finally:
            self.thread.release(chore)
