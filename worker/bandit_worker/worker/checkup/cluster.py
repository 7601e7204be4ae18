"""`check`: looks at the cluster as a worker would, without joining the group or writing anything."""

import errno
import math
import socket
import time
from collections.abc import Iterable, Iterator
from typing import cast

from bandit_worker.bandits.policies.loading import load_policies
from bandit_worker.config import Config
from bandit_worker.core.errors import BanditError, ConfigError, LogError, RegistryError
from bandit_worker.log.kafka.reader import BatchReader
from bandit_worker.log.kafka.store import KafkaStore
from bandit_worker.log.kafka.topics import missing_permissions
from bandit_worker.log.ports import Log, Member, Partition, TopicInfo, Writer
from bandit_worker.log.published import Published
from bandit_worker.log.registry import RegistryClient
from bandit_worker.log.schema_cache import open_registry
from bandit_worker.pipeline.formats.inputs import input_id_of, topic_ids
from bandit_worker.pipeline.ingest.codecs.dispatch import Dispatcher
from bandit_worker.pipeline.ingest.document import Selection
from bandit_worker.worker.checkup.events import sample_findings
from bandit_worker.worker.checkup.finding import Finding
from bandit_worker.worker.checkup.sample import PartitionSample, Sample
from bandit_worker.worker.snapshots import SnapshotStore
from bandit_worker.worker.startup import Step, startup_steps

_RECORDS_PER_TOPIC, _BYTES_PER_TOPIC = 200_000, 256 << 20
_SAMPLING_S = 20


def run_checks(config: Config, sample: Sample | None = None) -> Iterator[Finding]:
    """It takes a sample of its own, unless it is given one."""
    kafka = config.kafka
    yield Finding("ok", f"The config is valid, with {len(config.experiments):,} experiment(s).")
    try:
        load_policies(config)
    except BanditError as error:
        yield Finding("problem", str(error))
    yield from _port_findings(config.metrics.host, config.metrics.port)
    yield from (formats := list(_format_findings(config)))
    try:
        with KafkaStore(kafka) as store:
            yield Finding("ok", f"Connected to {kafka.bootstrap_servers} ({kafka.security_protocol}).")
            topics = store.topics((*kafka.all_topics, *config.source_topics))
            yield from _topic_findings(config, topics)
            yield from _startup_findings(config, store)
            if inputs := [name for name in config.consumed_topics if name in topics]:
                sample, now = sample or take_sample(config, store, inputs), time.time_ns() // 1000
                yield from sample_findings(config, sample, now, open_registry(config.registry))
    except BanditError as error:
        if (problem := Finding("problem", str(error))) not in formats:
            yield problem
        else:
            yield Finding(
                "note", "The events cannot be sampled until the problem with their schemas is mended."
            )


def _format_findings(config: Config) -> Iterator[Finding]:
    for file in dict.fromkeys(filter(None, map(config.schema_file_on, config.consumed_topics))):
        try:
            Dispatcher(Selection(), file=file)
            yield Finding("ok", f"The schema {file.path} is valid.")
        except ConfigError as error:
            yield Finding("problem", str(error))
    if config.registry:
        try:
            RegistryClient(config.registry).probe()
            yield Finding("ok", f"The schema registry at {config.registry.url} answers.")
        except RegistryError as error:
            yield Finding("problem", str(error))


def _topic_findings(config: Config, topics: dict[str, TopicInfo]) -> Iterator[Finding]:
    kafka = config.kafka
    for name in config.consumed_topics:
        if name in topics:
            yield Finding("ok", f"The topic {name} has {topics[name].partitions} partition(s).")
        else:
            yield Finding(
                "problem", f"The topic {name} does not exist. Create it, or correct its name in the config."
            )
    if missing := [name for name in kafka.all_topics if name not in (*topics, *kafka.input_topics)]:
        yield Finding("ok", f"The worker will create {', '.join(missing)}.")


def _port_findings(host: str, port: int) -> Iterator[Finding]:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        # A worker that is already running here holds the port.
        yield Finding(
            "note" if error.errno == errno.EADDRINUSE else "problem",
            f"A new worker could not serve metrics on {host}:{port} now: {error.strerror}. "
            "Choose another address in [metrics].",
        )


def _startup_findings(config: Config, store: KafkaStore) -> Iterator[Finding]:
    """Goes on after a problem, so that one run names them all."""
    kafka = config.kafka
    steps: list[Step] = [
        lambda: Published(store, kafka.policies_topic).check_group_conflicts(kafka.group, config.experiments),
        *startup_steps(store, config.source_topics, dry_run=True),
        lambda: _load_state(store),
    ]
    yield from (Finding("problem", text) for text in missing_permissions(store, config.source_topics))
    for step in steps:
        try:
            yield from (Finding("note", warning) for warning in step() or ())
        except LogError:
            raise
        except BanditError as error:
            yield Finding("problem", str(error))


def _load_state(store: KafkaStore) -> None:
    kafka = store.kafka
    topics = store.topics(kafka.internal_topics)
    if len(topics) == len(kafka.internal_topics):
        log = Log(store, cast(Writer, None), cast(Member, None))  # loading only reads
        shards = [Partition(kafka.shuffle_topic, n) for n in range(topics[kafka.shuffle_topic].partitions)]
        stored = range(topics[kafka.snapshots_topic].partitions)
        for number, stage_input in zip(stored, [Partition(kafka.evidence_topic, 0), *shards], strict=False):
            SnapshotStore(log, Partition(kafka.snapshots_topic, number), stage_input).load()


def take_sample(config: Config, store: KafkaStore, topics: Iterable[str]) -> Sample:
    """The newest records of each partition."""
    samples = {}
    for name in topics:
        spans = store.spans([name])
        held = max(sum(end - start for start, end in spans.values()), 1)
        for at, (start, end) in spans.items():
            # A busy partition gets more of the limits, so that all go back about equally far.
            share = (end - start) / held
            first = max(start, end - math.ceil(share * _RECORDS_PER_TOPIC))
            samples[at] = PartitionSample(first, end, math.ceil(share * _BYTES_PER_TOPIC))
    deadline = time.monotonic() + _SAMPLING_S
    with BatchReader(store.kafka) as reader:
        reader.assign({at: each.position for at, each in samples.items()})
        while time.monotonic() < deadline:
            if len(finished := [at for at, each in samples.items() if each.is_finished]) == len(samples):
                break
            reader.pause_only(finished)
            for fetch in reader.poll(0.5):
                sample = samples[fetch.partition]
                for records in fetch.chunks:
                    sample.add(records)
                sample.position = fetch.end
                if sample.skip_ahead():
                    reader.seek(fetch.partition, sample.position)
    ids = topic_ids(config)
    return {input_id_of(ids[at.topic], at.partition): each for at, each in samples.items()}
