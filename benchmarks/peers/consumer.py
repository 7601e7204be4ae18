"""The quickest way to read whole topics with librdkafka: no group, no commits and short waits."""

from confluent_kafka import Consumer, TopicPartition


def from_the_start(servers: str, *topics: str) -> Consumer:
    quick = {"fetch.wait.max.ms": 10, "fetch.queue.backoff.ms": 5}
    stateless = {"enable.auto.commit": False, "enable.auto.offset.store": False}
    consumer = Consumer({"bootstrap.servers": servers, "group.id": "hand-loop", **quick, **stateless})
    partitions = {name: consumer.list_topics(name).topics[name].partitions for name in topics}
    consumer.assign([TopicPartition(name, at, 0) for name in topics for at in partitions[name]])
    return consumer
