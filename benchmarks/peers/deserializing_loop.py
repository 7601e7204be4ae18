"""The hand loop, on confluent-kafka's own deserializers.

python deserializing_loop.py SERVERS IMPRESSIONS_TOPIC CLICKS_TOPIC EVENTS avro|protobuf REGISTRY_URL
"""

import sys
from functools import partial
from pathlib import Path

import hand_loop
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext
from structs import IsoClicked, IsoShown


def main(servers: str, impressions_topic: str, clicks_topic: str, events: str, format: str, url: str) -> None:
    if format == "avro":  # whose times come as datetimes
        client, job = SchemaRegistryClient({"url": url}), "iso"
        structs = {impressions_topic: IsoShown, clicks_topic: IsoClicked}
        decoders = [
            partial(
                AvroDeserializer(client, from_dict=lambda event, _, struct=struct: struct(**event)),
                ctx=SerializationContext(topic, MessageField.VALUE),
            )
            for topic, struct in structs.items()
        ]
    else:  # with classes as protoc would generate them, it need not ask the registry
        sys.path.append(str(Path(__file__).parents[2]))
        from benchmarks.schemas import FIELDS, message_class

        decoders, job = [ProtobufDeserializer(message_class(stream)) for stream in FIELDS], "plain"
    hand_loop.main(servers, impressions_topic, clicks_topic, events, job, decoders)


if __name__ == "__main__":
    main(*sys.argv[1:])
