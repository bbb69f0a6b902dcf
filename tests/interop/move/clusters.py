"""A Pulsar or a Geminga, as the tests use it."""

import contextlib
import json
import os
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pulsar
import servers

PATIENCE_MS = 90_000
QUIET = pulsar.ConsoleLogger(pulsar.LoggerLevel.Error)


def eventually(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 90
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError, KeyError):
            if condition():
                return
        time.sleep(0.1)
    assert condition()


def path_of(topic: str) -> str:
    return f"persistent/{topic}"


@dataclass
class Cluster:
    name: str
    server: servers.Server
    admin_url: str

    @property
    def url(self) -> str:
        return self.server.url

    def admin(self, method: str, path: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        url, headers = f"{self.admin_url}/admin/v2/{path}", {"Content-Type": "application/json"}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(url, data, headers, method=method), timeout=60) as response:
            return json.loads(response.read() or "null")

    def stats(self, topic: str) -> Any:
        return self.admin("GET", f"{path_of(topic)}/stats?getPreciseBacklog=true")

    @contextlib.contextmanager
    def client(self) -> Iterator[Any]:
        client = pulsar.Client(self.url, operation_timeout_seconds=90, logger=QUIET)
        try:
            yield client
        finally:
            client.close()

    def crash_and_restart(self) -> None:
        self.server.crash_and_restart()
        eventually(lambda: self.admin("GET", "clusters"))

    @contextlib.contextmanager
    def start(self, line: str) -> Iterator[subprocess.Popen[str]]:
        """A command of a Geminga, which is killed at the end."""
        environment = os.environ | {"GEMINGA_ADMIN_URL": self.admin_url}
        argv = [str(servers.BINARY), *line.split()]
        with subprocess.Popen(argv, env=environment, stdout=subprocess.PIPE, text=True) as process:
            try:
                yield process
            finally:
                process.kill()

    def run(self, line: str, succeeds: bool = True) -> str:
        with self.start(line) as process:
            output = process.communicate()[0]
            assert (process.returncode == 0) == succeeds, output
            return output

    def read(self, topic: str, **options: object) -> list[Any]:
        with self.client() as client:
            reader, messages = client.create_reader(topic, pulsar.MessageId.earliest, **options), []
            while reader.has_message_available():
                messages.append(reader.read_next(PATIENCE_MS))
            return messages


@contextlib.contextmanager
def running(system: str, name: str, setup: servers.Setup) -> Iterator[Cluster]:
    with servers.running(system, setup) as server:
        yield Cluster(name, server, f"http://127.0.0.1:{setup.http_port}")


def geminga(name: str, port: int) -> contextlib.AbstractContextManager[Cluster]:
    flags = ["--cluster-name", name, "--tls-port", str(port + 2)]
    return running("geminga", name, servers.Setup(port=port, http_port=port + 1, settings=flags))
