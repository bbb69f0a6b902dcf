"""Stands in for Prometheus and its operator: scrapes what the ServiceMonitors describe."""

import base64
import socket
import ssl
from http.client import HTTPConnection

from release import Release
from support import Json


def scrape(release: Release) -> dict[str, str]:
    """Each target's metrics, by the name of its pod."""
    api, found = release.api, {}
    for monitor in api.get(f"/apis/monitoring.coreos.com/v1/namespaces/{release.namespace}/servicemonitors")["items"]:
        (endpoint,) = monitor["spec"]["endpoints"]
        selector = ",".join(map("=".join, monitor["spec"]["selector"]["matchLabels"].items()))
        slices = f"/apis/discovery.k8s.io/v1/namespaces/{release.namespace}/endpointslices"
        # A slice has the labels of its Service.
        for targets in api.get(f"{slices}?labelSelector={selector}")["items"]:
            (port,) = (it["port"] for it in targets["ports"] if it["name"] == endpoint["port"])
            for target in targets["endpoints"]:
                found[target["targetRef"]["name"]] = fetch(release, endpoint, target["addresses"][0], port)
    return found


def fetch(release: Release, endpoint: Json, address: str, port: int) -> str:
    def secret(reference: Json) -> str:
        data = release.api.get(f"{release.path}/secrets/{reference['name']}")["data"]
        return base64.b64decode(data[reference["key"]]).decode()

    connection, headers = HTTPConnection(address, port), {}
    if endpoint.get("scheme") == "https":
        tls = ssl.create_default_context(cadata=secret(endpoint["tlsConfig"]["ca"]["secret"]))
        name = endpoint["tlsConfig"]["serverName"]
        connection.sock = tls.wrap_socket(socket.create_connection((address, port)), server_hostname=name)
    if "authorization" in endpoint:
        headers["Authorization"] = f"Bearer {secret(endpoint['authorization']['credentials'])}"
    connection.request("GET", "/metrics", headers=headers)
    response = connection.getresponse()
    assert response.status == 200, f"{address}:{port} answers {response.status}"
    return response.read().decode()
