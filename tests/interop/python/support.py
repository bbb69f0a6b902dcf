"""What the tests of Pulsar's own Python client share. tests/interop/run sets the environment."""

import json
import os
import subprocess
import time
import urllib.request

import pulsar

PATIENCE_MS = 60_000
QUIET = pulsar.ConsoleLogger(pulsar.LoggerLevel.Error)


def admin(method, topic, route, body=None):
    url = f"{os.environ['GEMINGA_ADMIN_URL']}/admin/v2/{topic.replace('://', '/')}/{route}".rstrip("/")
    data = None if body is None else json.dumps(body).encode()
    call = urllib.request.Request(url, data, {"Content-Type": "application/json"}, method=method)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(call) as response:
        return json.loads(response.read() or "null")


def geminga(*arguments):
    """Runs a command, and so the Rust SDK."""
    return subprocess.run([os.environ["GEMINGA"], *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def eventually(condition):
    while not condition():
        time.sleep(0.05)


def publish(client, topic, numbers, key=lambda _: None, **options):
    producer = client.create_producer(topic, **options)
    ids = [producer.send(str(number).encode(), partition_key=key(number)) for number in numbers]
    producer.close()
    return ids


def receive(consumer, count):
    return [consumer.receive(PATIENCE_MS) for _ in range(count)]


def numbers(messages):
    return [int(message.data()) for message in messages]


def read_all(reader):
    found = []
    while reader.has_message_available():
        found.append(reader.read_next(PATIENCE_MS))
    return numbers(found)
