import itertools
import os

import pytest
import servers

import clusters

NUMBERS = itertools.count()
BROKER_LINES = [
    "clusterMigrationCheckDurationSeconds=1",
    "acknowledgmentAtBatchIndexLevelEnabled=true",
    "managedLedgerMaxEntriesPerLedger=300",
    "managedLedgerMinLedgerRolloverTimeMinutes=0",
    "metadataStoreSessionTimeoutMillis=8000",
    "defaultNumberOfNamespaceBundles=1",
]


@pytest.fixture(scope="session")
def old():
    servers.install([os.environ["RELEASE"]])
    setup = servers.Setup(has_transactions=True, broker_lines=BROKER_LINES, release=os.environ["RELEASE"])
    with clusters.running("pulsar", "standalone", setup) as cluster:
        yield cluster


@pytest.fixture
def new():
    """The Pulsar keeps its record of each, so each has a name and ports of its own."""
    number = next(NUMBERS)
    with clusters.geminga(f"geminga{number}", 22000 + 10 * number) as cluster:
        yield cluster


@pytest.fixture
def namespace(old, new):
    name = f"acme-{new.name}/shop"
    old.admin("PUT", f"tenants/{name.split('/')[0]}", {"allowedClusters": [old.name]})
    old.admin("PUT", f"namespaces/{name}", {"replication_clusters": [old.name]})
    old.admin("POST", f"namespaces/{name}/retention", {"retentionTimeInMinutes": -1, "retentionSizeInMB": -1})
    return name
