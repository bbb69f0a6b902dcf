import static java.lang.System.getenv;

import org.apache.pulsar.client.admin.PulsarAdmin;
import org.apache.pulsar.client.api.MessageId;

/** Pulsar's Java admin client. It subscribes to each topic at its last message, and prints what is then to come. */
final class Admin {
    public static void main(String[] topics) throws Exception {
        try (var admin = PulsarAdmin.builder().serviceHttpUrl(getenv("ADMIN_URL"))
                .authentication(Client.authentication())
                .tlsTrustCertsFilePath(getenv("TLS_CA")).enableTlsHostnameVerification(true).build()) {
            for (var topic : topics) {
                // The id travels in the request's body, which has to reach the owner.
                MessageId last = admin.topics().getLastMessageId(topic);
                admin.topics().createSubscription(topic, "late", last);
                var next = new String(admin.topics().peekMessages(topic, "late", 1).get(0).getData());
                var backlog = admin.topics().getStats(topic).getSubscriptions().get("late").getMsgBacklog();
                System.out.println("backlog " + backlog + " from " + next);
            }
        }
    }
}
