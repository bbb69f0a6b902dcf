import java.io.File;
import java.io.IOException;
import java.lang.ProcessBuilder.Redirect;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.nio.file.Files;
import java.util.*;
import java.util.concurrent.*;
import org.apache.pulsar.client.admin.PulsarAdmin;
import org.apache.pulsar.client.api.MessageId;

/** A standalone or a local cluster on loopback, which ends with this process. */
final class Servers {
    /** tests/interop/exactly-once makes one for each run. */
    static final File DIRECTORY = new File(System.getProperty("java.io.tmpdir"));
    private static final int PATIENCE_SECONDS = 240;

    final int port = freePorts();
    final String url = "pulsar://127.0.0.1:" + port;
    final String adminUrl = "http://127.0.0.1:" + (port + 1);
    private final List<String> command = new ArrayList<>(List.of(System.getenv("GEMINGA")));
    private final PulsarAdmin admin = PulsarAdmin.builder().serviceHttpUrl(adminUrl).build();
    Process process;

    interface Part {
        void run(Servers servers) throws Exception;
    }

    /** Runs a part against `geminga ARGUMENTS`, and exits with its result. */
    static void run(Part part, String... arguments) {
        Runtime.getRuntime().addShutdownHook(new Thread(Servers::killDescendants));
        try {
            var task = new FutureTask<Void>(() -> {
                part.run(new Servers(arguments));
                return null;
            });
            new Thread(task).start();
            task.get(PATIENCE_SECONDS, TimeUnit.SECONDS);
            System.exit(0);
        } catch (ExecutionException | InterruptedException | TimeoutException failure) {
            failure.printStackTrace(System.out);
            System.exit(1);
        }
    }

    private Servers(String... arguments) throws Exception {
        command.addAll(List.of(arguments));
        command.addAll(List.of("--data-dir", "server", "--port", "" + port, "--http-port", "" + (port + 1)));
        start();
    }

    /** Below the ports that the system hands out, since a connection could take one while its server is dead. */
    private static int freePorts() {
        while (true) {
            int first = ThreadLocalRandom.current().nextInt(20_000, 30_000);
            try {
                for (int offset : List.of(0, 1, 10, 11)) {
                    new ServerSocket(first + offset, 1, InetAddress.getLoopbackAddress()).close();
                }
                return first;
            } catch (IOException taken) {
                continue;
            }
        }
    }

    static ProcessBuilder logged(String name, List<String> command) {
        var log = Redirect.appendTo(new File(DIRECTORY, name + ".log"));
        return new ProcessBuilder(command).directory(DIRECTORY).redirectOutput(log).redirectError(log);
    }

    static void kill(ProcessHandle process) {
        process.destroyForcibly();
        process.onExit().join();
    }

    private static void killDescendants() {
        var all = ProcessHandle.current().descendants().toList();
        all.forEach(ProcessHandle::destroyForcibly);
        all.forEach(one -> one.onExit().completeOnTimeout(one, 2, TimeUnit.SECONDS).join());
    }

    private void start() throws Exception {
        var banner = new File(DIRECTORY, "banner");
        process = logged("server", command).redirectOutput(banner).start();
        while (!Files.readString(banner.toPath()).contains("\nTry")) {
            Numbers.check(process.isAlive(), "the server did not start");
            Thread.sleep(20);
        }
    }

    /** For a standalone. */
    synchronized void killAndRestart() throws Exception {
        Numbers.check(process.isAlive(), "the server has died by itself");
        kill(process.toHandle());
        start();
    }

    /** Makes a partitioned topic, with a subscription that keeps all of it for the final count. */
    void create(String topic) throws Exception {
        admin.topics().createPartitionedTopic(topic, Numbers.PARTITIONS);
        admin.topics().createSubscription(topic, Numbers.SUBSCRIPTION, MessageId.earliest);
    }

    void awaitNoBacklog(String topic, String name) throws Exception {
        while (admin.topics().getPartitionedStats(topic, false).getSubscriptions().get(name).getMsgBacklog() > 0) {
            Thread.sleep(200);
        }
    }
}
