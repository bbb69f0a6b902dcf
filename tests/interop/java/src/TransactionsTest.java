import static java.util.concurrent.TimeUnit.*;
import static org.apache.pulsar.client.api.SubscriptionType.*;
import static org.junit.Assert.*;

import java.util.*;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Future;
import org.apache.pulsar.client.api.*;
import org.apache.pulsar.client.api.PulsarClientException.TransactionConflictException;
import org.apache.pulsar.client.api.transaction.*;
import org.apache.pulsar.client.api.transaction.TransactionCoordinatorClientException.TransactionNotFoundException;
import org.apache.pulsar.client.impl.PulsarClientImpl;
import org.junit.Test;

public class TransactionsTest extends Fixture {
    @Override
    ClientBuilder clientBuilder() {
        return super.clientBuilder().enableTransaction(true);
    }

    Transaction begin() throws Exception {
        return client.newTransaction().withTransactionTimeout(3, HOURS).build().get();
    }

    Transaction send(Transaction transaction, int first, int end) throws Exception {
        try (var producer = producer().create()) {
            for (int n = first; n < end; n++) {
                producer.newMessage(transaction).value(("" + n).getBytes()).send();
            }
        }
        return transaction;
    }

    static Transaction acknowledge(Transaction transaction, Consumer<?> consumer, int count) throws Exception {
        for (int n = 0; n < count; n++) {
            consumer.acknowledgeAsync(consumer.receive().getMessageId(), transaction).get();
        }
        return transaction;
    }

    static void assertFails(Class<?> expected, Future<?> call) {
        assertEquals(expected, assertThrows(ExecutionException.class, call::get).getCause().getClass());
    }

    void awaitNoBacklog() throws Exception {
        eventually(() -> admin.topics().getStats(topic).getSubscriptions().get("s").getMsgBacklog() == 0);
    }

    @Test
    public void partitionsShowACommitAndNeverAnAbort() throws Exception {
        admin.topics().createPartitionedTopic(topic, 3);
        var consumer = consumer(Shared).subscribe();
        var aborted = send(begin(), 100, 106);
        var committed = send(begin(), 0, 6);
        publish(producer(), 6, 9, 3);
        committed.commit().get();
        assertNull("the older one holds every partition back", consumer.receive(300, MILLISECONDS));
        aborted.abort().get();
        assertEquals(upTo(9), numbers(consumer, 9).stream().sorted().toList());
        assertNull(consumer.receive(300, MILLISECONDS));
    }

    @Test
    public void anAcknowledgementConflictsUntilItsTransactionAborts() throws Exception {
        var consumer = consumer(Shared).subscribe();
        publish(producer(), 0, 1, 1);
        var id = consumer.receive().getMessageId();
        var first = begin();
        consumer.acknowledgeAsync(id, first).get();
        assertFails(TransactionConflictException.class, consumer.acknowledgeAsync(id, begin()));
        first.abort().get();
        acknowledge(begin(), consumer, 1).commit().get();
        awaitNoBacklog();
        assertFails(TransactionConflictException.class, consumer.acknowledgeAsync(id, begin()));
    }

    @Test
    public void anAbortBringsBackOnlyItsOwnPartOfABatch() throws Exception {
        var consumer = consumer(Shared).enableBatchIndexAcknowledgment(true).subscribe();
        publish(producer().enableBatching(true).batchingMaxPublishDelay(1, HOURS), 0, 5, 1);
        var first = acknowledge(begin(), consumer, 2);
        acknowledge(begin(), consumer, 3).abort().get();
        first.commit().get();
        var last = begin();
        for (int expected = 2; expected < 5; expected++) {
            var message = consumer.receive();
            assertEquals(expected, number(message));
            consumer.acknowledgeAsync(message.getMessageId(), last).get();
        }
        last.commit().get();
        awaitNoBacklog();
        assertNull(consumer.receive(300, MILLISECONDS));
    }

    @Test
    public void oneTransactionAtATimeAcknowledgesCumulatively() throws Exception {
        var consumer = consumer(Exclusive).subscribe();
        publish(producer(), 0, 4, 1);
        var ids = new ArrayList<MessageId>();
        while (ids.size() < 4) {
            ids.add(consumer.receive().getMessageId());
        }
        var first = begin();
        consumer.acknowledgeCumulativeAsync(ids.get(2), first).get();
        assertFails(TransactionConflictException.class, consumer.acknowledgeCumulativeAsync(ids.get(3), begin()));
        first.abort().get();
        var last = begin();
        consumer.acknowledgeCumulativeAsync(ids.get(1), last).get();
        last.commit().get();
        consumer.close();
        assertEquals(List.of(2, 3), numbers(consumer(Exclusive).subscribe(), 2));
    }

    @Test
    public void aTimeOutAbortsAndLetsLaterMessagesThrough() throws Exception {
        var consumer = consumer(Exclusive).subscribe();
        var late = send(client.newTransaction().withTransactionTimeout(3, SECONDS).build().get(), 100, 101);
        publish(producer(), 0, 2, 1);
        assertEquals(upTo(2), numbers(consumer, 2));
        // By its id, since the handle knows of the deadline and would not ask.
        var coordinator = ((PulsarClientImpl) client).getTcClient();
        assertFails(TransactionNotFoundException.class, coordinator.commitAsync(late.getTxnID()));
    }

    @Test
    public void otherClientsCommitByIdAsFlinkDoes() throws Exception {
        var id = send(begin(), 0, 2).getTxnID();
        for (int attempt = 0; attempt < 2; attempt++) {
            try (var other = (PulsarClientImpl) clientBuilder().build()) {
                other.getTcClient().commit(id);
            }
        }
        assertEquals(upTo(2), numbers(consumer(Exclusive).subscribe(), 2));
    }

    @Test
    public void theAdminClientSeesAndAbortsATransaction() throws Exception {
        var consumer = consumer(Shared).subscribe();
        publish(producer(), 0, 1, 1);
        var id = send(acknowledge(begin(), consumer, 1), 100, 101).getTxnID();
        var transactions = admin.transactions();
        var metadata = transactions.getTransactionMetadata(id);
        assertEquals(List.of(id.toString(), "OPEN"), List.of(metadata.txnId, metadata.status));
        assertEquals(Set.of(topic), metadata.producedPartitions.keySet());
        assertEquals(Set.of("s"), metadata.ackedPartitions.get(topic).keySet());
        eventually(() -> transactions.getSlowTransactions(1, MILLISECONDS).containsKey(id.toString()));
        assertEquals(transactions.listTransactionCoordinators().size(), transactions.getCoordinatorStats().size());
        assertTrue(transactions.getCoordinatorStatsById((int) id.getMostSigBits()).ongoingTxnSize > 0);
        assertEquals(1, transactions.getTransactionBufferStats(topic).ongoingTxnSize);
        assertEquals(1, transactions.getPendingAckStats(topic, "s").ongoingTxnSize);
        transactions.abortTransaction(id);
        assertEquals(List.of(0), numbers(consumer, 1));
        publish(producer(), 1, 2, 1);
        assertEquals(List.of(1), numbers(consumer, 1));
    }
}
