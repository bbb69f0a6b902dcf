"""Consuming over WebSocket."""

import time
from base64 import b64decode

import pulsar
import pytest
from websockets.exceptions import ConnectionClosed

from frames import Frame, Socket, message_id, millis, numbers
from topic import Topic, eventually

TYPES = ["Exclusive", "Failover", "Shared", "Key_Shared"]


def gather(consumers: list[Socket], count: int) -> list[list[Frame]]:
    shares: list[list[Frame]] = [[] for _ in consumers]

    def has_all() -> bool:
        for share, consumer in zip(shares, consumers):
            share += consumer.until_quiet()
        return sum(map(len, shares)) >= count

    eventually(has_all)
    return shares


def test_a_delivery_has_these_fields(topic: Topic) -> None:
    producer = topic.producer()
    bare_id = producer.publish(1)
    full_id = producer.publish(2, key="k", properties={"a": "b"}, eventTime="2024-01-02T03:04:05.6Z")
    bare, full = topic.consumer().take(2)
    published = [millis(frame.pop("publishTime")) for frame in (bare, full)]
    assert published == [message.publish_timestamp() for message in topic.stored()]
    assert abs(published[0] / 1000 - time.time()) < 60
    assert bare == {"messageId": bare_id, "payload": "MQ==", "properties": {}, "redeliveryCount": 0}
    assert millis(full.pop("eventTime")) == 1_704_164_645_600
    assert full == {"messageId": full_id, "payload": "Mg==", "properties": {"a": "b"}, "redeliveryCount": 0, "key": "k"}


def test_a_subscription_is_exclusive_and_starts_at_the_end_by_default(topic: Topic) -> None:
    topic.fill([1])
    consumer = topic.open("consumer", "/s")
    topic.fill([2])
    assert numbers(consumer.take(1)) == [2]
    assert topic.subscription()["type"] == "Exclusive"


def test_names_in_the_path_are_decoded(topic: Topic) -> None:
    topic.open("consumer", "/night%20shift")
    assert topic.admin("GET", "subscriptions") == ["night shift"]


@pytest.mark.parametrize("kind", TYPES)
def test_only_what_was_not_acknowledged_comes_again(topic: Topic, kind: str) -> None:
    topic.fill(range(5))
    consumer = topic.consumer(subscriptionType=kind, consumerName="first")
    frames = consumer.take(5)
    assert numbers(frames) == [0, 1, 2, 3, 4]
    stats = topic.subscription()
    assert (stats["type"], [one["consumerName"] for one in stats["consumers"]]) == (kind, ["first"])
    consumer.acknowledge(frames[0], frames[2], frames[3])
    topic.leave(consumer)
    successor = topic.consumer(subscriptionType=kind)
    assert numbers(successor.take(2) + successor.until_quiet()) == [1, 4]


def test_shared_consumers_split_the_messages(topic: Topic) -> None:
    consumers = [topic.consumer(subscriptionType="Shared") for _ in range(2)]
    eventually(lambda: all(one["availablePermits"] for one in topic.subscription()["consumers"]))
    topic.fill(range(60))
    one, other = gather(consumers, 60)
    assert one and other
    assert sorted(numbers(one + other)) == list(range(60))


def test_key_shared_consumers_split_the_keys(topic: Topic) -> None:
    consumers = [topic.consumer(subscriptionType="Key_Shared") for _ in range(2)]
    producer = topic.producer()
    for number in range(120):
        producer.publish(number, key=f"key-{number % 40}")
    one, other = gather(consumers, 120)
    assert one and other
    assert not {frame["key"] for frame in one} & {frame["key"] for frame in other}
    assert sorted(numbers(one + other)) == list(range(120))


def test_a_standby_takes_over(topic: Topic) -> None:
    consumers = {name: topic.consumer(subscriptionType="Failover", consumerName=name) for name in "ab"}
    active = consumers.pop(topic.subscription()["activeConsumerName"])
    [standby] = consumers.values()
    topic.fill(range(3))
    active.acknowledge(active.take(3)[0])
    eventually(lambda: topic.subscription()["msgBacklog"] == 2)
    assert not standby.until_quiet()
    active.connection.close()
    assert numbers(standby.take(2)) == [1, 2]


@pytest.mark.parametrize("is_batched", [False, True])
def test_the_queue_size_bounds_what_is_unacknowledged(topic: Topic, is_batched: bool) -> None:
    if is_batched:
        topic.fill_one_batch(10)
    else:
        topic.fill(range(10))
    consumer = topic.consumer(receiverQueueSize=3)
    frames = consumer.take(3)
    assert not consumer.until_quiet()
    consumer.acknowledge(*frames[:2])
    assert numbers(consumer.take(2) + consumer.until_quiet()) == [3, 4]


def test_a_long_backlog_flows_through_a_small_queue(topic: Topic) -> None:
    topic.fill_one_batch(300)
    topic.fill(range(300, 400))
    consumer = topic.consumer(receiverQueueSize=7)
    for number in range(400):
        frame = consumer.receive()
        assert numbers([frame]) == [number]
        consumer.acknowledge(frame)
    eventually(lambda: topic.subscription()["msgBacklog"] == 0)


def test_pull_mode_delivers_what_is_permitted(topic: Topic) -> None:
    topic.fill(range(4))
    consumer = topic.consumer(pullMode="true")
    assert not consumer.until_quiet()
    consumer.send(type="permit", permitMessages=2)
    frames = consumer.take(2)
    consumer.acknowledge(*frames)
    assert numbers(frames + consumer.until_quiet()) == [0, 1]
    consumer.send(type="permit", permitMessages=3)
    assert numbers(consumer.take(2)) == [2, 3]
    topic.fill([4, 5])
    assert numbers(consumer.take(1) + consumer.until_quiet()) == [4]


@pytest.mark.parametrize("kind", TYPES)
def test_a_rejected_message_comes_again_after_the_delay(topic: Topic, kind: str) -> None:
    topic.fill(range(2))
    consumer = topic.consumer(subscriptionType=kind, negativeAckRedeliveryDelay=1000)
    first, second = consumer.take(2)
    consumer.acknowledge(second)
    start = time.monotonic()
    consumer.reject(first)
    again = consumer.receive()
    assert time.monotonic() - start > 0.5  # Pulsar rounds the time down.
    assert again["messageId"] == first["messageId"]
    assert again["redeliveryCount"] == 1 or "Shared" not in kind
    assert not consumer.until_quiet()


def test_a_message_comes_again_after_the_ack_timeout(topic: Topic) -> None:
    topic.fill(range(2))
    consumer = topic.consumer(subscriptionType="Shared", ackTimeoutMillis=1000)
    consumer.acknowledge(consumer.take(2)[0])
    again = consumer.receive()
    assert (numbers([again]), again["redeliveryCount"]) == ([1], 1)


@pytest.mark.geminga_only("a message that has timed out keeps its place in Pulsar's queue")
def test_timeouts_do_not_use_up_the_queue(topic: Topic) -> None:
    topic.fill([1])
    consumer = topic.consumer(subscriptionType="Shared", ackTimeoutMillis=1000, receiverQueueSize=2)
    assert [frame["redeliveryCount"] for frame in consumer.take(4)] == [0, 1, 2, 3]


@pytest.mark.parametrize("is_named", [False, True])
def test_a_message_rejected_too_often_becomes_a_dead_letter(topic: Topic, is_named: bool) -> None:
    dead = topic.suffixed("-dead" if is_named else "-s-DLQ")
    letters = dead.consumer()
    topic.producer().publish(7, key="k", properties={"a": "b"})
    naming = {"deadLetterTopic": dead.name} if is_named else {}
    consumer = topic.consumer(subscriptionType="Shared", negativeAckRedeliveryDelay=100, maxRedeliverCount=2, **naming)
    for count in range(3):
        frame = consumer.receive()
        assert frame["redeliveryCount"] == count
        consumer.reject(frame)
    letter = letters.receive()
    assert (numbers([letter]), letter["key"]) == ([7], "k")
    assert letter["properties"]["ORIGIN_MESSAGE_ID"]
    assert letter["properties"].items() >= {"a": "b", "REAL_TOPIC": topic.name, "REAL_SUBSCRIPTION": "s"}.items()
    eventually(lambda: topic.subscription()["msgBacklog"] == 0)
    assert not consumer.until_quiet()


def test_a_message_that_times_out_too_often_becomes_a_dead_letter(topic: Topic) -> None:
    letters = topic.suffixed("-s-DLQ").consumer()
    topic.fill([7])
    consumer = topic.consumer(subscriptionType="Shared", ackTimeoutMillis=1000, maxRedeliverCount=1)
    assert numbers(letters.take(1)) == [7]
    assert numbers(consumer.until_quiet()) == [7, 7]


def test_the_end_of_a_terminated_topic_is_reported(topic: Topic) -> None:
    topic.fill([1])
    consumer = topic.consumer()
    consumer.acknowledge(consumer.receive())
    assert consumer.ask(type="isEndOfTopic") == {"endOfTopic": False}
    topic.admin("POST", "terminate")
    eventually(consumer.is_at_end)


def test_a_consumer_can_unsubscribe(topic: Topic) -> None:
    consumer = topic.consumer()
    assert topic.admin("GET", "subscriptions") == ["s"]
    consumer.send(type="unsubscribe")
    eventually(lambda: topic.admin("GET", "subscriptions") == [])


@pytest.mark.parametrize("compression", ["NONE", "LZ4", "ZLib", "ZSTD", "SNAPPY"])
def test_batches_are_split_and_decompressed(topic: Topic, compression: str) -> None:
    topic.fill_one_batch(5, compression_type=getattr(pulsar.CompressionType, compression))
    consumer = topic.consumer()
    frames = consumer.take(5)
    assert numbers(frames) == list(range(5))
    for n, frame in enumerate(frames):
        assert (frame["key"], frame["properties"]) == (f"k{n}", {"n": str(n)})
        assert message_id(frame["messageId"]).batch_index() == n
    consumer.acknowledge(*frames)
    eventually(lambda: topic.subscription()["msgBacklog"] == 0)


def test_part_of_a_batch_can_be_acknowledged(topic: Topic) -> None:
    topic.fill_one_batch(3)
    consumer = topic.consumer(subscriptionType="Shared")
    frames = consumer.take(3)
    consumer.acknowledge(frames[0], frames[2])
    topic.leave(consumer)
    successor = topic.consumer(subscriptionType="Shared")
    assert numbers(successor.take(1) + successor.until_quiet()) == [1]


def test_chunks_are_joined(topic: Topic) -> None:
    data = bytes(range(256)) * 24_000
    topic.broker.client.create_producer(topic.name, chunking_enabled=True).send(data)
    consumer = topic.consumer()
    frame = consumer.receive()
    assert b64decode(frame["payload"]) == data
    consumer.acknowledge(frame)
    eventually(lambda: topic.subscription()["msgBacklog"] == 0)


@pytest.mark.parametrize("kind", TYPES)
def test_all_partitions_are_consumed(topic: Topic, kind: str) -> None:
    topic.create(partitions=3)
    consumer, producer = topic.consumer(subscriptionType=kind), topic.producer()
    ids = [producer.publish(number, key=f"key-{number % 6}") for number in range(30)]
    frames = consumer.take(30)
    assert {frame["messageId"] for frame in frames} == set(ids)
    for key in range(6):
        assert numbers(frame for frame in frames if frame["key"] == f"key-{key}") == list(range(key, 30, 6))
    consumer.acknowledge(*frames)
    eventually(lambda: not any(topic.partition(index).subscription()["msgBacklog"] for index in range(3)))


def test_an_id_that_is_not_base64_closes_the_socket(topic: Topic) -> None:
    consumer = topic.consumer()
    with pytest.raises(ConnectionClosed):
        consumer.ask(messageId="!!")


@pytest.mark.geminga_only("Pulsar tries a close code that does not exist, and the socket hangs")
def test_bad_json_closes_the_socket(topic: Topic) -> None:
    consumer = topic.consumer()
    consumer.connection.send("{no")
    with pytest.raises(ConnectionClosed):
        consumer.receive()
