"""Reads and validates request bodies. Null means unset, and `fields` handles unknown fields."""

import asyncio
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from aiohttp import web
from pydantic import BaseModel, Field, StrictInt, ValidationError, field_validator, model_validator

from dsv4_jax import SamplingParams, StructuredOutputsParams
from dsv4_jax.config.text_files import decode_text
from dsv4_jax.engine.errors import ContextOverflow
from dsv4_jax.engine.limits import kept_length
from dsv4_jax.sampling.params import RAW
from dsv4_jax.text import bounded_json
from dsv4_jax.text.chat import Thinking
from serving import limits
from serving.errors import ApiError, overflow
from serving.rest import fields
from serving.service import Batch, Service

T = TypeVar("T")
Model = TypeVar("Model", bound=BaseModel)
Json = dict[str, Any]
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
Strings = Annotated[list[str], Field(fail_fast=True)]
Objects = Annotated[list[Json], Field(fail_fast=True)]


async def prepared(
    service: Service, request: web.Request, prepare: Callable[[Service, bytes], T]
) -> T:
    """Reads the body, and runs all of a request's preparation off the event loop."""
    if (request.content_length or 0) > limits.BODY_BYTES:
        raise web.HTTPRequestEntityTooLarge(limits.BODY_BYTES, request.content_length or 0)
    service.calls.receive(0)
    chunks, size = [], 0
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            async for chunk in request.content.iter_any():
                if (size := size + len(chunk)) > limits.BODY_BYTES:
                    raise web.HTTPRequestEntityTooLarge(limits.BODY_BYTES, size)
                service.calls.receive(len(chunk))
                chunks.append(chunk)
    except TimeoutError:
        message = f"The body took more than {limits.BODY_SECONDS} s to arrive."
        raise ApiError(HTTPStatus.REQUEST_TIMEOUT, message) from None
    return await service.prepare(lambda: prepare(service, b"".join(chunks)))


class Fields(BaseModel):
    """Validates a body, or an object inside one, dropping nulls and screening unknown fields.

    Scalars are coerced as vLLM coerces them, so `100.0` and `"100"` are integers.
    """

    generates: ClassVar[bool] = False  # if so, unknown fields that would change a reply are refused

    @model_validator(mode="before")
    @classmethod
    def _known(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        limits.check_at_most("The number of fields", len(raw), limits.KEYS)
        known, present = cls.model_fields, {k: v for k, v in raw.items() if v is not None}
        for name, value in present.items():
            if name not in known:
                if cls.generates:
                    fields.check_supported(name, value)
                fields.screen(name, known)
        return present

    def given(self, *names: str) -> Json:
        """Returns those of the named fields that the request set, with their values."""
        return {name: getattr(self, name) for name in names if name in self.model_fields_set}


class Body(Fields):
    """Holds a whole request body, which may name a model."""

    most_values: ClassVar[int] = bounded_json.VALUES

    model: str | None = None

    @classmethod
    def parse(cls, service: Service, data: bytes) -> Self:
        """Parses and validates a body within the limits, and checks the model's name."""
        budget = bounded_json.Budget(cls.most_values)
        raw = bounded_json.parse("The body", decode_text(data, "The body"), budget)
        if not isinstance(raw, dict):
            raise ValueError("The body must be a JSON object.")
        limits.check_at_most("The number of fields", len(raw), limits.KEYS)
        limits.check_lists(raw)
        body = validated(cls, raw)
        service.choose_model(body.model)
        return body


def validated(model: type[Model], raw: Json) -> Model:
    try:
        return model.model_validate(raw)
    except ValidationError as error:
        raise _refusal(error) from error


def _refusal(error: ValidationError) -> ApiError:
    """Returns the refusal for the first invalid field. Each member of a union gives a cause."""
    faults = error.errors(include_url=False, include_input=False)
    field = str(faults[0]["loc"][0])
    causes = [
        f"{'.'.join(map(str, fault['loc']))}: "
        + ("This field is not supported" if fault["type"] == "extra_forbidden" else fault["msg"])
        for fault in faults
        if fault["loc"][0] == field
    ]
    return ApiError(HTTPStatus.BAD_REQUEST, "; ".join(causes) + ".", field)


class Structure(BaseModel, extra="forbid"):
    """Holds `structured_outputs`. vLLM's other keys would change the output, so are refused."""

    schema_: str | Json | None = Field(None, alias="json")
    regex: str | None = None
    choice: Strings | None = None
    grammar: str | None = None
    json_object: bool | None = None
    after_reasoning: bool = True
    may_start_reasoning: bool = False

    @model_validator(mode="before")
    @classmethod
    def _without_unset(cls, raw: Any) -> Any:
        """Drops the null and false keys that come with a dump of vLLM's own class."""
        if not isinstance(raw, dict):
            return raw
        unset = {key for key, value in raw.items() if value is None or value is False}
        return {key: it for key, it in raw.items() if key not in unset or key == "after_reasoning"}


class Sampling(Body):
    """Holds the options of every protocol. `SamplingParams` has their defaults and ranges."""

    generates = True

    stream: bool = False
    cache_salt: str | None = None
    logit_bias: dict[int, float] | None = None
    structured_outputs: Structure | None = None

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    allowed_token_ids: TokenIds | None = None
    min_tokens: int | None = None
    stop_token_ids: TokenIds | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    bad_words: Strings | None = None
    truncate_prompt_tokens: int | None = None
    priority: int | None = None
    routed_experts_prompt_start: int | None = None

    @field_validator("logit_bias", mode="plain")
    @classmethod
    def _biases(cls, raw: Any) -> dict[int, float]:
        """Validates `logit_bias`, stopping at the first fault where pydantic would list all."""
        if not isinstance(raw, dict) or not set(map(type, raw.values())) <= {int, float, str}:
            raise ValueError("it must map token ids to numbers")
        return {int(token): float(it) if type(it) is str else it for token, it in raw.items()}

    def params(self, service: Service, **overrides: Any) -> SamplingParams:
        """Returns the request's `SamplingParams`, over the model's defaults.

        `overrides` are the options that the protocol names in its own way. None leaves one to its
        default.
        """
        shared = self.given(*Sampling.model_fields.keys() & SamplingParams.__annotations__.keys())
        shared |= {name: value for name, value in overrides.items() if value is not None}
        if self.structured_outputs:
            structure = self.structured_outputs.model_dump(by_alias=True)
            shared["structured_outputs"] = StructuredOutputsParams(**structure)
        unlimited: Json = {"max_tokens": None}
        return SamplingParams(**unlimited | service.default_sampling | shared)


class StreamOptions(Fields):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Choices(Sampling):
    """Holds the fields that Completions and Chat Completions share."""

    n: int = 1
    stop: str | Strings | None = None
    stream_options: StreamOptions = StreamOptions()
    response_format: Json | None = None
    prompt_logprobs: int | None = None
    logprobs_mode: str = RAW
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    kv_transfer_params: Json | None = None

    def params(self, service: Service, **overrides: Any) -> SamplingParams:
        shared = self.given("n", "stop", "prompt_logprobs", "logprobs_mode")
        shared["extra_args"] = self.given("kv_transfer_params") or None
        return super().params(service, **shared | overrides)


class Switch(Fields):
    """Holds the field `thinking`, as DeepSeek and Anthropic have it. Its other keys are hints."""

    type: Literal["enabled", "adaptive", "disabled"] = "enabled"

    @property
    def on(self) -> bool:
        return self.type != "disabled"


def thinking(on: bool | None, effort: str | int | None, chat_template_kwargs: Json) -> Thinking:
    """Fills what a protocol's own fields leave open from `chat_template_kwargs`."""
    options = Thinking.from_options(chat_template_kwargs)
    return Thinking(options.on if on is None else on, effort or options.effort, options.variables)


def function_tool(tool: Mapping[str, Any]) -> Json:
    """Writes another protocol's tool as one of Chat Completions, without its hints."""
    names = "name", "description", "parameters"
    function = {name: tool[name] for name in names if tool.get(name) is not None}
    strict = {"strict": True} if tool.get("strict") is True else {}
    return {"type": "function", "function": function | strict}


def check_context(name: str, output: int | None, batch: Batch, service: Service) -> None:
    """Refuses an explicit `output` length that the context would cut, as OpenAI's protocols do."""
    longest = max(len(prompt["prompt_token_ids"]) for prompt in batch.prompts)
    length, limit = kept_length(longest, batch.params, service.capacity), service.llm.max_model_len
    if output and length + output > limit:
        raise overflow(ContextOverflow(length, output, limit), name)
