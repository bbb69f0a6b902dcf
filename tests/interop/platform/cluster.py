"""Three brokers with --single-address, and an operator who manages them through one address."""

import itertools
import json
import os
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from processes import GEMINGA, Process, run, secret_file, until

PORT, TLS_PORT, HTTP_PORT = 6650, 6651, 8080
BROKERS = range(3)


def port_of(broker: int, first: int = PORT) -> int:
    return first + 10 * broker


def token_for(role: str) -> str:
    if not Path("secret.key").exists():
        run(GEMINGA, "tokens", "create-secret-key", "--output", "secret.key")
    return run(GEMINGA, "tokens", "create", "--secret-key", "secret.key", "--subject", role)


class Cluster:
    def __init__(
        self, flags: str, admin_url: str, *, is_guarded: bool, tls_ca: str = "", within: Sequence[str] = ()
    ) -> None:
        """`within` is a command that runs another in the cluster's network."""
        self.within, self.operator = within, ["--admin-url", admin_url]
        if tls_ca:
            self.operator += ["--tls-ca", tls_ca]
        if is_guarded:
            self.operator += ["--token-file", secret_file("root.token", token_for("root"))]
        access = "--token-secret-key secret.key --superuser root" if is_guarded else "--allow-unauthenticated"
        command = f"local-cluster --brokers 3 --single-address --tls-port {TLS_PORT} {access} {flags}"
        Process("cluster", *within, GEMINGA, *command.split()).await_word("Try:")
        nodes = json.loads(Path("data/cluster.json").read_text())["nodes"]
        self.brokers = [node for node in nodes if node["role"] == "broker"]
        self.bookies = [node for node in nodes if node["role"] == "bookie"]

    def admin(self, command: str) -> Any:
        return json.loads(run(GEMINGA, *command.split(), *self.operator, "--json") or "null")

    def owner(self, topic: str) -> int:
        found = json.dumps(self.admin(f"topics lookup {topic}"))
        [owner] = [broker for broker in BROKERS if self.brokers[broker]["url"] in found]
        return owner

    def topic_on(self, broker: int, stem: str) -> str:
        """Makes a topic that the broker owns."""
        names = (f"persistent://public/default/{stem}-{number}" for number in itertools.count())
        topic = next(name for name in names if self.owner(name) == broker)
        self.admin(f"topics create {topic}")
        return topic

    def kill(self, broker: int) -> None:
        os.kill(self.brokers[broker]["pid"], signal.SIGKILL)

    def signal_bookies(self, number: signal.Signals) -> None:
        for node in self.bookies:
            os.kill(node["pid"], number)

    def revive(self, broker: int) -> None:
        node = self.brokers[broker]
        node["pid"] = Process(f"broker-{broker}", *self.within, *node["argv"]).child.pid
        until("the broker is back", lambda: node["url"] in [one["url"] for one in self.admin("brokers list")])
