"""Implements `vllm.grpc.engine.VllmEngine`, which the `smg` router speaks."""

import asyncio
import hashlib
import io
import time
import zipfile
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from smg_grpc_proto import vllm_engine_pb2 as pb
from smg_grpc_proto.generated import common_pb2

from dsv4_jax import EngineError
from dsv4_jax.cache.pages import PAGE_TOKENS
from dsv4_jax.engine.metrics import Gauge
from dsv4_jax.families.registry import FAMILIES
from dsv4_jax.text.tokenizer_files import FILE_NAME, SETTINGS_FILE, TEMPLATE_FILE
from serving import calls, limits
from serving.errors import ApiError
from serving.rpc import vllm_wire
from serving.rpc.guard import Context
from serving.service import Batch, Service

ARCHIVE_CHUNK = 1 << 20


class VllmEngine:
    def __init__(self, service: Service) -> None:
        self._service, capacity = service, service.capacity
        self._slots = capacity.replicas * capacity.slots
        self._pool_tokens = capacity.replicas * capacity.entry_pages * PAGE_TOKENS

    async def Generate(self, request: Any, context: Context) -> None:
        self._service.check_room()
        batch = await self._service.prepare(self._prepare, request)
        writer, streams = vllm_wire.Writer(batch.params, request.stream), request.stream
        async with self._service.generating(batch, request.request_id, streams=streams) as job:
            async for messages in self._service.replies.each(job, writer.write):
                for parts in messages:
                    await context.write(b"".join(parts))

    async def Abort(self, request: Any, _: Context) -> Any:
        ids = request.request_ids
        limits.check_at_most("The number of request_ids", len(ids), limits.ABORTED_IDS)
        await self._service.llm.abort(ids, caller=calls.current.get().caller)
        return pb.AbortResponse()

    async def HealthCheck(self, request: Any, _: Context) -> Any:
        try:
            self._service.check_health()
        except (EngineError, ApiError) as error:
            return pb.HealthCheckResponse(healthy=False, message=str(error))
        return pb.HealthCheckResponse(healthy=True, message="Ready")

    async def GetModelInfo(self, request: Any, _: Context) -> Any:
        service, config = self._service, self._service.config
        return pb.GetModelInfoResponse(
            model_path=service.settings.model,
            served_model_name=service.name,
            tokenizer_path=str(service.tokenizer.path.parent) if service.tokenizer else None,
            model_type=config.family,
            architectures=[FAMILIES[config.family].architecture],
            is_generation=True,
            max_context_length=service.llm.max_model_len,
            max_req_input_len=service.llm.max_model_len - 1,
            vocab_size=config.vocab_size,
            bos_token_id=config.bos_token_id,
            eos_token_ids=config.eos_token_ids,
        )

    async def GetServerInfo(self, request: Any, _: Context) -> Any:
        return pb.GetServerInfoResponse(
            server_type="vllm-grpc",
            active_requests=self._service.in_flight,
            uptime_seconds=time.time() - self._service.started,
            data_parallel_size=1,  # it spreads requests over its own devices
            block_size=PAGE_TOKENS,
            max_num_seqs=self._slots,
            kv_role=self._service.settings.kv_role,
            constrained_decoding_start="after_reasoning",
        )

    async def GetLoads(self, request: Any, _: Context) -> Any:
        metrics = self._service.llm.get_metrics()
        gauges = {metric.name: metric.value for metric in metrics if isinstance(metric, Gauge)}
        running = int(gauges["vllm:num_requests_running"])
        waiting = int(gauges["vllm:num_requests_waiting"])
        used, tokens = gauges["vllm:kv_cache_usage_perc"], self._pool_tokens
        load = pb.SchedulerLoad(
            num_running_reqs=running,
            num_waiting_reqs=waiting,
            num_total_reqs=running + waiting,
            max_running_requests=self._slots,
            token_usage=used,
            num_used_tokens=round(used * tokens),
            max_total_num_tokens=tokens,
        )
        return pb.GetLoadsResponse(
            timestamp=datetime.now(UTC).isoformat(),
            version=self._service.version,
            dp_rank_count=1,
            loads=[load],
        )

    async def GetTokenizer(self, request: Any, context: Context) -> None:
        archive = await self._service.prepare(lambda: self._tokenizer_archive)
        for start in range(0, len(archive), ARCHIVE_CHUNK):
            end = start + ARCHIVE_CHUNK
            digest = hashlib.sha256(archive).hexdigest() if end >= len(archive) else None
            chunk = common_pb2.GetTokenizerChunk(data=archive[start:end], sha256=digest)
            await context.write(chunk)

    async def FlushCache(self, request: Any, _: Context) -> Any:
        self._service.check_admin()
        busy = common_pb2.FlushCacheResponse(success=False, message="Requests are in flight.")
        if self._service.in_flight and not request.timeout_s > 0:
            return busy
        try:
            async with asyncio.timeout(request.timeout_s if request.timeout_s > 0 else None):
                await self._service.llm.reset_prefix_cache()
        except TimeoutError:
            return busy
        return common_pb2.FlushCacheResponse(success=True)

    def _prepare(self, request: Any) -> Batch:
        limits.check_label("request_id", request.request_id)
        prompt = vllm_wire.read_prompt(request)
        return self._service.batch([prompt], vllm_wire.read_params(request))

    @cached_property
    def _tokenizer_archive(self) -> bytes:
        """Zips the tokenizer's files with config.json, which tells a router the chat format."""
        path, buffer = self._service.llm.get_tokenizer().path, io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(FILE_NAME, path.read_bytes())
            for name in ("config.json", "generation_config.json", SETTINGS_FILE, TEMPLATE_FILE):
                if (sibling := path.with_name(name)).exists():
                    archive.writestr(name, sibling.read_bytes())
        return buffer.getvalue()
