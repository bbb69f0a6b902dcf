"""Reading over WebSocket."""

import pytest

from frames import numbers
from topic import Topic, eventually


@pytest.mark.parametrize("partitions", [0, 3])
@pytest.mark.parametrize("start", ["earliest", "latest", None])
def test_a_reader_starts_at_either_end(topic: Topic, start: str | None, partitions: int) -> None:
    topic.create(partitions)
    producer = topic.producer(messageRoutingMode="RoundRobinPartition")
    for number in range(3):
        producer.publish(number)
    reader = topic.reader(messageId=start) if start else topic.reader()
    for number in range(3, 6):
        producer.publish(number)
    expected = list(range(0 if start == "earliest" else 3, 6))
    assert sorted(numbers(reader.take(len(expected)) + reader.until_quiet())) == expected


def test_a_reader_starts_after_an_id(topic: Topic) -> None:
    ids = topic.fill(range(5))
    frames = topic.reader(messageId=ids[1]).take(3)
    assert numbers(frames) == [2, 3, 4]
    assert [frame["messageId"] for frame in frames] == ids[2:]


def test_a_reader_starts_inside_a_batch(topic: Topic) -> None:
    topic.fill_one_batch(5)
    frames = topic.reader(messageId="earliest").take(5)
    assert numbers(topic.reader(messageId=frames[1]["messageId"]).take(3)) == [2, 3, 4]


def test_acknowledgements_pace_a_reader(topic: Topic) -> None:
    topic.fill(range(6))
    reader = topic.reader(messageId="earliest", receiverQueueSize=2)
    frames = reader.take(2)
    assert not reader.until_quiet()
    reader.acknowledge(frames[0])
    assert numbers(reader.take(1) + reader.until_quiet()) == [2]


def test_a_reader_leaves_no_subscription(topic: Topic) -> None:
    reader = topic.reader(readerName="r")
    [subscription] = topic.admin("GET", "stats")["subscriptions"].values()
    assert [one["consumerName"] for one in subscription["consumers"]] == ["r"]
    reader.connection.close()
    eventually(lambda: not topic.admin("GET", "stats")["subscriptions"])


def test_a_reader_learns_of_the_end(topic: Topic) -> None:
    topic.fill([1])
    reader = topic.reader(messageId="earliest")
    reader.acknowledge(reader.receive())
    assert not reader.is_at_end()
    topic.admin("POST", "terminate")
    eventually(reader.is_at_end)
