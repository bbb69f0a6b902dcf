import static org.junit.Assert.assertNotNull;

import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.stream.IntStream;
import org.apache.pulsar.client.admin.PulsarAdmin;
import org.apache.pulsar.client.api.v5.*;
import org.apache.pulsar.client.api.v5.config.SubscriptionInitialPosition;
import org.apache.pulsar.client.api.v5.schema.Schema;
import org.junit.AfterClass;
import org.junit.Before;
import org.junit.BeforeClass;
import org.junit.Rule;
import org.junit.rules.TestName;
import org.junit.rules.Timeout;
import org.junit.runner.RunWith;
import org.junit.runners.Parameterized;

/** Runs each test with the v5 API on a plain topic and on a partitioned one. tests/interop/run sets the environment. */
@RunWith(Parameterized.class)
public abstract class Fixture {
    static final String URL = System.getenv("GEMINGA_URL");
    static final String NAMESPACE = System.getenv("NAMESPACE");
    static final Duration PATIENCE = Duration.ofSeconds(30);
    static final Duration QUIET = Duration.ofMillis(500);
    static final int KEYS = 20;
    static PulsarClient client;
    static PulsarAdmin admin;

    @Rule public final TestName test = new TestName();
    @Rule public final Timeout timeout = Timeout.seconds(120);
    @Parameterized.Parameter public int partitions;
    String topic;

    interface Source {
        Message<String> receive(Duration timeout) throws Exception;
    }

    @Parameterized.Parameters(name = "{0}")
    public static List<Integer> partitionCounts() {
        return List.of(0, 3);
    }

    @BeforeClass
    public static void connect() throws Exception {
        client = PulsarClient.builder().serviceUrl(URL).build();
        admin = PulsarAdmin.builder().serviceHttpUrl(System.getenv("GEMINGA_ADMIN_URL")).build();
    }

    @Before
    public void createTopic() throws Exception {
        topic = "persistent://" + NAMESPACE + "/" + test.getMethodName().replaceAll("\\W", "_");
        if (partitions == 0) {
            admin.topics().createNonPartitionedTopic(topic);
        } else {
            admin.topics().createPartitionedTopic(topic, partitions);
        }
        // It keeps the messages for readers.
        admin.topics().createSubscription(topic, "keep", org.apache.pulsar.client.api.MessageId.earliest);
    }

    @AfterClass
    public static void disconnect() throws Exception {
        client.close();
        admin.close();
    }

    ProducerBuilder<String> producer() {
        return client.newProducer(Schema.string()).topic(topic);
    }

    QueueConsumerBuilder<String> queue() {
        return client.newQueueConsumer(Schema.string()).topic(topic).subscriptionName("s")
                .subscriptionInitialPosition(SubscriptionInitialPosition.EARLIEST);
    }

    CheckpointConsumerBuilder<String> from(Checkpoint start) {
        return client.newCheckpointConsumer(Schema.string()).topic(topic).startPosition(start);
    }

    /** Sends the numbers from first up to end, which take turns among the keys. */
    static void publish(ProducerBuilder<String> builder, int first, int end) throws Exception {
        var producer = builder.create();
        IntStream.range(first, end)
                .mapToObj(n -> producer.async().newMessage().key("key-" + n % KEYS).value("" + n).send())
                .toList()
                .forEach(CompletableFuture::join);
        producer.close();
    }

    static List<Message<String>> take(Source source, int count) throws Exception {
        var messages = new ArrayList<Message<String>>();
        while (messages.size() < count) {
            var message = source.receive(PATIENCE);
            assertNotNull("only " + messages.size() + " of " + count + " came", message);
            messages.add(message);
        }
        return messages;
    }

    static List<Integer> sorted(List<Message<String>> messages) {
        return messages.stream().map(message -> Integer.valueOf(message.value())).sorted().toList();
    }

    static List<Integer> range(int first, int end) {
        return IntStream.range(first, end).boxed().toList();
    }

    static void eventually(Callable<Boolean> condition) throws Exception {
        while (!condition.call()) {
            Thread.sleep(50);
        }
    }

    long backlog() throws Exception {
        var stats = partitions == 0 ? admin.topics().getStats(topic) : admin.topics().getPartitionedStats(topic, false);
        return stats.getSubscriptions().get("s").getMsgBacklog();
    }
}
