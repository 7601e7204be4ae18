"""confluent-kafka's serializers, a real Apicurio Registry, a real broker and a real worker."""

import json
import time
from contextlib import ExitStack
from itertools import count

import polars as pl
import pytest
from confluent_kafka.schema_registry import (
    Schema,
    SchemaReference,
    SchemaRegistryClient,
    header_schema_id_serializer,
)
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass

from bandit_worker.config.registry import RegistryConfig
from bandit_worker.core.errors import RegistryError
from bandit_worker.log.registry import RegistryClient
from bandit_worker.messages.dead_letter import DeadLetter
from bandit_worker.offline.recordings.play import play
from bandit_worker.offline.recordings.readers.topics import open_topics
from bandit_worker.offline.recordings.record import Bounds, record
from bandit_worker.offline.replay import Replay
from bandit_worker.pipeline.ingest.codecs.protobuf_compiler import compile_texts
from bandit_worker.worker.checkup.cluster import run_checks
from tests.support.deployment import eventually
from tests.support.recordings import joined_rows, replay
from tests.support.registries import UNKNOWN, StandIn, avro_schema, call, prefix, run_apicurio

CCOMPAT = "/apis/ccompat/v6"
ITEM = avro_schema("Item", id={"type": "enum", "name": "Arm", "symbols": ["a", "b"]})
TIME = {"type": "long", "logicalType": "timestamp-millis"}
FIRST = avro_schema(impression_id="string", item="Item", timestamp=TIME)
SECOND = avro_schema(propensity=["null", "double"], timestamp=TIME, item="Item", impression_id="string")
PROTOS = {
    "shop/origin.proto": 'syntax = "proto3"; package shop; message Origin { string id = 1; }',
    "shop/tap.proto": 'syntax = "proto3"; package shop; import "shop/origin.proto"; message Other {}'
    "message Tap { Origin origin = 1; }",
}
FIELDS = {"impression": {"arm": "item.id"}, "click": {"impression_id": "origin.id"}}
_ids = count()


@pytest.fixture(scope="module")
def apicurio(java, program, tmp_path_factory):
    with run_apicurio(program("mvn"), tmp_path_factory.mktemp("apicurio")) as url:
        yield url


class Shop:
    """Of every four impressions, two are of each arm, and one of b's is clicked."""

    def __init__(self, site, client, **options):
        self.site, self.client, self.options, self.producer = site, client, options, site.producer()
        registered = client.register_schema_full_response("shop/item", Schema(json.dumps(ITEM), "AVRO"))
        self.reference = SchemaReference("Item", "shop/item", registered.version or 1)
        pool = DescriptorPool()
        for file in compile_texts(PROTOS, []):
            pool.Add(file)
        self.tap = GetMessageClass(pool.FindMessageTypeByName("shop.Tap"))
        self.as_tap = ProtobufSerializer(self.tap, client, options)

    def send(self, topic, serialize, event):
        context = SerializationContext(topic, MessageField.VALUE, [("trace", b"\xff")])
        value = serialize(event, context)
        self.producer.produce(topic, value, key=b"visitor", headers=context.headers)

    def sell(self, schema, fours):
        kafka, text = self.site.kafka, Schema(json.dumps(schema), "AVRO", [self.reference])
        serialize = AvroSerializer(self.client, text, conf=self.options)
        for arm, is_clicked in [("a", False), ("a", False), ("b", False), ("b", True)] * fours:
            name, now_ms = f"i{next(_ids)}", int(time.time() * 1000)
            event = {"impression_id": name, "item": {"id": arm}, "timestamp": now_ms, "propensity": 0.5}
            self.send(kafka.impressions_topic, serialize, event)
            if is_clicked:
                self.send(kafka.clicks_topic, self.as_tap, self.tap(origin={"id": name}))
        assert self.producer.flush(30) == 0

    def spoil(self, value, **headers):
        self.producer.produce(self.site.kafka.impressions_topic, value, headers=headers)
        assert self.producer.flush(30) == 0


def totals(status):
    """Each arm's clicks and impressions, and the impressions that are invalid."""
    arms = {
        each["arm"]: (each["clicks"], each["impressions"])
        for policy in status["policies"]
        for each in policy["arms"]
    }
    return arms, status["events"]["impressions"]["invalid"]


def expected(fours, invalid):
    return {"a": (0, 2 * fours), "b": (fours, 2 * fours)}, invalid


def test_apicurio_from_the_first_schema_through_an_outage_to_a_replay_without_it(apicurio, deploy, tmp_path):
    with ExitStack() as stack:
        gateway = stack.enter_context(StandIn())
        gateway.answer = forward = lambda path: call(apicurio + path)
        site = deploy(
            experiments={"x": {}}, fields=FIELDS, registry={"url": gateway.url + CCOMPAT}
        ).create_inputs(2, 1)
        shop, worker = Shop(site, SchemaRegistryClient({"url": apicurio + CCOMPAT})), site.start()
        shop.sell(FIRST, 50)
        shop.spoil(prefix(4242) + b"\2a")
        known = shop.client.get_latest_version(f"{site.kafka.impressions_topic}-value").schema_id
        shop.spoil(prefix(known) + b"\x10cut", trace=b"\xfe")
        worker.wait_until_ready()
        eventually(lambda: totals(site.status()) == expected(50, 2))
        eventually(lambda: len(site.read(site.kafka.dead_letters_topic)) == 2)
        letters = [
            DeadLetter.model_validate_json(each.value) for each in site.read(site.kafka.dead_letters_topic)
        ]
        unknown, damaged = sorted(letters, key=lambda each: len(each.headers))
        assert "(id 4242) is not in the registry" in unknown.reason
        assert ("does not fit its Avro" in damaged.reason, damaged.headers[0].value.to_bytes()) == (
            True,
            b"\xfe",
        )

        gateway.answer = lambda _: None
        shop.sell(FIRST, 10)  # which needs no registry any more
        eventually(lambda: totals(site.status()) == expected(60, 2))
        shop.sell(SECOND, 40)
        eventually(
            lambda: any("Cannot reach the schema registry" in each for each in site.status()["warnings"])
        )
        assert worker.metrics()["bandit_trouble", "registry-unavailable", site.kafka.impressions_topic] == 1
        assert totals(site.status()) == expected(60, 2)
        (problem,) = (each.text for each in run_checks(site.config) if each.level == "problem")
        assert problem.startswith("Cannot reach the schema registry")
        with pytest.raises(RegistryError):
            record(site.config, tmp_path / "recording", Bounds())

        gateway.answer = forward
        eventually(lambda: totals(status := site.status()) == expected(100, 2) and not status["warnings"])
        worker.stop()
        findings = list(run_checks(site.config))
        assert [each for each in findings if each.level == "problem"] == []
        assert ("ok", f"The schema registry at {gateway.url}{CCOMPAT} answers.") in findings
        with open_topics(site.config) as topics:
            assert totals(
                Replay(site.config, topics, lambda _: None).run().status().model_dump()
            ) == expected(100, 2)
        record(site.config, tmp_path / "recording", Bounds())
    assert totals(replay(site.config, tmp_path / "recording").model_dump()) == expected(100, 2)
    rows = joined_rows(site.config, tmp_path / "recording")
    assert (rows["propensity"].sum(), rows["reward"].sum(), rows["impression_id"].n_unique()) == (
        80,
        100,
        400,
    )


@pytest.mark.parametrize("api", [CCOMPAT, "/apis/registry/v2"])
def test_apicurio_gives_schemas_by_global_id_with_their_references(apicurio, api):
    def create(name, schema, *references):
        body = json.dumps({"content": json.dumps(schema), "references": references}).encode()
        headers = {
            "Content-Type": "application/create.extended+json",
            "X-Registry-ArtifactId": name,
            "X-Registry-ArtifactType": "AVRO",
        }
        status, reply = call(f"{apicurio}/apis/registry/v2/groups/shop/artifacts", body, headers=headers)
        assert status == 200, reply
        return json.loads(reply)["globalId"]

    create(item := f"item {next(_ids)}", ITEM)
    shown = FIRST | {"doc": item}
    number = create(
        f"shown-{next(_ids)}", shown, {"groupId": "shop", "artifactId": item, "version": "1", "name": "Item"}
    )
    client = RegistryClient(RegistryConfig(url=apicurio + api))
    found = client.fetch(f"globalId {number}")
    assert (found.format, json.loads(found.text), found.references) == (
        "AVRO",
        shown,
        (("Item", json.dumps(ITEM)),),
    )
    for unknown in ("id 4242", "globalId 4242", "contentId 4242", f"guid {'0' * 32}"):
        assert client.fetch(unknown).startswith(f"the record's schema ({unknown}) is")
    with pytest.raises(RegistryError, match="is no schema registry"):
        RegistryClient(RegistryConfig(url=apicurio)).probe()


def test_guids_in_headers_are_recorded_and_played(deploy, tmp_path):
    """Apicurio has no GUIDs, so the schemas are those of confluent-kafka's own mock."""
    client = SchemaRegistryClient.new_client({"url": "mock://"})

    def answer(path):
        kind, _, rest = path.partition("?")[0].strip("/").partition("/")
        if kind == "subjects":
            subject, _, version = rest.partition("/versions/")
            return 200, client.get_version(subject.replace("%2F", "/"), int(version)).schema.to_dict()
        return (
            (200, client.get_schema_by_guid(rest.removeprefix("guids/")).to_dict())
            if "guids" in rest
            else UNKNOWN
        )

    with StandIn() as registry:
        registry.answer, settings = answer, {"experiments": {"x": {}}, "fields": FIELDS}
        site, copy = deploy(**settings).create_inputs(1, 1), deploy(**settings)
        shop = Shop(site, client, **{"schema.id.serializer": header_schema_id_serializer})
        shop.sell(FIRST, 5)
        record(site.config, tmp_path / "one", Bounds())
        assert totals(replay(site.config, tmp_path / "one").model_dump()) == ({}, 20)

        site.rewrite(registry={"url": registry.url})
        assert totals(replay(site.config, tmp_path / "one").model_dump()) == expected(5, 0)
        shop.sell(SECOND, 5)
        shop.spoil(b"no key and no headers")
        record(site.config, tmp_path / "one", Bounds())  # also fetches the schemas of the first part
        worker = site.start().wait_until_ready()
        eventually(lambda: totals(site.status()) == expected(10, 1))
        worker.stop()
    assert totals(replay(copy.config, tmp_path / "one").model_dump()) == expected(10, 1)

    play(copy.config, tmp_path / "one")
    record(copy.config, tmp_path / "two", Bounds())
    one, two = (
        pl.read_parquet(tmp_path / name / "impressions" / "*.parquet")
        .drop("partition", "offset", "timestamp")
        .sort(pl.all())
        for name in ("one", "two")
    )
    assert one.equals(two)
    assert (one["has_key"].sum(), one["headers"].count(), len(one)) == (40, 40, 41)
