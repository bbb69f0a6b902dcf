"""The variables and files that a kubelet gives a pod's container."""

import base64
import os
import re
from pathlib import Path
from typing import Any

from api import CORE, Api
from support import WORK, Json


def expand(text: str, variables: dict[str, str]) -> str:
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: variables.get(found[1], found[0]) if found[1] else "$", text)


class PodInputs:
    def __init__(self, api: Api, pod: Json) -> None:
        self.api, self.pod = api, pod
        self.container = pod["spec"]["containers"][0]
        self.namespace = f"{CORE}/namespaces/{pod['metadata']['namespace']}"

    def field(self, reference: Json) -> str:
        path, _, key = reference["fieldPath"].removesuffix("']").partition("['")
        found: Any = self.pod
        for part in path.split("."):
            found = found[part]
        return str(found.get(key, "") if key else found)

    def service_links(self) -> dict[str, str]:
        """Set although the chart turns them off, since a policy or a sidecar's injector may turn them on."""
        links: dict[str, str] = {}
        for service in self.api.get(f"{self.namespace}/services")["items"]:
            name, host = service["metadata"]["name"].upper().replace("-", "_"), service["spec"]["clusterIP"]
            ports = service["spec"]["ports"] if host != "None" else []
            for port in reversed(ports):
                number, url = str(port["port"]), f"tcp://{host}:{port['port']}"
                links |= {f"{name}_SERVICE_HOST": host, f"{name}_SERVICE_PORT": number, f"{name}_PORT": url}
                links[f"{name}_SERVICE_PORT_{port['name'].upper().replace('-', '_')}"] = number
                for suffix, value in {"": url, "_PROTO": "tcp", "_PORT": number, "_ADDR": host}.items():
                    links[f"{name}_PORT_{number}_TCP{suffix}"] = value
        return links

    def variables(self) -> dict[str, str]:
        found = self.service_links()
        for variable in self.container["env"]:
            match variable:
                case {"valueFrom": {"fieldRef": reference}}:
                    value = self.field(reference)
                case {"valueFrom": {"configMapKeyRef": {"name": name, "key": key}}}:
                    value = self.api.get(f"{self.namespace}/configmaps/{name}")["data"][key]
                case _:
                    value = expand(variable["value"], found)
            found[variable["name"]] = value
        return found

    def mounts(self) -> dict[str, tuple[Path, bool]]:
        volumes = {volume["name"]: volume for volume in self.pod["spec"]["volumes"]}
        return {
            mount["mountPath"]: (self.directory(volumes[mount["name"]]), mount.get("readOnly", False))
            for mount in self.container["volumeMounts"]
        }

    def directory(self, volume: Json) -> Path:
        group = self.pod["spec"]["securityContext"]["fsGroup"]
        if claim := volume.get("persistentVolumeClaim"):
            name = self.api.get(f"{self.namespace}/persistentvolumeclaims/{claim['claimName']}")["spec"]["volumeName"]
            disk = Path(self.api.get(f"{CORE}/persistentvolumes/{name}")["spec"]["local"]["path"])
            (disk / "lost+found").mkdir(parents=True, exist_ok=True)
            os.chown(disk, 0, group)
            disk.chmod(0o2775)
            return disk

        if source := volume.get("secret"):
            data = self.api.get(f"{self.namespace}/secrets/{source['secretName']}")["data"]
            items = source.get("items", [{"key": key, "path": key} for key in data])
            files = {item["path"]: base64.b64decode(data[item["key"]]) for item in items}
        else:
            source = volume["downwardAPI"]
            files = {item["path"]: self.field(item["fieldRef"]).encode() for item in source["items"]}
        directory: Path = WORK / "volumes" / self.pod["status"]["podIP"] / volume["name"]
        (directory / "..data").mkdir(parents=True)
        for name, content in files.items():
            file = directory / "..data" / name
            file.write_bytes(content)
            file.chmod(source["defaultMode"])
            os.chown(file, 0, group)
            (directory / name).symlink_to(f"..data/{name}")
        return directory
