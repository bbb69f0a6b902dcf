import static org.junit.Assert.assertEquals;
import static org.junit.Assume.assumeTrue;

import org.apache.pulsar.client.api.v5.Checkpoint;
import org.junit.Test;

/** Pulsar itself tells open clients nothing when partitions are added. */
public class GrowthTest extends Fixture {
    @Test
    public void openClientsUseAddedPartitions() throws Exception {
        assumeTrue(partitions > 0);
        var producer = producer().create();
        var queue = queue().subscribe();
        var reader = from(Checkpoint.earliest()).create();
        admin.topics().updatePartitionedTopic(topic, partitions + 1);
        int sent = 0;
        while (admin.topics().getStats(topic + "-partition-" + partitions).getMsgInCounter() == 0) {
            producer.newMessage().value("" + sent++).send();
        }
        assertEquals(range(0, sent), sorted(take(queue::receive, sent)));
        assertEquals(range(0, sent), sorted(take(reader::receive, sent)));
    }
}
