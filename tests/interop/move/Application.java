import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import java.util.Scanner;
import java.util.concurrent.Callable;
import java.util.concurrent.FutureTask;
import java.util.concurrent.TimeUnit;
import org.apache.pulsar.client.api.Consumer;
import org.apache.pulsar.client.api.Message;
import org.apache.pulsar.client.api.MessageId;
import org.apache.pulsar.client.api.Producer;
import org.apache.pulsar.client.api.PulsarClient;
import org.apache.pulsar.client.api.Reader;
import org.apache.pulsar.client.api.TypedMessageBuilder;
import org.apache.pulsar.client.api.transaction.Transaction;

/** What the tests need Pulsar's Java client for: {@code Application transact|follow URL TOPIC}. */
public final class Application {
  private static final int LAST = 200;

  private Application() {}

  public static void main(String[] arguments) throws Exception {
    boolean transacts = arguments[0].equals("transact");
    try (PulsarClient client = PulsarClient.builder().serviceUrl(arguments[1]).enableTransaction(transacts).build();
        Producer<byte[]> producer =
            client.newProducer().topic(arguments[2]).sendTimeout(0, TimeUnit.SECONDS).create()) {
      if (transacts) {
        transact(client, producer);
      } else {
        follow(client, producer);
      }
    }
  }

  private static void send(TypedMessageBuilder<byte[]> message, int number) throws Exception {
    message.property("n", Integer.toString(number)).value("message".getBytes(StandardCharsets.UTF_8)).send();
  }

  /** Commits the even ones of six messages, and aborts the others. */
  private static void transact(PulsarClient client, Producer<byte[]> producer) throws Exception {
    for (int number = 0; number < 6; number++) {
      Transaction transaction = client.newTransaction().build().get();
      send(producer.newMessage(transaction), number);
      (number % 2 == 0 ? transaction.commit() : transaction.abort()).get();
    }
  }

  private static FutureTask<List<Integer>> collect(Callable<Message<byte[]>> next) {
    FutureTask<List<Integer>> task = new FutureTask<>(() -> {
      List<Integer> numbers = new ArrayList<>();
      while (!numbers.contains(LAST)) {
        numbers.add(Integer.valueOf(next.call().getProperty("n")));
      }
      return numbers;
    });
    new Thread(task).start();
    return task;
  }

  /** Sends half of its messages, and the rest after a line on its input. Prints what a reader and a consumer got. */
  private static void follow(PulsarClient client, Producer<byte[]> producer) throws Exception {
    Reader<byte[]> reader = client.newReader().topic(producer.getTopic()).startMessageId(MessageId.latest).create();
    Consumer<byte[]> consumer = client.newConsumer().topic(producer.getTopic()).subscriptionName("s").subscribe();
    FutureTask<List<Integer>> read = collect(reader::readNext);
    FutureTask<List<Integer>> consumed = collect(() -> {
      Message<byte[]> message = consumer.receive();
      consumer.acknowledge(message);
      return message;
    });
    for (int number = 1; number <= LAST; number++) {
      send(producer.newMessage(), number);
      if (number == LAST / 2) {
        System.out.println("ready");
        new Scanner(System.in, StandardCharsets.UTF_8).nextLine();
      }
    }
    System.out.printf("{\"reader\": %s, \"consumer\": %s}%n", read.get(), consumed.get());
  }
}
