"""Starts the broker, and gives each test a topic."""

import contextlib
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import pulsar
import pytest
import servers

from topic import Broker, Topic

SETUP = servers.Setup(port=23650, http_port=23080)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--pulsar", action="store_true", help="test a real Pulsar instead of Geminga")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "geminga_only(reason): Pulsar is at fault here")


def pytest_runtest_setup(item: pytest.Item) -> None:
    if (marker := item.get_closest_marker("geminga_only")) and item.config.getoption("pulsar"):
        pytest.skip(marker.args[0])


class WebSocketPulsar(servers.Server):
    def configure(self, name: str, lines: Sequence[str]) -> Path:
        return super().configure(name, [*lines, "webSocketServiceEnabled=true"] if name == "broker.conf" else lines)


@contextlib.contextmanager
def running_pulsar() -> Iterator[servers.Server]:
    servers.install()
    with tempfile.TemporaryDirectory(prefix="pulsar-") as folder:
        server = WebSocketPulsar(Path(folder))
        try:
            servers.pulsar(server, SETUP)
            servers.keep_everything(server, SETUP)
            yield server
        finally:
            server.kill()


@pytest.fixture(scope="session")
def broker(pytestconfig: pytest.Config) -> Iterator[Broker]:
    is_pulsar = pytestconfig.getoption("pulsar")
    with running_pulsar() if is_pulsar else servers.running("geminga", SETUP) as server:
        client = pulsar.Client(server.url, logger=pulsar.ConsoleLogger(pulsar.LoggerLevel.Error))
        yield Broker(f"127.0.0.1:{SETUP.http_port}", client, is_pulsar)
        client.close()
        assert "panicked" not in (server.folder / "log").read_text()


@pytest.fixture
def topic(broker: Broker, request: pytest.FixtureRequest) -> Iterator[Topic]:
    with contextlib.ExitStack() as stack:
        yield Topic(broker, stack, "public/default/" + re.sub(r"\W", "_", request.node.nodeid))
