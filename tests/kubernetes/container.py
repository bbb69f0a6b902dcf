"""Stands in for the container runtime: runs a command as its user, in namespaces, on a read-only root."""

import os
import shlex
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from network import Sandbox
from services import HOSTS
from support import WORK, run

ROOT = WORK / "image"
# The scripts may use no more than Debian's slim image has.
TOOLS = {"sh": "dash", "awk": "mawk"} | {name: name for name in ("getent", "sleep", "tail", "timeout", "wc")}
IMAGE_VARIABLES = {"PATH": "/usr/bin", "GEMINGA_BIND": "0.0.0.0"}


def build_image() -> None:
    """One root serves for Geminga's image and for etcd's."""
    for directory in ("usr/bin", "etc", "proc", "dev"):
        (ROOT / directory).mkdir(parents=True)
    (ROOT / "etc/nsswitch.conf").write_text("hosts: files\n")
    sources = {f"usr/bin/{name}": shutil.which(tool) or tool for name, tool in TOOLS.items()}
    sources |= {"usr/bin/geminga": os.environ["GEMINGA"], "usr/bin/etcd": os.environ["ETCD"], "etc/hosts": str(HOSTS)}
    sources |= {name: f"/{name}" for name in ("lib", "lib64", "dev/null", "dev/urandom") if Path("/", name).exists()}
    for name, source in sources.items():
        if Path(source).is_dir():
            (ROOT / name).mkdir()
        else:
            (ROOT / name).touch()
        run("mount", "--bind", "--read-only", source, ROOT / name)


class Container:
    """`mounts` has each path with its source, and whether it is read-only."""

    def __init__(
        self,
        command: list[str],
        variables: dict[str, str],
        mounts: dict[str, tuple[Path, bool]],
        identity: dict[str, int],
        sandbox: Sandbox,
        log: Path,
    ) -> None:
        self.log = log
        self.prefix = [
            *("setpriv", "--no-new-privs", "env", "-i"),
            *(f"{name}={value}" for name, value in (IMAGE_VARIABLES | variables).items()),
            shutil.which("chroot") or "chroot",
            "--userspec={runAsUser}:{runAsGroup}".format(**identity),
            f"--groups={identity['fsGroup']}",
            str(ROOT),
        ]
        steps = [
            ["mount", "--rbind", str(ROOT), str(ROOT)],
            ["mount", "-o", "remount,bind,ro", str(ROOT)],
            ["mount", "-t", "proc", "proc", f"{ROOT}/proc"],
        ]
        for path, (source, is_read_only) in mounts.items():
            Path(f"{ROOT}{path}").mkdir(parents=True, exist_ok=True)
            steps.append(["mount", "--bind", "-o", "ro" if is_read_only else "rw", str(source), f"{ROOT}{path}"])
        script = " && ".join(map(shlex.join, [*steps, ["exec", *self.prefix, *command]]))
        namespaces = ["nsenter", f"--net=/run/netns/{sandbox.name}", "unshare", "--mount", "--pid", "--kill-child"]
        with log.open("a") as output:
            os.chown(log, identity["runAsUser"], -1)
            self.process = subprocess.Popen([*namespaces, "sh", "-c", script], stdout=output, stderr=output)

    def first_process(self) -> int:
        return int(Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text())

    def signal(self, number: signal.Signals) -> None:
        with suppress(OSError, ValueError):
            os.kill(self.first_process(), number)

    def execute(self, command: list[str], seconds: float) -> None:
        with suppress(OSError, ValueError, subprocess.TimeoutExpired), self.log.open("a") as output:
            enter = ["nsenter", f"--target={self.first_process()}", "--mount", "--net", "--pid"]
            subprocess.run([*enter, *self.prefix, *command], timeout=seconds, stdout=output, stderr=output, check=False)
