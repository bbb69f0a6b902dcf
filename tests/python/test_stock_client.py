"""Pulsar's own Python client, unchanged, against a standalone."""

import os
import re
import subprocess
import time

import pulsar
import pytest
from pulsar import ConsumerType, InitialPosition, MessageId

PATIENCE_MS = 60_000
QUIET = pulsar.ConsoleLogger(pulsar.LoggerLevel.Error)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    command = [os.environ["GEMINGA"], "standalone", "--data-dir", data, "--port", "0", "--http-port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            urls = {"ca": str(data / "certs/ca.pem")}
            for line in process.stdout:
                if line.startswith("Try"):
                    break
                urls.update((scheme, url) for url, scheme in re.findall(r"((\S+)://\S+)", line))
            yield urls
        finally:
            process.terminate()
    assert process.returncode == 0


@pytest.fixture
def client(server):
    client = pulsar.Client(server["pulsar"], logger=QUIET)
    yield client
    client.close()


@pytest.fixture
def topic(request):
    return re.sub(r"\W", "-", request.node.name)


def publish(client, topic, numbers):
    producer = client.create_producer(topic)
    ids = [producer.send(str(number).encode()) for number in numbers]
    producer.close()
    return ids


def receive(consumer, count):
    return [consumer.receive(PATIENCE_MS) for _ in range(count)]


def numbers(messages):
    return [int(message.data()) for message in messages]


def read_all(reader):
    found = []
    while reader.has_message_available():
        found.append(reader.read_next(PATIENCE_MS))
    return numbers(found)


def test_a_message_keeps_its_key_and_properties_over_tls(server, topic):
    client = pulsar.Client(server["pulsar+ssl"], tls_trust_certs_file_path=server["ca"], logger=QUIET)
    consumer = client.subscribe(topic, "s")
    sent = client.create_producer(topic).send(b"hello", properties={"a": "b"}, partition_key="k")
    message = consumer.receive(PATIENCE_MS)
    assert (message.data(), message.properties(), message.partition_key()) == (b"hello", {"a": "b"}, "k")
    assert (message.message_id().ledger_id(), message.message_id().entry_id()) == (sent.ledger_id(), 0)
    client.close()


@pytest.mark.parametrize("compression", [pulsar.CompressionType.NONE, pulsar.CompressionType.LZ4], ids=["plain", "lz4"])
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
