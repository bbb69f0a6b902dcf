"""Producers, consumers and readers on one topic."""

import os
import time

import pulsar
import pytest
from pulsar import CompressionType, ConsumerType, InitialPosition, MessageId

from support import PATIENCE_MS, QUIET, numbers, publish, read_all, receive


def test_a_message_keeps_its_key_and_properties_over_tls(topic):
    client = pulsar.Client(os.environ["TLS_URL"], tls_trust_certs_file_path=os.environ["TLS_CA"], logger=QUIET)
    consumer = client.subscribe(topic, "s")
    sent = client.create_producer(topic).send(b"hello", properties={"a": "b"}, partition_key="k")
    message = consumer.receive(PATIENCE_MS)
    assert (message.data(), message.properties(), message.partition_key()) == (b"hello", {"a": "b"}, "k")
    assert (message.message_id().ledger_id(), message.message_id().entry_id()) == (sent.ledger_id(), 0)
    client.close()


@pytest.mark.parametrize("compression", CompressionType.__members__.values(), ids=str)
def test_batches_arrive_whole_and_in_order(client, topic, compression):
    consumer = client.subscribe(topic, "s")
    producer = client.create_producer(
        topic, batching_enabled=True, block_if_queue_full=True, compression_type=compression
    )
    for number in range(5000):
        producer.send_async(str(number).encode(), None)
    producer.flush()
    assert numbers(receive(consumer, 5000)) == list(range(5000))


def test_acknowledged_messages_do_not_come_again(client, topic):
    publish(client, topic, range(10))
    consumer = client.subscribe(topic, "s", initial_position=InitialPosition.Earliest)
    messages = receive(consumer, 10)
    consumer.acknowledge_cumulative(messages[3])
    consumer.acknowledge(messages[5])
    consumer.acknowledge(messages[8])
    consumer.close()
    assert numbers(receive(client.subscribe(topic, "s"), 4)) == [4, 6, 7, 9]


def test_a_second_exclusive_consumer_is_refused(client, topic):
    first = client.subscribe(topic, "s")
    with pytest.raises(pulsar.ConsumerBusy):
        client.subscribe(topic, "s")
    first.unsubscribe()


def test_a_negative_acknowledgement_brings_a_shared_message_again(client, topic):
    consumer = client.subscribe(topic, "s", consumer_type=ConsumerType.Shared, negative_ack_redelivery_delay_ms=100)
    publish(client, topic, range(2))
    consumer.negative_acknowledge(receive(consumer, 2)[1])
    again = consumer.receive(PATIENCE_MS)
    assert (again.data(), again.redelivery_count()) == (b"1", 1)


def test_readers_start_where_they_are_told(client, topic):
    assert read_all(client.create_reader(topic, MessageId.earliest)) == []
    ids = publish(client, topic, range(5))
    assert read_all(client.create_reader(topic, MessageId.earliest)) == [0, 1, 2, 3, 4]
    assert read_all(client.create_reader(topic, ids[2])) == [3, 4]
    assert read_all(client.create_reader(topic, ids[2], start_message_id_inclusive=True)) == [2, 3, 4]
    assert read_all(client.create_reader(topic, MessageId.latest)) == []
    assert read_all(client.create_reader(topic, MessageId.latest, start_message_id_inclusive=True)) == [4]


def test_consumers_and_readers_seek_by_id_and_by_time(client, topic):
    ids = publish(client, topic, range(5))
    middle = int(time.time() * 1000) + 1
    while time.time() * 1000 <= middle:
        pass
    publish(client, topic, range(5, 8))
    consumer = client.subscribe(topic, "s", start_message_id_inclusive=True)
    reader = client.create_reader(topic, MessageId.latest, start_message_id_inclusive=True)
    for target, first in [(ids[3], 3), (MessageId.earliest, 0), (middle, 5)]:
        consumer.seek(target)
        reader.seek(target)
        assert numbers(receive(consumer, 8 - first)) == read_all(reader) == list(range(first, 8))
    assert consumer.get_last_message_id().entry_id() == 7


def test_a_missing_namespace_is_reported(client):
    with pytest.raises(pulsar.TopicNotFound):
        client.create_producer("persistent://public/nowhere/t")


def test_an_unknown_listener_is_refused_without_retries(topic):
    client = pulsar.Client(os.environ["GEMINGA_URL"], listener_name="nowhere", logger=QUIET)
    with pytest.raises(pulsar.NotAllowedError):
        client.create_producer(topic)
    client.close()
