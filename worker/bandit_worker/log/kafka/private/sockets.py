"""Reads responses in large pieces, and copies them less."""

import socket
import ssl
import struct
import sys
from typing import Any

import kafka.codec
import kafka.protocol.parser
import kafka.record.default_records
import numpy as np
from kafka.errors import KafkaConnectionError
from kafka.net.inet import KafkaNetSocket
from kafka.net.transport import KafkaSSLTransport, KafkaTCPTransport
from kafka.protocol.frame import KafkaBytes

_READ_BYTES = 256 << 10
_LARGE_FRAME_BYTES = 1 << 16
_LONGEST_FILL = struct.pack("ll", 0, 10_000)  # seconds and microseconds, as Linux and macOS take them
_connect = KafkaNetSocket.sock_connect


def _fill_frame(connection: socket.socket, parser: Any) -> None:
    """Read a large response straight into its place, and not a piece for each turn of the event loop."""
    frame = parser._rbuffer
    # The parser is left the last byte, on which it decodes the response.
    if not (isinstance(frame, _LargeFrame) and (rest := frame.view[frame.tell() : -1])):
        return
    # In one call, since each has to win the interpreter's lock back.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _LONGEST_FILL)
    connection.setblocking(True)
    try:
        frame.seek(frame.tell() + connection.recv_into(rest, 0, socket.MSG_WAITALL))
    finally:
        connection.setblocking(False)


def _receive(transport: Any) -> tuple[bytes, Exception | None]:
    pieces = []
    try:
        if not isinstance(transport, KafkaSSLTransport) and sys.platform != "win32":
            _fill_frame(transport._sock, transport._protocol.parser)
        # TLS may hold decrypted bytes back, which no selector would report.
        while piece := transport._sock.recv(_READ_BYTES):
            pieces.append(piece)
            if not isinstance(transport, KafkaSSLTransport):
                return piece, None
        error = KafkaConnectionError("socket disconnected")
    except (BlockingIOError, InterruptedError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
        error = None
    except OSError as cause:
        error = KafkaConnectionError(cause)
    # A broker hangs up right after saying why. The next read meets the closed socket again.
    return b"".join(pieces), None if pieces else error


class _LargeFrame:
    """As the library's buffer for a response, but neither cleared first nor copied out whole."""

    def __init__(self, size: int) -> None:
        self.view, self._at = np.empty(size, np.uint8).data, 0

    def __len__(self) -> int:
        return len(self.view)

    def tell(self) -> int:
        return self._at

    def seek(self, at: int) -> None:
        self._at = at

    def read(self, size: int | None = None) -> bytes | memoryview:
        start, self._at = self._at, len(self) if size is None else min(self._at + size, len(self))
        return self.view[start:] if size is None else bytes(self.view[start : self._at])

    def write(self, data: bytes) -> None:
        self.view[self._at : self._at + len(data)] = data
        self._at += len(data)


def _new_frame(size: int) -> Any:
    return _LargeFrame(size) if size > _LARGE_FRAME_BYTES else KafkaBytes(size)


async def _connect_or_close(factory: Any, net: Any, connection: socket.socket, *to: Any, **by: Any) -> Any:
    try:
        return await _connect(factory, net, connection, *to, **by)
    except BaseException:
        connection.close()
        raise


def patch_sockets() -> None:
    """The library reads 4 KiB at a time, and drops what came just before a hang-up, such as its reason.

    It also leaves a socket that failed to connect to the garbage collector.
    """
    KafkaNetSocket.sock_connect = _connect_or_close
    KafkaTCPTransport._sock_recv = KafkaSSLTransport._sock_recv = _receive


def avoid_copies() -> None:
    """This affects the whole process, so it is for the worker and not for a library user."""
    kafka.protocol.parser.KafkaBytes = _new_frame
