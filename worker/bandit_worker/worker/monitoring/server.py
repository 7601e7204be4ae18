"""The status page, `/metrics`, `/healthz` and `/readyz`, served from their own threads."""

import gzip
import logging
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from importlib.resources import files
from socketserver import ThreadingMixIn
from threading import Thread
from urllib.parse import parse_qsl
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from bandit_worker.config.root import MetricsConfig
from bandit_worker.core.errors import BanditError
from bandit_worker.worker.health import Health
from bandit_worker.worker.monitoring.metrics import WorkerCollector
from bandit_worker.worker.monitoring.overview import Overview

logger = logging.getLogger(__name__)

_PAGE = {
    "/": ("index.html", "text/html"),
    "/status.css": ("status.css", "text/css"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
    **{
        f"/{name}.js": (f"{name}.js", "text/javascript")
        for name in ("status", "experiment", "charts", "text")
    },
}
_HEADERS = {
    "Allow": "GET, HEAD",
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
}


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


def monitoring_app(health: Health, overview: Callable[[str], Overview]) -> WSGIApplication:
    registry = CollectorRegistry()
    registry.register(WorkerCollector(health))
    ProcessCollector(registry=registry)
    probes = {"/healthz": health.why_not_live, "/readyz": health.why_not_ready}
    folder = files(__package__) / "page"
    page = {path: ((folder / name).read_bytes(), kind) for path, (name, kind) in _PAGE.items()}

    def answer(environ: WSGIEnvironment) -> tuple[HTTPStatus, bytes, str]:
        path = environ["PATH_INFO"]
        if environ["REQUEST_METHOD"] not in ("GET", "HEAD"):
            return HTTPStatus.METHOD_NOT_ALLOWED, b"This port is read-only.\n", "text/plain"
        if path == "/metrics":
            return HTTPStatus.OK, generate_latest(registry), "text/plain; version=0.0.4"
        if path == "/status.json":
            find = dict(parse_qsl(environ.get("QUERY_STRING", ""))).get("find", "")
            return HTTPStatus.OK, overview(find).model_dump_json().encode(), "application/json"
        if path in page:
            return HTTPStatus.OK, *page[path]
        if path not in probes:
            return HTTPStatus.NOT_FOUND, b"See /, /metrics, /healthz and /readyz.\n", "text/plain"
        if problem := probes[path]():
            return HTTPStatus.SERVICE_UNAVAILABLE, f"{problem}\n".encode(), "text/plain"
        return HTTPStatus.OK, b"ok\n", "text/plain"

    def app(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        status, body, kind = answer(environ)
        headers = _HEADERS | {"Content-Type": f"{kind}; charset=utf-8"}
        if "gzip" in environ.get("HTTP_ACCEPT_ENCODING", ""):
            body, headers["Content-Encoding"] = gzip.compress(body, compresslevel=1), "gzip"
        headers["Content-Length"] = str(len(body))
        start_response(f"{status.value} {status.phrase}", list(headers.items()))
        return [] if environ["REQUEST_METHOD"] == "HEAD" else [body]

    return app


def page_address(host: str, port: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"


@contextmanager
def serve_monitoring(
    config: MetricsConfig, health: Health, overview: Callable[[str], Overview]
) -> Iterator[None]:
    try:
        server = _Server(config.host, config.port)
    except OSError as error:
        raise BanditError(
            f"Cannot serve metrics on {config.host}:{config.port}: {error.strerror}. "
            "Choose another port in [metrics], or with BANDIT_METRICS__PORT."
        ) from None
    with server:
        server.set_app(monitoring_app(health, overview))
        Thread(target=server.serve_forever, name="monitoring", daemon=True).start()
        address = page_address(config.host, server.server_port)
        logger.info("The status page is at %s and metrics are at %smetrics", address, address)
        try:
            yield
        finally:
            server.shutdown()
