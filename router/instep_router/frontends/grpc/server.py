"""Binds the gRPC port, with explicit transport limits."""

import socket

import grpc
from grpc_health.v1 import health, health_pb2_grpc  # type: ignore[import-untyped]
from grpc_reflection.v1alpha import reflection  # type: ignore[import-untyped]

from instep_core.errors import ConfigError
from instep_proto.v1 import (
    cluster_pb2_grpc,
    contexts_pb2_grpc,
    embedding_pb2_grpc,
    inference_pb2_grpc,
    infill_pb2_grpc,
)
from instep_router.access.tls import TlsIdentity
from instep_router.catalog import Catalog
from instep_router.config import RouterConfig
from instep_router.contexts.service import Contexts
from instep_router.frontends.grpc.contexts import ContextService
from instep_router.frontends.grpc.embedding import EmbeddingService
from instep_router.frontends.grpc.health import HealthService
from instep_router.frontends.grpc.infill import InfillService
from instep_router.frontends.grpc.interceptor import RequestInterceptor
from instep_router.frontends.grpc.services import ClusterService, InferenceService
from instep_router.infill.service import Infills
from instep_router.observability.access_log import AccessLog

_SERVICES = tuple(
    f"instep.v1.{name}Service"
    for name in ("Inference", "Cluster", "Context", "Infill", "Embedding")
)
_STOP_GRACE_SECONDS = 1.0
_MAX_PENDING_CALLS = 16384


class GrpcFrontend:
    def __init__(
        self,
        catalog: Catalog,
        contexts: Contexts,
        infills: Infills,
        access_log: AccessLog,
        tls: TlsIdentity | None,
    ) -> None:
        self._contexts = ContextService(contexts)
        self._infill = InfillService(catalog, infills)
        self._catalog = catalog
        self._config = catalog.config
        self._interceptor = RequestInterceptor(catalog.config, access_log, catalog.release)
        self._tls = tls
        self._server: grpc.aio.Server | None = None

    async def start(self) -> int:
        """Returns the bound port."""
        host, port = self._config.host, self._config.grpc_port
        server = grpc.aio.server(interceptors=[self._interceptor], options=_options(self._config))
        inference_pb2_grpc.add_InferenceServiceServicer_to_server(
            InferenceService(self._catalog), server
        )
        cluster_pb2_grpc.add_ClusterServiceServicer_to_server(ClusterService(self._catalog), server)
        contexts_pb2_grpc.add_ContextServiceServicer_to_server(self._contexts, server)
        infill_pb2_grpc.add_InfillServiceServicer_to_server(self._infill, server)
        embedding_pb2_grpc.add_EmbeddingServiceServicer_to_server(
            EmbeddingService(self._catalog), server
        )
        health_pb2_grpc.add_HealthServicer_to_server(
            HealthService(self._catalog, _SERVICES), server
        )
        reflection.enable_server_reflection(
            (*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME), server
        )
        try:
            address = _free_address(host, port)
            if self._tls:
                credentials = grpc.ssl_server_credentials([(self._tls.key, self._tls.chain)])
                bound = server.add_secure_port(address, credentials)
            else:
                bound = server.add_insecure_port(address)
        except (OSError, OverflowError, RuntimeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise ConfigError(
                f"Cannot listen for gRPC on {host} port {port}: {reason}. "
                "Choose another with --grpc-port or --host."
            ) from None
        await server.start()
        self._server = server
        return bound

    async def stop(self) -> None:
        server, self._server = self._server, None
        if server is not None:
            await server.stop(_STOP_GRACE_SECONDS)


def _options(config: RouterConfig) -> list[tuple[str, int]]:
    return [
        # By default a second server would share a busy port and take half of its calls.
        ("grpc.so_reuseport", 0),
        ("grpc.max_receive_message_length", config.max_body_bytes),
        ("grpc.max_send_message_length", -1),
        # A busy router takes one new call in each turn of its loop. By default gRPC cancels,
        # with no word of why, those that have waited for 30 seconds.
        ("grpc.server_max_unrequested_time_in_server", 600),
        # It would also cancel some once 1,000 wait, and all past 3,000. Admission says why.
        ("grpc.server.max_pending_requests", _MAX_PENDING_CALLS),
        ("grpc.server.max_pending_requests_hard_limit", _MAX_PENDING_CALLS),
        # By default a client that pings during a long unary call is disconnected. Half of the
        # stated second leaves room for pings that arrive bunched.
        ("grpc.http2.min_ping_interval_without_data_ms", 500),
        ("grpc.keepalive_permit_without_calls", 1),
        # Our own pings find clients that vanished, so that their work is cancelled.
        ("grpc.keepalive_time_ms", 60_000),
        ("grpc.keepalive_timeout_ms", 20_000),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def _free_address(host: str, port: int) -> str:
    """Tries the address first, because gRPC reports a failure to bind only in its own log."""
    family, _, _, _, address = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0]
    with socket.socket(family) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind((address[0], port))
    return f"[{address[0]}]:{port}" if family == socket.AF_INET6 else f"{address[0]}:{port}"
