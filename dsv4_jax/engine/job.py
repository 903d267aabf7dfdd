"""Carries the outputs of requests from the engine's thread to an event loop."""

import asyncio
from collections.abc import AsyncIterator, Hashable

from dsv4_jax.engine.errors import EngineError
from dsv4_jax.engine.request import Request
from dsv4_jax.outputs import RequestOutput, Score, extend


class Job:
    """Holds requests that were submitted together, and the deltas that have not been read yet.

    A request's unread deltas are merged, so the engine never waits for a reader.
    """

    def __init__(self, name: str, *, streams: bool, caller: Hashable = None) -> None:
        self.name = name
        self.caller = object() if caller is None else caller
        self.streams = streams  # otherwise a request is reported only when it has finished
        self.loop = asyncio.get_running_loop()
        self.requests: list[Request] = []
        self.aborted = False
        self._unread: dict[int, RequestOutput] = {}
        self._error: EngineError | None = None
        self._changed = asyncio.Event()

    @property
    def sequences(self) -> int:
        return sum(len(request.choices) for request in self.requests)

    def deliver(self, index: int, delta: RequestOutput) -> None:
        unread = self._unread.get(index)
        self._unread[index] = extend(unread, delta) if unread else delta
        self._changed.set()

    def fail(self, error: EngineError) -> None:
        self._error = error
        self._changed.set()

    async def __aiter__(self) -> AsyncIterator[tuple[int, RequestOutput]]:
        """Yields a request's index in the job and its next delta, until all have finished."""
        unfinished = len(self.requests)
        while unfinished:
            if self._unread:
                index = next(iter(self._unread))
                delta = self._unread.pop(index)
                unfinished -= delta.finished
                yield index, delta
            elif self._error:
                raise EngineError(*self._error.args) from self._error.__cause__
            else:
                self._changed.clear()
                await self._changed.wait()

    async def outputs(self) -> list[RequestOutput]:
        """Waits for a job that does not stream, and returns its outputs in order."""
        finished = {index: output async for index, output in self}
        return [finished[index] for index in sorted(finished)]

    def scores(self) -> list[Score]:
        """Returns the scores of a finished job. It is too slow to call on an event loop."""
        return [request.score() for request in self.requests]
