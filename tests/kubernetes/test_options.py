"""A cluster with the choices that are not the default."""

import base64
from signal import SIGKILL

from control_plane import ETCD_URL
from release import Release
from support import until
from traffic import Topic


def test_an_external_etcd_racks_by_node_direct_connections_and_an_extra_secret(kubelet):
    values = {
        "mode": "cluster",
        "singleAddress": False,
        "placement": "nodes",
        "brokers": {"replicas": 2},
        "bookies": {"replicas": 1},
        "etcd": {"external": {"url": ETCD_URL.replace("http", "etcd") + "/options"}},
        "extraSecrets": ["clients"],
        "env": [{"name": "GEMINGA_CLUSTER_NAME", "value": "named-by-a-variable"}],
        "settings": {"default-copies": 1, "tls-client-ca": "/etc/geminga/extra/clients/ca.pem"},
    }
    release = Release(kubelet, "options", values)
    # Any authority will do, and etcd's is at hand.
    authority = base64.b64encode((release.keys / "etcd/ca.pem").read_bytes()).decode()
    release.api.create(f"{release.path}/secrets", "clients", data={"ca.pem": authority})
    release.install()

    assert release.names("pods", "!job-name") == {"geminga-broker-0", "geminga-broker-1", "geminga-bookie-0"}
    assert release.bookies()["bookie-0"]["rack"] == release.pod("bookie-0").record["spec"]["nodeName"]
    assert "named-by-a-variable" in release.geminga("clusters", "list")
    certificate = ["--client-cert", release.keys / "etcd/client.pem", "--client-key", release.keys / "etcd/client.key"]
    assert "client" in release.geminga("whoami", *certificate, token="")
    topic = Topic(release, "orders")
    topic.send(50)
    topic.assert_complete()

    # As on a Kubernetes that gives pods no zone.
    kubelet.extra_variables[release.key("bookie-0")] = {"GEMINGA_RACK": ""}
    release.pod("bookie-0").signal(SIGKILL)
    until("the bookie to refuse", lambda: "the pod has no zone" in release.pod("bookie-0").log.read_text())
    release.uninstall()
