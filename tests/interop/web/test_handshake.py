"""What is refused before a WebSocket opens."""

from dataclasses import replace

import pytest
from websockets.exceptions import InvalidStatus

from topic import Topic

SUFFIXES = {"producer": "", "consumer": "/s", "reader": ""}


def refusal(topic: Topic, kind: str, **query: object) -> int:
    with pytest.raises(InvalidStatus) as caught:
        topic.open(kind, SUFFIXES[kind], **query)
    return caught.value.response.status_code


@pytest.mark.parametrize("kind", SUFFIXES)
def test_a_missing_namespace(topic: Topic, kind: str) -> None:
    assert refusal(replace(topic, path="public/missing/t"), kind) == 404


def test_a_busy_subscription(topic: Topic) -> None:
    first = topic.consumer()
    assert refusal(topic, "consumer") == 409
    assert refusal(topic, "consumer", subscriptionType="Shared") == 409
    topic.leave(first)
    assert not topic.consumer().is_at_end()


def test_a_producer_name_in_use(topic: Topic) -> None:
    topic.producer(producerName="p")
    assert refusal(topic, "producer", producerName="p") == 409


def test_a_terminated_topic(topic: Topic) -> None:
    topic.fill([1])
    topic.admin("POST", "terminate")
    assert refusal(topic, "producer") == 503


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("producer", "hashingScheme", "x"),
        ("producer", "compressionType", "x"),
        ("producer", "messageRoutingMode", "x"),
        ("producer", "initialSequenceId", "x"),
        ("producer", "sendTimeoutMillis", "x"),
        ("consumer", "subscriptionType", "x"),
        ("consumer", "subscriptionInitialPosition", "x"),
        ("consumer", "receiverQueueSize", "x"),
        ("consumer", "receiverQueueSize", "-1"),
        ("consumer", "ackTimeoutMillis", "10"),
        ("consumer", "maxRedeliverCount", "0"),
        ("consumer", "deadLetterTopic", "needs-a-count"),
        ("reader", "messageId", "!!"),
        ("reader", "messageId", "aGk="),
    ],
)
def test_a_bad_parameter(topic: Topic, kind: str, name: str, value: str) -> None:
    assert refusal(topic, kind, **{name: value}) == 400
