"""Brokers, bookies and etcd in three zones. Each test goes on from the one before."""

import json
import shutil
import ssl
from http.client import HTTPSConnection
from signal import SIGKILL, SIGSTOP

import pytest

from api import Refused
from control_plane import ZONES
from prometheus import scrape
from release import CHART, NAME, Release
from support import CommandFailed, until
from traffic import Topic

BOOKIES = [f"bookie-{number}" for number in range(3)]
BROKERS = [f"broker-{number}" for number in range(2)]
# From the test of an empty volume on.
THREE = ["bookie-0-2", "bookie-1", "bookie-2"]
FIVE = [*THREE, "bookie-3", "bookie-4"]


@pytest.fixture(scope="module")
def release(kubelet):
    release = Release(kubelet, "main", {"mode": "cluster", "brokers": {"replicas": len(BROKERS)}})
    release.install()
    yield release
    release.uninstall()


@pytest.fixture(scope="module")
def topic(release):
    topic = Topic(release, "orders")
    topic.send(100)
    return topic


def kill(release, names):
    """The pods stay down until they are let go."""
    release.kubelet.held |= set(map(release.key, names))
    for name in names:
        release.pod(name).signal(SIGKILL)
    until("the pods to die", lambda: not any(release.pod(name).container for name in names))


def let_go(release, names):
    release.kubelet.held -= set(map(release.key, names))
    until(f"{names} to be ready", lambda: all(release.pod(name).is_ready for name in names))


def test_the_copies_are_in_three_zones_and_every_pod_is_scraped(release, topic):
    topic.assert_complete()
    racks = {name: bookie["rack"] for name, bookie in release.bookies().items()}
    assert sorted(racks.values()) == ZONES
    assert all(release.pod(name).record["spec"]["nodeName"].startswith(racks[name]) for name in BOOKIES)
    assert sorted(release.pod(f"etcd-{it}").record["spec"]["nodeName"][:-2] for it in range(3)) == ZONES
    quorums = json.loads(release.geminga("topics", "get-persistence", topic.name, "--applied", "--json"))
    assert [quorums[f"bookkeeper{it}"] for it in ("Ensemble", "WriteQuorum", "AckQuorum")] == [3, 3, 2]

    metrics = scrape(release)
    assert set(metrics) == release.names("pods", "!job-name")
    assert all("process_resident_memory_bytes" in text for text in metrics.values())
    assert not any("readable by" in release.pod(name).log.read_text() for name in BOOKIES + BROKERS)


def test_killed_bookies_return_as_themselves_at_new_addresses(release, topic):
    before = {release.pod(name).address for name in BOOKIES}
    with topic.traffic():
        kill(release, BOOKIES)
        for number, name in enumerate(BOOKIES):
            release.kubelet.extra_variables[release.key(name)] = {"GEMINGA_PORT": f"419{number}"}
        let_go(release, BOOKIES)
    release.kubelet.extra_variables.clear()
    release.await_whole(BOOKIES)
    assert before.isdisjoint(release.pod(name).address for name in BOOKIES)
    assert [release.bookies()[name]["address"][-4:] for name in BOOKIES] == ["4190", "4191", "4192"]
    # So that the messages come from the bookies, and not from a cache.
    release.geminga("topics", "unload", topic.name)
    topic.assert_complete()


def test_a_bookie_on_an_empty_volume_denies_nothing_that_the_old_one_had(release, topic):
    # The last messages are on bookies 0 and 1 alone, in an open segment. Without bookie 1, a denial by the new
    # bookie 0 would join bookie 2's, and two denials end the segment.
    with topic.producer() as producer:
        topic.send_by(producer, 1)
        release.pod("bookie-2").signal(SIGSTOP)
        topic.send_by(producer, 5)
        kill(release, BROKERS + BOOKIES)
    shutil.rmtree(release.pod("bookie-0").mounts["/var/lib/geminga"][0] / "data")
    let_go(release, ["bookie-0", "bookie-2", *BROKERS])
    assert release.bookies()["bookie-0"]["state"] == "replaced"

    def verdict():
        with pytest.raises(CommandFailed) as refusal:
            release.geminga("topics", "recover", topic.name)
        return "Blocked" in str(refusal.value) and str(refusal.value)

    assert "geminga-bookie-1: no answer" in until("the recovery to be blocked", verdict)
    let_go(release, ["bookie-1"])
    topic.assert_complete()
    release.await_whole(THREE)


def test_a_bookie_is_neither_evicted_nor_stopped_while_another_is_down(release, topic):
    waiting = release.pod("bookie-2")

    def is_eviction_refused():
        try:
            release.api.create(f"{waiting.path}/eviction?dryRun=All", "geminga-bookie-2", kind="Eviction")
        except Refused as refusal:
            return refusal.status == 429

    def sees_one_down(broker):
        url = f"https://geminga-{broker}.geminga-broker.main.svc:8080"
        return '"is_up": false' in release.geminga("bookies", "list", "--json", "--admin-url", url)

    until("the budget to allow an eviction", lambda: not is_eviction_refused())
    with topic.traffic():
        kill(release, ["bookie-1"])
        until("the budget to be spent", is_eviction_refused)
        until("every broker to notice", lambda: all(map(sees_one_down, BROKERS)))
        release.api.call("DELETE", waiting.path)
        until("the bookie to say why it waits", lambda: "do not stop" in waiting.log.read_text())
        topic.assert_complete()
        assert waiting.container
        let_go(release, ["bookie-1"])
        until("the bookie to stop", lambda: not waiting.container)
    release.await_rollout()


def test_a_rolling_upgrade_under_traffic_stops_one_of_a_kind_at_a_time_and_loses_nothing(release, topic):
    servers = {f"main/{name}" for name in release.names("pods", "!job-name")}
    release.kubelet.exits.clear()
    with topic.traffic():
        release.upgrade("image=geminga:next", "etcd.image=etcd:next", "settings.segment-size=8K")
        release.await_rollout()
    exits = [it for it in release.kubelet.exits if it[0] in servers]
    assert sorted(key for key, _, _ in exits) == sorted(servers)
    for key, code, ready in exits:
        assert code == 0, key
        assert {other for other in servers if other[:-1] == key[:-1]} - ready == {key}
    topic.assert_complete()
    assert "Format 2 is active" in release.geminga("cluster", "activate-format")


def test_a_bad_setting_stops_at_the_first_pods_and_a_rollback_mends_them(release, topic):
    others = [release.pod(name) for name in ("broker-0", "bookie-0", "bookie-1")]
    with topic.traffic():
        release.upgrade("settings.segment-sise=1M")
        for name in ("broker-1", "bookie-2"):
            until(f"{name} to refuse", lambda name=name: "segment-sise" in release.pod(name).log.read_text())
        release.helm("rollback", NAME)
        release.await_rollout()
    assert all(pod.is_ready for pod in others)


def test_an_etcd_member_that_lost_its_volume_joins_again(release, topic):
    keys = release.keys / "etcd"
    tls = ssl.create_default_context(cafile=keys / "ca.pem")
    tls.load_cert_chain(keys / "client.pem", keys / "client.key")

    def member(action, **request):
        """What `etcdctl member ACTION` asks."""
        connection = HTTPSConnection("geminga-etcd-1.geminga-etcd.main.svc", 2379, context=tls)
        connection.request("POST", f"/v3/cluster/member/{action}", json.dumps(request))
        return json.load(connection.getresponse()).get("members")

    kill(release, ["etcd-0"])
    shutil.rmtree(release.pod("etcd-0").mounts["/var/lib/etcd"][0] / "data")
    (lost,) = (it for it in member("list") if it["name"] == "geminga-etcd-0")
    until("the removal", lambda: member("remove", ID=lost["ID"]))
    until("the addition", lambda: member("add", peerURLs=lost["peerURLs"]))
    release.upgrade("etcd.initialState=existing")
    let_go(release, ["etcd-0"])
    until("three members", lambda: len({it["name"] for it in member("list") if "name" in it}) == 3)
    topic.assert_complete()


def test_scaling_down_is_refused_if_too_few_bookies_would_be_left(release):
    release.upgrade("bookies.replicas=5")
    release.await_whole(FIVE)
    release.geminga("namespaces", "create", "public/wide")
    release.geminga("namespaces", "set-persistence", "public/wide", "-e", 5, "-w", 4, "-a", 2)
    Topic(release, "public/wide/events").send(10)
    with pytest.raises(CommandFailed, match="pre-upgrade"):
        release.upgrade("bookies.replicas=3")
    assert "its segments need 4 other bookies" in release.hook_log("before-change")
    release.await_whole(FIVE)
    release.geminga("topics", "delete", "public/wide/events", "--force", "--yes")
    release.geminga("namespaces", "delete", "public/wide", "--yes")


def test_scaling_down_under_traffic_first_moves_the_copies(release, topic):
    release.geminga("bookies", "rebalance")
    assert all(bookie["bytes"] > 0 for bookie in release.bookies().values())
    disks = [release.pod(name).mounts["/var/lib/geminga"][0] for name in FIVE[3:]]
    with topic.traffic():
        release.upgrade("bookies.replicas=3")
    assert sorted(release.bookies()) == THREE
    assert [file for disk in disks for file in disk.glob("data/*.segment")] == []
    release.await_whole(THREE)
    release.geminga("topics", "unload", topic.name)
    topic.assert_complete()


def test_scaling_up_again_uses_the_kept_volumes(release):
    release.upgrade("bookies.replicas=4")
    release.await_whole(FIVE[:4])


def test_a_reinstall_finds_the_data_and_reports_bookies_that_it_leaves_out(release, topic):
    release.geminga("bookies", "rebalance")
    release.uninstall()
    with pytest.raises(CommandFailed, match="post-install"):
        release.helm("install", NAME, CHART, values=release.values)
    assert "raise bookies.replicas again: geminga-bookie-3" in release.hook_log("after-change")
    release.helm("upgrade", NAME, CHART, "--set", "bookies.replicas=4", values=release.values)
    release.await_whole(FIVE[:4])
    topic.assert_complete()
