import java.util.*;
import java.util.concurrent.CompletableFuture;
import java.util.stream.IntStream;
import org.apache.pulsar.client.api.*;

/** The jobs' inputs and outputs are numbers, as text. */
final class Numbers {
    static final int PARTITIONS = 3;
    static final String SUBSCRIPTION = "count";
    private static final String END = "end";

    static void check(boolean condition, String failure) {
        if (!condition) {
            throw new AssertionError(failure);
        }
    }

    static void publish(PulsarClient client, String topic, int count) throws Exception {
        try (var producer = client.newProducer().topic(topic).batchingMaxMessages(7).create()) {
            var receipts = IntStream.range(0, count).mapToObj(n -> producer.sendAsync(("" + n).getBytes())).toList();
            receipts.forEach(CompletableFuture::join);
        }
    }

    /** Checks that a topic has the numbers below count once each, and nothing else. */
    static void expectOnce(String url, String topic, int count) throws Exception {
        var times = new TreeMap<Integer, Integer>();
        try (var client = PulsarClient.builder().serviceUrl(url).build()) {
            // A plain message comes only after every transaction before it has ended, so no late copy is missed.
            for (int partition = 0; partition < PARTITIONS; partition++) {
                client.newProducer().topic(topic + "-partition-" + partition).create().send(END.getBytes());
            }
            var consumer = client.newConsumer().topic(topic).subscriptionName(SUBSCRIPTION).subscribe();
            for (int ended = 0; ended < PARTITIONS;) {
                var text = new String(consumer.receive().getData());
                if (text.equals(END)) {
                    ended++;
                } else {
                    times.merge(Integer.valueOf(text), 1, Integer::sum);
                }
            }
        }
        for (int number = 0; number < count; number++) {
            times.putIfAbsent(number, 0);
            times.remove(number, 1);
        }
        check(times.isEmpty(), topic + " has these numbers so many times: " + times);
        System.out.println(topic + " has each of " + count + " numbers once");
    }
}
