import static java.lang.System.getenv;
import static java.lang.System.out;

import java.net.URI;
import java.nio.file.Path;
import java.util.Scanner;
import java.util.concurrent.TimeUnit;
import org.apache.pulsar.client.api.*;
import org.apache.pulsar.client.impl.auth.AuthenticationDisabled;
import org.apache.pulsar.client.impl.auth.oauth2.AuthenticationFactoryOAuth2;

/** Pulsar's Java client, which takes the orders that applications.py describes. */
final class Client {
    static Authentication authentication() throws Exception {
        if (getenv("ISSUER") != null) {
            return AuthenticationFactoryOAuth2.clientCredentialsBuilder()
                    .issuerUrl(URI.create(getenv("ISSUER")).toURL()).audience(getenv("AUDIENCE"))
                    .credentialsUrl(Path.of(getenv("KEY_FILE")).toUri().toURL()).build();
        }
        return getenv("TOKEN") == null ? new AuthenticationDisabled() : AuthenticationFactory.token(getenv("TOKEN"));
    }

    public static void main(String[] arguments) throws Exception {
        Thread.currentThread().setUncaughtExceptionHandler((thread, failure) -> {
            failure.printStackTrace();
            System.exit(1);
        });
        var client = PulsarClient.builder().serviceUrl(getenv("URL")).authentication(authentication())
                .tlsTrustCertsFilePath(getenv("TLS_CA")).enableTlsHostnameVerification(true)
                .enableTransaction(true).build();
        client.newConsumer(Schema.BYTES).topic(getenv("TOPIC")).subscriptionName("java")
                .messageListener((consumer, message) -> {
                    out.println("got " + new String(message.getData()));
                    consumer.acknowledgeAsync(message);
                }).subscribe();
        var producer = client.newProducer().topic(getenv("TOPIC")).sendTimeout(0, TimeUnit.SECONDS).create();
        out.println("ready");
        for (var words = new Scanner(System.in); words.hasNext(); ) {
            obey(client, producer, words.next(), words.next());
        }
        client.close();
        System.exit(0);
    }

    static void obey(PulsarClient client, Producer<byte[]> producer, String order, String text) throws Exception {
        switch (order) {
            case "send" -> producer.sendAsync(text.getBytes()).whenComplete(
                    (id, failure) -> out.println(failure == null ? "sent " + text : "failed " + text + ": " + failure));
            case "visit" -> {
                try (var visitor = client.newProducer().topic(text).create()) {
                    visitor.send("java".getBytes());
                }
                out.println("visited " + text);
            }
            case "read", "view" -> {
                try (var reader = client.newReader().topic(text).startMessageId(MessageId.earliest)
                        .readCompacted(order.equals("view")).create()) {
                    while (reader.hasMessageAvailable()) {
                        var message = reader.readNext();
                        out.println("read " + message.getMessageId() + " " + new String(message.getData()).split(" ")[0]);
                    }
                }
                out.println("finished");
            }
            case "commit", "abort" -> {
                var transaction = client.newTransaction().build().get();
                producer.newMessage(transaction).value(text.getBytes()).send();
                (order.equals("commit") ? transaction.commit() : transaction.abort()).get();
                out.println("ended " + text);
            }
            default -> throw new IllegalArgumentException(order);
        }
    }
}
