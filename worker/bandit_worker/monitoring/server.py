"""`/metrics`, `/healthz` and `/readyz`, served from their own thread."""

import logging
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from socketserver import ThreadingMixIn
from threading import Thread
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app

from bandit_worker.config.root import MetricsConfig
from bandit_worker.errors import BanditError
from bandit_worker.monitoring.metrics import WorkerCollector
from bandit_worker.runtime.vitals import Vitals

logger = logging.getLogger(__name__)


class _QuietHandler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, *_arguments: object) -> None:
        pass


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _QuietHandler)

    def handle_error(self, *_arguments: object) -> None:
        logger.debug("A monitoring request failed.", exc_info=True)


def monitoring_app(vitals: Vitals) -> WSGIApplication:
    registry = CollectorRegistry()
    registry.register(WorkerCollector(vitals))
    ProcessCollector(registry=registry)
    metrics: WSGIApplication = make_wsgi_app(registry)
    probes = {"/healthz": vitals.why_not_live, "/readyz": vitals.why_not_ready}

    def app(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        path = environ["PATH_INFO"]
        if path == "/metrics":
            return metrics(environ, start_response)
        if path in probes:
            problem = probes[path]()
            status, text = ("503 Service Unavailable", problem) if problem else ("200 OK", "ok")
        else:
            status, text = "200 OK" if path == "/" else "404 Not Found", "See /metrics, /healthz and /readyz."
        start_response(
            status, [("Content-Type", "text/plain; charset=utf-8"), ("X-Content-Type-Options", "nosniff")]
        )
        return [f"{text}\n".encode()]

    return app


@contextmanager
def serve_monitoring(config: MetricsConfig, vitals: Vitals) -> Iterator[None]:
    try:
        server = _Server(config.host, config.port)
    except OSError as error:
        raise BanditError(
            f"Cannot serve metrics on {config.host}:{config.port}: {error.strerror}. "
            "Choose another port in [metrics], or with BANDIT_METRICS__PORT."
        ) from None
    with server:
        server.set_app(monitoring_app(vitals))
        Thread(target=server.serve_forever, name="monitoring", daemon=True).start()
        logger.info("Metrics are at http://%s:%d/metrics", config.host, server.server_port)
        try:
            yield
        finally:
            server.shutdown()
