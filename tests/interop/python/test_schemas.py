"""Schemas, as producers and consumers meet them."""

import pulsar
import pytest
from pulsar.schema import AvroSchema, Integer, JsonSchema, Record, String, StringSchema

from support import PATIENCE_MS, admin, publish


class User(Record):
    name = String()


class OlderUser(Record):
    name = String()
    age = Integer(default=7, required_default=True)


class Other(Record):
    count = Integer(required=True)


@pytest.mark.parametrize("kind", [AvroSchema, JsonSchema])
def test_a_compatible_schema_is_a_new_version_and_another_is_refused(client, topic, kind):
    admin("PUT", topic, "partitions", 2)
    consumer = client.subscribe(topic, "s", schema=kind(User))
    for version, value in enumerate([User(name="a"), OlderUser(name="b", age=3)]):
        client.create_producer(topic, schema=kind(type(value))).send(value)
        message = consumer.receive(PATIENCE_MS)
        assert (message.value().name, message.schema_version()) == (value.name, "\0" * 7 + chr(version))
    with pytest.raises(pulsar.IncompatibleSchema):
        client.create_producer(topic, schema=kind(Other))
    with pytest.raises(pulsar.IncompatibleSchema):
        client.subscribe(topic, "other", schema=kind(Other))


def test_a_topic_with_raw_bytes_takes_a_schema_only_from_a_producer(client, topic):
    publish(client, topic, [0])
    with pytest.raises(pulsar.IncompatibleSchema):
        client.subscribe(topic, "s", schema=StringSchema())
    producer = client.create_producer(topic, schema=StringSchema())
    consumer = client.subscribe(topic, "s", schema=StringSchema())
    producer.send("é")
    publish(client, topic, [1])
    assert [consumer.receive(PATIENCE_MS).value() for _ in range(2)] == ["é", "1"]
