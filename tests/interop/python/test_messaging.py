"""Subscription types, partitions, and what producers can ask for."""

import json
import os
import queue
import re
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pulsar
import pytest
from pulsar import CompressionType, ConsumerType, InitialPosition, MessageId, ProducerAccessMode

from support import PATIENCE_MS, QUIET, admin, eventually, geminga, numbers, publish, read_all, receive

SHARED = {"consumer_type": ConsumerType.Shared}
EARLIEST = {"initial_position": InitialPosition.Earliest}


def listen(client, topic, options):
    """Subscribes once for each of `options`. The queue gets each message with its consumer's index."""
    heard = queue.Queue()
    for index, own in enumerate(options):
        client.subscribe(topic, "s", message_listener=lambda _, message, i=index: heard.put((i, message)), **own)
    return heard


def test_failover_hands_the_unacknowledged_to_the_next_consumer(client, topic):
    first, second = (client.subscribe(topic, "s", ConsumerType.Failover, consumer_name=name) for name in "ab")
    publish(client, topic, range(4))
    first.acknowledge_cumulative(receive(first, 4)[1])
    first.close()
    assert numbers(receive(second, 2)) == [2, 3]


def test_key_shared_keeps_each_key_at_one_consumer_and_in_order(client, topic):
    heard = listen(client, topic, [{"consumer_type": ConsumerType.KeyShared}] * 2)
    publish(client, topic, range(90), key=lambda number: f"key-{number % 30}")
    found = [(index, int(message.data())) for index, message in (heard.get() for _ in range(90))]
    assert {index for index, _ in found} == {0, 1}
    for key in range(30):
        own = [pair for pair in found if pair[1] % 30 == key]
        assert own == [(own[0][0], number) for number in range(key, 90, 30)]


def test_sticky_ranges_may_not_overlap(client, topic):
    def sticky(*span):
        policy = pulsar.ConsumerKeySharedPolicy(pulsar.KeySharedMode.Sticky, sticky_ranges=[span])
        return client.subscribe(topic, "s", ConsumerType.KeyShared, key_shared_policy=policy)

    consumers = [sticky(0, 0), sticky(1, 65535)]
    with pytest.raises(pulsar.ConsumerAssignError):
        sticky(100, 200)
    publish(client, topic, range(20), key=str)
    assert numbers(receive(consumers[1], 20)) == list(range(20))


def test_partitions_share_the_messages_and_can_grow(client, topic):
    admin("PUT", topic, "partitions", 2)
    publish(client, topic, range(20), key=str)
    admin("POST", topic, "partitions", 3)
    publish(client, topic, range(20, 40), key=str)
    messages = receive(client.subscribe(topic, "s", **EARLIEST), 40)
    assert sorted(numbers(messages)) == list(range(40))
    assert {message.topic_name() for message in messages} == {f"{topic}-partition-{index}" for index in range(3)}


def test_only_the_unacknowledged_part_of_a_batch_comes_again(client, topic):
    consumer = client.subscribe(topic, "s", batch_index_ack_enabled=True)
    producer = client.create_producer(topic, batching_enabled=True, batching_max_publish_delay_ms=PATIENCE_MS)
    for number in range(6):
        producer.send_async(str(number).encode(), None)
    producer.flush()
    for message in receive(consumer, 6)[::2]:
        consumer.acknowledge(message)
    consumer.close()
    assert numbers(receive(client.subscribe(topic, "s", batch_index_ack_enabled=True), 3)) == [1, 3, 5]


def test_redeliveries_are_counted_across_a_reconnect_up_to_the_dead_letter_topic(client, topic):
    policy = pulsar.ConsumerDeadLetterPolicy(2, f"{topic}-dead", initial_subscription_name="s")
    options = {"negative_ack_redelivery_delay_ms": 100, "dead_letter_policy": policy, **SHARED}
    consumer = client.subscribe(topic, "s", **options)
    publish(client, topic, [7])
    consumer.negative_acknowledge(consumer.receive(PATIENCE_MS))
    assert consumer.receive(PATIENCE_MS).redelivery_count() == 1
    consumer.close()
    consumer, count = client.subscribe(topic, "s", **options), 0
    while count < 2:
        message = consumer.receive(PATIENCE_MS)
        assert message.redelivery_count() > count
        count = message.redelivery_count()
        consumer.negative_acknowledge(message)
    assert numbers(receive(client.subscribe(f"{topic}-dead", "s", **EARLIEST), 1)) == [7]


def test_a_delayed_message_waits_through_an_unload(client, topic):
    consumer, producer, started = client.subscribe(topic, "s", **SHARED), client.create_producer(topic), time.time()
    producer.send(b"1", deliver_after=timedelta(seconds=2))
    admin("PUT", topic, "unload")
    assert numbers(receive(consumer, 1)) == [1]
    assert time.time() - started >= 1.99


def test_a_repeated_sequence_id_is_stored_once(client, topic):
    admin("PUT", topic, "")
    admin("POST", topic, "deduplicationEnabled", True)
    for last, ids in [(-1, [0, 1, 2]), (2, [1, 2, 3])]:
        producer = client.create_producer(topic, producer_name="p", send_timeout_millis=0)
        assert producer.last_sequence_id() == last
        for number in ids:
            producer.send(str(number).encode(), sequence_id=number)
        producer.close()
    assert read_all(client.create_reader(topic, MessageId.earliest)) == [0, 1, 2, 3]


def test_chunks_reach_one_of_two_shared_consumers(client, topic):
    heard, payload = listen(client, topic, [SHARED] * 2), os.urandom(12 << 20)
    client.create_producer(topic, chunking_enabled=True).send(payload)
    assert heard.get()[1].data() == payload


def test_encrypted_messages_pass_through(client, topic):
    keys = pulsar.CryptoKeyReader(os.environ["PUBLIC_KEY"], os.environ["PRIVATE_KEY"])
    consumer = client.subscribe(topic, "s", crypto_key_reader=keys)
    publish(client, topic, range(3), encryption_key="k", crypto_key_reader=keys, compression_type=CompressionType.LZ4)
    assert numbers(receive(consumer, 3)) == [0, 1, 2]


def test_an_exclusive_producer_is_alone_until_it_leaves_or_is_fenced(client, topic):
    def producer(mode):
        return client.create_producer(topic, access_mode=mode)

    first = producer(ProducerAccessMode.Exclusive)
    with pytest.raises(pulsar.ProducerFenced):
        producer(ProducerAccessMode.Exclusive)
    with pytest.raises(pulsar.ProducerBusy):
        producer(ProducerAccessMode.Shared)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(producer, ProducerAccessMode.WaitForExclusive)
        first.send(b"0")
        assert not waiting.done()
        first.close()
        waiting.result().send(b"1")
    producer(ProducerAccessMode.ExclusiveWithFencing).send(b"2")
    assert read_all(client.create_reader(topic, MessageId.earliest)) == [0, 1, 2]


def test_a_pattern_finds_its_topics(client, topic):
    for number, suffix in enumerate(["a1", "b1", "a2"]):
        publish(client, topic + suffix, [number])
    assert sorted(numbers(receive(client.subscribe(re.compile(topic + "a.*"), "s", **EARLIEST), 2))) == [0, 2]


def test_a_terminated_topic_is_read_but_not_written(client, topic):
    publish(client, topic, range(2))
    admin("POST", topic, "terminate")
    with pytest.raises(pulsar.TopicTerminated):
        client.create_producer(topic)
    assert read_all(client.create_reader(topic, MessageId.earliest)) == [0, 1]


def test_a_non_persistent_topic_serves_only_those_present(client, topic):
    publish(client, "non-" + topic, [0])
    consumer, producer = client.subscribe("non-" + topic, "s", **EARLIEST), client.create_producer("non-" + topic)
    producer.send(b"1")
    assert numbers(receive(consumer, 1)) == [1]


def test_topics_are_looked_up_over_http(topic):
    client = pulsar.Client(os.environ["GEMINGA_ADMIN_URL"], logger=QUIET)
    admin("PUT", topic, "partitions", 2)
    consumer = client.subscribe(re.compile(topic + ".*"), "s")
    publish(client, topic, range(4))
    assert sorted(numbers(receive(consumer, 4))) == [0, 1, 2, 3]
    client.close()


def test_compaction_keeps_each_keys_last_value(client, topic):
    publish(client, topic, range(10), key=lambda number: f"k{number % 3}")
    client.create_producer(topic).send(b"", partition_key="k1")
    admin("PUT", topic, "compaction")
    eventually(lambda: admin("GET", topic, "compaction")["status"] == "SUCCESS")
    assert read_all(client.create_reader(topic, MessageId.earliest, is_read_compacted=True)) == [8, 9]
    view = client.create_table_view(topic)
    assert (len(view), view.get("k0"), view.get("k2")) == (2, b"9", b"8")


@pytest.mark.parametrize("compression", CompressionType.__members__.values(), ids=str)
def test_the_sdk_reads_this_clients_batches(client, topic, compression):
    producer = client.create_producer(topic, batching_enabled=True, compression_type=compression)
    for number in range(50):
        producer.send_async(str(number).encode(), None, properties={"a": "b"}, partition_key=f"k{number}")
    producer.flush()
    read = [json.loads(line) for line in geminga("consume", topic, "-n", "50", "--json").splitlines()]
    expected = [(str(number), f"k{number}", {"a": "b"}) for number in range(50)]
    assert [(one["payload"], one["key"], one["properties"]) for one in read] == expected


def test_this_client_reads_the_sdks_messages_from_partitions(client, topic):
    admin("PUT", topic, "partitions", 5)
    consumer = client.subscribe(topic, "s")
    geminga("produce", topic, "--key", "some-key", "-m", "1", "-m", "2")
    messages = receive(consumer, 2)
    assert [(message.data(), message.partition_key()) for message in messages] == [
        (b"1", "some-key"),
        (b"2", "some-key"),
    ]
