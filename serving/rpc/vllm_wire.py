"""Converts the messages of `VllmEngine.Generate` to and from the Python API's values."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from smg_grpc_proto import vllm_engine_pb2 as pb

from dsv4_jax import CompletionOutput, RequestOutput, SamplingParams, StructuredOutputsParams
from dsv4_jax.client.wire import given_fields, pack_json, unpack_json
from dsv4_jax.outputs import Logprobs, best_of, extend
from dsv4_jax.text.workers import check_cancelled
from serving import limits

REQUEST_FIELDS = {"request_id", "tokenized", "text", "sampling_params", "stream"}
REQUEST_FIELDS.add("kv_transfer_params_json")
CONSTRAINTS = "json_schema", "regex", "grammar", "choice", "json_object"


def read_prompt(request: Any) -> dict[str, Any]:
    """Returns a request's prompt as `LLM.generate` takes it, and refuses unsupported fields."""
    present = {field.name for field, _ in request.ListFields()}
    if not request.data_parallel_rank:
        present.discard("data_parallel_rank")  # the server is one rank to a router
    _refuse(present - REQUEST_FIELDS)
    if request.HasField("text"):
        return {"prompt": request.text}
    return {"prompt_token_ids": request.tokenized.input_ids}  # copied once its length is checked


def read_params(request: Any) -> SamplingParams:
    """Reads a request's options. Zero means unset, except where the proto says `optional`."""
    limits.check_lists(message := request.sampling_params)
    fields: dict[str, Any] = {"max_tokens": None, "skip_special_tokens": False}
    fields |= given_fields(message)
    fields |= {name: _as_written(it) for name, it in fields.items() if isinstance(it, float)}
    if biases := fields.get("logit_bias"):
        fields["logit_bias"] = {token: _as_written(bias) for token, bias in biases.items()}
    fields.pop("spaces_between_special_tokens", None)  # byte-level tokens have no gaps to fill
    after_reasoning = not fields.pop("grammar_from_first_token", False)
    kind = message.WhichOneof("constraint")
    if kind in CONSTRAINTS and (value := fields.pop(kind)) is not False:
        structure: Any = {"after_reasoning": after_reasoning}
        structure[kind.removesuffix("_schema")] = list(value.choices) if kind == "choice" else value
        fields["structured_outputs"] = StructuredOutputsParams(**structure)
    _refuse(fields.keys() - SamplingParams.__annotations__.keys())
    if text := request.kv_transfer_params_json:
        fields["extra_args"] = {"kv_transfer_params": unpack_json("kv_transfer_params_json", text)}
    return SamplingParams(**fields, detokenize="stop" in fields)  # no text is sent


class Writer:
    """Writes a request's messages. Each is a list of parts, which are its bytes when joined."""

    def __init__(self, params: SamplingParams, streams: bool) -> None:
        self._params, self._streams = params, streams
        self._so_far: RequestOutput | None = None
        self._begun: set[int] = set()
        # The prompt's log-probabilities, serialised once, as part of either kind of message.
        self._in_chunk = self._in_complete = b""

    def write(self, _: int, output: RequestOutput) -> list[list[bytes]]:
        self._so_far = so_far = extend(self._so_far, output)
        if output.prompt_logprobs is not None:  # only the first has them
            scores = {"input_logprobs": _input_logprobs(output, self._params)}
            self._in_chunk = pb.GenerateResponse(chunk=scores).SerializeToString()
            self._in_complete = pb.GenerateResponse(complete=scores).SerializeToString()
        messages = []
        for delta in output.outputs:
            if self._streams and delta.token_ids:
                shared = b"" if delta.index in self._begun else self._in_chunk
                self._begun.add(delta.index)
                chunk = {"token_ids": delta.token_ids} | _shared_fields(so_far, delta, self._params)
                messages.append([shared, pb.GenerateResponse(chunk=chunk).SerializeToString()])
            if delta.finished():
                whole = next(choice for choice in so_far.outputs if choice.index == delta.index)
                messages.append([self._in_complete, _complete(so_far, whole, self._params)])
        return messages


def _complete(output: RequestOutput, choice: CompletionOutput, params: SamplingParams) -> bytes:
    check_cancelled()
    stop = choice.stop_reason
    ending = pb.GenerateComplete(
        output_ids=choice.token_ids,
        finish_reason=choice.finish_reason,
        matched_token_id=stop if isinstance(stop, int) else None,
        matched_stop_str=stop if isinstance(stop, str) else None,
        kv_transfer_params_json=pack_json(output.kv_transfer_params),
        **_shared_fields(output, choice, params),
    )
    return pb.GenerateResponse(complete=ending).SerializeToString()


def _refuse(unsupported: Iterable[str]) -> None:
    if names := sorted(unsupported):
        raise ValueError(f"{', '.join(names)}: This field is not supported.")


def _as_written(value: float) -> float:
    """Returns the shortest decimal of a float32, so that 0.7 on the wire is 0.7 in Python."""
    return float(str(np.float32(value)))


def _shared_fields(
    output: RequestOutput, choice: CompletionOutput, params: SamplingParams
) -> dict[str, Any]:
    fields = {
        "index": choice.index,
        "prompt_tokens": len(output.prompt_token_ids),
        "completion_tokens": len(choice.token_ids),
        "cached_tokens": output.num_cached_tokens,
    }
    if choice.logprobs:
        scored = zip(choice.token_ids, choice.logprobs, strict=True)
        fields["output_logprobs"] = pb.OutputLogProbs(
            token_ids=choice.token_ids,
            token_logprobs=[position[token].logprob for token, position in scored],
            top_logprobs=_tops(choice.logprobs, params.logprobs),
        )
    return fields


def _input_logprobs(output: RequestOutput, params: SamplingParams) -> Any:
    assert output.prompt_logprobs is not None
    tokens = output.prompt_token_ids[: len(output.prompt_logprobs)]  # fewer after an abort
    scored = zip(tokens, output.prompt_logprobs, strict=True)
    values = [pb.InputTokenLogProb(value=at[token].logprob if at else None) for token, at in scored]
    tops = _tops(output.prompt_logprobs, params.prompt_logprobs)
    return pb.InputLogProbs(token_ids=tokens, token_logprobs=values, top_logprobs=tops)


def _tops(positions: Sequence[Logprobs | None], count: int | None) -> list[Any]:
    ranked = [best_of(position or {}, count) for position in positions] if count else []
    return [
        pb.TopLogProbs(token_ids=[token for token, _ in top], values=[it.logprob for _, it in top])
        for top in ranked
    ]
