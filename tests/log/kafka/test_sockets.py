"""Reading a large response, which may come in pieces or be cut off."""

import socket
from types import SimpleNamespace

from bandit_worker.log.kafka.private import sockets


def test_a_response_that_stalls_or_ends_holds_up_nothing_and_loses_no_byte():
    frame, (ours, broker) = sockets._LargeFrame(10), socket.socketpair()
    transport = SimpleNamespace(_sock=ours, _protocol=SimpleNamespace(parser=SimpleNamespace(_rbuffer=frame)))
    with ours, broker:
        ours.setblocking(False)
        broker.sendall(b"0123")
        for _ in range(2):
            assert (sockets._receive(transport), frame.tell(), ours.getblocking()) == ((b"", None), 4, False)
        broker.sendall(b"456789next")
        assert sockets._receive(transport) == (b"9next", None)
        assert bytes(frame.view[:9]) == b"012345678"

        frame.seek(0)
        broker.close()
        assert "disconnected" in str(sockets._receive(transport)[1])
