"""Every use of kafka-python's private parts. They are those of 3.0.13, which is why it is pinned."""

import socket
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

import kafka.codec
import kafka.protocol.parser
import kafka.record.default_records
import numpy as np
from kafka import KafkaConsumer
from kafka.consumer.fetcher import Fetcher
from kafka.errors import KafkaConnectionError
from kafka.net.transport import KafkaSSLTransport, KafkaTCPTransport
from kafka.protocol.frame import KafkaBytes

_READ_BYTES = 256 << 10
_LARGE_FRAME_BYTES = 1 << 16
_LONGEST_FILL_S = 0.05


class RawFetch(Protocol):
    @property
    def offset(self) -> int: ...
    @property
    def end(self) -> int: ...
    @property
    def leader_epoch(self) -> int: ...


def return_raw_fetches(
    consumer: KafkaConsumer, wrap: Callable[[bytes, int, list[tuple[int, int]]], RawFetch | None]
) -> None:
    """Make `poll` return, in place of a partition's records, one object for all the bytes of a fetch.

    `wrap` gets the bytes, the offset asked for, and each aborted transaction's first offset and producer.
    It must not raise, or the library's next poll would spin.
    """

    class RawPartitionRecords(Fetcher.PartitionRecords):  # type: ignore[misc]
        def _unpack_records(self, _partition: Any, records: Any, *_deserializers: Any) -> Iterator[RawFetch]:
            aborted = [(each.first_offset, each.producer_id) for each in self.aborted_transactions]
            if records._buffer and (raw := wrap(records._buffer, self.fetch_offset, aborted)):
                self.next_fetch_offset, self.leader_epoch = raw.end, raw.leader_epoch
                self.bytes_read = len(records._buffer)  # sends the partition to the back of the next fetch
                yield raw
            self.drain()

    consumer._fetcher.PartitionRecords = RawPartitionRecords


def prefetch(consumer: KafkaConsumer) -> None:
    """Have the broker work on the next fetch while this one is processed."""
    consumer._fetcher.send_fetches()


def needs_rejoin(consumer: KafkaConsumer) -> bool:
    return bool(consumer._coordinator.need_rejoin())


def join_group(consumer: KafkaConsumer, timeout_ms: int) -> bool:
    """Take part in a rebalance without fetching, since the new positions are not set yet."""
    return bool(consumer._coordinator.poll(timeout_ms=timeout_ms))


def never_create_topics(client: Any) -> None:
    """The public option of this name does not reach the object that asks for metadata."""
    cluster = client._cluster if isinstance(client, KafkaConsumer) else client._metadata
    cluster.config["allow_auto_create_topics"] = False


def forget_coordinators(admin: Any) -> None:
    """The admin client keeps asking a broker that no longer coordinates the group."""
    admin._manager.cluster._coordinators.clear()


def _fill_frame(connection: socket.socket, parser: Any) -> None:
    """Read a large response straight into its place, and not a piece for each turn of the event loop."""
    frame = parser._rbuffer
    if not isinstance(frame, _LargeFrame):
        return
    deadline = time.monotonic() + _LONGEST_FILL_S
    connection.settimeout(_LONGEST_FILL_S / 10)
    # The parser is left the last byte, on which it decodes the response.
    body = frame.view[:-1]
    with suppress(TimeoutError):
        while frame.tell() < len(body) and time.monotonic() < deadline:
            if not (size := connection.recv_into(body[frame.tell() :])):
                break
            frame.seek(frame.tell() + size)
    connection.setblocking(False)


def _receive(transport: Any) -> tuple[bytes, Exception | None]:
    pieces = []
    try:
        if not isinstance(transport, KafkaSSLTransport):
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


def mend_socket_reads() -> None:
    """The library reads 4 KiB at a time, and drops what came just before a hang-up, such as its reason."""
    KafkaTCPTransport._sock_recv = KafkaSSLTransport._sock_recv = _receive


def speed_up() -> None:
    """The library copies each response several times before decoding it, and gzips at the slowest level.

    This affects the whole process, so it is for the worker and not for a library user.
    """
    kafka.protocol.parser.KafkaBytes = _new_frame
    kafka.record.default_records.gzip_encode = partial(kafka.codec.gzip_encode, compresslevel=2)
