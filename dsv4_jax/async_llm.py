"""Defines `AsyncLLM`, the asynchronous API, which shares one engine among many coroutines."""

import asyncio
import operator
import os
import threading
import uuid
import weakref
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Hashable,
    Iterable,
    Sequence,
)
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any, TypeVar

from dsv4_jax.engine.adapters import Lora, LoraArg
from dsv4_jax.engine.compiled_params import CompiledParams
from dsv4_jax.engine.errors import EngineError
from dsv4_jax.engine.job import Job
from dsv4_jax.engine.metrics import Gauge, Metric
from dsv4_jax.engine.request import Request
from dsv4_jax.engine.sleep import check_level
from dsv4_jax.engine.thread import AdminCall, EngineThread, Mode
from dsv4_jax.llm import LLM
from dsv4_jax.outputs import ReplayArg, RequestOutput, Score, TraceLevel, extend, snapshot
from dsv4_jax.runtime.sleep import WEIGHTS
from dsv4_jax.sampling.params import SamplingParams
from dsv4_jax.text.prompts import PromptType
from dsv4_jax.text.workers import Workers

T = TypeVar("T")
Preparing = Callable[[Hashable], Awaitable[list[Request]]]  # makes a job's requests for its caller

# How many preparations and grammar compilations run at once. As many again, which their callers
# have abandoned, may still be stopping.
PREPARATIONS, GRAMMARS = 8, 4
PREPARATION_SECONDS = 60


class AsyncLLM:
    """Runs the requests of many coroutines on one engine, and batches them as they come.

    It takes the arguments of `LLM`, or an `LLM` that nothing else uses meanwhile. Cancelling a
    call, or closing its iterator, aborts it. Callers share the engine fairly, and each call counts
    as a separate caller unless several name the same `caller`.
    """

    def __init__(self, model: str | os.PathLike[str] | LLM = "nano", **keywords: Any) -> None:
        if isinstance(model, LLM) and keywords:
            raise TypeError(f"The LLM is made already, so {', '.join(keywords)} cannot apply.")
        self._llm = llm = model if isinstance(model, LLM) else LLM(model, **keywords)
        self.max_model_len = llm.max_model_len
        self.render_chat = llm.render_chat
        self.get_tokenizer = llm.get_tokenizer
        self.get_default_sampling_params = llm.get_default_sampling_params
        self.thread = EngineThread(llm.engine)
        self._jobs: set[Job] = set()
        self._preparers = Workers("dsv4-prepare", PREPARATIONS, spare=PREPARATIONS)
        # Grammars can take seconds, which no request without one should wait for.
        self._compilers = Workers("dsv4-grammar", GRAMMARS, spare=GRAMMARS)
        for workers in (self._preparers, self._compilers):
            self.thread.stopped.add_done_callback(partial(_fail_all, workers))
        self._finalizer = weakref.finalize(self, self.thread.shut_down)

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: Lora = None,
        deltas: bool = False,
        caller: Hashable = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields the output so far whenever it has grown, or with `deltas` only what is new."""
        params = self.get_default_sampling_params() if sampling_params is None else sampling_params
        if not isinstance(params, SamplingParams):
            raise ValueError("sampling_params must be a SamplingParams.")
        so_far = None
        generating = self.generating(
            [prompt], params, request_id, streams=True, caller=caller, lora_request=lora_request
        )
        async with generating as job:
            async for _, delta in job:
                yield delta if deltas else snapshot(so_far := extend(so_far, delta))

    async def score(
        self,
        contexts: PromptType | Iterable[PromptType],
        continuations: PromptType | Iterable[PromptType],
        *,
        top_logprobs: int = 0,
        trace: TraceLevel = False,
        replay: ReplayArg = None,
        lora_request: LoraArg = None,
        caller: Hashable = None,
    ) -> list[Score]:
        """Returns the log-probabilities of each continuation, as `LLM.score` does."""
        arguments = contexts, continuations, top_logprobs, trace, replay, lora_request
        preparing = partial(self._preparers.run, partial(self._llm.prepare_scoring, *arguments))
        async with self._job(preparing, None, caller, streams=False) as job:
            await job.outputs()
            return await self._preparers.run(job.scores, job.caller)

    async def preparing(
        self, function: Callable[..., T], /, *args: Any, caller: Hashable = None
    ) -> T:
        """Calls `function` on the threads that prepare requests, and returns its result.

        Cancelling drops the call: if it has begun, it stops at its next `workers.check_cancelled`.
        After `PREPARATION_SECONDS` it is dropped too, with a ValueError.
        """
        self.thread.check()
        return await self._preparers.run(partial(function, *args), caller, PREPARATION_SECONDS)

    def get_metrics(self) -> list[Metric]:
        running, waiting = map(operator.add, self._preparers.counts, self._compilers.counts)
        return [
            *self._llm.get_metrics(),
            Gauge("dsv4:preparations_running", value=running),
            Gauge("dsv4:preparations_waiting", value=waiting),
        ]

    async def abort(self, request_id: str | Iterable[str], *, caller: Hashable = None) -> None:
        """Ends requests with the reason "abort", and ignores an id that is not running.

        With a `caller`, it ends only that caller's requests.
        """
        names = {request_id} if isinstance(request_id, str) else set(request_id)
        for job in list(self._jobs):
            if job.name in names and caller in (None, job.caller):
                self.thread.abort(job)

    async def reset_prefix_cache(self) -> bool:
        """Empties the device's prefix cache once earlier requests finish. Later ones wait."""
        await self._admin(AdminCall(self._llm.engine.forget, "wait"))
        return True

    async def update_weights(
        self, weights: Any, weight_version: str | None = None, *, mode: Mode = "wait"
    ) -> None:
        """Swaps in weights, as `LLM.update_weights` does. Later requests wait for that.

        `mode` treats earlier requests as in `pause_generation`. Those that are kept, or paused
        already, go on under the new weights. Cancelling before the swap leaves the old weights.
        """
        left = threading.Event()

        def update() -> None:
            with self._llm.updating(weights, weight_version):
                if left.is_set():
                    raise InterruptedError("The update was cancelled.")

        # This is a call of its own, so that a lack of memory refuses it and spares the engine.
        if self.thread.asleep:
            await self.wake_up([WEIGHTS])
        try:
            await self._admin(AdminCall(update, mode))
        finally:
            left.set()

    async def pause_generation(self, mode: Mode = "abort", *, clear_cache: bool = False) -> None:
        """Stops the steps until `resume_generation`. New requests wait meanwhile.

        Earlier ones are ended with "abort", finish first with "wait", or stand still with "keep".
        """

        def pause() -> None:
            self.thread.paused = True
            if clear_cache:
                self._llm.engine.forget()

        await self._admin(AdminCall(pause, mode))

    async def resume_generation(self) -> None:
        await self._admin(AdminCall(partial(setattr, self.thread, "paused", False), "keep"))

    async def is_paused(self) -> bool:
        return self.thread.paused

    async def sleep(self, level: int = 1, mode: Mode = "abort") -> None:
        """Sleeps as `LLM.sleep` does. `mode` treats earlier requests as in `pause_generation`.

        New requests wait until everything is awake, and any weights that were dropped are back.
        """

        def sleep() -> None:
            engine = self._llm.engine
            if not engine.idle:  # kept requests save pages to the tiers as they let go of them
                engine.forget()
            engine.fall_asleep(level)

        check_level(level)  # before any request is waited for
        await self._admin(AdminCall(sleep, mode))

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        refusals = ValueError, MemoryError
        await self._admin(AdminCall(partial(self._llm.wake_up, tags), "keep", refusals))

    async def is_sleeping(self) -> bool:
        """Says whether requests must wait for `wake_up`, or for the weights that it dropped."""
        return self.thread.asleep

    async def get_weight_version(self) -> str:
        return self._llm.get_weight_version()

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
        caller: Hashable = None,
        lora_request: Lora = None,
    ) -> AbstractAsyncContextManager[Job]:
        """Returns a context that queues all of `prompts` or none, and aborts the rest on exit."""
        compile_params = partial(self._llm.engine.compile, params)

        def prepare(compiled: CompiledParams | None) -> list[Request]:
            (adapter,) = self._llm.adapters.for_each(lora_request, 1)
            all_compiled = [(compiled or compile_params()).with_adapter(adapter)] * len(prompts)
            return self._llm.prepare_generation(prompts, all_compiled)

        async def preparing(caller: Hashable) -> list[Request]:
            compiled = None
            if params.structured_outputs:
                compiled = await self._compilers.run(compile_params, caller)
            return await self._preparers.run(partial(prepare, compiled), caller)

        return self._job(preparing, request_id, caller, streams=streams)

    @asynccontextmanager
    async def _job(
        self, preparing: Preparing, name: str | None, caller: Hashable, *, streams: bool
    ) -> AsyncIterator[Job]:
        self.thread.check()
        job = Job(name or uuid.uuid4().hex, streams=streams, caller=caller)
        self._jobs.add(job)
        try:
            job.requests = await preparing(job.caller)
            for request in job.requests:
                request.id = job.name
            self.thread.submit(job)
            yield job
        finally:
            self._jobs.remove(job)
            self.thread.release(job)

    async def _admin(self, admin_call: AdminCall) -> None:
        try:
            self.thread.submit(admin_call)
            await asyncio.wrap_future(admin_call.result)
        finally:
            self.thread.release(admin_call)


def _fail_all(workers: Workers, stopped: Future[EngineError]) -> None:
    workers.fail_all(partial(EngineError, *stopped.result().args))
