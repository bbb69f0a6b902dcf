import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.File;
import java.lang.ProcessBuilder.Redirect;
import java.util.*;
import java.util.concurrent.ThreadLocalRandom;
import org.apache.pulsar.client.api.PulsarClient;

/** Runs Job over partitioned topics, and kills it, the brokers and the bookies in turn. */
public class Transform {
    static final List<String> VICTIMS =
            List.of("broker-0", "bookie-0", "job", "broker-1", "bookie-1", "job", "bookie-2", "broker-0", "job");
    static final int COMMITS_BETWEEN_KILLS = 30;
    static final int COUNT = (VICTIMS.size() + 3) * COMMITS_BETWEEN_KILLS * Job.SIZE;

    public static void main(String[] arguments) {
        Servers.run(Transform::run, "local-cluster", "--brokers", "2", "--bookies", "3");
    }

    record Node(List<String> command, ProcessHandle process) {}

    static Map<String, Node> nodes(Servers servers) throws Exception {
        var nodes = new HashMap<String, Node>();
        for (var node : new ObjectMapper().readTree(new File(Servers.DIRECTORY, "server/cluster.json")).get("nodes")) {
            var role = node.get("role").asText();
            var command = new ArrayList<String>();
            node.get("argv").forEach(word -> command.add(word.asText()));
            var process = servers.process.children().filter(child -> child.pid() == node.get("pid").asLong()).findAny();
            var name = role + "-" + nodes.keySet().stream().filter(other -> other.startsWith(role)).count();
            nodes.put(name, new Node(command, process.orElseThrow()));
        }
        return nodes;
    }

    static Process startJob(Servers servers) throws Exception {
        var java = ProcessHandle.current().info().command().orElseThrow();
        var brokers = servers.url + ",127.0.0.1:" + (servers.port + 10);
        var command = List.of(java, "-XX:TieredStopAtLevel=1", "Job", brokers);
        return Servers.logged("job", command).redirectOutput(Redirect.PIPE).start();
    }

    static void run(Servers servers) throws Exception {
        servers.create("input");
        servers.create("output");
        try (var client = PulsarClient.builder().serviceUrl(servers.url).build()) {
            Numbers.publish(client, "input", COUNT);
        }
        var nodes = nodes(servers);
        var job = startJob(servers);
        for (var victim : VICTIMS) {
            for (int commit = 0; commit < COMMITS_BETWEEN_KILLS; commit++) {
                Numbers.check(job.inputReader().readLine() != null, "the job has died by itself");
            }
            Thread.sleep(ThreadLocalRandom.current().nextInt(30));
            System.out.println("killing " + victim);
            if (victim.equals("job")) {
                Servers.kill(job.toHandle());
                job = startJob(servers);
            } else {
                var node = nodes.get(victim);
                Numbers.check(node.process.isAlive(), victim + " has died by itself");
                Servers.kill(node.process);
                nodes.put(victim, new Node(node.command, Servers.logged(victim, node.command).start().toHandle()));
            }
        }
        servers.awaitNoBacklog("input", Numbers.SUBSCRIPTION);
        Servers.kill(job.toHandle());
        Numbers.expectOnce(servers.url, "output", COUNT);
    }
}
