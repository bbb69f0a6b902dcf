"""One topic, as it is reached over HTTP, over WebSocket and by the binary client."""

import contextlib
import json
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from email.message import Message
from typing import Any

import pulsar
from websockets.sync.client import connect

from frames import PATIENCE, Socket


def eventually(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)


@dataclass
class Reply:
    status: int
    headers: Message
    body: bytes


@dataclass
class Broker:
    http_address: str
    client: Any
    is_pulsar: bool

    def request(self, method: str, path: str, body: object = None) -> Reply:
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        call = urllib.request.Request(f"http://{self.http_address}/{path}", data, headers, method=method)
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(call, timeout=PATIENCE) as reply:
                return Reply(reply.status, reply.headers, reply.read())
        except urllib.error.HTTPError as error:
            return Reply(error.code, error.headers, error.read())

    def admin(self, method: str, path: str, body: object = None) -> Any:
        reply = self.request(method, f"admin/v2/{path}", body)
        assert reply.status < 300, reply.body
        return json.loads(reply.body or "null")


@dataclass
class Topic:
    broker: Broker
    cleanup: contextlib.ExitStack
    path: str

    @property
    def name(self) -> str:
        return f"persistent://{self.path}"

    def suffixed(self, suffix: str) -> "Topic":
        return replace(self, path=self.path + suffix)

    def partition(self, index: int) -> "Topic":
        return self.suffixed(f"-partition-{index}")

    def admin(self, method: str, route: str = "", body: object = None) -> Any:
        return self.broker.admin(method, f"persistent/{self.path}/{route}".rstrip("/"), body)

    def create(self, partitions: int = 0) -> None:
        if partitions:
            self.admin("PUT", "partitions", partitions)
        else:
            self.admin("PUT")

    def subscription(self) -> Any:
        return self.admin("GET", "stats")["subscriptions"]["s"]

    def open(self, kind: str, suffix: str = "", /, **query: object) -> Socket:
        url = f"ws://{self.broker.http_address}/ws/v2/{kind}/persistent/{self.path}{suffix}"
        url += f"?{urllib.parse.urlencode(query)}" if query else ""
        connection = connect(url, proxy=None, open_timeout=PATIENCE, max_queue=None, max_size=None)
        return Socket(self.cleanup.enter_context(connection))

    def producer(self, **query: object) -> Socket:
        return self.open("producer", **query)

    def consumer(self, **query: object) -> Socket:
        return self.open("consumer", "/s", **{"subscriptionInitialPosition": "Earliest", **query})

    def reader(self, **query: object) -> Socket:
        return self.open("reader", **query)

    def leave(self, consumer: Socket) -> None:
        """Closes the only consumer, and waits until the broker knows."""
        consumer.connection.close()
        eventually(lambda: not self.subscription()["consumers"])

    def fill(self, numbers: Iterable[int]) -> list[str]:
        producer = self.producer()
        return [producer.publish(number) for number in numbers]

    def fill_one_batch(self, count: int, **options: object) -> None:
        """With the binary client. Each number has a key and a property of its own."""
        producer = self.broker.client.create_producer(
            self.name, batching_enabled=True, batching_max_publish_delay_ms=60_000, **options
        )
        for n in range(count):
            producer.send_async(b"%d" % n, lambda *_: None, partition_key=f"k{n}", properties={"n": str(n)})
        producer.flush()
        producer.close()

    def stored(self, **options: object) -> list[Any]:
        """All that the binary client reads."""
        reader = self.broker.client.create_reader(self.name, pulsar.MessageId.earliest, **options)
        messages = []
        while reader.has_message_available():
            messages.append(reader.read_next(PATIENCE * 1000))
        reader.close()
        return messages
