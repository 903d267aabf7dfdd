"""Routes each gRPC call, and gives it its id, key check, parsing, log line and failure status."""

from collections.abc import AsyncIterator, Callable
from http import HTTPStatus
from typing import Any, TypeAlias

import grpc

from serving import limits
from serving.calls import ID_HEADER
from serving.errors import ApiError, explain
from serving.rpc import parsing
from serving.service import Service

Context: TypeAlias = grpc.aio.ServicerContext

CODES = {
    HTTPStatus.BAD_REQUEST: grpc.StatusCode.INVALID_ARGUMENT,
    HTTPStatus.UNAUTHORIZED: grpc.StatusCode.UNAUTHENTICATED,
    HTTPStatus.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    HTTPStatus.FORBIDDEN: grpc.StatusCode.PERMISSION_DENIED,
    HTTPStatus.TOO_MANY_REQUESTS: grpc.StatusCode.RESOURCE_EXHAUSTED,
    HTTPStatus.INTERNAL_SERVER_ERROR: grpc.StatusCode.INTERNAL,
    HTTPStatus.NOT_IMPLEMENTED: grpc.StatusCode.UNIMPLEMENTED,
    HTTPStatus.SERVICE_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
}
STANDARD_HEALTH = "/grpc.health.v1.Health/"
VLLM_HEALTH = "/vllm.grpc.engine.VllmEngine/HealthCheck"
NO_SUCH_CALL = "dsv4 serve does not have this call."


class Guard(grpc.aio.ServerInterceptor):
    """Answers the calls of the services that are added to it, and refuses unknown calls.

    A method may send a message, or the bytes of one. A streaming method writes to its context: a
    generator would not hear of a cancellation.
    """

    service: Service  # set before the port opens

    def __init__(self) -> None:
        self._methods: dict[str, tuple[Any, Callable[..., Any]]] = {}  # with descriptors, by path

    def add(self, descriptor: Any, servicer: object) -> None:
        """Routes to `servicer` those methods of the service `descriptor` that it implements."""
        for method in descriptor.methods:
            if function := getattr(servicer, method.name, None):
                self._methods[f"/{descriptor.full_name}/{method.name}"] = method, function

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        path, headers = handler_call_details.method, dict(handler_call_details.invocation_metadata)
        standard = await continuation(handler_call_details)  # health or reflection
        if path.startswith(STANDARD_HEALTH) or (standard and self._has_key(headers)):
            return standard

        async def answer(_: Any, context: Context) -> Any:
            return await self._answer(path, headers, context)

        # As a stream, the request is read only when we ask, which is after its key is checked.
        if path in self._methods and not self._methods[path][0].server_streaming:
            return grpc.stream_unary_rpc_method_handler(answer, response_serializer=_serialized)
        return grpc.stream_stream_rpc_method_handler(answer, response_serializer=_serialized)

    def _has_key(self, headers: dict[str, Any]) -> bool:
        try:
            self.service.options.check_key(headers)
        except ApiError:
            return False
        return True

    async def _answer(self, path: str, headers: dict[str, Any], context: Context) -> Any:
        calls = self.service.calls
        with calls.open("gRPC", path, headers.get(ID_HEADER)) as call:
            context.set_trailing_metadata([(ID_HEADER, call.id)])
            try:
                if path != VLLM_HEALTH:
                    calls.identify(call, headers)
                if path not in self._methods:
                    raise ApiError(HTTPStatus.NOT_IMPLEMENTED, NO_SUCH_CALL)
                method, function = self._methods[path]
                if method.client_streaming:
                    response = await function(self._read_each(method.input_type, context), context)
                else:
                    response = await function(await self._read(method.input_type, context), context)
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

    async def _read(self, message_type: Any, context: Context) -> Any:
        data: Any = await context.read()
        if data is grpc.aio.EOF:  # type: ignore[attr-defined]
            raise ValueError(f"No request came, or it was over {limits.BODY_BYTES} bytes.")
        if data:  # an empty one, such as a health check's, is never turned away
            self.service.calls.receive(len(data))
        return await self._parse(message_type, data)

    async def _read_each(self, message_type: Any, context: Context) -> AsyncIterator[Any]:
        """Yields a stream's messages. The method must bound what it keeps of them."""
        while isinstance(data := await context.read(), bytes):
            yield await self._parse(message_type, data)

    async def _parse(self, message_type: Any, data: bytes) -> Any:
        if len(data) <= limits.SMALL_BODY_BYTES:
            return parsing.parse(message_type, data)
        return await self.service.prepare(parsing.parse, message_type, data)


def _serialized(message: Any) -> bytes:
    return message if isinstance(message, bytes) else message.SerializeToString()
