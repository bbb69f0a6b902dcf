"""Stands in for every node's kubelet: starts, probes, restarts and stops the pods that the scheduler has placed."""

import signal
import subprocess
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from http.client import HTTPConnection
from pathlib import Path

from api import CORE, Api, Refused
from container import Container
from network import Sandbox
from pod_inputs import PodInputs, expand
from support import LOGS, Json, background


class Kubelet:
    """Pods go by NAMESPACE/NAME here."""

    def __init__(self, api: Api) -> None:
        self.api = api
        self.pods: dict[str, Pod] = {}
        # These do not start, as if their nodes were down.
        self.held: set[str] = set()
        self.extra_variables: dict[str, dict[str, str]] = {}
        # Each end of a container: its pod, its exit code, and the pods that were ready then.
        self.exits: list[tuple[str, int, set[str]]] = []
        self.seen: set[str] = set()
        api.mirror(f"{CORE}/pods", self.notice)

    def notice(self, record: Json) -> None:
        key, uid = "{namespace}/{name}".format(**record["metadata"]), record["metadata"]["uid"]
        if uid not in self.seen and "nodeName" in record["spec"]:
            self.seen.add(uid)
            self.pods[key] = Pod(self, key, record)
            background(self.pods[key].live)
        if "deletionTimestamp" in record["metadata"] and uid in self.seen:
            self.pods[key].is_deleted.set()


class Pod:
    def __init__(self, kubelet: Kubelet, key: str, record: Json) -> None:
        self.kubelet, self.key, self.record = kubelet, key, record
        (self.spec,) = record["spec"]["containers"]
        self.path = f"{CORE}/namespaces/{key.replace('/', '/pods/')}"
        self.log = LOGS / f"{key.replace('/', '.')}.log"
        self.is_deleted = threading.Event()
        self.is_ready = False
        self.address = ""
        self.mounts: dict[str, tuple[Path, bool]] = {}
        self.container: Container | None = None

    def live(self) -> None:
        restarts = self.record["spec"]["restartPolicy"] == "Always"
        code = 1
        while not self.is_deleted.is_set():
            if self.key not in self.kubelet.held:
                code = self.run_once()
                if not restarts:
                    break
            self.is_deleted.wait(0.5)
        self.report("Failed" if code else "Succeeded", is_ready=False)
        self.is_deleted.wait()
        with suppress(Refused):
            options = {"gracePeriodSeconds": 0, "preconditions": {"uid": self.record["metadata"]["uid"]}}
            self.kubelet.api.call("DELETE", self.path, options)

    def run_once(self) -> int:
        """Every start has a new address, as after a reboot."""
        sandbox = Sandbox()
        self.address = sandbox.address
        inputs = PodInputs(self.kubelet.api, self.record | {"status": {"podIP": self.address}})
        variables = inputs.variables() | self.kubelet.extra_variables.get(self.key, {})
        command = [expand(word, variables) for word in self.spec["command"]]
        self.mounts = inputs.mounts()
        identity = self.record["spec"]["securityContext"]
        self.container = container = Container(command, variables, self.mounts, identity, sandbox, self.log)
        self.report("Running", is_ready=False)
        prober = background(self.probe, container)
        while container.process.poll() is None:
            if self.is_deleted.wait(0.1):
                self.stop(container)
        self.container, self.is_ready = None, False
        ready = {key for key, pod in list(self.kubelet.pods.items()) if pod.is_ready}
        self.kubelet.exits.append((self.key, container.process.returncode, ready))
        prober.join()
        self.report("Running", is_ready=False)
        sandbox.remove()
        return container.process.returncode

    def stop(self, container: Container) -> None:
        deadline = time.monotonic() + self.record["spec"]["terminationGracePeriodSeconds"]
        match self.spec.get("lifecycle", {}).get("preStop"):
            case {"sleep": {"seconds": seconds}}:
                time.sleep(seconds)
            case {"exec": {"command": command}}:
                container.execute(command, deadline - time.monotonic())
        container.signal(signal.SIGTERM)
        try:
            container.process.wait(max(deadline - time.monotonic(), 2))
        except subprocess.TimeoutExpired:
            container.process.kill()
            container.process.wait()

    def probe(self, container: Container) -> None:
        kinds = ["startupProbe"] if "startupProbe" in self.spec else ["readinessProbe"]
        due: dict[str, float] = {}
        failures = dict.fromkeys(("startupProbe", "livenessProbe", "readinessProbe"), 0)
        while container.process.poll() is None:
            for kind in [it for it in kinds if it in self.spec and due.get(it, 0) <= time.monotonic()]:
                probe = self.spec[kind]
                due[kind] = time.monotonic() + probe["periodSeconds"]
                failures[kind] = 0 if self.passes(probe) else failures[kind] + 1
                has_passed, has_failed = failures[kind] == 0, failures[kind] >= probe["failureThreshold"]
                if kind == "readinessProbe":
                    if has_failed if self.is_ready else has_passed:
                        self.report("Running", is_ready=has_passed)
                elif has_failed:
                    container.signal(signal.SIGKILL)
                elif has_passed:
                    kinds = ["livenessProbe", "readinessProbe"]
            time.sleep(0.1)

    def passes(self, probe: Json) -> bool:
        (port,) = (it["containerPort"] for it in self.spec["ports"] if it["name"] == probe["httpGet"]["port"])
        connection = HTTPConnection(self.address, port, timeout=probe["timeoutSeconds"])
        try:
            connection.request("GET", probe["httpGet"]["path"])
            return connection.getresponse().status == 200
        except OSError:
            return False
        finally:
            connection.close()

    def report(self, phase: str, is_ready: bool) -> None:
        self.is_ready = is_ready
        ready = {"type": "Ready", "status": str(is_ready), "lastTransitionTime": f"{datetime.now(UTC):%FT%TZ}"}
        status: Json = {"phase": phase, "conditions": [ready]}
        if self.address:
            status |= {"podIP": self.address, "podIPs": [{"ip": self.address}]}
        # It may be gone already.
        with suppress(Refused):
            change = {"metadata": {"uid": self.record["metadata"]["uid"]}, "status": status}
            self.kubelet.api.call("PATCH", f"{self.path}/status", change)

    def signal(self, number: signal.Signals) -> None:
        assert self.container, f"{self.key} is not running"
        self.container.signal(number)
