import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from kafka import KafkaAdminClient, KafkaConsumer
from kafka.net.transport import KafkaTCPTransport

from bandit_worker.config.kafka import KafkaConfig
from bandit_worker.core.errors import LogError
from bandit_worker.log.kafka import clients
from bandit_worker.log.kafka.local import free_ports
from bandit_worker.log.kafka.writer import KafkaWriter


@pytest.mark.slow
def test_threads_whose_failed_connections_overlap_keep_none_of_the_earlier_ones(monkeypatch):
    monkeypatch.setattr(clients, "CONNECT_TIMEOUT_MS", 300)
    monkeypatch.setattr(clients.logging.getLogger("kafka"), "propagate", False)  # or pytest would keep them
    kafka = KafkaConfig(bootstrap_servers=f"127.0.0.1:{free_ports(1)[0]}")

    def attempts_in_memory():
        gc.collect()
        return sum(type(each) is clients._Causes for each in gc.get_objects())

    def keep_trying(thread):
        time.sleep(0.1 * thread)
        for attempt in range(12):
            with pytest.raises(LogError, match="Cannot reach"):
                KafkaWriter(kafka).look_up_own_topics()
            if (thread, attempt) == (0, 9):
                held.append(attempts_in_memory())

    before, held = attempts_in_memory(), []
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(keep_trying, range(3)))
    assert held[0] - before <= 9  # of about 30


@pytest.mark.parametrize("client_type", [KafkaAdminClient, KafkaConsumer])
def test_no_thread_may_still_be_reading_when_a_client_closes_its_sockets(client_type, deploy, monkeypatch):
    kafka, others, close = deploy().kafka, [], KafkaTCPTransport._close
    before = set(threading.enumerate())
    client = clients.connect(client_type, kafka)
    client.list_topics() if client_type is KafkaAdminClient else client.topics()
    own, closer = set(threading.enumerate()) - before, threading.current_thread()

    def note_and_close(transport, error=None):
        if threading.current_thread() is closer:
            others.append([each.name for each in own if each.is_alive()])
        close(transport, error)

    monkeypatch.setattr(KafkaTCPTransport, "_close", note_and_close)
    client.close()
    assert own
    assert others
    assert not any(others)
