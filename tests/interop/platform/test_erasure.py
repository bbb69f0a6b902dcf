"""One key is erased through a crash, and Pulsar's clients read the rest under the same ids."""

import os
import signal
from pathlib import Path
from typing import Any

import pulsar

from applications import PROGRAMS, Stock
from cluster import HTTP_PORT, PORT, Cluster
from processes import Process, until

KEY, SECRET = "customer-gone", "Zq8#vX1@kP5$wL9%"
URL = f"pulsar://127.0.0.1:{PORT}"


def publish(client: Any, topic: str, numbers: range, size: int, **settings: Any) -> None:
    """Every third message has the key, and so has the last."""
    producer = client.create_producer(topic, batching_max_publish_delay_ms=60_000, **settings)
    for number in numbers:
        is_erased = number % 3 == 0 or number == numbers[-1]
        text = f"{'gone' if is_erased else 'kept'}-{number} {SECRET if is_erased else ''}{os.urandom(size // 2).hex()}"
        producer.send_async(text.encode(), None, partition_key=KEY if is_erased else f"customer-{number}")
    producer.flush()
    producer.close()


def read(applications: list[Stock], order: str, topic: str) -> dict[str, list[str]]:
    """Each client's lines, with a message's id and first word."""
    for application in applications:
        application.process.said["read"].clear()
        application.process.said["finished"].clear()
        application.process.tell(f"{order} {topic}")
    for application in applications:
        application.process.await_word("finished")
    return {application.name: list(application.process.said["read"]) for application in applications}


def files_with(text: str) -> list[Path]:
    files = [file for directory in ("data", "store") for file in Path(directory).rglob("*") if file.is_file()]
    return [file for file in [*files, *Path().glob("*.log")] if text.encode() in file.read_bytes()]


def test_the_rest_keeps_its_ids_and_no_file_has_the_key() -> None:
    Path("store").mkdir()
    flags = f"--offload-url file://{Path('store').resolve()} --max-message-size 20K --segment-size 50K"
    cluster = Cluster(flags, f"http://127.0.0.1:{HTTP_PORT}", is_guarded=False)
    cluster.admin("namespaces set-retention public/default --time -1 --size -1")
    cluster.admin("namespaces set-persistence public/default -e 3 -w 3 -a 2")
    cluster.admin("namespaces set-offload-deletion-lag public/default --lag 0")
    topic, kinds = cluster.topic_on(1, "orders"), pulsar.CompressionType
    client = pulsar.Client(URL, logger=pulsar.FileLogger(pulsar.LoggerLevel.Warn, "writer.log"))
    for first, kind in enumerate([kinds.NONE, kinds.LZ4, kinds.ZSTD, kinds.ZLib]):
        publish(client, topic, range(first * 30, first * 30 + 30), 100, batching_enabled=True, compression_type=kind)
    # Go's client cannot put Python's chunks together unless they are compressed.
    publish(client, topic, range(120, 126), 50_000, chunking_enabled=True, compression_type=kinds.LZ4)
    for command in ["compact", "compaction-status -w", "offload --size-threshold 0", "offload-status -w"]:
        cluster.admin(f"topics {command} {topic}")
    publish(client, topic, range(126, 130), 100)
    publish(client, topic, range(130, 160), 100, batching_enabled=True, compression_type=kinds.LZ4)
    client.close()
    applications = [Stock(name, {"URL": URL, "TOPIC": "idle"}) for name in PROGRAMS]
    before = read(applications, "read", topic)
    assert [len(lines) for lines in before.values()] == [160] * 3
    assert {file.parts[0] for file in files_with(SECRET)} == {"data", "store"}

    bookie = cluster.bookies[0]
    os.kill(bookie["pid"], signal.SIGKILL)
    erasure = cluster.admin(f"topics erase {topic} --key {KEY}")["id"]
    cluster.kill(1)
    Process("bookie", *bookie["argv"])
    receipt = cluster.admin(f"erasures show {erasure} --wait-complete")
    kept = {name: [line for line in lines if " kept-" in line] for name, lines in before.items()}
    assert receipt["messages"] == 160 - len(kept["java"]) == 59
    assert files_with(KEY) == files_with(SECRET) == []
    assert read(applications, "read", topic) == kept
    # Python's and Go's clients give an empty message for one that compaction has taken out of a batch.
    in_view = read(applications, "view", topic)
    assert {name: [line for line in lines if " " in line] for name, lines in in_view.items()} == kept

    for name in PROGRAMS:
        cluster.admin(f"topics create-subscription {topic} --subscription {name} --messageId earliest")
    consumers = [Stock(name, {"URL": URL, "TOPIC": topic}) for name in PROGRAMS]
    for consumer in consumers:
        until(f"{consumer.name} has the rest", lambda: len(consumer.received()) >= 101)  # noqa: B023
        assert [text.split()[0] for text in consumer.received()] == [line.split()[1] for line in kept["java"]]
    # Only Java's client acknowledges by batch index unless it is told to.
    until("Java is done", lambda: cluster.admin(f"topics stats {topic}")["subscriptions"]["java"]["msgBacklog"] == 0)
