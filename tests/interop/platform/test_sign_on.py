"""Clients and people sign on at a real OpenID provider, and enter the cluster by its first broker."""

import json
import re
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest

from applications import NAMES, Traffic, oauth2_flags
from cluster import BROKERS, HTTP_PORT, PORT, Cluster
from processes import GEMINGA, Failed, Process, connections, run, secret_file, until
from provider import AUDIENCE, Provider, answer_device_pages

URL, ADMIN_URL = f"pulsar://127.0.0.1:{PORT}", f"http://127.0.0.1:{HTTP_PORT}"
# What a broker promises: the time that it gives a client after expiry, and the least time between fetches of keys.
GRACE, FETCH_INTERVAL = 10, 30


def start(seconds: int) -> tuple[Provider, Cluster]:
    provider = Provider(9000, seconds, "first")
    flags = f"--oidc-issuer {provider.url} --oidc-audience {AUDIENCE} --oidc-groups-claim groups"
    cluster = Cluster(f"{flags} --oidc-client-id people", ADMIN_URL, is_guarded=True)
    for group in ("apps", "shopkeepers"):
        cluster.admin(f"namespaces grant-permission public/default --role {group} --actions produce,consume")
    return provider, cluster


def status(token: str, path: str = "geminga/v1/whoami") -> int:
    request = urllib.request.Request(f"{ADMIN_URL}/admin/{path}", headers={"Authorization": f"Bearer {token}"})
    try:
        return int(urllib.request.urlopen(request).status)
    except urllib.error.HTTPError as refusal:
        return refusal.code


def publish(token: str, topic: str) -> str:
    """Says what came of it. The SDK sends it, since Pulsar's clients retry a refused Connect until they time out."""
    try:
        run(GEMINGA, "produce", topic, "-m", "text", "--token-file", secret_file("tried", token))
    except Failed as failure:
        reason = str(failure).partition("error: ")[2]
        if re.search("token|credentials", reason):
            return "unauthenticated"
        return "unauthorized" if re.search("may (not|neither)", reason) else reason
    return "stored"


def test_connections_last_as_long_as_the_issuer_gives_tokens() -> None:
    provider, cluster = start(seconds=20)
    # The long-lived clients are relayed, and the new producers go to each broker in turn.
    topic, others = cluster.topic_on(1, "steady"), [cluster.topic_on(broker, "visited") for broker in BROKERS]
    traffic = Traffic({"URL": URL, "TOPIC": topic, "ISSUER": provider.url, "AUDIENCE": AUDIENCE}, rate=10)

    def attachments() -> list[str]:
        stats = cluster.admin(f"topics stats {topic}")
        consumers = [one for subscription in stats["subscriptions"].values() for one in subscription["consumers"]]
        return sorted(one["address"] for one in stats["publishers"] + consumers)

    def sockets(name: str) -> set[str]:
        processes = traffic.applications[NAMES.index(name)].processes
        return {one for process in processes for one in connections(process.child.pid, PORT)}

    attached, opened, began = attachments(), {name: sockets(name) for name in NAMES}, time.monotonic()
    assert len(attached) == 2 * len(NAMES) and all(opened.values())
    for turn in range(24):
        if turn == 12:
            provider.publish("second", "first")
        for application in traffic.applications:
            application.visit(others[turn % len(others)])
        traffic.flow(lambda: time.monotonic() > began + 5 * (turn + 1))  # noqa: B023
    traffic.flow_until_delivered()
    assert attachments() == attached
    assert {name: opened[name] - sockets(name) for name in NAMES} == {name: set() for name in NAMES}
    assert [cluster.admin(f"topics explain {one}")["messages"] for one in others] == [8 * len(NAMES)] * len(others)
    traffic.settle()
    print("tokens given:", {name: len(provider.expiries(name)) for name in NAMES})

    opened, late = {name: sockets(name) for name in NAMES}, dict[str, float]()
    provider.process.kill()

    def are_closed() -> bool:
        for name in set(NAMES) - set(late):
            if not opened[name] & sockets(name):
                late[name] = round(time.time() - provider.expiries(name)[-1], 1)
        return len(late) == len(NAMES)

    until("every connection is closed", are_closed)
    print(f"seconds from a client's last expiry until its last connection closed: {late}")
    assert max(late.values()) <= GRACE + 2
    until("the owner has no client left", lambda: not attachments())


def test_bad_tokens_are_refused() -> None:
    provider, cluster = start(seconds=600)
    topic, other = cluster.topic_on(1, "relayed"), Provider(9001, 600, "foreign")
    tokens = {
        "real": provider.token("sdk"),
        "faultless imitation": provider.imitate("first"),
        "another issuer": other.token("sdk"),
        "another audience": provider.token("sdk", "urn:geminga:others"),
        "another key": provider.imitate("first", key="foreign"),
        "unknown key": provider.imitate("foreign"),
        "not the key's algorithm": provider.imitate("first", alg="RS512"),
        "public key as a secret": provider.imitate("first", alg="HS256"),
        "unsigned": provider.imitate("first", alg="none"),
        "expired": provider.imitate("first", lasts=-2),
    }
    outcomes = {name: (status(token), publish(token, topic)) for name, token in tokens.items()}
    accepted = dict.fromkeys(["real", "faultless imitation"], (200, "stored"))
    assert outcomes == dict.fromkeys(tokens, (401, "unauthenticated")) | accepted
    assert other.key_fetches() == 0


def test_a_group_gives_its_grants_until_they_are_revoked() -> None:
    provider, cluster = start(seconds=600)
    topic = cluster.topic_on(1, "relayed")

    def outcome(client: str) -> tuple[int, str]:
        token = provider.token(client)
        return status(token, f"v2/{topic.replace('://', '/')}/stats"), publish(token, topic)

    refused = (403, "unauthorized")
    assert (outcome("sdk"), outcome("stranger")) == ((200, "stored"), refused)
    flags = oauth2_flags("sdk", provider.url, AUDIENCE)
    assert json.loads(run(GEMINGA, "whoami", "--json", *flags))["role"] == "sdk"
    consumer = Process("consumer", GEMINGA, "consume", topic, "-s", "s", *flags)
    until("the consumer has the message", lambda: consumer.lines)
    cluster.admin("namespaces revoke-permission public/default --role apps")
    until("the consumer is turned out", lambda: consumer.child.poll() == 1)
    assert outcome("sdk") == refused


def test_a_key_that_is_replaced_at_once_needs_no_restart_and_few_fetches() -> None:
    provider, _ = start(seconds=600)
    old = provider.token("sdk")
    assert status(old) == 200
    provider.publish("second")
    new, began, fetches = provider.token("sdk"), time.monotonic(), provider.key_fetches()
    until("the new key is known", lambda: status(new) == 200)
    print(f"the new key was accepted after {time.monotonic() - began:.1f} s")
    assert time.monotonic() - began <= FETCH_INTERVAL + 10
    assert [status(old) for _ in range(20)] == [401] * 20
    assert provider.key_fetches() == fetches + 1


def log_in(user: str, *, agrees: bool = True) -> Process:
    login = Process("login", GEMINGA, "login", "--admin-url", ADMIN_URL)

    def shown(pattern: str) -> Any:
        return re.search(pattern, "\n".join([*login.lines, login.log()]))

    address, code = r"http://127\.0\.0\.1:9000/device[\w?=-]*", r"\b[A-Z]{4}-[A-Z]{4}\b"
    until("an address and a code are shown", lambda: shown(address) and shown(code) or login.child.poll())
    login.check()
    answer_device_pages(shown(address)[0], shown(code)[0], user, agrees=agrees)
    return login


def whoami() -> str:
    return str(json.loads(run(GEMINGA, "whoami", "--json", "--admin-url", ADMIN_URL))["role"])


def test_a_login_lasts_beyond_its_tokens_until_logout() -> None:
    provider, _ = start(seconds=5)
    log_in("ada").finish()
    assert whoami() == "ada"
    run(GEMINGA, "topics", "list", "public/default", "--admin-url", ADMIN_URL)
    stored = [file for file in Path("home").rglob("*") if file.is_file() and file.stat().st_size]
    assert {file.stat().st_mode & 0o077 for file in stored} == {0}
    # The provider replaces the refresh token at each use, and ends the login if an old one comes again.
    for at_once in (1, 4, 1):
        until("the token has expired", lambda: time.time() > provider.expiries("people")[-1] + 1)
        with ThreadPoolExecutor() as pool:
            assert list(pool.map(lambda _: whoami(), range(at_once))) == ["ada"] * at_once
    run(GEMINGA, "logout", "--admin-url", ADMIN_URL)
    with pytest.raises(Failed, match="error: .*(authenticate|login)"):
        whoami()
    assert not any("eyJ" in file.read_text() for file in stored if file.exists())


def test_a_login_that_the_person_refuses_fails() -> None:
    start(seconds=600)
    login = log_in("ada", agrees=False)
    until("the command gives up", lambda: login.child.poll() == 1)
    assert re.search("denied|refused|aborted", login.log())
    with pytest.raises(Failed, match="error: .*(authenticate|login)"):
        whoami()
