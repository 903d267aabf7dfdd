"""Serves both gRPC services on one port, with the standard health checks and reflection."""

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from smg_grpc_proto import vllm_engine_pb2

from dsv4_jax.client import dsv4_pb2
from serving import limits
from serving.options import Options, address
from serving.rpc.guard import Guard
from serving.rpc.inference import Inference
from serving.rpc.vllm_engine import VllmEngine
from serving.service import Service

SERVICES = {
    vllm_engine_pb2.DESCRIPTOR.services_by_name["VllmEngine"]: VllmEngine,
    dsv4_pb2.DESCRIPTOR.services_by_name["Inference"]: Inference,
}
SETTINGS = [
    ("grpc.max_receive_message_length", limits.BODY_BYTES),
    ("grpc.so_reuseport", 0),  # otherwise a second server would silently share the port
    # Routers ping all through a long call that has nothing to say yet.
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_permit_without_calls", 1),
]


class GrpcPort:
    """Binds the gRPC port when it is made, and answers on it once it is opened."""

    def __init__(self, options: Options) -> None:
        self._guard = Guard()
        self._server = grpc.aio.server(interceptors=[self._guard], options=SETTINGS)
        self._health = health.aio.HealthServicer()
        wanted = address(options.host, options.grpc_port)
        try:
            if options.ssl_keyfile and options.ssl_certfile:
                pair = options.ssl_keyfile.read_bytes(), options.ssl_certfile.read_bytes()
                port = self._server.add_secure_port(wanted, grpc.ssl_server_credentials([pair]))
            else:
                port = self._server.add_insecure_port(wanted)
        except RuntimeError as error:
            raise ValueError(f"--grpc-port: {wanted} is in use, or not allowed.") from error
        self.address = address(options.host, port)

    async def open(self, service: Service) -> None:
        server, self._guard.service = self._server, service
        for descriptor, servicer in SERVICES.items():
            self._guard.add(descriptor, servicer(service))
            await self._health.set(descriptor.full_name, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        names = [*(each.full_name for each in SERVICES), health.SERVICE_NAME]
        reflection.enable_server_reflection([*names, reflection.SERVICE_NAME], server)
        await server.start()

    async def fail_health(self) -> None:
        """Makes the standard health checks report NOT_SERVING from now on."""
        await self._health.enter_graceful_shutdown()

    async def close(self, grace: float) -> None:
        await self._server.stop(grace)
