"""Replicated subscriptions between a Pulsar and a Geminga."""

import time

import pytest

from clusters import eventually, path_of
from messages import acknowledge, backlog, producer_on, publish, send, subscribe


@pytest.fixture
def topic(old, new, namespace):
    both, tenant = [old.name, new.name], namespace.split("/")[0]
    for here, there in (old, new), (new, old):
        here.admin("PUT", f"clusters/{there.name}", {"serviceUrl": there.admin_url, "brokerServiceUrl": there.url})
    new.admin("PUT", f"tenants/{tenant}", {"allowedClusters": both})
    new.admin("PUT", f"namespaces/{namespace}", {})
    old.admin("POST", f"tenants/{tenant}", {"allowedClusters": both})
    for cluster in new, old:
        cluster.admin("POST", f"namespaces/{namespace}/replication", both)
    return f"{namespace}/events"


def consume_some(here, there, topic):
    """Of 100 messages at 10 a second, it leaves open number 55 and those from 70 on."""
    with here.client() as client:
        consumer = subscribe(client, topic, "s", replicate_subscription_state_enabled=True)
        producer = producer_on(client, topic, batching_enabled=False)
        eventually(lambda: here.stats(topic)["replication"][there.name]["connected"])
        for number in range(100):
            send(producer, [number])
            time.sleep(0.1)
        acknowledge(consumer, 100, lambda number: number < 70 and number != 55)
        eventually(lambda: there.stats(topic)["subscriptions"]["s"]["msgBacklog"] < 90)
        eventually(lambda: here.stats(topic)["replication"][there.name]["replicationBacklog"] == 0)


@pytest.mark.parametrize("is_from_pulsar", [True, False])
def test_the_position_crosses_and_never_passes_an_open_message(old, new, topic, is_from_pulsar):
    here, there = (old, new) if is_from_pulsar else (new, old)
    consume_some(here, there, topic)
    assert there.admin("GET", f"{path_of(topic)}/subscription/s/replicatedSubscriptionStatus")
    found = backlog(there, topic, "s")
    assert found == list(range(found[0], 100))
    assert 0 < found[0] <= 55


def test_an_idle_subscription_fills_nothing_with_markers(old, new, namespace, topic):
    new.run(f"namespaces set-retention {namespace} --time 0 --size 0")
    new.run(f"namespaces set-backlog-quota {namespace} --limit 1K --policy producer_exception")
    with new.client() as client:
        consumer = subscribe(client, topic, "s", replicate_subscription_state_enabled=True)
        publish(new, topic, range(10), batching_enabled=False)
        acknowledge(consumer, 10, lambda _: True)
    eventually(lambda: new.stats(topic)["storageSize"] == 0)
    old.crash_and_restart()
    eventually(lambda: new.stats(topic)["subscriptions"]["s"]["replicationLagMs"] == {old.name: 0})

    def last_entry():
        return old.admin("GET", f"{path_of(topic)}/internalStats")["lastConfirmedEntry"]

    def stays_still():
        """For five of the intervals at which snapshots are asked for."""
        before = last_entry()
        time.sleep(5)
        return last_entry() == before

    eventually(stays_still)
    stats = new.stats(topic)
    assert (stats["storageSize"], stats["msgInCounter"], stats["subscriptions"]["s"]["msgBacklog"]) == (0, 10, 0)
    assert backlog(new, topic, "s") == []
