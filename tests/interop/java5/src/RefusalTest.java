import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertThrows;
import static org.junit.Assert.assertTrue;

import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.TimeUnit;
import org.apache.pulsar.client.api.v5.Checkpoint;
import org.apache.pulsar.client.api.v5.schema.Schema;
import org.junit.Test;

/** What needs Pulsar's scalable topics. */
public class RefusalTest extends Fixture {
    /** Well before the client's own timeout of 30 s, and the client stays usable. */
    void assertRefused(CompletableFuture<?> creation) throws Exception {
        var message = assertThrows(ExecutionException.class, () -> creation.get(10, TimeUnit.SECONDS)).getMessage();
        assertTrue(message, message.contains("not supported"));
        publish(producer(), 0, 3);
        assertEquals(range(0, 3), sorted(take(queue().subscribe()::receive, 3)));
    }

    @Test
    public void streamConsumers() throws Exception {
        assertRefused(client.newStreamConsumer(Schema.string()).topic(topic).subscriptionName("r").subscribeAsync());
    }

    @Test
    public void groupedCheckpointConsumers() throws Exception {
        assertRefused(from(Checkpoint.earliest()).consumerGroup("r").createAsync());
    }

    @Test
    public void namespaceQueueConsumers() throws Exception {
        var builder = client.newQueueConsumer(Schema.string());
        assertRefused(builder.namespace(NAMESPACE).subscriptionName("r").subscribeAsync());
    }

    @Test
    public void namespaceStreamConsumers() throws Exception {
        var builder = client.newStreamConsumer(Schema.string());
        assertRefused(builder.namespace(NAMESPACE).subscriptionName("r").subscribeAsync());
    }
}
