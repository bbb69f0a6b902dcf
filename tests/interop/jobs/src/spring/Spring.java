import java.util.Set;
import java.util.concurrent.*;
import org.apache.pulsar.client.api.SubscriptionType;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.EnableAutoConfiguration;
import org.springframework.pulsar.annotation.PulsarListener;
import org.springframework.pulsar.core.PulsarTemplate;
import org.springframework.pulsar.listener.AckMode;
import org.springframework.transaction.annotation.Transactional;

/** Spring for Pulsar's @Transactional, on a method that sends and on a listener. Both also throw after sending. */
@EnableAutoConfiguration
public class Spring {
    static final int COUNT = 20;
    static final Set<String> toFail = ConcurrentHashMap.newKeySet();
    static final CountDownLatch forwarded = new CountDownLatch(COUNT);

    private final PulsarTemplate<String> template;

    public Spring(PulsarTemplate<String> template) {
        this.template = template;
    }

    public static void main(String[] arguments) {
        System.setProperty("logging.file.name", Servers.DIRECTORY + "/spring.log");
        Servers.run(Spring::run, "standalone");
    }

    @Transactional
    public void send(String number, boolean fails) {
        template.send("input", number);
        if (fails) {
            throw new IllegalStateException("failing on purpose");
        }
    }

    @Transactional
    @PulsarListener(topics = "input", subscriptionName = "listener", subscriptionType = SubscriptionType.Shared,
            ackMode = AckMode.RECORD,
            properties = {"subscriptionInitialPosition=Earliest", "negativeAckRedeliveryDelayMicros=200000"})
    public void forward(String number) {
        template.send("output", number);
        if (toFail.remove(number)) {
            throw new IllegalStateException("failing on purpose");
        }
        forwarded.countDown();
    }

    static void run(Servers servers) throws Exception {
        servers.create("input");
        servers.create("output");
        toFail.addAll(Set.of("3", "10", "19"));
        var context = SpringApplication.run(Spring.class, "--spring.pulsar.transaction.enabled=true",
                "--spring.pulsar.client.service-url=" + servers.url,
                "--spring.pulsar.admin.service-url=" + servers.adminUrl,
                "--spring.main.banner-mode=off", "--logging.threshold.console=off");
        var application = context.getBean(Spring.class);
        for (int number = 0; number < COUNT; number++) {
            try {
                application.send("" + number, true);
                Numbers.check(false, "the exception was swallowed");
            } catch (IllegalStateException expected) {
                application.send("" + number, false);
            }
        }
        forwarded.await();
        servers.awaitNoBacklog("input", "listener");
        context.close();
        Numbers.check(toFail.isEmpty(), "the listener never saw " + toFail);
        Numbers.expectOnce(servers.url, "input", COUNT);
        Numbers.expectOnce(servers.url, "output", COUNT);
    }
}
