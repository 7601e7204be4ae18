"""Assignments in a SQLite file, for the processes of one machine."""

import os
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from threading import Lock
from typing import Any

from bandit_worker.client.assignments.store import TIMEOUT_S, StoreError

_SETUP = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS assignments (
    key TEXT PRIMARY KEY, value TEXT NOT NULL, expires_s INTEGER NOT NULL
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS assignments_by_expiry ON assignments (expires_s);
"""
_READ = "SELECT value, expires_s FROM assignments WHERE key = ? AND expires_s > ?"
_WRITE = (
    "INSERT INTO assignments VALUES (?, ?, ?) "
    "ON CONFLICT (key) DO UPDATE SET value = excluded.value, expires_s = excluded.expires_s"
)
_ADD = f"{_WRITE} WHERE expires_s <= ?"
_RENEW = "UPDATE assignments SET expires_s = ? WHERE key = ?"
_PURGE = "DELETE FROM assignments WHERE key IN (SELECT key FROM assignments WHERE expires_s <= ? LIMIT ?)"
_PURGE_EVERY = 32  # additions
_RETRY_S = 0.001


class _Connections:
    """A process's connection to each file. A child must inherit none: it would trust locks that it lacks."""

    def __init__(self) -> None:
        self.lock, self._process = Lock(), os.getpid()
        self._by_file: dict[Path, sqlite3.Connection] = {}
        if hasattr(os, "register_at_fork"):
            release = self.lock.release
            os.register_at_fork(before=self._before_fork, after_in_parent=release, after_in_child=release)

    def to(self, file: Path) -> sqlite3.Connection:
        if self._process != os.getpid():  # a server written in C may fork without telling Python
            self._close_all()
            self._process = os.getpid()
        if (connection := self._by_file.get(file)) is None:
            connection = sqlite3.connect(file, timeout=0, isolation_level=None, check_same_thread=False)
            try:
                connection.executescript(_SETUP)
            except sqlite3.Error:
                connection.close()
                raise
            self._by_file[file] = connection
        return connection

    def close(self, file: Path) -> None:
        if connection := self._by_file.pop(file, None):
            connection.close()

    def _close_all(self) -> None:
        for file in list(self._by_file):
            self.close(file)

    def _before_fork(self) -> None:
        self.lock.acquire()
        self._close_all()


_connections = _Connections()


class SqliteStore:
    def __init__(self, file: Path, lifetime_s: int, clock: Callable[[], float] = time.time) -> None:
        self._file, self._clock, self._additions = file, clock, count()
        # With this slack, few uses need a write, and each is still good for a whole lifetime.
        self._lifetime_s, self._lease_s = lifetime_s, lifetime_s + lifetime_s // 100

    def get(self, key: str) -> str | None:
        now_s = int(self._clock())
        if not (rows := self._run(_READ, key, now_s)):
            return None
        ((value, expires_s),) = rows
        if expires_s < now_s + self._lifetime_s:
            with suppress(StoreError):  # the next use tries again
                self._run(_RENEW, now_s + self._lease_s, key, patience_s=0)
        return str(value)

    def setdefault(self, key: str, value: str) -> str:
        now_s = int(self._clock())
        self._run(_ADD, key, value, now_s + self._lease_s, now_s)
        if next(self._additions) % _PURGE_EVERY == 0:
            with suppress(StoreError):
                self._run(_PURGE, now_s, 4 * _PURGE_EVERY, patience_s=0)
        return self.get(key) or value

    def __setitem__(self, key: str, value: str) -> None:
        self._run(_WRITE, key, value, int(self._clock()) + self._lease_s)

    def close(self) -> None:
        with _connections.lock:
            _connections.close(self._file)

    def _run(self, statement: str, *values: object, patience_s: float = TIMEOUT_S) -> list[Any]:
        """SQLite's own waiting backs off, which starves a writer, and would hold up our readers."""
        deadline_s = time.monotonic() + patience_s
        while _connections.lock.acquire(timeout=TIMEOUT_S):
            try:
                return _connections.to(self._file).execute(statement, values).fetchall()
            except sqlite3.Error as error:
                is_busy = getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
                if not is_busy:
                    _connections.close(self._file)  # the file may be mended or replaced
                    raise StoreError(
                        f"{self._file}: {error}. It must be a SQLite file in a folder that may be written"
                    ) from None
                if time.monotonic() >= deadline_s:
                    raise StoreError(f"another process keeps {self._file} locked") from None
            finally:
                _connections.lock.release()
            time.sleep(_RETRY_S)
        raise StoreError(f"{self._file} is too slow")
