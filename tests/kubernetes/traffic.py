"""Numbered messages, sent and read by Pulsar's own client over TLS."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import pulsar

from release import Release
from support import background, until


class Topic:
    def __init__(self, release: Release, name: str) -> None:
        self.release, self.name = release, name
        self.receipts = 0
        # It holds the messages, whatever the retention.
        until("the subscription", lambda: release.geminga("topics", "create-subscription", name, "-s", "keep"))

    @contextmanager
    def client(self) -> Iterator[pulsar.Client]:
        client = pulsar.Client(
            f"pulsar+ssl://{self.release.host}:6651",
            authentication=pulsar.AuthenticationToken(self.release.token),
            tls_trust_certs_file_path=str(self.release.authority),
            tls_validate_hostname=True,
            operation_timeout_seconds=60,
        )
        try:
            yield client
        finally:
            client.close()

    @contextmanager
    def producer(self) -> Iterator[pulsar.Producer]:
        with self.client() as client:
            yield client.create_producer(self.name, send_timeout_millis=60_000)

    def send_by(self, producer: pulsar.Producer, count: int) -> None:
        for _ in range(count):
            producer.send(str(self.receipts).encode())
            self.receipts += 1

    def send(self, count: int) -> None:
        with self.producer() as producer:
            self.send_by(producer, count)

    @contextmanager
    def traffic(self) -> Iterator[None]:
        """Sends all the while, and fails if any send does."""
        is_over, has_finished = threading.Event(), threading.Event()

        def send(producer: pulsar.Producer) -> None:
            while not is_over.wait(0.02):
                self.send_by(producer, 1)
            self.send_by(producer, 1)
            has_finished.set()

        with self.producer() as producer:
            sender = background(send, producer)
            try:
                yield
            finally:
                is_over.set()
                sender.join()
        assert has_finished.is_set(), "a send has failed"

    def assert_complete(self) -> None:
        """A message that was sent again may be there twice."""
        with self.client() as client:
            reader = client.create_reader(self.name, pulsar.MessageId.earliest)
            numbers = [int(reader.read_next(60_000).data())]
            while numbers[-1] < self.receipts - 1:
                numbers.append(int(reader.read_next(60_000).data()))
        assert list(dict.fromkeys(numbers)) == list(range(self.receipts))
