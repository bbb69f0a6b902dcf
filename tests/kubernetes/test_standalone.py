"""One pod. Each test goes on from the one before."""

import pytest

from prometheus import scrape
from release import CHART, NAME, Release, make_secrets
from support import CommandFailed, until
from traffic import Topic


@pytest.fixture(scope="module")
def release(kubelet):
    values = {"mode": "standalone", "service": {"type": "LoadBalancer"}, "settings": {"max-connections": 1000}}
    release = Release(kubelet, "single", values)
    release.install()
    yield release
    release.uninstall()


@pytest.fixture(scope="module")
def topic(release):
    topic = Topic(release, "orders")
    topic.send(50)
    return topic


def test_it_serves_only_those_who_have_a_token(release, topic):
    topic.assert_complete()
    with pytest.raises(CommandFailed, match="authenticate with a token"):
        release.geminga("tenants", "list", token="")
    assert "geminga_memory_limit_bytes 1073741824" in scrape(release)["geminga-standalone-0"]


def test_keys_are_made_only_on_request_and_never_replaced(release):
    with pytest.raises(CommandFailed, match="exists"):
        make_secrets("--new", release.keys, release.namespace, NAME)
    with pytest.raises(CommandFailed, match="holds no keys"):
        make_secrets(release.keys.with_name("mistyped"))
    assert make_secrets(release.keys) == release.secrets


def test_an_upgrade_that_forgets_the_values_or_changes_the_mode_is_refused(release):
    with pytest.raises(CommandFailed, match="set mode"):
        release.helm("upgrade", NAME, CHART, "--set", "image=geminga:next")
    with pytest.raises(CommandFailed, match="has this release's data"):
        release.upgrade("mode=cluster", "service.type=ClusterIP")


def test_messages_outlast_an_uninstall(release, topic):
    release.uninstall()
    assert release.names("persistentvolumeclaims") == {"data-geminga-standalone-0"}
    release.install()
    topic.assert_complete()


def test_an_upgrade_can_turn_authentication_off(release, topic):
    release.upgrade("authentication=false")
    release.await_rollout()
    assert "public" in until("the Service", lambda: release.geminga("tenants", "list", token=""))
    topic.assert_complete()
