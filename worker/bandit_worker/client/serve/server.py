"""`serve`: runs the API until told to stop."""

import logging
import math
import socket
import sys
import time
from functools import partial

import uvicorn

from bandit_worker.client.selector import Selector
from bandit_worker.client.serve.api import create_app
from bandit_worker.client.serve.auth import is_loopback
from bandit_worker.client.serve.decisions import Decisions
from bandit_worker.client.serve.monitoring import ProcessReport, report_on
from bandit_worker.client.serve.processes import Siblings, run_processes
from bandit_worker.client.serve.protocol import HttpConnection
from bandit_worker.config import Config
from bandit_worker.config.root import ServeConfig
from bandit_worker.config.secrets import read_secret
from bandit_worker.core.errors import BanditError, ConfigError

logger = logging.getLogger(__name__)

_TICKS_PER_SWEEP = 5  # uvicorn ticks ten times a second


def serve(config: Config) -> None:
    token = read_secret("serve.token", config.serve.token, config.serve.token_file)
    if not token and (config.serve.token_file or not is_loopback(config.serve.host)):
        raise ConfigError(
            f"Serving on {config.serve.host} needs a token. Set BANDIT_SERVE__TOKEN, or serve.token_file "
            "to a file that holds one."
        )
    listeners = _listen(config.serve)
    host, port = config.serve.host, listeners[0].getsockname()[1]
    announce = partial(
        logger.info, "Decisions are at http://%s:%d/decide, and the API's docs at /docs", host, port
    )

    def work(listener: socket.socket, siblings: Siblings | None) -> None:
        for other in set(listeners) - {listener}:
            other.close()
        with listener, Selector.connect(config) as selector:
            if not siblings:
                announce()
            _ApiServer(Decisions(config, selector), token, siblings).run([listener])

    def let_go() -> None:
        for listener in listeners:  # or connections would still queue on that of a process that has stopped
            listener.close()
        announce()

    if len(listeners) == 1:
        work(listeners[0], None)
    else:
        run_processes([partial(work, listener) for listener in listeners], let_go)


def _listen(settings: ServeConfig) -> list[socket.socket]:
    """A socket for each process."""
    host, family = settings.host, socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        # At first without sharing, so that the port of another `serve` is refused.
        listener = socket.create_server((host, settings.port), family=family)
        if settings.processes == 1 or sys.platform != "linux":
            return [listener] * settings.processes
        with listener:
            address = host, listener.getsockname()[1]
        # Linux spreads connections evenly over these. On one socket, a process may accept a whole pool.
        return [
            socket.create_server(address, family=family, reuse_port=True) for _ in range(settings.processes)
        ]
    except OSError as error:
        raise BanditError(
            f"Cannot serve on {host}:{settings.port}: {error.strerror}. Choose another port in [serve]."
        ) from None


class _ApiServer(uvicorn.Server):
    def __init__(self, decisions: Decisions, token: str | None, siblings: Siblings | None) -> None:
        self._siblings, self._report = siblings, partial(report_on, decisions)
        self._idle_timeout_s = decisions.config.serve.idle_timeout.total_seconds()
        settings = uvicorn.Config(
            create_app(decisions, siblings.gather if siblings else self._gather_alone, token),
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            http=HttpConnection,
            ws="none",
            lifespan="off",
            timeout_keep_alive=math.ceil(self._idle_timeout_s),
            timeout_graceful_shutdown=5,
        )
        super().__init__(settings)

    async def _gather_alone(self) -> list[ProcessReport]:
        return [self._report()]

    async def main_loop(self) -> None:
        if self._siblings:
            self._siblings.answer_with(self._report)
        await super().main_loop()

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_SWEEP == 0:
            since_s = time.monotonic() - self._idle_timeout_s
            for connection in list(self.server_state.connections):
                if isinstance(connection, HttpConnection):
                    connection.drop_if_idle_since(since_s)
        return await super().on_tick(counter) or bool(self._siblings and self._siblings.should_stop)
