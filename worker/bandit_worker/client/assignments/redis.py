"""Assignments in Redis 6.2 or later, for many machines."""

import os
from functools import partial
from typing import Any

from redis import ConnectionPool, Redis, RedisError, ResponseError
from redis.backoff import NoBackoff
from redis.retry import Retry

from bandit_worker.client.assignments.store import TIMEOUT_S, StoreError
from bandit_worker.config.assignments import AssignmentsConfig
from bandit_worker.config.secrets import read_secret
from bandit_worker.core.errors import ConfigError

_PREFIX = "bandit:"
_MOST_CONNECTIONS = 10_000  # one for each thread that is waiting for an answer


class RedisStore:
    def __init__(self, config: AssignmentsConfig, lifetime_s: int) -> None:
        self._lifetime_s, self._clients = lifetime_s, dict[int, Redis]()
        self._new_pool = partial(
            ConnectionPool.from_url,
            config.url.get_secret_value(),
            password=read_secret("assignments.password", None, config.password_file),
            socket_timeout=TIMEOUT_S,
            socket_connect_timeout=TIMEOUT_S,
            retry=Retry(NoBackoff(), 0),
            max_connections=_MOST_CONNECTIONS,
            protocol=2,
        )
        try:
            pool = self._new_pool()
            pool.make_connection()  # which does not connect
        except (TypeError, ValueError, AttributeError, RedisError):
            raise ConfigError(
                "assignments.url has an option after its `?` that redis-py does not take. Those of TLS, "
                "such as ssl_ca_certs, need rediss://."
            ) from None
        self._secrets = [each for name, each in pool.connection_kwargs.items() if "password" in name and each]

    def get(self, key: str) -> bytes | None:
        value: bytes | None = self._ask("GETEX", _PREFIX + key, "EX", self._lifetime_s)
        return value

    def setdefault(self, key: str, value: str) -> str | bytes:
        is_added = self._ask("SET", _PREFIX + key, value, "NX", "EX", self._lifetime_s)
        return value if is_added else self.get(key) or value

    def __setitem__(self, key: str, value: str) -> None:
        self._ask("SET", _PREFIX + key, value, "EX", self._lifetime_s)

    def close(self) -> None:
        if client := self._clients.get(os.getpid()):
            client.connection_pool.disconnect(inuse_connections=False)

    def _ask(self, *command: str | int) -> Any:
        # A child makes its own, since another thread may have held the pool's lock at the fork.
        if (client := self._clients.get(process := os.getpid())) is None:
            client = self._clients.setdefault(process, Redis(connection_pool=self._new_pool()))
        try:
            return client.execute_command(*command)  # type: ignore[no-untyped-call]
        except (RedisError, OSError) as error:
            cause = str(error).partition(", with args")[0]  # a server echoes a command that it does not know
            for secret in self._secrets:
                cause = cause.replace(secret, "***")
            if isinstance(error, ResponseError):
                cause = f"{cause.rstrip('.')}. It must be one primary of version 6.2 or later, not a cluster"
            raise StoreError(f"Redis: {cause}") from None
