"""Runs a server through its life: binding the ports, compiling, serving and draining."""

import asyncio
import contextlib
import gc
import signal
import sys
import time
from collections.abc import AsyncIterator

from dsv4_jax.checkpoint.loading.host_memory import bound_freed_memory, release_freed_memory
from dsv4_jax.engine.metrics import Gauge
from serving import logs
from serving.options import Options
from serving.rest.port import HttpPort
from serving.rpc.port import GrpcPort
from serving.service import Service

CLOSE_GRACE_SECONDS = 3  # for callers to read the last that they were sent
EXIT_SECONDS = 30  # after draining. Then the process is killed, whatever it is waiting for
STATS_SECONDS = 10
REST_SECONDS = 1  # without a request, after which freed memory is given back
# After each call into JAX, the engine's thread may wait this long for the GIL. The default,
# 5 ms, would let a busy front end idle the device.
GIL_SWITCH_SECONDS = 0.0005


class Ports:
    """Binds both ports before the model loads, so that a port in use is found at once."""

    def __init__(self, options: Options) -> None:
        self.http = HttpPort(options)
        self.grpc = GrpcPort(options)

    @classmethod
    async def take(cls, options: Options) -> "Ports":
        """Binds the ports in a coroutine, as a gRPC server belongs to the loop that made it."""
        return cls(options)

    @contextlib.asynccontextmanager
    async def serving(self, service: Service) -> AsyncIterator[None]:
        """Answers on both ports while the context is open. On exit, open requests get errors."""
        sys.setswitchinterval(GIL_SWITCH_SECONDS)
        await self.http.open(service, CLOSE_GRACE_SECONDS)
        await self.grpc.open(service)
        reporting = asyncio.create_task(_log_throughput(service))
        try:
            yield
        finally:
            reporting.cancel()
            await asyncio.to_thread(service.llm.shutdown)
            await asyncio.gather(self.http.close(), self.grpc.close(CLOSE_GRACE_SECONDS))


async def serve(ports: Ports, service: Service) -> bool:
    """Serves until SIGTERM or Ctrl-C, and then drains. Returns False if the engine has failed."""
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    freeze_heap()
    release_freed_memory()
    bound_freed_memory()
    tidying = asyncio.create_task(_tidy_at_rest(service))
    async with ports.serving(service):
        print(f"Ready: HTTP at {ports.http.url} and gRPC at {ports.grpc.address}", flush=True)
        failed = asyncio.wrap_future(service.llm.thread.stopped)
        signalled = asyncio.create_task(signals.get())
        ends: list[asyncio.Future] = [signalled, failed]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        await ports.grpc.fail_health()
        await signalled  # a failed server stays, so that its callers and its monitors learn why
        logs.log.info("Draining %d requests.", service.in_flight)
        ends = [asyncio.create_task(service.drain()), asyncio.create_task(signals.get())]
        timeout = service.options.shutdown_timeout
        await asyncio.wait(ends, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        tidying.cancel()
        signal.alarm(EXIT_SECONDS)
        return not failed.done()


def freeze_heap() -> None:
    """Has the garbage collector skip all that loading has made.

    A full collection stops every thread, and gRPC's streams cause one every few hundred steps.
    """
    gc.collect()
    gc.freeze()


async def _log_throughput(service: Service) -> None:
    throughput = logs.Throughput()
    while not service.options.disable_log_stats:
        start = time.monotonic()
        await asyncio.sleep(STATS_SECONDS)
        if line := throughput.line(service.llm.get_metrics(), time.monotonic() - start):
            logs.log.info("%s", line)


async def _tidy_at_rest(service: Service) -> None:
    """Frees the memory that finished requests left, which an idle process would keep for ever."""
    calls, tidied = service.calls, 0
    while True:
        finished = calls.finished
        await asyncio.sleep(REST_SECONDS)
        is_quiet = calls.finished == finished and not calls.held_bytes
        if is_quiet and finished != tidied and not _is_preparing(service):
            tidied = finished
            gc.collect()
            await asyncio.to_thread(release_freed_memory)


def _is_preparing(service: Service) -> bool:
    """Says whether any preparation runs or waits. One whose caller has gone may still run."""
    metrics = service.llm.get_metrics()
    return any(it.value for it in metrics if isinstance(it, Gauge) and "preparations" in it.name)
