import static java.util.concurrent.TimeUnit.*;
import static org.apache.pulsar.client.api.SubscriptionType.*;
import static org.junit.Assert.*;

import java.util.*;
import java.util.concurrent.LinkedBlockingQueue;
import org.apache.pulsar.client.admin.LongRunningProcessStatus;
import org.apache.pulsar.client.api.*;
import org.apache.pulsar.client.api.PulsarClientException.*;
import org.junit.Test;

public class MessagingTest extends Fixture {
    @Test
    public void everyCompressionReachesThisClientAndTheSdk() throws Exception {
        for (var kind : CompressionType.values()) {
            var builder = producer().enableBatching(true).compressionType(kind).compressionMinMsgBodySize(0);
            publish(builder, 2 * kind.ordinal(), 2 * kind.ordinal() + 2, 1);
        }
        geminga("produce", "--compression", "lz4", "-m", "10", "-m", "11");
        geminga("produce", "--compression", "zstd", "-m", "12", "-m", "13");
        assertEquals(upTo(14), numbers(consumer(Exclusive).subscribe(), 14));
        assertEquals(upTo(10), geminga("consume", "-n", "10").lines().map(Integer::valueOf).toList());
    }

    @Test
    public void theSdkRoutesKeysAsThisClientDoesAfterALookupOverHttp() throws Exception {
        client.close();
        client = PulsarClient.builder().serviceUrl(System.getenv("GEMINGA_ADMIN_URL")).build();
        admin.topics().createPartitionedTopic(topic, 7);
        var consumer = consumer(Exclusive).subscribe();
        geminga("produce", "--key", "key-0", "-m", "5");
        var theirs = consumer.receive();
        publish(producer(), 0, 1, 1);
        assertEquals(List.of(5, "key-0"), List.of(number(theirs), theirs.getKey()));
        assertEquals(consumer.receive().getTopicName(), theirs.getTopicName());
    }

    @Test
    public void chunksCrossBothWaysOverTls() throws Exception {
        client.close();
        client = PulsarClient.builder().serviceUrl(System.getenv("TLS_URL"))
                .tlsTrustCertsFilePath(System.getenv("TLS_CA")).build();
        var payload = "abc".repeat(1000);
        producer().enableChunking(true).chunkMaxMessageSize(1000).create().send(payload.getBytes());
        assertEquals(payload + "\n", geminga("consume", "-n", "1"));
        geminga("produce", "--chunking", "--size", "6M");
        var consumer = consumer(Exclusive).subscribe();
        assertEquals(List.of(3000, 6 << 20), List.of(consumer.receive().size(), consumer.receive().size()));
    }

    @Test
    public void aReaderSeeks() throws Exception {
        publish(producer(), 0, 3, 1);
        var reader = client.newReader().topic(topic).startMessageId(MessageId.earliest).startMessageIdInclusive().create();
        var ids = new ArrayList<MessageId>();
        while (reader.hasMessageAvailable()) {
            ids.add(reader.readNext().getMessageId());
        }
        assertEquals(3, ids.size());
        reader.seek(ids.get(1));
        assertEquals(1, number(reader.readNext()));
        reader.seek(System.currentTimeMillis() - HOURS.toMillis(1));
        assertEquals(0, number(reader.readNext()));
    }

    @Test
    public void failoverHandsTheUnacknowledgedToTheNextConsumer() throws Exception {
        var first = consumer(Failover).consumerName("a").isAckReceiptEnabled(true).subscribe();
        var second = consumer(Failover).consumerName("b").subscribe();
        publish(producer(), 0, 3, 1);
        first.acknowledgeCumulative(first.receive());
        first.close();
        assertEquals(List.of(1, 2), numbers(second, 2));
    }

    @Test
    public void keySharedKeepsEachKeyAtOneConsumer() throws Exception {
        var heard = new LinkedBlockingQueue<Map.Entry<String, String>>();
        for (var name : List.of("a", "b")) {
            consumer(Key_Shared).messageListener((own, one) -> heard.add(Map.entry(one.getKey(), name))).subscribe();
        }
        publish(producer().enableBatching(true).batcherBuilder(BatcherBuilder.KEY_BASED), 0, 90, 30);
        var owners = new HashMap<String, String>();
        for (int count = 0; count < 90; count++) {
            var one = heard.take();
            assertEquals(one.getValue(), owners.computeIfAbsent(one.getKey(), key -> one.getValue()));
        }
        assertEquals(Set.of("a", "b"), Set.copyOf(owners.values()));
    }

    @Test
    public void stickyRangesMayNotOverlap() throws Exception {
        var sticky = consumer(Key_Shared).keySharedPolicy(KeySharedPolicy.stickyHashRange().ranges(Range.of(0, 65535)));
        var consumer = sticky.subscribe();
        assertThrows(ConsumerAssignException.class, sticky::subscribe);
        publish(producer(), 0, 5, 5);
        assertEquals(upTo(5), numbers(consumer, 5));
    }

    @Test
    public void theBetterPriorityGetsEverything() throws Exception {
        consumer(Shared).priorityLevel(1).subscribe();
        var better = consumer(Shared).subscribe();
        awaitPermits(2);
        publish(producer(), 0, 10, 1);
        assertEquals(upTo(10), numbers(better, 10));
    }

    @Test
    public void aPatternFindsNewTopicsAndPartitions() throws Exception {
        admin.topics().createPartitionedTopic(topic, 2);
        var consumer = client.newConsumer().topicsPattern("persistent://" + NAMESPACE + "/aPattern.*")
                .patternAutoDiscoveryPeriod(1, SECONDS).autoUpdatePartitionsInterval(1, SECONDS).subscriptionName("s")
                .subscriptionInitialPosition(SubscriptionInitialPosition.Earliest).subscribe();
        admin.topics().updatePartitionedTopic(topic, 3);
        publish(producer(), 0, 20, 20);
        publish(producer().topic(topic + "Too"), 20, 21, 1);
        assertEquals(upTo(21), numbers(consumer, 21).stream().sorted().toList());
    }

    @Test
    public void aWatcherFindsANewTopicWithoutPolling() throws Exception {
        var consumer = client.newConsumer().topicsPattern(topic + "-\\d+").patternAutoDiscoveryPeriod(1, HOURS)
                .subscriptionName("s").subscriptionInitialPosition(SubscriptionInitialPosition.Earliest).subscribe();
        for (var n = 0; n < 3; n++) {
            publish(producer().topic(topic + "-x" + n), 9, 10, 1);
            publish(producer().topic(topic + "-" + n), n, n + 1, 1);
            assertEquals(List.of(n), numbers(consumer, 1));
        }
    }

    @Test
    public void onlyTheUnacknowledgedPartOfABatchComesAgain() throws Exception {
        publish(producer().enableBatching(true).batchingMaxPublishDelay(1, HOURS), 0, 4, 1);
        var builder = consumer(Shared).enableBatchIndexAcknowledgment(true).isAckReceiptEnabled(true);
        try (var consumer = builder.subscribe()) {
            consumer.acknowledge(consumer.receive());
            consumer.receive();
            consumer.acknowledge(consumer.receive());
        }
        assertEquals(List.of(1, 3), numbers(builder.subscribe(), 2));
    }

    @Test
    public void retriesAndNegativeAcknowledgementsLeadToTheDeadLetterTopic() throws Exception {
        var policy = DeadLetterPolicy.builder().maxRedeliverCount(1).retryLetterTopic(topic + "-retry")
                .deadLetterTopic(topic + "-dead").initialSubscriptionName("s").build();
        var consumer = consumer(Shared).enableRetry(true).deadLetterPolicy(policy)
                .negativeAckRedeliveryDelay(10, MILLISECONDS).subscribe();
        publish(producer(), 7, 8, 1);
        consumer.reconsumeLater(consumer.receive(), 10, MILLISECONDS);
        for (int count = 0; count < 2; count++) {
            var message = consumer.receive();
            assertEquals(List.of(topic + "-retry", count), List.of(message.getTopicName(), message.getRedeliveryCount()));
            consumer.negativeAcknowledge(message);
        }
        topic += "-dead";
        assertEquals(List.of(7), numbers(consumer(Shared).subscribe(), 1));
    }

    @Test
    public void redeliveriesAreCountedAcrossAReconnect() throws Exception {
        var builder = consumer(Shared).negativeAckRedeliveryDelay(10, MILLISECONDS);
        publish(producer(), 0, 1, 1);
        try (var first = builder.subscribe()) {
            first.negativeAcknowledge(first.receive());
            assertEquals(1, first.receive().getRedeliveryCount());
        }
        assertNotEquals(0, builder.subscribe().receive().getRedeliveryCount());
    }

    @Test
    public void aDelayedMessageWaitsThroughAnUnload() throws Exception {
        var consumer = consumer(Shared).subscribe();
        long due = System.currentTimeMillis() + 2000;
        producer().create().newMessage().value("1".getBytes()).deliverAt(due).send();
        admin.topics().unload(topic);
        assertEquals(List.of(1), numbers(consumer, 1));
        assertTrue(System.currentTimeMillis() >= due);
    }

    @Test
    public void aRepeatedSequenceIdIsStoredOnce() throws Exception {
        admin.topics().createNonPartitionedTopic(topic);
        admin.topicPolicies().setDeduplicationStatus(topic, true);
        publish(producer().producerName("p"), 0, 3, 1);
        admin.topics().unload(topic);
        var producer = producer().producerName("p").create();
        assertEquals(2, producer.getLastSequenceId());
        for (int id = 1; id < 4; id++) {
            producer.newMessage().sequenceId(id).value(("" + id).getBytes()).send();
        }
        assertEquals(upTo(4), numbers(consumer(Exclusive).subscribe(), 4));
    }

    @Test
    public void encryptedChunksPassThrough() throws Exception {
        var payload = new byte[12 << 20];
        new Random(1).nextBytes(payload);
        producer().enableChunking(true).addEncryptionKey("k")
                .defaultCryptoKeyReader("file://" + System.getenv("PUBLIC_KEY")).create().send(payload);
        var consumer = consumer(Shared).defaultCryptoKeyReader("file://" + System.getenv("PRIVATE_KEY")).subscribe();
        assertArrayEquals(payload, consumer.receive().getData());
    }

    @Test
    public void anExclusiveProducerIsAloneUntilItLeavesOrIsFenced() throws Exception {
        var first = producer().accessMode(ProducerAccessMode.Exclusive).create();
        assertThrows(ProducerFencedException.class, producer().accessMode(ProducerAccessMode.Exclusive)::create);
        var waiting = producer().accessMode(ProducerAccessMode.WaitForExclusive).createAsync();
        first.send("0".getBytes());
        assertFalse(waiting.isDone());
        first.close();
        waiting.get().send("1".getBytes());
        producer().accessMode(ProducerAccessMode.ExclusiveWithFencing).create().send("2".getBytes());
        assertThrows(ProducerFencedException.class, () -> waiting.join().send("3".getBytes()));
        assertEquals(upTo(3), numbers(consumer(Exclusive).subscribe(), 3));
    }

    @Test
    public void aTerminatedTopicIsReadToItsEnd() throws Exception {
        var consumer = consumer(Exclusive).subscribe();
        publish(producer(), 0, 1, 1);
        admin.topics().terminateTopic(topic);
        assertThrows(TopicTerminatedException.class, producer()::create);
        consumer.acknowledge(consumer.receive());
        eventually(consumer::hasReachedEndOfTopic);
    }

    @Test
    public void aNonPersistentTopicServesOnlyThosePresent() throws Exception {
        topic = "non-" + topic;
        publish(producer(), 0, 1, 1);
        var consumer = consumer(Exclusive).subscribe();
        awaitPermits(1);
        publish(producer(), 1, 2, 1);
        assertEquals(List.of(1), numbers(consumer, 1));
    }

    @Test
    public void compactionKeepsEachKeysLastValue() throws Exception {
        publish(producer().enableBatching(true).batchingMaxMessages(4), 0, 10, 3);
        producer().create().newMessage().key("key-1").value(null).send();
        admin.topics().triggerCompaction(topic);
        eventually(() -> admin.topics().compactionStatus(topic).status == LongRunningProcessStatus.Status.SUCCESS);
        assertEquals(List.of(8, 9), numbers(consumer(Exclusive).readCompacted(true).subscribe(), 2));
        assertEquals(Set.of("key-0", "key-2"), client.newTableView().topic(topic).create().keySet());
    }
}
