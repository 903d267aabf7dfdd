"""Turns failures into what callers are told. The gRPC codes follow from the HTTP statuses."""

from http import HTTPStatus

from absl import logging

from dsv4_jax import CompletionOutput, EngineError
from dsv4_jax.engine.errors import ContextOverflow

LONGEST_MESSAGE = 1000  # a message may quote the request, and gRPC carries it in a header


class ApiError(Exception):
    """Carries the HTTP status and message of a failed call, and the field at fault if any."""

    def __init__(
        self, status: HTTPStatus, message: str, field: str | None = None, code: str | None = None
    ) -> None:
        if len(message) > LONGEST_MESSAGE:
            message = f"{message[: LONGEST_MESSAGE // 2]} ... {message[-LONGEST_MESSAGE // 2 :]}"
        super().__init__(message)
        self.status, self.message, self.field = status, message, field
        self.code = code or status.name.lower()


def overflow(error: ContextOverflow, field: str | None = None, note: str = "") -> ApiError:
    """Returns the error for a context overflow, worded as both Anthropic and OpenAI word it.

    Agents compact their history only on those words. `field` is what set the output's length.
    """
    prompt, limit = error.prompt_tokens, error.limit
    needed = prompt if prompt > limit else prompt + error.output_tokens
    advice = f" Shorten the prompt, or lower {field}." if field else ""
    message = (
        f"prompt is too long: {needed} tokens > {limit} maximum. "
        f"This model's maximum context length is {limit} tokens. {note or error}{advice}"
    )
    return ApiError(HTTPStatus.BAD_REQUEST, message, field, "context_length_exceeded")


def explain(error: Exception) -> ApiError:
    """Returns the `ApiError` for any error. An unexpected one is logged, and its text withheld."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ContextOverflow):
        return overflow(error)
    if isinstance(error, ValueError):
        return ApiError(HTTPStatus.BAD_REQUEST, str(error))
    if isinstance(error, EngineError | MemoryError):
        return ApiError(HTTPStatus.SERVICE_UNAVAILABLE, str(error))
    if isinstance(error, FloatingPointError):
        return ApiError(HTTPStatus.INTERNAL_SERVER_ERROR, str(error))
    logging.error("A request failed.", exc_info=error)
    return ApiError(HTTPStatus.INTERNAL_SERVER_ERROR, "The server failed. Its log has the cause.")


def raise_if_failed(choice: CompletionOutput) -> None:
    """Raises for a choice that failed, for protocols that have no finish reason for a failure."""
    if choice.constraint_error:
        cause = f"The reply cannot keep to its constraints: {choice.constraint_error}"
        raise ApiError(HTTPStatus.BAD_REQUEST, cause)
    if choice.finish_reason == "error":
        raise ApiError(HTTPStatus.INTERNAL_SERVER_ERROR, "The model gave NaN or infinity.")
