"""Implements `dsv4.v1.Inference`, whose methods are described in dsv4_jax/client/dsv4.proto."""

import itertools
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any

from dsv4_jax import RequestOutput, SamplingParams
from dsv4_jax.client import dsv4_pb2 as pb
from dsv4_jax.client import wire
from dsv4_jax.client.tensors import TensorReceiver
from dsv4_jax.runtime.fit.room import available_host_bytes
from dsv4_jax.text import bounded_json
from dsv4_jax.text.chat import Thinking
from dsv4_jax.text.chat.messages import read_conversation
from dsv4_jax.text.workers import check_cancelled
from serving import limits
from serving.chat import Reply
from serving.rpc.guard import Context
from serving.service import Batch, Scoring, Service

IDS_A_PIECE = 1 << 16


class Inference:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._receivers: set[TensorReceiver] = set()  # of open streams, which share host memory

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        self._service.check_room()
        self._service.choose_model(request.model)
        batch = await self._service.prepare(self._prepare, request)
        await self._generate(batch, request.stream, context)

    async def Chat(self, request: pb.ChatRequest, context: Context) -> None:
        self._service.check_room()
        self._service.choose_model(request.model)
        batch, replies = await self._service.prepare(self._prepare_chat, request)
        await self._generate(batch, request.stream, context, replies)

    async def Score(self, request: pb.ScoreRequest, _: Context) -> bytes:
        self._service.check_room()
        self._service.choose_model(request.model)
        scores = await self._service.score(await self._service.prepare(_scoring, request))
        parts = (pb.ScoreResponse(scores=[wire.pack_score(score)]) for score in scores)
        return await self._service.replies.build(_joined, parts)  # which also packs them

    async def Tokenize(self, request: pb.TokenizeRequest, _: Context) -> bytes:
        def tokenize() -> bytes:
            tokens = self._service.llm.get_tokenizer().encode(request.text)
            runs = (tokens[at : at + IDS_A_PIECE] for at in range(0, len(tokens), IDS_A_PIECE))
            return _joined(pb.TokenizeResponse(token_ids=run) for run in runs)

        return await self._service.prepare(tokenize)

    async def Detokenize(self, request: pb.DetokenizeRequest, _: Context) -> pb.DetokenizeResponse:
        service, skips = self._service, request.skip_special_tokens
        return await service.prepare(
            lambda: pb.DetokenizeResponse(text=service.detokenize(request.token_ids, skips))
        )

    async def UpdateWeights(
        self, request: pb.UpdateWeightsRequest, _: Context
    ) -> pb.UpdateWeightsResponse:
        self._service.check_admin()
        await self._service.update_weights(request.checkpoint, **wire.given_fields(request.options))
        return pb.UpdateWeightsResponse()

    async def UpdateTensors(
        self, requests: AsyncIterator[pb.UpdateTensorsRequest], _: Context
    ) -> pb.UpdateWeightsResponse:
        self._service.check_admin()
        room = available_host_bytes() // 2  # staging makes a packed copy
        self._receivers.add(receiver := TensorReceiver())
        try:
            async for request in requests:
                if request.HasField("commit"):
                    options = wire.given_fields(request.commit)
                    await self._service.update_weights(receiver.finish(), **options)
                    return pb.UpdateWeightsResponse()
                if request.HasField("header"):
                    taken = sum(other.used for other in self._receivers - {receiver})
                    receiver.begin(request.header, max(room - taken, 0))
                else:
                    receiver.extend(request.data)
        finally:
            self._receivers.remove(receiver)
        raise ValueError("The stream has ended without a commit, so no weight has changed.")

    async def LoadLoraAdapter(self, request: pb.LoadLoraAdapterRequest, _: Context) -> pb.Strings:
        self._service.check_admin()
        await self._service.load_adapter(request.lora_name, request.lora_path, request.load_inplace)
        return pb.Strings(values=self._service.adapters.by_name)

    async def UnloadLoraAdapter(
        self, request: pb.UnloadLoraAdapterRequest, _: Context
    ) -> pb.Strings:
        self._service.check_admin()
        self._service.adapters.remove(request.lora_name)
        return pb.Strings(values=self._service.adapters.by_name)

    async def Pause(self, request: pb.PauseRequest, context: Context) -> pb.EngineState:
        self._service.check_admin()
        await self._service.llm.pause_generation(**wire.given_fields(request))
        return await self.GetState(pb.GetStateRequest(), context)

    async def Resume(self, request: pb.ResumeRequest, context: Context) -> pb.EngineState:
        self._service.check_admin()
        await self._service.llm.resume_generation()
        return await self.GetState(pb.GetStateRequest(), context)

    async def GetState(self, request: pb.GetStateRequest, _: Context) -> pb.EngineState:
        self._service.check_admin()
        llm = self._service.llm
        version = await llm.get_weight_version()
        return pb.EngineState(is_paused=await llm.is_paused(), weight_version=version)

    async def ResetPrefixCache(
        self, request: pb.ResetPrefixCacheRequest, _: Context
    ) -> pb.ResetPrefixCacheResponse:
        self._service.check_admin()
        await self._service.llm.reset_prefix_cache()
        return pb.ResetPrefixCacheResponse()

    async def _generate(
        self, batch: Batch, streams: bool, context: Context, replies: Sequence[Reply] = ()
    ) -> None:
        """Writes a batch's outputs to `context`. A chat has `replies`, which parse its choices."""
        is_first = True

        def write(_: int, output: RequestOutput) -> bytes:
            nonlocal is_first
            prompt = wire.pack_opening(output) if is_first else ()
            is_first = False
            packed = wire.pack_output(output)
            if replies:
                for choice, packed_choice in zip(output.outputs, packed.choices, strict=True):
                    reply = replies[choice.index]
                    calls_before = reply.calls
                    deltas = reply.push(choice)
                    packed_choice.message.CopyFrom(wire.pack_deltas(deltas, calls_before))
            return _joined(itertools.chain(prompt, [packed]))

        async with self._service.generating(batch, streams=streams) as job:
            async for message in self._service.replies.each(job, write, echoes=True):
                await context.write(message)

    def _params(self, message: pb.SamplingParams) -> SamplingParams:
        limits.check_lists(message)
        return wire.unpack_params(message, self._service.default_sampling)

    def _prepare(self, request: pb.GenerateRequest) -> Batch:
        params = self._params(request.sampling_params)
        return self._service.batch([wire.unpack_prompt(request.prompt)], params)

    def _prepare_chat(self, request: pb.ChatRequest) -> tuple[Batch, list[Reply]]:
        limits.check_lists(request)
        params = self._params(request.sampling_params)
        if not params.detokenize:
            raise ValueError("A chat's reply is parsed from its text, so detokenize must be true.")
        fields = wire.given_fields(request)
        budget = bounded_json.Budget()
        tools = [wire.unpack_tool(tool, budget) for tool in request.tools]
        written = request.template_variables or "{}"
        variables = bounded_json.parse("template_variables", written, budget)
        if not isinstance(variables, dict):
            raise ValueError("template_variables must be a JSON object.")
        limits.check_lists({"chat_template_kwargs": variables})
        effort = fields.get("reasoning_effort")
        effort = int(effort) if effort and effort.isdecimal() else effort
        named = request.tool_name and {"function": {"name": request.tool_name}}
        conversation = read_conversation(
            [wire.unpack_message(message) for message in request.messages],
            tools,
            named or fields.get("tool_choice"),
            add_generation_prompt=fields.get("add_generation_prompt", True),
            thinking=Thinking(fields.get("thinking"), effort, variables),
        )
        prompt, batch = self._service.chat_batch(conversation, params, fields.get("cache_salt"))
        return batch, [Reply(prompt) for _ in range(params.n)]


def _scoring(request: pb.ScoreRequest) -> Scoring:
    limits.check_batch(max(map(len, (request.contexts, request.continuations, request.replay))))
    levels = {number: level for level, number in wire.TRACE_LEVELS.items()}
    if request.trace not in levels:
        raise ValueError(f"trace is {request.trace}, which is no TraceLevel.")
    contexts = [wire.unpack_prompt(each) for each in request.contexts]
    continuations = [wire.unpack_prompt(each) for each in request.continuations]
    replay = [wire.unpack_trace(each) for each in request.replay] or None
    return Scoring(contexts, continuations, request.top_logprobs, levels[request.trace], replay)


def _joined(parts: Iterable[Any]) -> bytes:
    """Serialises a message a part at a time. On the wire, messages in a row are read as one."""
    pieces = []
    for part in parts:
        check_cancelled()
        pieces.append(part.SerializeToString())
    return b"".join(pieces)
