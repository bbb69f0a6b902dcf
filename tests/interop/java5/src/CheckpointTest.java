import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertNull;

import org.apache.pulsar.client.api.v5.Checkpoint;
import org.junit.Test;

public class CheckpointTest extends Fixture {
    @Test
    public void aConsumerResumesFromASavedCheckpoint() throws Exception {
        publish(producer(), 0, 200);
        var first = from(Checkpoint.earliest()).create();
        var messages = take(first::receive, 77);
        var saved = first.checkpoint().toByteArray();
        first.close();
        var second = from(Checkpoint.fromByteArray(saved)).create();
        messages.addAll(take(second::receive, 123));
        assertEquals(range(0, 200), sorted(messages));
        assertNull(second.receive(QUIET));
    }

    @Test
    public void latestSkipsWhatIsStored() throws Exception {
        publish(producer(), 0, 30);
        var consumer = from(Checkpoint.latest()).create();
        publish(producer(), 30, 60);
        assertEquals(range(30, 60), sorted(take(consumer::receive, 30)));
        assertNull(consumer.receive(QUIET));
    }

    @Test
    public void aCheckpointOfAnEmptyTopicMissesNothing() throws Exception {
        var first = from(Checkpoint.latest()).create();
        var saved = first.checkpoint().toByteArray();
        first.close();
        publish(producer(), 0, 30);
        assertEquals(range(0, 30), sorted(take(from(Checkpoint.fromByteArray(saved)).create()::receive, 30)));
    }
}
