"""Installs Pulsar, Kafka and NATS by name, and runs them or Geminga on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

HOME = Path.home() / ".cache/geminga-peers"
BINARY = Path(os.environ.get("GEMINGA", "target/release/geminga")).resolve()
EARLIER_BINARY = Path(os.environ.get("GEMINGA_EARLIER", "target/earlier/geminga")).resolve()
PULSAR, PULSAR5, KAFKA, NATS = "4.2.4", "5.0.1", "4.4.0", "v2.15.3"
JARS = {
    "pulsar": [f"org.apache.pulsar:pulsar-broker:{PULSAR}"],
    "pulsar5": [f"org.apache.pulsar:pulsar-broker:{PULSAR5}", "org.apache.distributedlog:distributedlog-core:4.18.2"],
    "kafka": [f"org.apache.kafka:kafka_2.13:{KAFKA}", "org.apache.logging.log4j:log4j-slf4j-impl:2.25.5"],
    "load": [
        f"org.apache.pulsar:pulsar-client:{PULSAR}",
        f"org.apache.kafka:kafka-clients:{KAFKA}",
        "io.nats:jnats:2.26.4",
        "org.hdrhistogram:HdrHistogram:2.2.2",
    ],
}
# The versions that Pulsar was built with. Left alone, Maven chooses libraries that do not fit together.
BOMS = {
    "pulsar": [f"org.apache.pulsar:pulsar:{PULSAR}"],
    "pulsar5": ["com.fasterxml.jackson:jackson-bom:2.21.7", "io.netty:netty-bom:4.2.19.Final"],
}
OPENED = ["java.io", "java.lang", "java.nio", "java.util.zip", "jdk.internal.misc", "sun.net", "sun.nio.ch"]
JAVA = ["java", "-XX:+UseG1GC", "-Djava.net.preferIPv4Stack=true"]
JAVA += [f"--add-opens=java.base/{package}=ALL-UNNAMED" for package in OPENED]


def install(names: Sequence[str] = ("pulsar", "pulsar5", "kafka", "load", "nats")) -> None:
    def dependency(coordinates: str, extra: str = "") -> str:
        tags = zip(("groupId", "artifactId", "version"), coordinates.split(":"))
        return f"<dependency>{''.join(f'<{tag}>{value}</{tag}>' for tag, value in tags)}{extra}</dependency>"

    def wanted(jar: str) -> str:
        # Pulsar 5's broker asks for a test jar of DistributedLog, in whose place the ordinary one is named.
        group = "<groupId>org.apache.distributedlog</groupId><artifactId>*</artifactId>"
        return dependency(jar, f"<exclusions><exclusion>{group}</exclusion></exclusions>" * jar.endswith(PULSAR5))

    for name, jars in JARS.items():
        boms = "".join(dependency(bom, "<type>pom</type><scope>import</scope>") for bom in BOMS.get(name, []))
        if name not in names or (HOME / name / "installed").exists():
            continue
        (HOME / name).mkdir(parents=True, exist_ok=True)
        (HOME / name / "pom.xml").write_text(
            "<project><modelVersion>4.0.0</modelVersion><groupId>x</groupId><artifactId>x</artifactId><version>1</version>"
            f"<dependencyManagement><dependencies>{boms}</dependencies></dependencyManagement>"
            f"<dependencies>{''.join(map(wanted, jars))}</dependencies></project>"
        )
        # The excluded jars look for a cloud's metadata service.
        excluded = "opentelemetry-gcp-resources,detector-resources-support,grpc-gcp-csm-observability"
        copy = ["dependency:copy-dependencies", "-DincludeScope=runtime", "-DoutputDirectory=lib"]
        subprocess.run(["mvn", "-B", "-q", *copy, f"-DexcludeArtifactIds={excluded}"], cwd=HOME / name, check=True)
        (HOME / name / "installed").touch()
    if "nats" in names and not (HOME / "nats-server").exists():
        module = f"github.com/nats-io/nats-server/v2@{NATS}"
        subprocess.run(["go", "install", module], env=os.environ | {"GOBIN": str(HOME)}, check=True)


@dataclass
class Setup:
    copies: int = 1
    port: int = 21650
    http_port: int = 21080
    settings: Sequence[str] = ()
    """More flags for Geminga."""
    has_transactions: bool = False
    broker_lines: Sequence[str] = ()
    """More of Pulsar's broker.conf."""
    release: str = "pulsar"
    """Or pulsar5, which needs a JDK of version 21 or later in /usr/lib/jvm."""


def machine_seconds() -> tuple[float, float, float]:
    """How long its cores have been busy, idle, and given to others by its host."""
    seconds = [int(ticks) / os.sysconf("SC_CLK_TCK") for ticks in Path("/proc/stat").read_text().split()[1:9]]
    user, nice, system, idle, waiting, interrupts, softirq, stolen = seconds
    return user + nice + system + interrupts + softirq, idle + waiting, stolen


@dataclass
class Server:
    folder: Path
    url: str = ""
    binary: Path = BINARY
    """Of a Geminga."""
    pids: list[int] = field(default_factory=list)
    children: list[subprocess.Popen[bytes]] = field(default_factory=list)

    def spawn(self, *argv: object) -> None:
        with open(self.folder / "log", "ab") as log:
            child = subprocess.Popen(
                list(map(str, argv)), cwd=self.folder, stdout=log, stderr=log, start_new_session=True
            )
        self.children.append(child)
        self.pids.append(child.pid)

    def configure(self, name: str, lines: Sequence[str]) -> Path:
        (self.folder / name).write_text("\n".join(lines) + "\n")
        return self.folder / name

    def wait_for(self, ready: Callable[[], object]) -> None:
        deadline = time.monotonic() + 90
        while time.monotonic() < deadline and all(child.poll() is None for child in self.children):
            with contextlib.suppress(OSError):
                if ready():
                    return
            time.sleep(0.02)
        raise SystemExit(f"the server did not start:\n{(self.folder / 'log').read_text()[-2000:]}")

    def memory_mib(self) -> int:
        """The sum of the processes' peak resident sizes."""
        statuses = (Path(f"/proc/{pid}/status").read_text() for pid in self.pids)
        return sum(int(status.split("VmHWM:")[1].split()[0]) for status in statuses) // 1024

    def cpu_seconds(self) -> float:
        stats = (Path(f"/proc/{pid}/stat").read_text().rsplit(") ", 1)[1].split() for pid in self.pids)
        return sum(int(stat[11]) + int(stat[12]) for stat in stats) / os.sysconf("SC_CLK_TCK")

    def bytes_read(self) -> int:
        """From the disk, not from the page cache."""
        reports = (Path(f"/proc/{pid}/io").read_text() for pid in self.pids)
        return sum(int(report.split("\nread_bytes:")[1].split()[0]) for report in reports)

    def disk_bytes(self) -> int:
        total = 0
        for path in self.folder.rglob("*"):
            with contextlib.suppress(FileNotFoundError):
                total += path.stat().st_blocks * 512
        return total

    def crash_and_restart(self) -> None:
        """Its last process, which of a Pulsar is the broker."""
        child = self.children.pop()
        child.kill()
        child.wait()
        self.pids.remove(child.pid)
        assert isinstance(child.args, list)
        self.spawn(*child.args)

    def kill(self) -> None:
        for child in self.children:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        for pid in self.pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for child in self.children:
            child.wait()
        self.children, self.pids = [], []


def listening(port: int) -> bool:
    with socket.create_connection(("127.0.0.1", port)):
        return True


def http(port: int, path: str, body: object = None) -> bool:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=10):
        return True


def keep_everything(server: Server, setup: Setup) -> None:
    """Kafka and JetStream keep consumed messages too, so nobody gains by deleting."""
    namespace = "/admin/v2/namespaces/public/default"
    server.url = f"pulsar://127.0.0.1:{setup.port}"
    server.wait_for(lambda: http(setup.http_port, namespace))
    http(setup.http_port, f"{namespace}/retention", {"retentionTimeInMinutes": -1, "retentionSizeInMB": -1})
    quorum = {"bookkeeperEnsemble": setup.copies, "bookkeeperWriteQuorum": setup.copies}
    quorum |= {"bookkeeperAckQuorum": setup.copies // 2 + 1, "managedLedgerMaxMarkDeleteRate": 1}
    http(setup.http_port, f"{namespace}/persistence", quorum)


def geminga(server: Server, setup: Setup) -> None:
    mode = ["standalone"] if setup.copies == 1 else ["local-cluster", "--bookies", str(setup.copies)]
    flags = ["--data-dir", "data", "--port", setup.port, "--http-port", setup.http_port]
    server.spawn(server.binary, *mode, *flags, *setup.settings)
    if setup.copies > 1:
        nodes = server.folder / "data/cluster.json"
        server.wait_for(lambda: nodes.read_text().rstrip().endswith("}"))
        server.pids += [node["pid"] for node in json.loads(nodes.read_text())["nodes"]]


def earlier(server: Server, setup: Setup) -> None:
    """Another build of Geminga."""
    server.binary = EARLIER_BINARY
    geminga(server, setup)


def pulsar(server: Server, setup: Setup) -> None:
    """ZooKeeper, bookies and a broker, as deployed. Pulsar's standalone writes no journal, whatever it is told."""
    java = [*JAVA, "--add-opens=java.management/sun.management=ALL-UNNAMED", "-Xmx2g", "-XX:MaxDirectMemorySize=2g"]
    java += ["-Dio.netty.tryReflectionSetAccessible=true", "-cp", str(HOME / setup.release / "lib/*")]
    if setup.release == "pulsar5":
        java[0] = str(max(Path("/usr/lib/jvm").glob("*-2[1-9]-*/bin/java"), default="java"))
    store, server.url = f"127.0.0.1:{setup.port + 9}", f"pulsar://127.0.0.1:{setup.port}"
    config = server.configure(
        "zoo.cfg",
        [
            "dataDir=zookeeper",
            "clientPortAddress=127.0.0.1",
            f"clientPort={setup.port + 9}",
            "admin.enableServer=false",
        ],
    )
    server.spawn(*java, "org.apache.zookeeper.server.ZooKeeperServerMain", config)
    server.wait_for(lambda: listening(setup.port + 9))
    subprocess.run(
        [
            *java,
            "org.apache.pulsar.PulsarClusterMetadataSetup",
            "--cluster",
            "standalone",
            "--metadata-store",
            f"zk:{store}",
            "--configuration-metadata-store",
            f"zk:{store}",
            "--web-service-url",
            f"http://127.0.0.1:{setup.http_port}",
            "--broker-service-url",
            server.url,
        ],
        check=True,
        capture_output=True,
    )
    loopback = ["advertisedAddress=127.0.0.1", "bindAddress=127.0.0.1", "listeningInterface=lo", "allowLoopback=true"]
    for node in range(setup.copies):
        # The values of the bookkeeper.conf that Pulsar ships.
        config = server.configure(
            f"bookie{node}.conf",
            [
                *loopback,
                f"bookiePort={setup.port + 10 + node}",
                f"metadataServiceUri=zk+hierarchical://{store}/ledgers",
                f"journalDirectories=bookie{node}/journal",
                f"ledgerDirectories=bookie{node}/ledgers",
                "ledgerStorageClass=org.apache.bookkeeper.bookie.storage.ldb.DbLedgerStorage",
                "journalSyncData=true",
                "journalMaxGroupWaitMSec=1",
                "journalAlignmentSize=4096",
                "numAddWorkerThreads=0",
                "flushInterval=60000",
                "gcWaitTime=900000",
                "dbStorage_readAheadCacheBatchSize=1000",
                "nettyMaxFrameSizeBytes=5253120",
                "diskUsageThreshold=0.99",
                "diskUsageWarnThreshold=0.99",
            ],
        )
        server.spawn(*java, "org.apache.bookkeeper.server.Main", "--conf", config)
    for node in range(setup.copies):
        server.wait_for(partial(listening, setup.port + 10 + node))
    config = server.configure(
        "broker.conf",
        [
            *loopback,
            "clusterName=standalone",
            f"metadataStoreUrl=zk:{store}",
            "loadBalancerEnabled=false",
            f"transactionCoordinatorEnabled={str(setup.has_transactions).lower()}",
            f"brokerServicePort={setup.port}",
            f"webServicePort={setup.http_port}",
            *(f"managedLedgerDefault{name}=1" for name in ("EnsembleSize", "WriteQuorum", "AckQuorum")),
            *setup.broker_lines,
        ],
    )
    server.spawn(*java, "org.apache.pulsar.PulsarBrokerStarter", "--broker-conf", config)
    server.wait_for(lambda: http(setup.http_port, "/admin/v2/brokers/health"))


def pulsar5(server: Server, setup: Setup) -> None:
    pulsar(server, replace(setup, release="pulsar5"))


def kafka(server: Server, setup: Setup) -> None:
    """One JVM a broker; the first is also the controller."""
    for node in range(setup.copies):
        own, controller = f"PLAINTEXT://127.0.0.1:{setup.port + node}", f"127.0.0.1:{setup.http_port}"
        config = server.configure(
            f"{node}.properties",
            [
                f"node.id={node}",
                f"process.roles=broker{'' if node else ',controller'}",
                f"listeners={own}" + ("" if node else f",CONTROLLER://{controller}"),
                f"advertised.listeners={own}",
                "listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT",
                "controller.listener.names=CONTROLLER",
                f"controller.quorum.voters=0@{controller}",
                f"log.dirs=data{node}",
                f"min.insync.replicas={setup.copies // 2 + 1}",
                "message.max.bytes=4194304",
                f"offsets.topic.replication.factor={setup.copies}",
                "offsets.topic.num.partitions=1",
                f"transaction.state.log.replication.factor={setup.copies}",
                f"transaction.state.log.min.isr={setup.copies // 2 + 1}",
                "socket.send.buffer.bytes=-1",
                "socket.receive.buffer.bytes=-1",
                "replica.socket.receive.buffer.bytes=-1",
                "replica.fetch.max.bytes=8388608",
                "log.flush.interval.messages=1",
            ],
        )
        java = [*JAVA, "-Xmx2g", "-cp", str(HOME / "kafka/lib/*")]
        format_disk = ["kafka.tools.StorageTool", "format", "-t", "geminga-peer-cluster-A", "-c", str(config)]
        subprocess.run(java + format_disk, cwd=server.folder, check=True, capture_output=True)
        server.spawn(*java, "kafka.Kafka", config)
    server.url = f"127.0.0.1:{setup.port}"
    for node in range(setup.copies):
        server.wait_for(partial(listening, setup.port + node))
    time.sleep(3 * (setup.copies > 1))  # Brokers register with the controller.


def jetstream(server: Server, setup: Setup) -> None:
    routes = ", ".join(f'"nats://127.0.0.1:{setup.port + 10 + node}"' for node in range(setup.copies))
    for node in range(setup.copies):
        cluster = f'cluster {{ name: c, listen: "127.0.0.1:{setup.port + 10 + node}", routes: [{routes}] }}'
        config = server.configure(
            f"{node}.conf",
            [
                f"server_name: n{node}",
                f'listen: "127.0.0.1:{setup.port + node}"',
                f'http: "127.0.0.1:{setup.http_port + node}"',
                f"jetstream {{ store_dir: data{node}, sync_interval: always }}",
                *[cluster] * (setup.copies > 1),
            ],
        )
        server.spawn(HOME / "nats-server", "-c", config)
    server.url = f"nats://127.0.0.1:{setup.port}"
    for node in range(setup.copies):
        server.wait_for(partial(http, setup.http_port + node, "/healthz"))


SYSTEMS: dict[str, Callable[[Server, Setup], None]] = {
    system.__name__: system for system in (geminga, earlier, pulsar, pulsar5, kafka, jetstream)
}
SPEAKING_PULSAR = ("geminga", "earlier", "pulsar", "pulsar5")


@contextlib.contextmanager
def running(system: str, setup: Setup) -> Iterator[Server]:
    with tempfile.TemporaryDirectory(prefix=f"{system}-") as folder:
        server = Server(Path(folder))
        try:
            os.sync()
            SYSTEMS[system](server, setup)
            if system in SPEAKING_PULSAR:
                keep_everything(server, setup)
            yield server
        finally:
            server.kill()
