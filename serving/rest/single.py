"""Sends one choice as named events or as one object, for both Responses and Messages."""

from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Protocol

from aiohttp import web

from dsv4_jax import RequestOutput
from dsv4_jax.text.chat.conversation import Delta
from serving.chat import Reply
from serving.errors import ApiError, raise_if_failed
from serving.rest import answers, bodies
from serving.rest.bodies import Json
from serving.rest.encoding import Pieces, encode
from serving.service import Batch, Service


class Writer(Protocol):
    """Writes a protocol's events, and gathers its whole answer meanwhile."""

    reply: Reply
    whole: Json

    def begin(self, output: RequestOutput) -> Iterator[Json]: ...

    def add(self, delta: Delta) -> Iterator[Json]: ...

    def end(self) -> Iterator[Json]: ...


Prepared = tuple[Batch, Writer, bool]  # and whether to stream


async def answer(
    prepare: Callable[[Service, bytes], Prepared], service: Service, request: web.Request
) -> web.StreamResponse:
    """Generates the choice that `prepare` reads from the body, and sends it streamed or whole."""
    service.check_room()
    batch, writer, streams = await bodies.prepared(service, request, prepare)

    def write(_: int, output: RequestOutput) -> Pieces:
        (choice,) = output.outputs
        raise_if_failed(choice)
        if choice.finish_reason == "abort":  # for which neither protocol has a reason
            raise ApiError(HTTPStatus.SERVICE_UNAVAILABLE, "The request was aborted. Try again.")
        written = [] if writer.reply.tokens else list(writer.begin(output))
        written += [event for delta in writer.reply.push(choice) for event in writer.add(delta)]
        written += writer.end() if choice.finish_reason else ()
        provenance = answers.provenance(choice)
        if not streams:
            return encode(writer.whole | provenance)
        return answers.events(
            [*written[:-1], *(it | provenance for it in written[-1:])], named=True
        )

    async with service.generating(batch, streams=streams) as job:
        batches = service.replies.each(job, write)
        if streams:
            return await answers.stream(request, batches, named=True)
        (pieces,) = [response async for response in batches]
        return await answers.whole(request, pieces)
