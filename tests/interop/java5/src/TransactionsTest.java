import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertNull;

import java.time.Duration;
import org.apache.pulsar.client.api.v5.Producer;
import org.apache.pulsar.client.api.v5.PulsarClient;
import org.apache.pulsar.client.api.v5.Transaction;
import org.apache.pulsar.client.api.v5.config.TransactionPolicy;
import org.junit.BeforeClass;
import org.junit.Test;

/** Pulsar 5.0.1 fails these: on ordinary topics it delivers nothing once such a transaction has ended. */
public class TransactionsTest extends Fixture {
    @BeforeClass
    public static void enableTransactions() throws Exception {
        client.close();
        var policy = TransactionPolicy.builder().timeout(Duration.ofMinutes(2)).build();
        client = PulsarClient.builder().serviceUrl(URL).transactionPolicy(policy).build();
    }

    static Transaction send(Producer<String> producer, int first, int end) throws Exception {
        var transaction = client.newTransaction();
        for (int number : range(first, end)) {
            producer.newMessage().transaction(transaction).value("" + number).send();
        }
        return transaction;
    }

    @Test
    public void onlyCommittedMessagesAreSeen() throws Exception {
        var consumer = queue().subscribe();
        var producer = producer().create();
        send(producer, 0, 6).abort();
        var open = send(producer, 6, 12);
        assertNull(consumer.receive(QUIET));
        open.commit();
        assertEquals(range(6, 12), sorted(take(consumer::receive, 6)));
        assertNull(consumer.receive(QUIET));
    }

    @Test
    public void acknowledgementsCountOnlyIfCommitted() throws Exception {
        var consumer = queue().subscribe();
        publish(producer(), 0, 6);
        var aborted = client.newTransaction();
        take(consumer::receive, 6).forEach(message -> consumer.acknowledge(message.id(), aborted));
        aborted.abort();
        var again = take(consumer::receive, 6);
        assertEquals(range(0, 6), sorted(again));
        var committed = client.newTransaction();
        again.forEach(message -> consumer.acknowledge(message.id(), committed));
        committed.commit();
        eventually(() -> backlog() == 0);
    }
}
