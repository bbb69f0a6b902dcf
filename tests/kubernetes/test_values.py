"""What the chart accepts and refuses before it reaches a cluster."""

import pytest

from release import CHART, helm
from support import CommandFailed

CLUSTER = "mode=cluster,image=geminga:test"


@pytest.mark.parametrize("values", ["", "mode=standalone,image=geminga:test", CLUSTER])
def test_lint(values):
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, "--set", values)


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ("image=geminga:test", "set mode"),
        ("mode=cluster", "set image"),
        (f"{CLUSTER},mode=clustre", "mode"),
        (f"{CLUSTER},bookie.replicas=4", "bookie"),
        (f"{CLUSTER},etcd.replicas=1", "replicas"),
        (f"{CLUSTER},bookies.replicas=2", "3 copies"),
        (f"{CLUSTER},brokers.memory=511Mi", "memory"),
        (f"{CLUSTER},bookies.storage=100m", "storage"),
        (f"{CLUSTER},etcd.external.url=https://etcd", "url"),
        (f"{CLUSTER},settings.data-dir=/tmp", "settings.data-dir"),
        (f"{CLUSTER},settings.data_dir=/tmp", "data_dir"),
        (f"{CLUSTER},service.type=LoadBalancer,singleAddress=false", "singleAddress"),
    ],
)
def test_refusal(values, reason):
    with pytest.raises(CommandFailed) as refusal:
        helm("template", CHART, "--set", values)
    assert reason in str(refusal.value).partition("Error:")[2]


def test_rendering_makes_no_secret_and_nothing_random():
    first, second = (helm("template", CHART, "--set", CLUSTER) for _ in range(2))
    assert first == second
    assert "kind: StatefulSet" in first
    assert "kind: Secret" not in first


def test_a_service_that_leaves_the_cluster_takes_only_tls():
    assert "tls-only" not in helm("template", CHART, "--set", CLUSTER)
    assert "tls-only = true" in helm("template", CHART, "--set", f"{CLUSTER},service.type=LoadBalancer")
