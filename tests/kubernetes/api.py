"""A client of the API server."""

import json
import ssl
from collections.abc import Callable
from http.client import HTTPResponse, HTTPSConnection
from pathlib import Path

from support import Json, background

PORT = 6443
CORE, APPS = "/api/v1", "/apis/apps/v1"


class Refused(OSError):
    def __init__(self, status: int, reason: str) -> None:
        super().__init__(f"{status}: {reason}")
        self.status = status


class Api:
    def __init__(self, certificate: Path, token: str) -> None:
        self.tls = ssl.create_default_context(cafile=certificate)
        self.token = token

    def open(self, method: str, path: str, body: str | None = None, kind: str = "json") -> HTTPResponse:
        connection = HTTPSConnection("127.0.0.1", PORT, context=self.tls)
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": f"application/{kind}"}
        connection.request(method, path, body, headers | {"Connection": "close"})
        response = connection.getresponse()
        if response.status >= 300:
            raise Refused(response.status, response.read().decode())
        return response

    def call(self, method: str, path: str, body: Json | None = None) -> Json:
        kind = "merge-patch+json" if method == "PATCH" else "json"
        with self.open(method, path, body and json.dumps(body) or None, kind) as response:
            answer: Json = json.load(response)
            return answer

    def get(self, path: str) -> Json:
        return self.call("GET", path)

    def create(self, path: str, name: str, labels: dict[str, str] | None = None, **fields: object) -> Json:
        return self.call("POST", path, {"metadata": {"name": name, "labels": labels}} | fields)

    def mirror(self, path: str, on_change: Callable[[Json], None]) -> dict[str, Json]:
        """Returns the objects by their uids, and keeps that up to date."""
        objects: dict[str, Json] = {}

        def follow() -> None:
            for line in self.open("GET", f"{path}?watch=true&timeoutSeconds=86400"):
                event = json.loads(line)
                found = event["object"]
                objects[found["metadata"]["uid"]] = found
                if event["type"] == "DELETED":
                    del objects[found["metadata"]["uid"]]
                on_change(found)

        background(follow)
        return objects
