"""`dsv4.v1.Inference`. Its methods are described in dsv4_jax/client/dsv4.proto."""

import asyncio
from collections.abc import Callable

from pydantic_core import from_json

from dsv4_jax import CompletionOutput, SamplingParams
from dsv4_jax.client import dsv4_pb2 as pb
from dsv4_jax.client import wire
from dsv4_jax.engine.job import Job
from dsv4_jax.text.chat import Thinking
from dsv4_jax.text.chat.messages import read_conversation
from dsv4_jax.text.formats import ChatPrompt
from serving import limits
from serving.chat import Reply
from serving.rpc.guard import Context, rpc
from serving.service import Service


class Inference:
    def __init__(self, service: Service) -> None:
        self._service = service

    @rpc
    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        prompts = [wire.unpack_prompt(request.prompt)]
        params = wire.unpack_params(request.sampling_params, self._service.default_sampling)
        async with self._service.generating(prompts, params, streams=request.stream) as job:
            await _send(job, context)

    @rpc
    async def Chat(self, request: pb.ChatRequest, context: Context) -> None:
        self._service.check_room()
        prompt, params = await asyncio.to_thread(self._prepare_chat, request)
        prompts = [prompt.as_prompt(request.cache_salt if request.HasField("cache_salt") else None)]
        async with self._service.generating(prompts, params, streams=request.stream) as job:
            replies, calls = [Reply(prompt) for _ in range(params.n)], [0] * params.n

            def parse(choice: CompletionOutput) -> pb.Message:
                deltas = replies[choice.index].push(choice)
                piece = wire.pack_deltas(deltas, calls[choice.index])
                calls[choice.index] += sum(delta.kind == "call" for delta in deltas)
                return piece

            await _send(job, context, parse)

    @rpc
    async def Score(self, request: pb.ScoreRequest, _: Context) -> pb.ScoreResponse:
        limits.check_batch(max(len(request.contexts), len(request.continuations)))
        levels = {number: level for level, number in wire.TRACE_LEVELS.items()}
        if request.trace not in levels:
            raise ValueError(f"trace is {request.trace}, which is no TraceLevel.")
        scores = await self._service.score(
            [wire.unpack_prompt(each) for each in request.contexts],
            [wire.unpack_prompt(each) for each in request.continuations],
            request.top_logprobs,
            levels[request.trace],
            [wire.unpack_trace(each) for each in request.replay] or None,
        )
        return await asyncio.to_thread(pb.ScoreResponse, scores=map(wire.pack_score, scores))

    @rpc
    async def Tokenize(self, request: pb.TokenizeRequest, _: Context) -> pb.TokenizeResponse:
        return pb.TokenizeResponse(token_ids=await self._service.tokenize(request.text))

    @rpc
    async def Detokenize(self, request: pb.DetokenizeRequest, _: Context) -> pb.DetokenizeResponse:
        text = await self._service.detokenize(request.token_ids, request.skip_special_tokens)
        return pb.DetokenizeResponse(text=text)

    @rpc
    async def UpdateWeights(
        self, request: pb.UpdateWeightsRequest, _: Context
    ) -> pb.UpdateWeightsResponse:
        self._service.check_admin()
        if not request.checkpoint:
            raise ValueError("checkpoint is empty.")
        try:
            await self._service.llm.update_weights(request.checkpoint)
        except OSError as error:
            raise ValueError(f"checkpoint cannot be read: {error}") from error
        return pb.UpdateWeightsResponse()

    @rpc
    async def ResetPrefixCache(
        self, request: pb.ResetPrefixCacheRequest, _: Context
    ) -> pb.ResetPrefixCacheResponse:
        self._service.check_admin()
        await self._service.llm.reset_prefix_cache()
        return pb.ResetPrefixCacheResponse()

    def _prepare_chat(self, request: pb.ChatRequest) -> tuple[ChatPrompt, SamplingParams]:
        params = wire.unpack_params(request.sampling_params, self._service.default_sampling)
        if not params.detokenize:
            raise ValueError("A chat's reply is parsed from its text, so detokenize must be true.")
        given = wire.given_fields(request)
        tools = [wire.unpack_tool(tool) for tool in request.tools]
        limits.check_nesting("tools", tools)
        try:
            variables = from_json(request.template_variables or "{}")
        except ValueError as error:
            raise ValueError(f"template_variables is not JSON: {error}") from error
        if not isinstance(variables, dict):
            raise ValueError("template_variables must be a JSON object.")
        effort = given.get("reasoning_effort")
        effort = int(effort) if effort and effort.isdecimal() else effort
        conversation = read_conversation(
            [wire.unpack_message(message) for message in request.messages],
            tools,
            {"function": {"name": request.tool_name}}
            if request.tool_name
            else given.get("tool_choice"),
            add_generation_prompt=given.get("add_generation_prompt", True),
            thinking=Thinking(given.get("thinking"), effort, variables),
        )
        return self._service.prepare_chat(conversation, params)


async def _send(
    job: Job,
    context: Context,
    parse: Callable[[CompletionOutput], pb.Message] | None = None,
) -> None:
    opening = True
    async for _, news in job:
        if opening:  # it may hold the log-probabilities of a long prompt
            output = await asyncio.to_thread(wire.pack_output, news, opening=True)
        else:
            output = wire.pack_output(news, opening=False)
        if parse:
            for choice, packed in zip(news.outputs, output.choices, strict=True):
                packed.message.CopyFrom(parse(choice))
        await context.write(output)
        opening = False
