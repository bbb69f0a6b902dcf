import static org.junit.Assert.assertEquals;

import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.stream.IntStream;
import org.apache.pulsar.client.admin.PulsarAdmin;
import org.apache.pulsar.client.api.*;
import org.junit.After;
import org.junit.Before;
import org.junit.Rule;
import org.junit.rules.TestName;
import org.junit.rules.Timeout;

/** Pulsar's own Java clients, and a topic for each test. tests/interop/run sets the environment. */
public abstract class Fixture {
    static final String NAMESPACE = System.getenv("NAMESPACE");

    @Rule public final TestName test = new TestName();
    @Rule public final Timeout timeout = Timeout.seconds(120);
    PulsarClient client;
    PulsarAdmin admin;
    String topic;

    ClientBuilder clientBuilder() {
        return PulsarClient.builder().serviceUrl(System.getenv("GEMINGA_URL"));
    }

    @Before
    public void connect() throws Exception {
        client = clientBuilder().build();
        admin = PulsarAdmin.builder().serviceHttpUrl(System.getenv("GEMINGA_ADMIN_URL")).build();
        topic = "persistent://" + NAMESPACE + "/" + test.getMethodName();
    }

    @After
    public void disconnect() throws Exception {
        client.close();
        admin.close();
    }

    /** Runs a command on the topic, and so the Rust SDK. */
    String geminga(String command, String... flags) throws Exception {
        var words = new ArrayList<>(List.of(System.getenv("GEMINGA"), command, topic));
        words.addAll(List.of(flags));
        var process = new ProcessBuilder(words).start();
        var output = new String(process.getInputStream().readAllBytes());
        assertEquals(new String(process.getErrorStream().readAllBytes()), 0, process.waitFor());
        return output;
    }

    ProducerBuilder<byte[]> producer() {
        return client.newProducer().topic(topic).enableBatching(false);
    }

    ConsumerBuilder<byte[]> consumer(SubscriptionType type) {
        return client.newConsumer().topic(topic).subscriptionName("s").subscriptionType(type)
                .subscriptionInitialPosition(SubscriptionInitialPosition.Earliest);
    }

    /** Sends the numbers from first up to end, which take turns among so many keys. */
    static void publish(ProducerBuilder<byte[]> builder, int first, int end, int keys) throws Exception {
        try (var producer = builder.create()) {
            var receipts = IntStream.range(first, end)
                    .mapToObj(n -> producer.newMessage().key("key-" + n % keys).value(("" + n).getBytes()).sendAsync())
                    .toList();
            producer.flush();
            receipts.forEach(CompletableFuture::join);
        }
    }

    static int number(Message<?> message) {
        return Integer.parseInt(new String(message.getData()));
    }

    static List<Integer> numbers(Consumer<?> consumer, int count) throws Exception {
        var numbers = new ArrayList<Integer>();
        while (numbers.size() < count) {
            numbers.add(number(consumer.receive()));
        }
        return numbers;
    }

    static List<Integer> upTo(int end) {
        return IntStream.range(0, end).boxed().toList();
    }

    static void eventually(Callable<Boolean> condition) throws Exception {
        while (!condition.call()) {
            Thread.sleep(50);
        }
    }

    void awaitPermits(int consumers) throws Exception {
        eventually(() -> admin.topics().getStats(topic).getSubscriptions().get("s").getConsumers().stream()
                .filter(one -> one.getAvailablePermits() > 0).count() == consumers);
    }
}
