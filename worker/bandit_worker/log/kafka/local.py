"""A real Apache Kafka on loopback, for trying things out and for tests."""

import base64
import logging
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from platformdirs import user_cache_path

from bandit_worker.core.errors import BanditError

logger = logging.getLogger(__name__)

KAFKA_VERSION = "4.4.0"
HOST = "127.0.0.1"
_START_TIMEOUT_S = 90
_STARTED = re.compile(rb"Kafka Server started|\[KafkaServer id=\d+\] started")  # the second with ZooKeeper
_LOGGER = ("org.slf4j", "slf4j-simple", "1.7.36")
_ONE_NODE = {
    "process.roles": "broker,controller",
    "node.id": "1",
    "controller.listener.names": "CONTROLLER",
    "offsets.topic.replication.factor": "1",
    "offsets.topic.num.partitions": "1",
    "transaction.state.log.replication.factor": "1",
    "transaction.state.log.min.isr": "1",
    "transaction.state.log.num.partitions": "1",
    "share.coordinator.state.topic.replication.factor": "1",
    "share.coordinator.state.topic.min.isr": "1",
    "group.initial.rebalance.delay.ms": "0",
    "group.min.session.timeout.ms": "1000",
    # Retention goes by record time, so old events that keep their times would vanish within minutes.
    "log.retention.ms": "-1",
    "log.cleaner.dedupe.buffer.size": str(16 << 20),
}


class NoLocalKafkaError(BanditError):
    """This machine lacks what it takes to run Kafka."""


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def new_cluster_id() -> str:
    # A leading "-" reads as an option.
    return "A" + base64.urlsafe_b64encode(uuid.uuid4().bytes).decode()[1:22]


def kafka_jars(artifact: str = "kafka_2.13", version: str = KAFKA_VERSION) -> Path:
    """Fetched once, into the user's cache folder."""
    jars = user_cache_path("bandit-worker") / f"{artifact.partition('_')[0]}-{version}"
    if not shutil.which("java"):
        raise NoLocalKafkaError("A local Kafka needs Java 17 or later, and `java` is not on the PATH.")
    if jars.is_dir():
        return jars
    if not (maven := shutil.which("mvn")):
        raise NoLocalKafkaError("A local Kafka is fetched with Maven, and `mvn` is not on the PATH.")
    logger.info("Fetching Apache Kafka %s (43 MB) into %s. This happens once.", version, jars)
    jars.parent.mkdir(parents=True, exist_ok=True)
    coordinates = "<groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version>"
    wanted = (("org.apache.kafka", artifact, version), _LOGGER)
    dependencies = "".join(f"<dependency>{coordinates.format(*each)}</dependency>" for each in wanted)
    with tempfile.TemporaryDirectory(dir=jars.parent) as folder:
        Path(folder, "pom.xml").write_text(
            f"<project><modelVersion>4.0.0</modelVersion>{coordinates.format('local', 'kafka', 1)}"
            f"<dependencies>{dependencies}</dependencies></project>"
        )
        command = [maven, "-B", "-q", "dependency:copy-dependencies", "-DoutputDirectory=jars"]
        fetched = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if fetched.returncode:
            raise NoLocalKafkaError(
                f"Maven could not fetch Kafka: {(fetched.stdout + fetched.stderr).strip()[:400]}"
            )
        try:
            Path(folder, "jars").rename(jars)  # whole or not at all
        except OSError:
            if not jars.is_dir():  # unless another process was faster
                raise
    return jars


class LocalKafka:
    """One node that keeps its data in `folder`. `settings` override the broker's properties."""

    def __init__(self, folder: Path, port: int = 0, settings: Mapping[str, str] | None = None) -> None:
        spare_port, controller_port = free_ports(2)
        self.folder, self.port = folder, port or spare_port
        self.address = f"{HOST}:{self.port}"
        self.settings = _ONE_NODE | {
            "listeners": f"PLAINTEXT://{self.address},CONTROLLER://{HOST}:{controller_port}",
            "controller.quorum.voters": f"1@{HOST}:{controller_port}",
            "log.dirs": (folder / "data").absolute().as_posix(),
            **(settings or {}),
        }
        self._log_file = folder / "kafka.log"
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        try:
            self.start()
            self.wait_until_ready()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_error: object) -> None:
        self.stop()

    def class_path(self) -> list[Path]:
        return [kafka_jars() / "*"]

    def java_command(self) -> list[str]:
        return ["java", "-Xmx1g", "-XX:+UseSerialGC", "-cp", os.pathsep.join(map(str, self.class_path()))]

    def start(self, cluster_id: str | None = None, format_options: Sequence[str] = ()) -> None:
        try:
            socket.create_server((HOST, self.port)).close()
        except OSError as error:
            raise BanditError(
                f"Cannot listen on {self.address}: {error.strerror}. Choose another --port."
            ) from None
        java = self.java_command()
        self.folder.mkdir(parents=True, exist_ok=True)
        properties = self.folder / "server.properties"
        lines = (f"{key}={value}\n" for key, value in self.settings.items())
        properties.write_text("".join(lines), encoding="latin-1", errors="backslashreplace")
        with self._log_file.open("wb") as log:
            if "process.roles" in self.settings and not (self.folder / "data" / "meta.properties").exists():
                format_storage = ["kafka.tools.StorageTool", "format", "-t", cluster_id or new_cluster_id()]
                format_storage += ["-c", str(properties), *format_options]
                command = [*java, "-XX:TieredStopAtLevel=1", *format_storage]
                if subprocess.run(command, stdout=log, stderr=log, check=False).returncode:
                    raise self._failure()
            self._process = subprocess.Popen([*java, "kafka.Kafka", str(properties)], stdout=log, stderr=log)

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not _STARTED.search(self._log_file.read_bytes()):
            if not self.is_running or time.monotonic() > deadline:
                raise self._failure()
            time.sleep(0.05)

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def stop(self) -> None:
        if self._process:
            self._process.terminate()
            try:
                self._process.wait(timeout=20)
            except subprocess.TimeoutExpired:
                self.kill()

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def _failure(self) -> NoLocalKafkaError:
        ending = "\n".join(self._log_file.read_text(errors="replace").splitlines()[-8:])
        return NoLocalKafkaError(
            f"Kafka did not start. It needs Java 17 or later. The end of its log:\n{ending}"
        )
