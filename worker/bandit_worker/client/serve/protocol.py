"""One connection's HTTP/1.1: uvicorn's, with bounds on what a client can hold, and with no upgrades."""

import time
from asyncio import Transport

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from bandit_worker.core.limits import MAX_HEADER_BYTES, MAX_PIPELINED_REQUESTS


class HttpConnection(HttpToolsProtocol):
    """It ignores an offer to upgrade, as RFC 9110 allows. Java's client offers h2c with a POST.

    The parser takes such a request's body for another protocol. So it is given the request again.
    """

    def connection_made(self, transport: Transport) -> None:  # type: ignore[override]
        self._began_s, self._header_bytes = time.monotonic(), 0
        self._answering: RequestResponseCycle | None = None
        super().connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._answering:  # uvicorn tells only the last of several pipelined requests
            self._answering.disconnected = True
        super().connection_lost(exc)

    def drop_if_idle_since(self, time_s: float) -> None:
        """uvicorn times only the pause after an answer, and not a client that is slow to send or to read."""
        if self._began_s < time_s:
            self.transport.abort()  # `close` would wait for the client to read

    def data_received(self, data: bytes | memoryview) -> None:
        self._unset_keepalive_if_required()
        self._header_bytes += len(data)  # taken back if a request begins in it, or it holds some body
        while data:
            try:
                self.parser.feed_data(data)
                break
            except HttpParserUpgrade as upgrade:
                if self.parser.get_method() == b"CONNECT":
                    return self.send_400_response("This is not a proxy.")
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self.parser = HttpRequestParser(self)
            except HttpParserError:
                return self.send_400_response("Invalid HTTP request received.")
        if self._header_bytes > MAX_HEADER_BYTES:
            self.send_400_response(f"The headers are too large: they may have {MAX_HEADER_BYTES:,} bytes.")
        elif len(self.pipeline) > MAX_PIPELINED_REQUESTS:
            self.transport.abort()
        return None

    def on_message_begin(self) -> None:
        self._began_s, self._header_bytes = time.monotonic(), 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            if not self.pipeline:
                self._answering = self.cycle

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self._answering = self.pipeline[-1][0] if self.pipeline else None
        super().on_response_complete()

    def _head_without_upgrade(self) -> bytes:
        version = self.parser.get_http_version().encode()
        headers = (b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade")
        return b"%b %b HTTP/%b\r\n%b\r\n" % (self.parser.get_method(), self.url, version, b"".join(headers))
