"""Decides where a reply is built: a small one on the event loop, and a large one on a thread."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any, TypeVar

from dsv4_jax import RequestOutput
from dsv4_jax.engine.job import Job
from dsv4_jax.text.workers import Workers
from serving import calls

T = TypeVar("T")

THREADS = 4
SMALL = 256  # tokens and log-probabilities, which take about a millisecond to write
ECHOED_TOKENS_A_UNIT = 8  # a prompt's ids cost less, since nothing parses them


class Replies:
    """Serialises outputs without holding up the event loop."""

    def __init__(self) -> None:
        self._workers = Workers("dsv4-reply", THREADS, spare=THREADS)

    async def build(self, function: Callable[..., T], *args: Any) -> T:
        """Calls `function` on a thread, and drops it if the caller leaves."""
        return await self._workers.run(partial(function, *args), calls.current.get().caller)

    async def each(
        self, job: Job, write: Callable[[int, RequestOutput], T], *, echoes: bool = False
    ) -> AsyncIterator[T]:
        """Yields what `write` makes of each output, given its prompt's index in the job.

        `echoes` says that the reply repeats the prompt.
        """
        tokens = calls.current.get().tokens
        sizes = Counter[tuple[int, int]]()  # of each choice so far
        opened, since_pause = set[int](), 0
        async for prompt_index, output in job:
            size = 0
            if prompt_index not in opened:
                opened.add(prompt_index)
                size += _prompt_size(output, echoes)
                tokens.update(prompt=len(output.prompt_token_ids), cached=output.num_cached_tokens)
            for choice in output.outputs:
                tokens["output"] += len(choice.token_ids)
                width = len(choice.logprobs[0]) if choice.logprobs else 1
                added = 1 + len(choice.token_ids) * width
                sizes[prompt_index, choice.index] += added
                # Some protocols repeat the whole of a choice when it ends.
                size += sizes[prompt_index, choice.index] if choice.finish_reason else added
                if choice.picks or choice.routed_experts is not None:
                    size += SMALL
            if size > SMALL:
                yield await self.build(write, prompt_index, output)
                continue
            if (since_pause := since_pause + size) > SMALL:  # a job's outputs may all be ready
                since_pause = 0
                await asyncio.sleep(0)
            yield write(prompt_index, output)


def _prompt_size(output: RequestOutput, echoes: bool) -> int:
    """Estimates the cost of writing a prompt's part of a reply, in the units of `SMALL`."""
    if scored := output.prompt_logprobs:
        return len(scored) * len(scored[-1] or ())
    return len(output.prompt_token_ids) // ECHOED_TOKENS_A_UNIT if echoes else 0
