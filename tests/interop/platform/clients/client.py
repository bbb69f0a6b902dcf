"""Pulsar's Python client, which takes the orders that applications.py describes, but has no transactions."""

import json
import os
import sys
from functools import partial
from typing import Any

import pulsar

setting = os.environ.get


def say(line: str) -> None:
    os.write(1, f"{line}\n".encode())


def on_receipt(text: str, result: Any, _id: Any) -> None:
    say(f"sent {text}" if result == pulsar.Result.Ok else f"failed {text}: {result}")


def on_message(consumer: Any, message: Any) -> None:
    say(f"got {message.data().decode()}")
    consumer.acknowledge(message)


authentication = None
if setting("TOKEN"):
    authentication = pulsar.AuthenticationToken(setting("TOKEN"))
if setting("ISSUER"):
    flow = {"issuer_url": setting("ISSUER"), "audience": setting("AUDIENCE"), "private_key": setting("KEY_FILE")}
    authentication = pulsar.AuthenticationOauth2(json.dumps(flow))
client = pulsar.Client(
    setting("URL"),
    authentication,
    tls_trust_certs_file_path=setting("TLS_CA"),
    tls_validate_hostname=True,
    logger=pulsar.FileLogger(pulsar.LoggerLevel.Info, "python-library.log"),
)
consumer = client.subscribe(setting("TOPIC"), "python", message_listener=on_message)
producer = client.create_producer(setting("TOPIC"), send_timeout_millis=0, block_if_queue_full=True)
say("ready")
for line in sys.stdin:
    match line.split():
        case ["send", text]:
            producer.send_async(text.encode(), partial(on_receipt, text))
        case ["visit", topic]:
            visitor = client.create_producer(topic)
            visitor.send(b"python")
            visitor.close()
            say(f"visited {topic}")
        case ["read" | "view" as order, topic]:
            reader = client.create_reader(topic, pulsar.MessageId.earliest, is_read_compacted=order == "view")
            while reader.has_message_available():
                message = reader.read_next()
                at = message.message_id()
                word = message.data().decode().partition(" ")[0]
                say(f"read {at.ledger_id()}:{at.entry_id()}:{at.batch_index()} {word}")
            reader.close()
            say("finished")
client.close()
