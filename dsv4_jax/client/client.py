"""Implements a client of `dsv4 serve` that takes and returns what `LLM` does."""

import itertools
import json
import os
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass

from dsv4_jax import outputs
from dsv4_jax.client import dsv4_pb2 as pb
from dsv4_jax.client import wire
from dsv4_jax.client.tensors import pack_tensors
from dsv4_jax.outputs import ChatOutput, ReplayArg, RequestOutput, Score, Trace, TraceLevel
from dsv4_jax.sampling.params import SamplingParams
from dsv4_jax.text.chat import Message, Thinking, Tool
from dsv4_jax.text.chat.messages import read_tool_choice, read_tools
from dsv4_jax.text.prompts import PromptType, as_batch

Messages = Sequence[Message]

CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1)]


def inference_stub(channel: grpc.Channel | grpc.aio.Channel) -> SimpleNamespace:
    """Returns an object that has each method of `dsv4.v1.Inference`, called over `channel`."""
    stub, service = SimpleNamespace(), pb.DESCRIPTOR.services_by_name["Inference"]
    for method in service.methods:
        bind: Any = channel.unary_stream if method.server_streaming else channel.unary_unary
        bind = channel.stream_unary if method.client_streaming else bind
        write = GetMessageClass(method.input_type).SerializeToString
        read = GetMessageClass(method.output_type).FromString
        setattr(stub, method.name, bind(f"/{service.full_name}/{method.name}", write, read))
    return stub


class Client(AbstractContextManager["Client"]):
    """Calls `dsv4 serve` over gRPC. Threads may share one client.

    Bad input raises ValueError, and other failures `grpc.RpcError`.
    """

    def __init__(
        self,
        target: str = "127.0.0.1:50051",
        *,
        api_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,  # for TLS
        timeout: float | None = None,  # of each call, in seconds
    ) -> None:
        if credentials is None:
            self._channel = grpc.insecure_channel(target, CHANNEL_OPTIONS)
        else:
            self._channel = grpc.secure_channel(target, credentials, CHANNEL_OPTIONS)
        self._stub = inference_stub(self._channel)
        metadata = [("authorization", f"Bearer {api_key}")] if api_key else None
        self._options = {"metadata": metadata, "timeout": timeout}

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        *,
        model: str | None = None,
    ) -> RequestOutput:
        """Continues a prompt. Here and in the other calls, `model` names a LoRA adapter."""
        (output,) = self._generate(prompt, sampling_params, model, stream=False)
        return output

    def stream(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        *,
        model: str | None = None,
    ) -> Generator[RequestOutput, None, None]:
        """Yields the output so far, whenever it grows. Closing the iterator aborts the request."""
        return self._generate(prompt, sampling_params, model, stream=True)

    def chat(
        self, messages: Messages, sampling_params: SamplingParams | None = None, **options: Any
    ) -> ChatOutput:
        """Returns the model's reply. `options` are those of `LLM.chat`, from `tools` on."""
        (output,) = self._chat(messages, sampling_params, stream=False, **options)
        return output

    def stream_chat(
        self, messages: Messages, sampling_params: SamplingParams | None = None, **options: Any
    ) -> Generator[ChatOutput, None, None]:
        """Yields the reply to a conversation so far, whenever it grows."""
        return self._chat(messages, sampling_params, stream=True, **options)

    def score(
        self,
        contexts: PromptType | Iterable[PromptType],
        continuations: PromptType | Iterable[PromptType],
        *,
        top_logprobs: int = 0,
        trace: TraceLevel = False,
        replay: ReplayArg = None,
        model: str | None = None,
    ) -> list[Score]:
        """Scores each continuation after its context, as `LLM.score` does."""
        outputs.check_trace_level(trace)
        batch = as_batch(continuations)
        forced = outputs.replays_for(replay, len(batch)) if replay else []
        request = pb.ScoreRequest(
            contexts=map(wire.pack_prompt, as_batch(contexts)),
            continuations=map(wire.pack_prompt, batch),
            top_logprobs=top_logprobs,
            trace=wire.TRACE_LEVELS[trace],
            replay=[wire.pack_trace(replace(each or Trace(), hidden_states={})) for each in forced],
            model=model,
        )
        return [wire.unpack_score(each) for each in self._call(self._stub.Score, request).scores]

    def tokenize(self, text: str) -> list[int]:
        return list(self._call(self._stub.Tokenize, pb.TokenizeRequest(text=text)).token_ids)

    def detokenize(self, token_ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        request = pb.DetokenizeRequest(token_ids=token_ids, skip_special_tokens=skip_special_tokens)
        return self._call(self._stub.Detokenize, request).text

    def update_weights(
        self, weights: Any, weight_version: str | None = None, *, mode: str = "wait"
    ) -> None:
        """Updates the server's weights, as `AsyncLLM.update_weights` does.

        A folder on the server or a hub id is only named. Tensors and parameters are streamed.
        """
        options = pb.UpdateOptions(weight_version=weight_version, mode=mode)
        if isinstance(weights, str | os.PathLike):
            request = pb.UpdateWeightsRequest(checkpoint=os.fspath(weights), options=options)
            self._call(self._stub.UpdateWeights, request)
            return
        from dsv4_jax.checkpoint.update import to_numpy  # imports JAX

        parts = pack_tensors(to_numpy(weights)), [pb.UpdateTensorsRequest(commit=options)]
        self._call(self._stub.UpdateTensors, itertools.chain(*parts))

    def load_lora_adapter(
        self, name: str, path: str | os.PathLike[str], *, load_inplace: bool = False
    ) -> list[str]:
        """Loads one of PEFT's folders on the server, and returns the names of all its adapters."""
        fields: Any = {"lora_name": name, "lora_path": os.fspath(path)}
        request = pb.LoadLoraAdapterRequest(**fields, load_inplace=load_inplace)
        return list(self._call(self._stub.LoadLoraAdapter, request).values)

    def unload_lora_adapter(self, name: str) -> list[str]:
        request = pb.UnloadLoraAdapterRequest(lora_name=name)
        return list(self._call(self._stub.UnloadLoraAdapter, request).values)

    def pause_generation(self, mode: str = "abort") -> None:
        self._call(self._stub.Pause, pb.PauseRequest(mode=mode))

    def resume_generation(self) -> None:
        self._call(self._stub.Resume, pb.ResumeRequest())

    def is_paused(self) -> bool:
        return self._call(self._stub.GetState, pb.GetStateRequest()).is_paused

    def get_weight_version(self) -> str:
        return self._call(self._stub.GetState, pb.GetStateRequest()).weight_version

    def reset_prefix_cache(self) -> None:
        self._call(self._stub.ResetPrefixCache, pb.ResetPrefixCacheRequest())

    def _generate(
        self, prompt: PromptType, params: SamplingParams | None, model: str | None, *, stream: bool
    ) -> Generator[RequestOutput, None, None]:
        request = pb.GenerateRequest(
            prompt=wire.pack_prompt(prompt),
            sampling_params=wire.pack_params(params),
            stream=stream,
            model=model,
        )
        so_far = None
        with closing(self._outputs(self._stub.Generate, request)) as received:
            for output in received:
                delta = wire.unpack_output(output, request.prompt.text or None)
                so_far = outputs.extend(so_far, delta)
                yield outputs.snapshot(so_far)

    def _chat(
        self,
        messages: Messages,
        params: SamplingParams | None,
        *,
        stream: bool,
        tools: Sequence[Tool] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
        model: str | None = None,
    ) -> Generator[ChatOutput, None, None]:
        thinking = Thinking.from_options(chat_template_kwargs or {})
        choice = read_tool_choice(tool_choice)
        if choice.names is not None and (choice.mode, len(choice.names)) != ("required", 1):
            raise ValueError("Over gRPC, tool_choice can name one tool, but no allowed_tools.")
        request = pb.ChatRequest(
            messages=wire.pack_messages(messages),
            tools=map(wire.pack_tool, read_tools(tools)),
            tool_choice=choice.mode,
            tool_name=min(choice.names) if choice.names else None,
            add_generation_prompt=add_generation_prompt,
            thinking=thinking.on,
            reasoning_effort=None if thinking.effort is None else str(thinking.effort),
            template_variables=json.dumps(thinking.variables) if thinking.variables else None,
            cache_salt=cache_salt,
            model=model,
            sampling_params=wire.pack_params(params),
            stream=stream,
        )
        if continue_final_message and request.messages:
            request.messages[-1].prefix = True
        so_far = None
        replies: dict[int, pb.Message] = defaultdict(lambda: pb.Message(role="assistant"))
        with closing(self._outputs(self._stub.Chat, request)) as received:
            for output in received:
                so_far = outputs.extend(so_far, wire.unpack_output(output, None))
                for choice in output.choices:
                    wire.extend_message(replies[choice.index], choice.message)
                unpacked = [wire.unpack_message(replies[each.index]) for each in so_far.outputs]
                yield ChatOutput(**vars(outputs.snapshot(so_far)), messages=unpacked)

    def _call(self, method: Any, request: Any) -> Any:
        with _bad_input_as_value_error():
            return method(request, **self._options)

    def _outputs(self, method: Any, request: Any) -> Generator[pb.Output, None, None]:
        call = method(request, **self._options)
        try:
            with _bad_input_as_value_error():
                yield from call
        finally:
            call.cancel()


@contextmanager
def _bad_input_as_value_error() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        if error.code() is grpc.StatusCode.INVALID_ARGUMENT:
            raise ValueError(error.details()) from error
        raise
