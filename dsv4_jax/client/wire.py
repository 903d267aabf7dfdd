"""Converts the Python API's values to `dsv4.v1` messages and back, for client and server alike."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dsv4_jax import CompletionOutput, Logprob, RequestOutput, Score, WeightVersionSpan
from dsv4_jax.client import dsv4_pb2 as pb
from dsv4_jax.outputs import Logprobs, Trace, TraceLevel
from dsv4_jax.sampling.params import SamplingParams, StructuredOutputsParams
from dsv4_jax.text import bounded_json
from dsv4_jax.text.chat import Message
from dsv4_jax.text.chat.arguments import Function, to_json
from dsv4_jax.text.chat.conversation import Delta, tool_call
from dsv4_jax.text.chat.messages import read_messages
from dsv4_jax.text.prompts import PromptType, prompt_parts

POSITIONS_A_PART = 256
REASONING_OPTIONS = "after_reasoning", "may_start_reasoning"
TOP_TYPES = {"top_token_ids": "<i4", "top_logprobs": "<f4"}
TRACE_TYPES = {"experts": "<i4", "picks": "<i4", "hidden_states": "<f4"}
TRACE_LEVELS: dict[TraceLevel, pb.TraceLevel] = {
    False: pb.TRACE_NOTHING,
    "choices": pb.TRACE_CHOICES,
    True: pb.TRACE_ALL,
}


def given_fields(message: Any) -> dict[str, Any]:
    """Returns the fields that are set, with lists and dicts in place of protobuf's containers."""
    fields = {}
    for field, value in message.ListFields():
        plain = dict if isinstance(value, Mapping) else list
        fields[field.name] = plain(value) if field.is_repeated else value
    return fields


def pack_prompt(prompt: PromptType) -> pb.Prompt:
    text, tokens, salt = prompt_parts(prompt)
    if tokens is None:
        return pb.Prompt(text=text, cache_salt=salt)
    return pb.Prompt(token_ids=pb.TokenIds(values=tokens), cache_salt=salt)


def unpack_prompt(prompt: pb.Prompt) -> dict[str, Any]:
    salt = {"cache_salt": prompt.cache_salt if prompt.HasField("cache_salt") else None}
    if prompt.HasField("text"):
        return salt | {"prompt": prompt.text}
    return salt | {"prompt_token_ids": prompt.token_ids.values}  # copied once it is known to fit


def pack_params(params: SamplingParams | None) -> pb.SamplingParams:
    """Packs `params`. None gives the server's defaults, but `SamplingParams`' own `max_tokens`."""
    if params is None:
        return pb.SamplingParams(max_tokens=SamplingParams.max_tokens)
    fields = dataclasses.asdict(params)
    fields["extra_args"] = pack_json(params.extra_args)
    if structure := params.structured_outputs:
        kind, value = structure.constraint
        if kind == "choice":
            value = pb.Strings(values=value)
        elif isinstance(value, dict):
            value = json.dumps(value)
        reasoning = {name: getattr(structure, name) for name in REASONING_OPTIONS}
        fields["structured_outputs"] = {kind: value, **reasoning}
    return pb.SamplingParams(**fields)


def unpack_params(
    params: pb.SamplingParams, defaults: Mapping[str, Any] | None = None
) -> SamplingParams:
    """Unpacks `params`, and takes the fields that are not set from `defaults`."""
    fields: dict[str, Any] = {"max_tokens": None, **(defaults or {})} | given_fields(params)
    fields["extra_args"] = unpack_json("extra_args", params.extra_args)
    if params.HasField("structured_outputs"):
        structure = given_fields(params.structured_outputs)
        if "choice" in structure:
            structure["choice"] = list(structure["choice"].values)
        fields["structured_outputs"] = StructuredOutputsParams(**structure)
    return SamplingParams(**fields)


def pack_json(value: Mapping[str, Any] | None) -> str | None:
    return None if value is None else json.dumps(value)


def unpack_json(name: str, text: str) -> Any:
    """Parses a caller's JSON within the limits. A field that is not set gives None."""
    return bounded_json.parse(name, text, bounded_json.Budget()) if text else None


def pack_messages(messages: Sequence[Message]) -> list[pb.Message]:
    return [
        pb.Message(
            role=message.role,
            content=message.parts[0] if len(message.parts) == 1 else "",
            content_parts=message.parts if len(message.parts) > 1 else (),
            reasoning_content=message.reasoning,
            tool_calls=[
                pb.ToolCall(index=index, id=call_id, name=name, arguments=to_json(arguments))
                for index, (call_id, name, arguments) in enumerate(message.calls)
            ],
            tool_call_id=message.call_id,
            prefix=bool(original.get("prefix")),
        )
        for message, original in zip(read_messages(messages), messages, strict=True)
    ]


def pack_deltas(deltas: Sequence[Delta], calls: int) -> pb.Message:
    """Packs deltas of a reply as one message. `calls` counts the tool calls begun before them."""
    message = pb.Message(role="assistant")
    for kind, text, call_id in deltas:
        calls += kind == "call"
        if kind == "call":
            message.tool_calls.add(index=calls - 1, id=call_id, name=text)
        elif kind == "arguments":
            call = pb.ToolCall(index=calls - 1, arguments=text)
            extend_message(message, pb.Message(tool_calls=[call]))
        elif kind == "reasoning":
            message.reasoning_content += text
        else:
            message.content += text
    return message


def extend_message(message: pb.Message, delta: pb.Message) -> None:
    """Appends a streamed `delta` to `message`, in place."""
    message.content += delta.content
    message.reasoning_content += delta.reasoning_content
    for call in delta.tool_calls:
        if message.tool_calls and message.tool_calls[-1].index == call.index:
            message.tool_calls[-1].arguments += call.arguments
        else:
            message.tool_calls.append(call)


def unpack_message(message: pb.Message) -> dict[str, Any]:
    fields = {"role": message.role, "content": message.content} | given_fields(message)
    fields["content"] = fields.pop("content_parts", message.content)
    if calls := message.tool_calls:
        fields["tool_calls"] = [tool_call(call.id, call.name, call.arguments) for call in calls]
    return fields


def pack_tool(tool: Function) -> pb.Tool:
    definition = tool.definition
    parameters = None if definition.get("parameters") is None else json.dumps(tool.schema)
    strict = None if definition.get("strict") is None else tool.strict
    description = None if definition.get("description") is None else str(definition["description"])
    return pb.Tool(name=tool.name, description=description, parameters=parameters, strict=strict)


def unpack_tool(tool: pb.Tool, budget: bounded_json.Budget) -> dict[str, Any]:
    function = {"name": tool.name} | given_fields(tool)
    if tool.HasField("parameters"):
        name = f"tools: the schema of {tool.name}"
        function["parameters"] = bounded_json.parse(name, tool.parameters, budget)
    return {"type": "function", "function": function}


def pack_output(output: RequestOutput) -> pb.Output:
    """Packs an output's choices. `pack_opening` packs what belongs to the prompt."""
    choices, handoff = map(_pack_choice, output.outputs), pack_json(output.kv_transfer_params)
    return pb.Output(choices=choices, finished=output.finished, kv_transfer_params=handoff)


def pack_opening(output: RequestOutput) -> Iterator[pb.Output]:
    """Yields what only a call's first `Output` has, in parts that are to be merged into it."""
    yield pb.Output(
        request_id=output.request_id,
        num_cached_tokens=output.num_cached_tokens,
        prompt_token_ids=output.prompt_token_ids,
    )
    positions = output.prompt_logprobs or []
    for start in range(0, len(positions), POSITIONS_A_PART):
        part = positions[start : start + POSITIONS_A_PART]
        yield pb.Output(prompt_logprobs=map(_pack_logprobs, part))


def unpack_output(output: pb.Output, prompt: str | None) -> RequestOutput:
    return RequestOutput(
        request_id=output.request_id,
        prompt=prompt,
        prompt_token_ids=list(output.prompt_token_ids),
        prompt_logprobs=[_unpack_logprobs(each) or None for each in output.prompt_logprobs] or None,
        outputs=[_unpack_choice(choice) for choice in output.choices],
        finished=output.finished,
        num_cached_tokens=output.num_cached_tokens,
        kv_transfer_params=json.loads(output.kv_transfer_params or "null"),
    )


def pack_score(score: Score) -> pb.Score:
    arrays = {name: getattr(score, name).tolist() for name in ("token_ids", "logprobs", "ranks")}
    for name, dtype in TOP_TYPES.items():
        if (top := getattr(score, name)) is not None:
            arrays[name] = _pack_tensor(top, dtype)
    trace = pack_trace(score.trace) if score.trace else None
    about: Any = {name: getattr(score, name) for name in ("num_cached_tokens", "weight_version")}
    return pb.Score(trace=trace, **about, **arrays)


def unpack_score(score: pb.Score) -> Score:
    listed = {name: dtype for name, dtype in TOP_TYPES.items() if score.HasField(name)}
    return Score(
        token_ids=np.array(score.token_ids, np.int32),
        logprobs=np.array(score.logprobs, np.float32),
        ranks=np.array(score.ranks, np.int32),
        num_cached_tokens=score.num_cached_tokens,
        trace=unpack_trace(score.trace) if score.HasField("trace") else None,
        weight_version=score.weight_version or None,
        **{name: _unpack_tensor(getattr(score, name), dtype) for name, dtype in listed.items()},
    )


def pack_trace(trace: Trace) -> pb.Trace:
    packed = pb.Trace()
    for kind, dtype in TRACE_TYPES.items():
        for layer, array in getattr(trace, kind).items():
            getattr(packed, kind)[layer].CopyFrom(_pack_tensor(array, dtype))
    return packed


def unpack_trace(packed: pb.Trace) -> Trace:
    trace = Trace()
    for kind, dtype in TRACE_TYPES.items():
        for layer, tensor in sorted(getattr(packed, kind).items()):
            getattr(trace, kind)[layer] = _unpack_tensor(tensor, dtype)
    return trace


def _pack_tensor(array: Any, dtype: str) -> pb.Tensor:
    original = np.asarray(array)
    if not np.array_equal(sent := original.astype(dtype), original, equal_nan=True):
        raise ValueError(f"A trace holds values that are not {sent.dtype}.")
    return pb.Tensor(shape=sent.shape, data=sent.tobytes())


def _unpack_tensor(tensor: pb.Tensor, dtype: str) -> np.ndarray:
    try:
        return np.frombuffer(tensor.data, dtype).reshape(tensor.shape).copy()
    except ValueError as error:
        raise ValueError(f"A tensor's data do not fit its shape: {error}.") from error


def _pack_choice(choice: CompletionOutput) -> pb.Choice:
    stop, experts = choice.stop_reason, choice.routed_experts
    return pb.Choice(
        index=choice.index,
        text=choice.text,
        token_ids=choice.token_ids,
        logprobs=map(_pack_logprobs, choice.logprobs or ()),
        cumulative_logprob=choice.cumulative_logprob,
        finish_reason=choice.finish_reason,
        stop_token_id=stop if isinstance(stop, int) else None,
        stop_string=stop if isinstance(stop, str) else None,
        weight_versions=[vars(span) for span in choice.weight_versions],
        routed_experts=None if experts is None else _pack_tensor(experts, "<u2"),
        picks={layer: _pack_tensor(it, "<i4") for layer, it in (choice.picks or {}).items()},
    )


def _unpack_choice(choice: pb.Choice) -> CompletionOutput:
    scored, stop = choice.HasField("cumulative_logprob"), choice.WhichOneof("stop_reason")
    experts = (
        _unpack_tensor(choice.routed_experts, "<u2") if choice.HasField("routed_experts") else None
    )
    picks = {layer: _unpack_tensor(it, "<i4") for layer, it in sorted(choice.picks.items())}
    return CompletionOutput(
        index=choice.index,
        text=choice.text,
        token_ids=list(choice.token_ids),
        cumulative_logprob=choice.cumulative_logprob if scored else None,
        logprobs=[_unpack_logprobs(each) for each in choice.logprobs] if scored else None,
        finish_reason=choice.finish_reason or None,
        stop_reason=stop and getattr(choice, stop),
        routed_experts=experts,
        picks=picks or None,
        weight_versions=[
            WeightVersionSpan(x.version, x.start, x.end) for x in choice.weight_versions
        ],
    )


def _pack_logprobs(position: Logprobs | None) -> pb.Logprobs:
    entries = (
        pb.Logprob(token_id=token, logprob=it.logprob, rank=it.rank, decoded_token=it.decoded_token)
        for token, it in (position or {}).items()
    )
    return pb.Logprobs(entries=entries)


def _unpack_logprobs(position: pb.Logprobs) -> Logprobs:
    unpacked = {}
    for entry in position.entries:
        decoded = entry.decoded_token if entry.HasField("decoded_token") else None
        unpacked[entry.token_id] = Logprob(entry.logprob, entry.rank, decoded)
    return unpacked
