"""Gives every gRPC call its id, API key check, parsing, log line and failure status."""

from http import HTTPStatus
from typing import Any, TypeAlias

import grpc
from google.protobuf import descriptor_pool

from serving import limits
from serving.calls import ID_HEADER
from serving.errors import ApiError, explain
from serving.rpc import parsing
from serving.service import Service

Context: TypeAlias = grpc.aio.ServicerContext

CODES = {
    HTTPStatus.BAD_REQUEST: grpc.StatusCode.INVALID_ARGUMENT,
    HTTPStatus.UNAUTHORIZED: grpc.StatusCode.UNAUTHENTICATED,
    HTTPStatus.FORBIDDEN: grpc.StatusCode.PERMISSION_DENIED,
    HTTPStatus.TOO_MANY_REQUESTS: grpc.StatusCode.RESOURCE_EXHAUSTED,
    HTTPStatus.INTERNAL_SERVER_ERROR: grpc.StatusCode.INTERNAL,
    HTTPStatus.NOT_IMPLEMENTED: grpc.StatusCode.UNIMPLEMENTED,
    HTTPStatus.SERVICE_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
}
SERVICES = "vllm.grpc.engine.VllmEngine", "dsv4.v1.Inference"
STANDARD_HEALTH = "grpc.health.v1.Health"
VLLM_HEALTH = "/vllm.grpc.engine.VllmEngine/HealthCheck"


class Guard(grpc.aio.ServerInterceptor):
    """Wraps the methods of `SERVICES`. Each may send a message, or the bytes of one.

    A streaming method writes to its context: a generator would not hear of a cancellation.
    """

    service: Service  # set before the port opens

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        path, headers = handler_call_details.method, dict(handler_call_details.invocation_metadata)
        name = path.removeprefix("/").partition("/")[0]
        handler = await continuation(handler_call_details)
        if name == STANDARD_HEALTH:
            return handler
        if handler and name not in SERVICES and self._has_key(headers):  # reflection
            return handler

        async def answer(_: Any, context: Context) -> Any:
            return await self._answer(handler, path, headers, context)

        # As a stream, the request is read only when we ask, which is after its key is checked.
        is_unary = handler and not handler.response_streaming
        kind = grpc.stream_unary_rpc_method_handler
        kind = kind if is_unary else grpc.stream_stream_rpc_method_handler
        return kind(answer, response_serializer=_serialized)

    def _has_key(self, headers: dict[str, Any]) -> bool:
        try:
            self.service.options.check_key(headers)
        except ApiError:
            return False
        return True

    async def _answer(
        self, handler: Any, path: str, headers: dict[str, Any], context: Context
    ) -> Any:
        calls = self.service.calls
        with calls.open("gRPC", path, headers.get(ID_HEADER)) as call:
            context.set_trailing_metadata([(ID_HEADER, call.id)])
            try:
                if path != VLLM_HEALTH:
                    calls.identify(call, headers)
                if not handler:
                    raise ApiError(
                        HTTPStatus.NOT_IMPLEMENTED, "dsv4 serve does not have this call."
                    )
                method = handler.unary_unary or handler.unary_stream
                response = await method(await self._read(path, context), context)
            except grpc.aio.InternalError:  # a write to a client that has gone
                return None
            except Exception as error:
                refusal = explain(error)
                code = CODES[refusal.status]
                call.status, call.cause = code.name, refusal.message
                del refusal  # whose traceback holds this frame, and the request
            else:
                call.status = grpc.StatusCode.OK.name
                return response
        return await context.abort(code, call.cause)

    async def _read(self, path: str, context: Context) -> Any:
        data: Any = await context.read()
        if data is grpc.aio.EOF:  # type: ignore[attr-defined]
            raise ValueError(f"No request came, or it was over {limits.BODY_BYTES} bytes.")
        if data:  # an empty one, such as a health check's, is never turned away
            self.service.calls.receive(len(data))
        method = descriptor_pool.Default().FindMethodByName(path[1:].replace("/", "."))
        if len(data) <= limits.SMALL_BODY_BYTES:
            return parsing.parse(method.input_type, data)
        return await self.service.prepare(parsing.parse, method.input_type, data)


def _serialized(message: Any) -> bytes:
    return message if isinstance(message, bytes) else message.SerializeToString()
