"""What Responses and Messages share: one choice, sent as named events or as one object."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from typing import Protocol

from aiohttp import web

from dsv4_jax import RequestOutput
from dsv4_jax.engine.job import Job
from dsv4_jax.text.chat.conversation import Delta
from serving.chat import Reply
from serving.errors import check_sound
from serving.rest import answers
from serving.rest.bodies import Json


class Writer(Protocol):
    """Writes a protocol's events, and gathers its whole answer meanwhile."""

    reply: Reply
    whole: Json

    def begin(self, output: RequestOutput) -> Iterator[Json]: ...

    def add(self, delta: Delta) -> Iterator[Json]: ...

    def end(self) -> Iterator[Json]: ...


async def answer(request: web.Request, job: Job, writer: Writer) -> web.StreamResponse:
    def events(output: RequestOutput) -> list[Json]:
        (choice,) = output.outputs
        check_sound(choice)
        written = [] if writer.reply.tokens else list(writer.begin(output))
        written += [event for delta in writer.reply.push(choice) for event in writer.add(delta)]
        return written + (list(writer.end()) if choice.finish_reason else [])

    async def batches() -> AsyncIterator[list[Json]]:
        async for _, output in job:
            yield events(output)

    if job.streams:
        return await answers.stream(request, batches(), named=True)
    await asyncio.to_thread(events, *await job.outputs())
    return answers.whole(writer.whole)
