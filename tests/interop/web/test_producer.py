"""Publishing over WebSocket."""

import time
from base64 import b64encode

import pytest

from frames import message_id, numbers, payload
from topic import Topic, eventually

# Where Java's client sends each key among five partitions.
KEYS = ["a", "order-17", "polygenelubricants", "a much longer key, whose hash overflows", "é", "鍵", "😀"]
PARTITIONS = {"JavaStringHash": [2, 4, 0, 2, 3, 4, 4], "Murmur3_32Hash": [0, 4, 0, 1, 0, 3, 3]}


def test_the_binary_client_reads_every_field(topic: Topic) -> None:
    data = bytes(range(256))
    reply = topic.producer().ask(
        payload=b64encode(data).decode(),
        properties={"colour": "grün", "size": 3},
        key="k",
        context="c",
        eventTime="2024-01-02T03:04:05.600+01:00",
        unknown=True,
    )
    sent = message_id(reply.pop("messageId"))
    assert reply == {"result": "ok", "context": "c", "errorCode": 0, "schemaVersion": 0}
    [message] = topic.stored()
    assert (message.data(), message.partition_key(), message.event_timestamp()) == (data, "k", 1_704_161_045_600)
    assert message.properties() == {"colour": "grün", "size": "3"}
    assert str(message.message_id()) == str(sent)


def test_payloads_may_be_empty_unpadded_or_large(topic: Topic) -> None:
    producer = topic.producer()
    for text in ("", "aGk", "QUFB" * 200_000):
        assert producer.ask(payload=text).keys() == {"result", "messageId", "errorCode", "schemaVersion"}
    assert [message.data() for message in topic.stored()] == [b"", b"hi", b"A" * 600_000]


def test_a_numeric_context_comes_back_as_text(topic: Topic) -> None:
    assert topic.producer().ask(payload="", context=5)["context"] == "5"


def test_replication_clusters_are_taken(topic: Topic) -> None:
    topic.producer().publish(1, replicationClusters=topic.broker.admin("GET", "clusters"))
    assert [message.data() for message in topic.stored()] == [b"1"]


@pytest.mark.parametrize("batching", ["false", "true"])
@pytest.mark.parametrize("compression", ["NONE", "LZ4", "ZLIB", "ZSTD", "SNAPPY"])
def test_sends_in_flight_keep_their_order(topic: Topic, batching: str, compression: str) -> None:
    producer = topic.producer(
        batchingEnabled=batching, batchingMaxMessages=10, compressionType=compression, sendTimeoutMillis=20_000
    )
    for number in range(200):
        producer.send(payload=payload(number), context=str(number))
    replies = producer.take(200)
    assert [(reply["result"], reply["context"]) for reply in replies] == [("ok", str(n)) for n in range(200)]
    assert len({reply["messageId"] for reply in replies}) == 200
    assert [int(message.data()) for message in topic.stored()] == list(range(200))


def test_a_named_producer_is_listed_until_it_closes(topic: Topic) -> None:
    producer = topic.producer(producerName="till 7")
    producer.publish(1)
    assert [one["producerName"] for one in topic.admin("GET", "stats")["publishers"]] == ["till 7"]
    assert topic.stored()[0].producer_name() == "till 7"
    producer.connection.close()
    eventually(lambda: not topic.admin("GET", "stats")["publishers"])


def test_sequence_ids_follow_the_initial_one(topic: Topic) -> None:
    producer = topic.producer(producerName="p", initialSequenceId=41)
    sent = message_id(producer.publish(1))
    entry = f"admin/v2/persistent/{topic.path}/ledger/{sent.ledger_id()}/entry/{sent.entry_id()}"
    assert topic.broker.request("GET", entry).headers["X-Pulsar-sequence-id"] == "42"


@pytest.mark.parametrize("field", ["deliverAt", "deliverAfterMs"])
def test_delivery_can_be_delayed(topic: Topic, field: str) -> None:
    consumer, producer, start = topic.consumer(subscriptionType="Shared"), topic.producer(), time.time()
    producer.publish(1, **{field: 3000 + (int(start * 1000) if field == "deliverAt" else 0)})
    producer.publish(2)
    assert numbers(consumer.take(2)) == [2, 1]
    assert time.time() - start > 1.5  # Pulsar may be a tick early.


@pytest.mark.parametrize("scheme", [None, *PARTITIONS])
def test_keys_go_where_java_sends_them(topic: Topic, scheme: str | None) -> None:
    topic.create(partitions=5)
    producer = topic.producer(hashingScheme=scheme) if scheme else topic.producer()
    expected = PARTITIONS[scheme or "JavaStringHash"]
    assert [message_id(producer.publish(0, key=key)).partition() for key in KEYS] == expected
    for index in range(5):
        keys = [key for key, partition in zip(KEYS, expected) if partition == index]
        assert [message.partition_key() for message in topic.partition(index).stored()] == keys


def test_messages_without_keys_stay_on_one_partition_unless_told(topic: Topic) -> None:
    topic.create(partitions=3)
    single, rotating = topic.producer(), topic.producer(messageRoutingMode="RoundRobinPartition")
    assert len({message_id(single.publish(n)).partition() for n in range(6)}) == 1
    assert sorted(message_id(rotating.publish(n)).partition() for n in range(6)) == [0, 0, 1, 1, 2, 2]


def test_one_partition_can_be_named(topic: Topic) -> None:
    topic.create(partitions=3)
    topic.partition(1).fill([7])
    assert [len(topic.partition(index).stored()) for index in range(3)] == [0, 1, 0]


@pytest.mark.parametrize(
    ("text", "code", "context"),
    [
        pytest.param("{no", 3, None, id="json"),
        pytest.param("[]", 3, None, id="array"),
        pytest.param('{"payload": "!!", "context": "c"}', 7, "c", id="base64"),
        pytest.param('{"context": "c"}', 7, "c", id="payload"),
        pytest.param('{"payload": "", "eventTime": "noon", "context": "c"}', 7, "c", id="time"),
    ],
)
def test_a_bad_frame_is_answered_and_the_next_is_stored(topic: Topic, text: str, code: int, context: str) -> None:
    producer = topic.producer()
    producer.connection.send(text)
    reply = producer.receive()
    assert (reply["result"], reply.get("context")) == (f"send-error:{code}", context)
    assert reply["errorMsg"] and "messageId" not in reply
    producer.publish(1)
    assert [message.data() for message in topic.stored()] == [b"1"]


def test_a_failed_send_is_answered(topic: Topic) -> None:
    producer = topic.producer()
    producer.publish(1)
    topic.admin("POST", "terminate")
    reply = producer.ask(payload="", context="c")
    assert (reply["result"], reply["context"]) == ("send-error:8", "c")
