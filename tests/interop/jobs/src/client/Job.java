import static java.util.concurrent.TimeUnit.*;

import java.util.ArrayList;
import java.util.concurrent.*;
import org.apache.pulsar.client.api.*;
import org.apache.pulsar.client.api.transaction.Transaction;

/** Turns each "N" of one topic into "+N" in another, and prints a line for each commit. Transform kills it. */
public class Job {
    /** Not the size of the input's batches, so that transactions share them. */
    static final int SIZE = 10;

    public static void main(String[] arguments) throws Exception {
        ProcessHandle.current().parent().orElseThrow().onExit().thenRun(() -> System.exit(1));
        var client = PulsarClient.builder().serviceUrl(arguments[0]).enableTransaction(true).build();
        var producer = client.newProducer().topic("output").sendTimeout(0, SECONDS).create();
        var policy = BatchReceivePolicy.builder().maxNumMessages(SIZE).timeout(100, MILLISECONDS).build();
        var consumer = client.newConsumer().topic("input").subscriptionName(Numbers.SUBSCRIPTION)
                .subscriptionType(SubscriptionType.Shared).enableBatchIndexAcknowledgment(true).receiverQueueSize(50)
                .negativeAckRedeliveryDelay(1, SECONDS).batchReceivePolicy(policy).subscribe();
        while (true) {
            var inputs = consumer.batchReceive();
            if (inputs.size() == 0) {
                continue;
            }
            Transaction transaction = null;
            try {
                transaction = client.newTransaction().withTransactionTimeout(5, SECONDS).build().get();
                var steps = new ArrayList<CompletableFuture<?>>();
                for (var input : inputs) {
                    var output = "+" + new String(input.getData());
                    steps.add(producer.newMessage(transaction).value(output.getBytes()).sendAsync());
                    steps.add(consumer.acknowledgeAsync(input.getMessageId(), transaction));
                }
                CompletableFuture.allOf(steps.toArray(CompletableFuture<?>[]::new)).get(10, SECONDS);
                transaction.commit().get();
                System.out.println("committed");
            } catch (ExecutionException | TimeoutException failure) {
                System.err.println("giving up " + (transaction == null ? "" : transaction.getTxnID()) + ": " + failure);
                if (transaction != null) {
                    transaction.abort().exceptionally(ended -> null).join();
                }
                // An abort brings back only those whose acknowledgement arrived.
                consumer.negativeAcknowledge(inputs);
            }
        }
    }
}
