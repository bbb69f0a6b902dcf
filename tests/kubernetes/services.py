"""Stands in for the cluster's DNS and for kube-proxy, from the Services and the controller's EndpointSlices."""

import os
import random
import socket
import threading
from contextlib import suppress

from api import CORE, Api
from network import ip
from support import WORK, Json, background, run

HOSTS = WORK / "hosts"
# Each Service has a name outside the cluster as well.
OUTSIDE = "example.test"


def pump(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


class Services:
    def __init__(self, api: Api) -> None:
        HOSTS.touch(0o644)
        run("mount", "--bind", HOSTS, "/etc/hosts")
        self.lock = threading.Lock()
        self.served: set[str] = set()
        with self.lock:
            self.services = api.mirror(f"{CORE}/services", self.update)
            self.slices = api.mirror("/apis/discovery.k8s.io/v1/endpointslices", self.update)

    def ready_endpoints(self, service: Json) -> list[Json]:
        return [
            endpoint
            for found in list(self.slices.values())
            for owner in found["metadata"].get("ownerReferences", [])
            if owner["uid"] == service["metadata"]["uid"]
            for endpoint in found["endpoints"] or []
            if endpoint["conditions"]["ready"]
        ]

    def update(self, _: Json) -> None:
        with self.lock:
            lines = ["127.0.0.1 localhost"]
            for service in list(self.services.values()):
                name, address = "{name}.{namespace}".format(**service["metadata"]), service["spec"]["clusterIP"]
                if address == "None":
                    lines += [
                        f"{it['addresses'][0]} {it['hostname']}.{name}.svc" for it in self.ready_endpoints(service)
                    ]
                    continue
                lines.append(f"{address} {name}.svc {name}.{OUTSIDE}")
                if "selector" in service["spec"] and address not in self.served:
                    self.served.add(address)
                    ip(f"address add {address}/32 dev pods")
                    for port in service["spec"]["ports"]:
                        background(self.serve, socket.create_server((address, port["port"])), port["targetPort"])
            # A bound file cannot be replaced, and one that is truncated would be empty for a moment.
            with HOSTS.open("r+b") as file:
                os.pwrite(file.fileno(), "\n".join(lines).encode().ljust(4000, b"\n"), 0)

    def serve(self, listener: socket.socket, port: int) -> None:
        while True:
            background(self.forward, listener.accept()[0], port)

    def forward(self, client: socket.socket, port: int) -> None:
        with client, suppress(OSError, IndexError):
            services = [it for it in list(self.services.values()) if it["spec"]["clusterIP"] == client.getsockname()[0]]
            endpoint = random.choice(self.ready_endpoints(services[0]))
            with socket.create_connection((endpoint["addresses"][0], port)) as server:
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                upwards = background(pump, client, server)
                pump(server, client)
                upwards.join()
