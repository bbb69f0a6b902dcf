import java.util.ArrayList;
import java.util.List;
import java.util.Random;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.TimeUnit;
import org.apache.pulsar.client.api.MessageId;
import org.apache.pulsar.client.api.Producer;
import org.apache.pulsar.client.api.PulsarClient;
import org.apache.pulsar.client.api.Reader;

/** Fills topics, or drains them with plain readers, and prints the seconds: {@code fill|drain URL TOPICS MESSAGES}. */
public final class History {
  /** As many as an import reads at once. */
  private static final int TOPICS_AT_ONCE = 12;
  private static final int MESSAGE_BYTES = 1024;

  private History() {}

  public static void main(String[] arguments) throws Exception {
    int topics = Integer.parseInt(arguments[2]);
    int messages = Integer.parseInt(arguments[3]) / topics;
    ExecutorService pool = Executors.newFixedThreadPool(TOPICS_AT_ONCE);
    try (PulsarClient client = PulsarClient.builder().serviceUrl(arguments[1]).build()) {
      long start = System.nanoTime();
      List<Future<Void>> tasks = new ArrayList<>();
      for (int index = 0; index < topics; index++) {
        String topic = "topic-" + index;
        tasks.add(pool.submit(
            () -> arguments[0].equals("fill") ? fill(client, topic, messages) : drain(client, topic, messages)));
      }
      for (Future<Void> task : tasks) {
        task.get();
      }
      System.out.println((System.nanoTime() - start) / 1e9);
    } finally {
      pool.shutdownNow();
    }
  }

  private static Void fill(PulsarClient client, String topic, int messages) throws Exception {
    byte[] payload = new byte[MESSAGE_BYTES];
    new Random(1).nextBytes(payload);
    try (Producer<byte[]> producer =
        client.newProducer().topic(topic).blockIfQueueFull(true).sendTimeout(0, TimeUnit.SECONDS).create()) {
      CompletableFuture<MessageId> last = null;
      for (int number = 0; number < messages; number++) {
        last = producer.sendAsync(payload);
      }
      last.get();
    }
    return null;
  }

  private static Void drain(PulsarClient client, String topic, int messages) throws Exception {
    try (Reader<byte[]> reader = client.newReader().topic(topic).startMessageId(MessageId.earliest).create()) {
      for (int number = 0; number < messages; number++) {
        reader.readNext();
      }
    }
    return null;
  }
}
