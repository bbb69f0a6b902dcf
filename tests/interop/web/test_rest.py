"""Publishing with POST /topics."""

import json
import time
from base64 import b64encode
from typing import Any

import pulsar.schema
import pytest

from frames import message_id, numbers
from topic import Reply, Topic

RECORD = {
    "type": "record",
    "name": "Order",
    "fields": [{"name": "count", "type": "int"}, {"name": "note", "type": ["null", "string"]}],
}


def schema(kind: str, definition: object = None) -> str:
    encoded = b64encode(json.dumps(definition).encode()).decode() if definition else ""
    return json.dumps({"type": kind, "schema": encoded, "properties": {}})


def post(topic: Topic, body: object, route: str = "") -> Reply:
    return topic.broker.request("POST", f"topics/persistent/{topic.path}{route}", body)


def produce(topic: Topic, *messages: object, route: str = "", **fields: object) -> Any:
    reply = post(topic, {"messages": messages, **fields}, route)
    assert reply.status == 200, reply.body
    answer = json.loads(reply.body)
    assert [result["errorCode"] for result in answer["messagePublishResults"]] == [0] * len(messages), answer
    return answer


def partitions(answer: Any) -> list[int]:
    return [int(result["messageId"].split(":")[2]) for result in answer["messagePublishResults"]]


def registered(topic: Topic) -> Any:
    return topic.broker.admin("GET", f"schemas/{topic.path}/schema")


def is_refused(topic: Topic, reply: Reply) -> bool:
    """Pulsar answers most of a caller's mistakes with 500."""
    return 400 <= reply.status <= (500 if topic.broker.is_pulsar else 499)


def has_failed(topic: Topic, reply: Reply) -> bool:
    """The request as a whole, or its one message."""
    if reply.status != 200:
        return is_refused(topic, reply)
    [result] = json.loads(reply.body)["messagePublishResults"]
    return bool(result["errorCode"] and result["errorMsg"])


def test_the_binary_client_reads_every_field(topic: Topic) -> None:
    topic.create()
    rich = {"payload": "grün", "key": "k", "properties": {"a": "b"}, "eventTime": 1_700_000_000_000}
    answer = produce(topic, rich, {"payload": "aGk=", "eventTime": "5"}, producerName="till")
    first, second = messages = topic.stored(schema=pulsar.schema.StringSchema())
    assert (first.value(), first.partition_key(), first.properties()) == ("grün", "k", {"a": "b"})
    assert (first.event_timestamp(), first.producer_name()) == (1_700_000_000_000, "till")
    assert (second.value(), second.event_timestamp()) == ("aGk=", 5)
    ids = [f"{one.message_id().ledger_id()}:{one.message_id().entry_id()}:-1" for one in messages]
    results = [{"messageId": one, "errorCode": 0, "schemaVersion": 0} for one in ids]
    assert answer == {"messagePublishResults": results, "schemaVersion": 0}


def test_the_schema_is_a_string_by_default(topic: Topic) -> None:
    topic.create()
    produce(topic, {"payload": "a"})
    assert registered(topic)["type"] == "STRING"
    assert topic.stored()[0].schema_version() == "\0" * 8


def test_requests_may_be_empty_or_repeated(topic: Topic) -> None:
    topic.create()
    assert produce(topic)["messagePublishResults"] == []
    for _ in range(3):
        produce(topic, {"payload": "a"}, producerName="p")
    assert len(topic.stored()) == 3


def test_messages_without_keys_are_spread_over_partitions(topic: Topic) -> None:
    topic.create(partitions=3)
    chosen = partitions(produce(topic, *({"payload": str(number)} for number in range(6))))
    assert sorted(chosen) == [0, 0, 1, 1, 2, 2]
    for index in range(3):
        expected = [number for number in range(6) if chosen[number] == index]
        assert [int(message.data()) for message in topic.partition(index).stored()] == expected


@pytest.mark.geminga_only("Pulsar ignores keys when it chooses a partition")
def test_keys_go_where_other_producers_send_them(topic: Topic) -> None:
    topic.create(partitions=5)
    keys, producer = [f"key-{number * 7 % 4}" for number in range(12)], topic.producer()
    chosen = partitions(produce(topic, *({"payload": "a", "key": key} for key in keys)))
    assert chosen == [message_id(producer.publish(0, key=key)).partition() for key in keys]


def test_a_partition_can_be_chosen(topic: Topic) -> None:
    topic.create(partitions=3)
    assert partitions(produce(topic, {"payload": "a"}, {"payload": "b", "key": "k"}, route="/partitions/2")) == [2, 2]
    assert has_failed(topic, post(topic, {"messages": [{"payload": "a"}]}, "/partitions/3"))
    assert [len(topic.partition(index).stored()) for index in range(3)] == [0, 0, 2]


@pytest.mark.parametrize("field", ["deliverAt", "deliverAfterMs"])
@pytest.mark.parametrize(
    "has_event_time",
    [True, pytest.param(False, marks=pytest.mark.geminga_only("Pulsar delays only what has an event time"))],
)
def test_delivery_can_be_delayed(topic: Topic, field: str, has_event_time: bool) -> None:
    consumer, now = topic.consumer(subscriptionType="Shared"), int(time.time() * 1000)
    late = {"payload": "1", field: 3000 + (now if field == "deliverAt" else 0)}
    produce(topic, late | ({"eventTime": now} if has_event_time else {}), {"payload": "2"})
    assert numbers(consumer.take(2)) == [2, 1]
    assert time.time() - now / 1000 > 1.5  # Pulsar may be a tick early.


@pytest.mark.parametrize(
    ("kind", "text", "data"),
    [
        ("STRING", "hi", "6869"),
        ("BOOLEAN", "true", "01"),
        ("INT8", "-2", "fe"),
        ("INT16", "258", "0102"),
        ("INT32", "5", "00000005"),
        ("INT64", "-1", "ffffffffffffffff"),
        ("FLOAT", "1.5", "3fc00000"),
        ("DOUBLE", "1.5", "3ff8000000000000"),
    ],
)
def test_primitives_are_encoded(topic: Topic, kind: str, text: str, data: str) -> None:
    topic.create()
    produce(topic, {"payload": text}, valueSchema=schema(kind))
    assert [message.data().hex() for message in topic.stored()] == [data]
    assert registered(topic)["type"] == kind


def test_json_is_stored_under_its_schema(topic: Topic) -> None:
    topic.create()
    order = {"count": 1, "note": "x"}
    produce(topic, {"payload": json.dumps(order)}, valueSchema=schema("JSON", RECORD))
    assert [json.loads(message.data()) for message in topic.stored()] == [order]
    assert (registered(topic)["type"], json.loads(registered(topic)["data"])) == ("JSON", RECORD)


def test_avro_is_encoded_from_its_json_form(topic: Topic) -> None:
    topic.create()
    produce(topic, {"payload": '{"count": 1, "note": {"string": "x"}}'}, valueSchema=schema("AVRO", RECORD))
    produce(topic, {"payload": '{"count": 2, "note": null}'}, schemaVersion=0)
    assert [message.data() for message in topic.stored()] == [b"\x02\x02\x02x", b"\x04\x00"]


def test_a_version_names_a_stored_schema(topic: Topic) -> None:
    topic.create()
    narrow = RECORD | {"fields": [{"name": "count", "type": "int"}]}
    wide = RECORD | {"fields": [{"name": "count", "type": "int"}, {"name": "more", "type": "int", "default": 0}]}
    message = {"payload": '{"count": 1}'}
    assert produce(topic, message, valueSchema=schema("JSON", narrow))["schemaVersion"] == 0
    assert produce(topic, message, valueSchema=schema("JSON", wide))["schemaVersion"] == 1
    assert produce(topic, message, schemaVersion=0)["schemaVersion"] == 0
    assert is_refused(topic, post(topic, {"messages": [message], "schemaVersion": 9}))
    assert [ord(message.schema_version()[-1]) for message in topic.stored()] == [0, 1, 0]


def test_a_key_schema_makes_separated_pairs(topic: Topic) -> None:
    topic.create()
    produce(topic, {"key": "5", "payload": "v"}, keySchema=schema("INT32"), valueSchema=schema("STRING"))
    assert [(message.partition_key(), message.data()) for message in topic.stored()] == [("AAAABQ==", b"v")]
    stored = registered(topic)
    expected = {"kv.encoding.type": "SEPARATED", "key.schema.type": "INT32", "value.schema.type": "STRING"}
    assert stored["type"] == "KEY_VALUE"
    assert stored["properties"].items() >= expected.items()


def test_an_incompatible_schema_is_refused(topic: Topic) -> None:
    topic.create()
    produce(topic, {"payload": "1"}, valueSchema=schema("INT32"))
    assert is_refused(topic, post(topic, {"messages": [{"payload": "a"}]}))
    assert len(topic.stored()) == 1


@pytest.mark.geminga_only("Pulsar stores an empty message and reports success")
def test_a_payload_that_does_not_fit_is_refused(topic: Topic) -> None:
    topic.create()
    assert has_failed(topic, post(topic, {"messages": [{"payload": "x"}], "valueSchema": schema("INT32")}))
    assert not topic.stored()


def test_a_missing_topic_is_not_created(topic: Topic) -> None:
    assert post(topic, {"messages": [{"payload": "a"}]}).status == (500 if topic.broker.is_pulsar else 404)
    assert topic.name not in topic.broker.admin("GET", "persistent/public/default")


def test_a_terminated_topic_takes_nothing(topic: Topic) -> None:
    topic.create()
    produce(topic, {"payload": "a"})
    topic.admin("POST", "terminate")
    assert has_failed(topic, post(topic, {"messages": [{"payload": "b"}]}))


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(b"{no", id="json"),
        pytest.param({}, id="no-messages"),
        pytest.param({"messages": [{}]}, id="no-payload"),
        pytest.param({"messages": [{"payload": {"a": 1}}]}, id="object"),
        pytest.param({"messages": [{"payload": "a", "eventTime": "noon"}]}, id="time"),
        pytest.param({"messages": [{"payload": "a"}], "valueSchema": "{no"}, id="schema"),
    ],
)
def test_a_bad_body_is_refused(topic: Topic, body: object) -> None:
    topic.create()
    assert is_refused(topic, post(topic, body))
    assert not topic.stored()
