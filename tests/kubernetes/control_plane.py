"""Kubernetes' own API server, controllers and scheduler, with nodes in three zones and a disk for each claim."""

import json
import os
import secrets
import subprocess
from pathlib import Path

from api import CORE, PORT, Api
from network import GATEWAY
from support import LOGS, WORK, run, until

HOME = WORK / "control-plane"
KUBECONFIG = HOME / "kubeconfig"
ETCD_URL = f"http://{GATEWAY}:2379"
ZONES = ["zone-a", "zone-b", "zone-c"]
# Not those that watch nodes, since the kubelet's stand-in sends no heartbeats.
CONTROLLERS = "statefulset,job,endpointslice,disruption,garbagecollector,serviceaccount,persistentvolume-binder"


def spawn(program: Path, *flags: str) -> None:
    with (LOGS / f"{program.name}.log").open("w") as log:
        subprocess.Popen([program, *flags], stdout=log, stderr=log)


def start() -> Api:
    HOME.mkdir()
    server = Path(os.environ["KUBE_APISERVER"])
    certificate, key, token = HOME / "server.pem", HOME / "server.key", secrets.token_hex()
    names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-noenc", *names, "-keyout", key, "-out", certificate)
    (HOME / "tokens").write_text(f"{token},test,test,system:masters\n")
    cluster = {"server": f"https://127.0.0.1:{PORT}", "certificate-authority": str(certificate)}
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    KUBECONFIG.touch(0o600)
    KUBECONFIG.write_text(json.dumps(config))

    urls = [f"--{kind}-client-urls={ETCD_URL}" for kind in ("listen", "advertise")]
    spawn(Path(os.environ["ETCD"]), f"--data-dir={HOME}/etcd", *urls)
    spawn(
        server,
        f"--etcd-servers={ETCD_URL}",
        f"--advertise-address={GATEWAY}",
        f"--tls-cert-file={certificate}",
        f"--tls-private-key-file={key}",
        f"--token-auth-file={HOME}/tokens",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        "--service-account-issuer=https://kubernetes.default.svc",
        "--service-cluster-ip-range=10.96.0.0/24",
        "--disable-admission-plugins=TaintNodesByCondition,StorageObjectInUseProtection",
        # On by default from 1.35.
        "--feature-gates=PodTopologyLabelsAdmission=true",
    )
    api = Api(certificate, token)
    until("the API server", lambda: api.open("GET", "/readyz").read())
    flags = [f"--kubeconfig={KUBECONFIG}", "--leader-elect=false", "--secure-port=0"]
    spawn(server.with_name("kube-controller-manager"), *flags, f"--controllers={CONTROLLERS}")
    spawn(server.with_name("kube-scheduler"), *flags)
    add_nodes(api)
    add_service_monitors(api)
    return api


def add_nodes(api: Api) -> None:
    classes = "/apis/storage.k8s.io/v1/storageclasses"
    api.create(classes, "local", provisioner="kubernetes.io/no-provisioner", volumeBindingMode="WaitForFirstConsumer")
    for zone in ZONES:
        for node in (f"{zone}-1", f"{zone}-2"):
            labels = {"kubernetes.io/hostname": node, "topology.kubernetes.io/zone": zone}
            api.create(f"{CORE}/nodes", node, labels, status={"capacity": {"cpu": 16, "memory": "64Gi", "pods": 50}})
        in_zone = {"key": "topology.kubernetes.io/zone", "operator": "In", "values": [zone]}
        for disk in (f"{zone}-{number}" for number in range(8)):
            spec = {
                "storageClassName": "local",
                "accessModes": ["ReadWriteOnce"],
                "capacity": {"storage": "100Gi"},
                "local": {"path": str(WORK / "disks" / disk)},
                "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [in_zone]}]}},
            }
            api.create(f"{CORE}/persistentvolumes", disk, spec=spec)


def add_service_monitors(api: Api) -> None:
    """Only the kind: Prometheus's operator, and with it the schema, is absent."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"kind": "ServiceMonitor", "plural": "servicemonitors"},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
    }
    definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
    api.create(definitions, "servicemonitors.monitoring.coreos.com", spec=spec)
    until("the new kind", lambda: api.get("/apis/monitoring.coreos.com/v1"))
