"""The WebSocket API's frames."""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import pulsar
from websockets.sync.connection import Connection

PATIENCE = 20
QUIET = 0.5

Frame = dict[str, Any]


def payload(number: int) -> str:
    return b64encode(b"%d" % number).decode()


def numbers(frames: Iterable[Frame]) -> list[int]:
    return [int(b64decode(frame["payload"])) for frame in frames]


def message_id(text: str) -> Any:
    return pulsar.MessageId.deserialize(b64decode(text, validate=True))


def millis(time: str) -> int:
    moment = datetime.fromisoformat(time)
    assert moment.tzinfo
    return round(moment.timestamp() * 1000)


@dataclass
class Socket:
    connection: Connection

    def send(self, **fields: object) -> None:
        self.connection.send(json.dumps(fields))

    def receive(self, timeout: float = PATIENCE) -> Frame:
        text = self.connection.recv(timeout)
        assert isinstance(text, str)
        frame: Frame = json.loads(text)
        return frame

    def ask(self, **fields: object) -> Frame:
        self.send(**fields)
        return self.receive()

    def take(self, count: int) -> list[Frame]:
        return [self.receive() for _ in range(count)]

    def until_quiet(self) -> list[Frame]:
        """Only time can show that nothing more comes."""
        frames = []
        try:
            while True:
                frames.append(self.receive(QUIET))
        except TimeoutError:
            return frames

    def publish(self, number: int, **fields: object) -> str:
        reply = self.ask(payload=payload(number), **fields)
        assert reply["result"] == "ok", reply
        return str(reply["messageId"])

    def acknowledge(self, *frames: Frame) -> None:
        for frame in frames:
            self.send(messageId=frame["messageId"])

    def reject(self, frame: Frame) -> None:
        self.send(type="negativeAcknowledge", messageId=frame["messageId"])

    def is_at_end(self) -> bool:
        return bool(self.ask(type="isEndOfTopic")["endOfTopic"])
