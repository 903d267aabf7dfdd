"""Times many concurrent streams over each of a server's protocols, from outside its process."""

import asyncio
import json
import statistics
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, NamedTuple

import grpc
from aiohttp import ClientSession, ClientTimeout, TCPConnector
from smg_grpc_proto import vllm_engine_pb2, vllm_engine_pb2_grpc

from dsv4_jax.client import dsv4_pb2
from dsv4_jax.client.client import inference_stub

Options = dict[str, Any]  # of `SamplingParams`
Stream = Callable[[list[int], Options], AsyncIterator[Sequence[int]]]  # a prompt's new tokens
Connect = Callable[[str], AbstractAsyncContextManager[Stream]]  # to an address, by one protocol


class Run(NamedTuple):
    """Holds the timings of a set of concurrent streams, and each stream's tokens."""

    seconds: float
    first_token: float  # the mean over the streams, in seconds
    each_token: float  # the mean seconds between a stream's later tokens
    tokens: list[list[int]]


@asynccontextmanager
async def over_http(url: str) -> AsyncIterator[Stream]:
    async def stream(prompt: list[int], options: Options) -> AsyncIterator[Sequence[int]]:
        body = {"prompt": prompt, "stream": True, "return_token_ids": True, **options}
        async with session.post("/v1/completions", json=body, read_bufsize=1 << 24) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    yield json.loads(line.removeprefix(b"data: "))["choices"][0]["token_ids"]

    unlimited: Any = {"connector": TCPConnector(limit=0), "timeout": ClientTimeout()}
    async with ClientSession(url, raise_for_status=True, **unlimited) as session:
        yield stream


@asynccontextmanager
async def over_vllm_engine(target: str) -> AsyncIterator[Stream]:
    async def stream(prompt: list[int], options: Options) -> AsyncIterator[Sequence[int]]:
        request = vllm_engine_pb2.GenerateRequest(
            tokenized={"input_ids": prompt}, sampling_params=options, stream=True
        )
        async for response in stub.Generate(request):
            yield response.chunk.token_ids

    async with grpc.aio.insecure_channel(target) as channel:
        stub = vllm_engine_pb2_grpc.VllmEngineStub(channel)
        yield stream


@asynccontextmanager
async def over_dsv4(target: str) -> AsyncIterator[Stream]:
    async def stream(prompt: list[int], options: Options) -> AsyncIterator[Sequence[int]]:
        request = dsv4_pb2.GenerateRequest(
            prompt={"token_ids": {"values": prompt}}, sampling_params=options, stream=True
        )
        async for output in stub.Generate(request):
            yield output.choices[0].token_ids

    async with grpc.aio.insecure_channel(target) as channel:
        stub = inference_stub(channel)
        yield stream


def drive(connect: Connect, address: str, prompts: list[list[int]], options: Options) -> Run:
    """Streams all of `prompts` at once from the server at `address`, and times them."""

    async def follow(deltas: AsyncIterator[Sequence[int]]) -> tuple[float, float, list[int]]:
        times, tokens = [], list[int]()
        async for delta in deltas:
            times.append(time.perf_counter())
            tokens += delta
        return times[0], times[-1], tokens

    async def run() -> Run:
        async with connect(address) as stream:
            start = time.perf_counter()
            streams = await asyncio.gather(*(follow(stream(prompt, options)) for prompt in prompts))
            seconds = time.perf_counter() - start
        first_token = statistics.mean(first - start for first, _, _ in streams)
        gap = statistics.mean((last - first) / (len(ids) - 1) for first, last, ids in streams)
        return Run(seconds, first_token, gap, [tokens for _, _, tokens in streams])

    return asyncio.run(run())
