import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertThrows;

import java.time.Instant;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import org.apache.pulsar.client.api.HashingScheme;
import org.apache.pulsar.client.api.PulsarClient;
import org.apache.pulsar.client.api.Schema;
import org.apache.pulsar.client.api.v5.Checkpoint;
import org.apache.pulsar.client.api.v5.PulsarClientException;
import org.apache.pulsar.client.api.v5.config.ProducerAccessMode;
import org.junit.Test;

public class ProducerTest extends Fixture {
    @Test
    public void aV4ConsumerReadsEachKeyInOrder() throws Exception {
        try (var v4 = PulsarClient.builder().serviceUrl(URL).build()) {
            var consumer = v4.newConsumer(Schema.STRING).topic(topic).subscriptionName("s").subscribe();
            publish(producer(), 0, 1000);
            var last = new HashMap<String, Integer>();
            var sources = new HashSet<String>();
            for (int count = 0; count < 1000; count++) {
                var message = consumer.receive();
                int number = Integer.parseInt(message.getValue());
                assertEquals("key-" + number % KEYS, message.getKey());
                assertEquals(last.getOrDefault(message.getKey(), number % KEYS - KEYS) + KEYS, number);
                last.put(message.getKey(), number);
                sources.add(message.getTopicName());
            }
            assertEquals(Math.max(partitions, 1), sources.size());
        }
    }

    @Test
    public void keysGoWhereV4SendsThemWithMurmur() throws Exception {
        try (var v4 = PulsarClient.builder().serviceUrl(URL).build()) {
            var consumer = v4.newConsumer(Schema.STRING).topic(topic).subscriptionName("s").subscribe();
            var old = v4.newProducer(Schema.STRING).topic(topic).hashingScheme(HashingScheme.Murmur3_32Hash).create();
            var producer = producer().create();
            for (int key = 0; key < KEYS; key++) {
                old.newMessage().key("key-" + key).value("v4").send();
                producer.newMessage().key("key-" + key).value("v5").send();
                assertEquals(consumer.receive().getTopicName(), consumer.receive().getTopicName());
            }
        }
    }

    @Test
    public void metadataArrives() throws Exception {
        var time = Instant.ofEpochMilli(1_700_000_000_000L);
        producer().create().newMessage().key("k").property("a", "b").eventTime(time).value("v").send();
        var message = from(Checkpoint.earliest()).create().receive();
        assertEquals("v", message.value());
        assertEquals(Optional.of("k"), message.key());
        assertEquals(Map.of("a", "b"), message.properties());
        assertEquals(Optional.of(time), message.eventTime());
    }

    @Test
    public void aShortNameMeansTheSameTopic() throws Exception {
        publish(producer().topic(topic.replace("persistent://", "")), 0, 3);
        assertEquals(List.of(0, 1, 2), sorted(take(queue().subscribe()::receive, 3)));
    }

    @Test
    public void aMissingTopicIsCreated() throws Exception {
        topic += "-new";
        var consumer = queue().subscribe();
        publish(producer(), 0, 3);
        assertEquals(List.of(0, 1, 2), sorted(take(consumer::receive, 3)));
    }

    @Test
    public void anExclusiveProducerKeepsOthersOut() throws Exception {
        var exclusive = producer().accessMode(ProducerAccessMode.EXCLUSIVE);
        var first = exclusive.create();
        assertThrows(PulsarClientException.class, exclusive::create);
        first.close();
        publish(exclusive, 0, 3);
        assertEquals(List.of(0, 1, 2), sorted(take(queue().subscribe()::receive, 3)));
    }
}
