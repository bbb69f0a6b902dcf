import static java.util.concurrent.TimeUnit.SECONDS;

import java.util.*;
import java.util.concurrent.*;
import org.apache.pulsar.client.api.*;
import org.apache.pulsar.client.api.transaction.Transaction;

/** Redoes each transaction that fails, so a commit that happened but was answered with an error shows as a copy. */
public class Redo {
    static final int COUNT = 1000;
    static final int KILLS = 10;
    static final List<String> TOPICS = List.of("left", "right");

    public static void main(String[] arguments) {
        Servers.run(Redo::run, "standalone");
    }

    static void run(Servers servers) throws Exception {
        var client = PulsarClient.builder().serviceUrl(servers.url).enableTransaction(true).build();
        var producers = new ArrayList<Producer<byte[]>>();
        for (var topic : TOPICS) {
            servers.create(topic);
            producers.add(client.newProducer().topic(topic).enableBatching(false).sendTimeout(0, SECONDS).create());
        }
        var commitsBegun = new Semaphore(0);
        var killer = new FutureTask<Void>(() -> {
            for (int kill = 0; kill < KILLS; kill++) {
                commitsBegun.acquire(COUNT / (KILLS + 1));
                // From the midst of this commit to the sends of the next.
                Thread.sleep(kill);
                servers.killAndRestart();
            }
            return null;
        });
        new Thread(killer).start();

        int redone = 0;
        for (int number = 0; number < COUNT;) {
            Transaction transaction = null;
            try {
                transaction = client.newTransaction().withTransactionTimeout(30, SECONDS).build().get();
                for (var producer : producers) {
                    producer.newMessage(transaction).value(("" + number).getBytes()).send();
                }
                commitsBegun.release();
                transaction.commit().get();
                number++;
            } catch (ExecutionException | PulsarClientException failure) {
                System.out.println("redoing " + number + " after " + failure);
                redone++;
                if (transaction != null) {
                    transaction.abort().exceptionally(ended -> null).join();
                }
                Thread.sleep(100);
            }
        }
        killer.get();
        System.out.println(KILLS + " kills, " + redone + " transactions redone");
        for (var topic : TOPICS) {
            Numbers.expectOnce(servers.url, topic, COUNT);
        }
    }
}
