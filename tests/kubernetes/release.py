"""A release of the chart in a namespace of its own, handled as an operator would."""

import json
import os

from api import APPS, CORE
from container import ROOT
from control_plane import KUBECONFIG
from kubelet import Kubelet, Pod
from services import OUTSIDE
from support import HELM_DIRECTORY, LOGS, WORK, Json, run, until

CHART = HELM_DIRECTORY / "geminga"
NAME = "geminga"


def helm(*arguments: object, values: Json | None = None) -> str:
    homes = {f"HELM_{kind}_HOME": str(WORK / "helm") for kind in ("CACHE", "CONFIG", "DATA")}
    given = ["--values", "-"] if values else []
    env = homes | {"KUBECONFIG": str(KUBECONFIG)}
    return run(os.environ["HELM"], *arguments, *given, env=env, stdin=json.dumps(values))


def make_secrets(*arguments: object) -> str:
    return run(HELM_DIRECTORY / "make-secrets", *arguments, env={"PATH": f"{ROOT}/usr/bin:{os.environ['PATH']}"})


class Release:
    def __init__(self, kubelet: Kubelet, namespace: str, values: Json) -> None:
        self.kubelet, self.api, self.namespace = kubelet, kubelet.api, namespace
        self.values = {"image": "geminga:test", "serviceMonitor": {"enabled": True}} | values
        for role in ("standalone", "bookies", "etcd"):
            self.values[role] = {"storageClass": "local"} | values.get(role, {})
        self.path = f"{CORE}/namespaces/{namespace}"
        self.host = f"{NAME}.{namespace}.{OUTSIDE}"
        self.keys = WORK / "keys" / namespace
        self.authority = self.keys / "certs/ca.pem"

        self.api.create(f"{CORE}/namespaces", namespace, {"pod-security.kubernetes.io/enforce": "restricted"})
        self.secrets = make_secrets("--new", self.keys, namespace, NAME, self.host)
        for secret in self.secrets.split("---\n")[1:]:
            self.api.open("POST", f"{self.path}/secrets", secret, "yaml").close()
        signer = ["tokens", "create", "--private-key", self.keys / "token-private.key"]
        self.token = run(os.environ["GEMINGA"], *signer, "--subject", "admin").strip()

    def helm(self, *arguments: object, values: Json | None = None) -> str:
        return helm(*arguments, "--namespace", self.namespace, "--timeout", "2m", values=values)

    def install(self) -> None:
        self.helm("install", NAME, CHART, values=self.values)
        self.await_rollout()

    def upgrade(self, *changes: str) -> None:
        self.helm("upgrade", NAME, CHART, "--reuse-values", "--set", ",".join(changes))

    def uninstall(self) -> None:
        self.helm("uninstall", NAME)
        until("the pods to go", lambda: not self.names("pods", "!job-name"))

    def names(self, kind: str, selector: str = "") -> set[str]:
        return {it["metadata"]["name"] for it in self.api.get(f"{self.path}/{kind}?labelSelector={selector}")["items"]}

    def await_rollout(self) -> None:
        def is_done(record: Json) -> bool:
            counts = {record["status"].get(it) for it in ("replicas", "updatedReplicas", "readyReplicas")}
            is_seen = record["status"].get("observedGeneration") == record["metadata"]["generation"]
            return is_seen and counts == {record["spec"]["replicas"]}

        path = f"{APPS}/namespaces/{self.namespace}/statefulsets"
        until("the rollout", lambda: all(map(is_done, self.api.get(path)["items"])), 180)

    def key(self, pod: str) -> str:
        return f"{self.namespace}/{NAME}-{pod}"

    def pod(self, name: str) -> Pod:
        return self.kubelet.pods[self.key(name)]

    def hook_log(self, name: str) -> str:
        """That of the hook's latest run."""
        return max(LOGS.glob(f"{self.namespace}.{NAME}-{name}-*"), key=os.path.getmtime).read_text()

    def geminga(self, *arguments: object, token: str | None = None) -> str:
        env = {"GEMINGA_ADMIN_URL": f"https://{self.host}:8080", "GEMINGA_TLS_CA": str(self.authority)}
        env |= {"GEMINGA_URL": f"pulsar+ssl://{self.host}:6651"}
        token = self.token if token is None else token
        return run(os.environ["GEMINGA"], *arguments, env=env | ({"GEMINGA_TOKEN": token} if token else {}))

    def status(self) -> Json:
        status: Json = until("the status", lambda: json.loads(self.geminga("cluster", "status", "--json")))
        return status

    def bookies(self) -> dict[str, Json]:
        return {it["id"].removeprefix(f"{NAME}-"): it for it in self.status()["bookies"]}

    def await_whole(self, bookies: list[str]) -> None:
        """Until there are just these bookies, all writable, and every segment has all its copies."""
        expected = dict.fromkeys(bookies, "writable")
        until(str(expected), lambda: {name: it["state"] for name, it in self.bookies().items()} == expected)
        until("the repairs", lambda: not any(self.status()["trouble"].values()))
