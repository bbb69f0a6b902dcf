"""An application for each client, which keeps a producer and a consumer on one topic, and obeys lines of input.

    send TEXT                  publishes without waiting, and later says "sent TEXT" or "failed ..."
    visit TOPIC                publishes through a new producer, and says "visited TOPIC"
    read TOPIC, view TOPIC     says "read ID FIRST-WORD" for each message of the log or the view, and then "finished"
    commit TEXT, abort TEXT    publishes in a transaction, and says "ended TEXT"

It says "ready" at first, and "got TEXT" for each message. Its settings are the variables URL, TOPIC and TLS_CA, and
TOKEN or else ISSUER, AUDIENCE and KEY_FILE.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterable
from itertools import zip_longest
from pathlib import Path

from processes import GEMINGA, PATIENCE, Process, run, secret_file, until

JAVA = ["java", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx256m"]
PROGRAMS = {
    "python": [sys.executable, str(Path(__file__).parent / "clients/client.py")],
    "go": [f"{os.environ['BUILT']}/go-client"],
    "java": [*JAVA, "Client"],
}
NAMES = [*PROGRAMS, "sdk"]


def oauth2_flags(name: str, issuer: str, audience: str) -> list[str]:
    secret = secret_file(f"{name}.secret", f"secret of {name}")
    flags = f"--oauth2-issuer {issuer} --oauth2-audience {audience} --oauth2-client-id {name}"
    return [*flags.split(), "--oauth2-client-secret-file", secret]


def sdk_flags(settings: dict[str, str]) -> list[str]:
    flags = ["--url", settings["URL"]]
    if "TLS_CA" in settings:
        flags += ["--tls-ca", settings["TLS_CA"]]
    if "TOKEN" in settings:
        flags += ["--token-file", secret_file("sdk.token", settings["TOKEN"])]
    if "ISSUER" in settings:
        flags += oauth2_flags("sdk", settings["ISSUER"], settings["AUDIENCE"])
    return flags


class Stock:
    def __init__(self, name: str, settings: dict[str, str]) -> None:
        key = secret_file(f"{name}.json", json.dumps({"client_id": name, "client_secret": f"secret of {name}"}))
        self.name, self.process = name, Process(name, *PROGRAMS[name], settings={**settings, "KEY_FILE": key})
        self.processes = [self.process]

    def send(self, text: str) -> None:
        self.process.tell(f"send {text}")

    def visit(self, topic: str) -> None:
        self.process.tell(f"visit {topic}")

    def received(self) -> list[str]:
        return self.process.said["got"]

    def await_receipts(self, count: int) -> None:
        self.process.await_word("sent", count)


class Sdk:
    """The commands stand for the Rust SDK, on which they are built."""

    name = "sdk"

    def __init__(self, settings: dict[str, str]) -> None:
        self.flags = sdk_flags(settings)
        self.producer = Process("sdk-producer", GEMINGA, "produce", settings["TOPIC"], *self.flags)
        self.consumer = Process("sdk-consumer", GEMINGA, "consume", settings["TOPIC"], "-s", "sdk", *self.flags)
        self.processes = [self.producer, self.consumer]

    def send(self, text: str) -> None:
        self.producer.tell(text)

    def visit(self, topic: str) -> None:
        run(GEMINGA, "produce", topic, "-m", "sdk", *self.flags)

    def received(self) -> list[str]:
        return self.consumer.lines

    def await_receipts(self, count: int) -> None:
        self.producer.finish()
        self.processes.remove(self.producer)
        assert self.producer.said["Published"][0].replace(",", "").startswith(f"{count} messages")


class Traffic:
    """All four applications on one topic. Each sends NAME-0, NAME-1 and so on, and receives what all have sent."""

    def __init__(self, settings: dict[str, str], rate: int) -> None:
        self.stock = {name: Stock(name, settings) for name in PROGRAMS}
        self.applications: list[Stock | Sdk] = [*self.stock.values(), Sdk(settings)]
        self.rate, self.count = rate, 0
        for application in self.stock.values():
            application.process.await_word("ready")
        self.flow_until_delivered()

    def processes(self) -> list[Process]:
        return [process for application in self.applications for process in application.processes]

    def check(self) -> None:
        for process in self.processes():
            process.check()

    def flow(self, is_done: Callable[[], object]) -> None:
        while not is_done():
            self.check()
            for application in self.applications:
                application.send(f"{application.name}-{self.count}")
            self.count += 1
            time.sleep(1 / self.rate)

    def flow_until_delivered(self) -> dict[str, float]:
        """Returns the seconds after which each application's next message had come back to it."""
        began, number, waits = time.monotonic(), self.count, dict[str, float]()

        def is_delivered() -> bool:
            waited = time.monotonic() - began
            for one in self.applications:
                if one.name not in waits and f"{one.name}-{number}" in one.received():
                    waits[one.name] = round(waited, 1)
            assert waited < PATIENCE, f"traffic flows only for {waits}"
            return len(waits) == len(NAMES)

        self.flow(is_delivered)
        return waits

    def assert_whole(self, texts: Iterable[str]) -> None:
        """The texts are all that was sent, once each, and in each sender's order."""
        by_sender = sorted(texts, key=lambda text: NAMES.index(text.split("-")[0]))
        sent = [f"{name}-{number}" for name in NAMES for number in range(self.count)]
        faults = [f"{found} in place of {due}" for found, due in zip_longest(by_sender, sent) if found != due]
        assert not faults, faults[0]

    def settle(self) -> None:
        """Every send is receipted, and every consumer gets all. It may get a message again after a reconnection."""
        lasts = {f"{name}-{self.count - 1}" for name in NAMES}
        for application in self.applications:
            application.await_receipts(self.count)
        for one in self.applications:
            until(f"{one.name} has the last messages", lambda: lasts <= set(one.received()))  # noqa: B023
            self.assert_whole(dict.fromkeys(one.received()))
