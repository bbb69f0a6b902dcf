"""One pod. Each test goes on from the one before."""

import pytest

from prometheus import scrape
from release import CHART, NAME, Release
from support import HELM_DIRECTORY, CommandFailed, run, until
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


def test_the_keys_are_made_once_and_for_one_release(release):
    def kept():
        return {file: file.read_bytes() for file in release.keys.glob("**/*.*") if file.suffix != ".token"}

    before = kept()
    release.make_secrets()
    assert kept() == before
    with pytest.raises(CommandFailed, match="holds the keys of single/geminga"):
        run(HELM_DIRECTORY / "make-secrets", release.keys, "other", NAME)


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
