"""Clients know one address, that of a plain TCP balancer, and cannot reach any broker."""

import signal
import socket
from dataclasses import dataclass
from pathlib import Path

import pytest

from applications import JAVA, Stock, Traffic, sdk_flags
from balancer import ENTRY, HIDDEN, Balancer
from cluster import BROKERS, HTTP_PORT, PORT, TLS_PORT, Cluster, token_for
from processes import GEMINGA, Process, run, until

RESUMES_WITHIN, COORDINATORS = 15, 16
TOPIC = "persistent://public/default/orders"


@dataclass
class Site:
    balancer: Balancer
    cluster: Cluster
    settings: dict[str, str]

    def command(self, words: str) -> list[str]:
        return run(GEMINGA, *words.split(), *sdk_flags(self.settings)).splitlines()


@pytest.fixture(params=["plain", "tls-and-tokens"])
def site(request: pytest.FixtureRequest) -> Site:
    is_guarded, balancer = request.param != "plain", Balancer()
    request.addfinalizer(balancer.close)
    settings = {"URL": f"pulsar://{ENTRY}:{PORT}", "ADMIN_URL": f"http://{ENTRY}:{HTTP_PORT}"}
    flags = f"--bind {HIDDEN}"
    if is_guarded:
        # As one from a public authority would, the certificate names the balancer and no broker.
        run(GEMINGA, "cluster", "init", "--certs", "public", "--host", ENTRY)
        flags += " --tls-only --tls-cert public/broker.pem --tls-key public/broker.key"
        settings = {"URL": f"pulsar+ssl://{ENTRY}:{TLS_PORT}", "ADMIN_URL": f"https://{ENTRY}:{HTTP_PORT}"}
        settings |= {"TLS_CA": str(Path("public/ca.pem").resolve()), "TOKEN": token_for("app")}
    tls_ca = settings.get("TLS_CA", "")
    cluster = Cluster(flags, settings["ADMIN_URL"], is_guarded=is_guarded, tls_ca=tls_ca, within=balancer.within)
    balancer.start()
    with pytest.raises(OSError, match="unreachable"):
        socket.create_connection((HIDDEN, HTTP_PORT))
    cluster.admin("namespaces grant-permission public/default --role app --actions produce,consume")
    cluster.admin("namespaces set-deduplication public/default --enable")
    cluster.admin(f"topics create {TOPIC}")
    return Site(balancer, cluster, settings | {"TOPIC": TOPIC})


def test_traffic_outlives_owners_and_relays(site: Site) -> None:
    cluster, traffic = site.cluster, Traffic(site.settings, rate=100)

    def kill(what: str, broker: int) -> float:
        # What waits at the bookies is stored without a receipt, so the clients will send it again.
        cluster.signal_bookies(signal.SIGSTOP)
        enough = traffic.count + 20
        traffic.flow(lambda: traffic.count == enough)
        cluster.kill(broker)
        cluster.signal_bookies(signal.SIGCONT)
        waits = traffic.flow_until_delivered()
        print(f"seconds until traffic resumed after kill -9 of {what}: {waits}")
        cluster.revive(broker)
        return max(waits.values())

    def relay_everything() -> int:
        relay = (cluster.owner(TOPIC) + 1) % len(BROKERS)
        site.balancer.start(favourite=relay)
        traffic.flow_until_delivered()
        assert cluster.owner(TOPIC) != relay
        return relay

    waits = [kill("the owner", cluster.owner(TOPIC))]
    waits.append(kill("the relay of all clients", relay_everything()))
    relay_everything()
    waits.append(kill("the owner behind that relay", cluster.owner(TOPIC)))

    traffic.settle()
    stored = cluster.admin(f"topics explain {TOPIC}")["messages"]
    traffic.assert_whole(site.command(f"consume {TOPIC} -n {stored}"))
    print(f"{stored} messages are receipted, and stored once each")
    assert max(waits) <= RESUMES_WITHIN

    # The coordinators have moved too.
    for name in ("java", "go"):
        for number in range(COORDINATORS):
            traffic.stock[name].process.tell(f"commit {name}/{number}")
        traffic.stock[name].process.await_word("ended", COORDINATORS)
    assert len(set(site.command(f"consume {TOPIC} -n {stored + 2 * COORDINATORS}")[stored:])) == 2 * COORDINATORS


@pytest.mark.parametrize("name", ["java", "go"])
def test_transactions_commit_and_abort(site: Site, name: str) -> None:
    application = Stock(name, site.settings)
    # Clients take the coordinators in turn, so these reach every broker.
    for number in range(COORDINATORS + 1):
        application.process.tell(f"{'abort' if number % 2 else 'commit'} {number}")
    application.process.await_word("ended", COORDINATORS + 1)
    until("the last one arrives", lambda: str(COORDINATORS) in application.received())
    assert application.received() == [str(number) for number in range(0, COORDINATORS + 1, 2)]


def test_the_java_admin_client_reaches_every_owner(site: Site) -> None:
    topics = [site.cluster.topic_on(broker, "managed") for broker in BROKERS]
    for topic in topics:
        for text in ("first", "second", "third"):
            site.command(f"produce {topic} -m {text}")
    # With one broker answering, two of the topics are another's.
    site.balancer.start(favourite=0)
    admin = Process("admin", *JAVA, "Admin", *topics, settings=site.settings)
    admin.finish()
    assert admin.said["backlog"] == ["1 from third"] * len(topics)
