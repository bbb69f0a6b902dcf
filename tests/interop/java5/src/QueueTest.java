import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertNull;

import java.time.Duration;
import java.util.List;
import org.apache.pulsar.client.api.v5.config.BackoffPolicy;
import org.apache.pulsar.client.api.v5.config.BatchingPolicy;
import org.apache.pulsar.client.api.v5.config.DeadLetterPolicy;
import org.apache.pulsar.client.api.v5.config.ProcessingTimeoutPolicy;
import org.apache.pulsar.client.api.v5.schema.Schema;
import org.junit.Test;

public class QueueTest extends Fixture {
    static final BackoffPolicy SOON = BackoffPolicy.exponential(Duration.ofMillis(100), Duration.ofMillis(200));

    @Test
    public void acknowledgementsEmptyTheBacklog() throws Exception {
        var consumer = queue().subscribe();
        publish(producer(), 0, 500);
        var messages = take(consumer::receive, 500);
        assertEquals(range(0, 500), sorted(messages));
        messages.forEach(message -> consumer.acknowledge(message.id()));
        eventually(() -> backlog() == 0);
    }

    @Test
    public void aSuccessorGetsWhatWasNotAcknowledged() throws Exception {
        publish(producer().batchingPolicy(BatchingPolicy.ofDisabled()), 0, 20);
        var first = queue().subscribe();
        for (var message : take(first::receive, 20)) {
            if (Integer.parseInt(message.value()) >= 5) {
                first.acknowledge(message.id());
            }
        }
        first.close();
        var second = queue().subscribe();
        assertEquals(range(0, 5), sorted(take(second::receive, 5)));
        assertNull(second.receive(QUIET));
    }

    @Test
    public void aRejectedMessageComesAgain() throws Exception {
        var consumer = queue().negativeAckRedeliveryBackoff(SOON).subscribe();
        publish(producer(), 7, 8);
        consumer.negativeAcknowledge(consumer.receive().id());
        var again = consumer.receive();
        assertEquals("7", again.value());
        assertEquals(1, again.redeliveryCount());
    }

    @Test
    public void aMessageComesAgainAfterTheProcessingTimeout() throws Exception {
        var consumer = queue().processingTimeout(ProcessingTimeoutPolicy.of(Duration.ofSeconds(1))).subscribe();
        publish(producer(), 7, 8);
        assertEquals(List.of(7, 7), sorted(take(consumer::receive, 2)));
    }

    /** The client names the default dead-letter topic with topic://, whatever the source is called. */
    @Test
    public void aMessageRejectedTooOftenBecomesADeadLetter() throws Exception {
        var letters = client.newQueueConsumer(Schema.bytes())
                .topic(topic.replace("persistent://", "topic://") + "-DLQ").subscriptionName("s").subscribe();
        var consumer = queue().negativeAckRedeliveryBackoff(SOON)
                .deadLetterPolicy(DeadLetterPolicy.builder().maxRedeliverCount(1).build()).subscribe();
        publish(producer(), 7, 8);
        consumer.negativeAcknowledge(consumer.receive().id());
        consumer.negativeAcknowledge(consumer.receive().id());
        assertEquals("7", new String(letters.receive().value()));
        eventually(() -> backlog() == 0);
    }
}
